"""Telling which kind of fine-tuning row this is, from its fields."""

import copy
from typing import NamedTuple

import numpy as np

from padless.config.dataset import FinetuningConfig
from padless.data.examples.chats.reading import (
    CHAT_FIELDS,
    SYSTEM_FIELDS,
    alpaca_messages,
    read_conversation,
    read_message_list,
)
from padless.data.examples.chats.turns import Conversation, reply_indices
from padless.data.examples.fields import REASONING_FIELDS, TOOL_FIELDS, FieldRules, is_given, unread_field
from padless.data.examples.messages import (
    Messages,
    as_messages,
    messages_in,
    opens_with_request,
    role_of,
    split_at_answer,
    text_in,
    with_request,
)
from padless.data.examples.tokenizer import Tokenizer, check_text
from padless.data.sources.rows import Fields
from padless.util.corrections import note_correction
from padless.util.errors import BadRow, UnknownSchema
from padless.util.labels import IGNORED
from padless.util.templates import Template, text_of


class PromptResponse(NamedTuple):
    """A prompt and its response, as text that no chat template wraps."""

    prompt: str
    response: str


class TokenTurns(NamedTuple):
    """Prompts and responses that are already tokens, as Foundry's converter writes them."""

    turns: list[tuple[list[int], list[int]]]


class LabelledTokens(NamedTuple):
    """A sequence that is already tokens, with a mask that is true where a token is trained."""

    tokens: list[int]
    mask: np.ndarray


Content = PromptResponse | Conversation | TokenTurns | LabelledTokens  # What a row says, whichever schema it has.


class Prompt(NamedTuple):
    """What a row gives the model to answer."""

    value: str | Messages  # Text that no chat template wraps, or messages.
    field: str  # The field that errors name.
    also_read: tuple[str, ...] = ()  # Other fields that went into it.


_MASK_FIELDS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
_FIELDS_SHOWN = 12


class SchemaReader:
    """Reads a fine-tuning row in any schema that padless knows, or through the user's templates."""

    def __init__(self, config: FinetuningConfig, tokenizer: Tokenizer, *, has_chat_template: bool) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._has_chat_template = has_chat_template
        self.rules = FieldRules(config)
        prompt, response = config.prompt_template, config.response_template
        self.prompt_template = Template(prompt, "prompt_template") if prompt else None
        self.response_template = Template(response, "response_template") if response else None

    def read(self, fields: Fields) -> Content:
        """Returns what a row says, by the first schema whose fields it has. Raises `BadRow` if it is malformed."""
        kept = self.rules.without_ignored(fields)
        content, also_read = self._read_content(kept)
        self.check_fields(fields, content, also_read)
        return content

    def read_with_response(self, fields: Fields, response: str) -> Content:
        """Returns what a row would say if this were its response. It takes the place of a chat's last reply."""
        kept = self.rules.without_ignored(fields)
        prompt = self.read_prompt(kept)
        if prompt is None:
            raise _unknown_schema(kept)
        content: Content
        if isinstance(prompt.value, str):
            if template := self.response_template:
                response = template.fill({template.fields[0]: response} if len(template.fields) == 1 else fields)
            content = PromptResponse(prompt.value, check_text(response))
        else:
            history = with_request(prompt.value, kept.get("prompt")) if prompt.field in CHAT_FIELDS else prompt.value
            content = self.read_chat(history + as_messages(response or "?", "assistant"), kept, prompt.field)
            if len(content.turns) > 1 and content.turns[-2].is_reply:
                del content.turns[-2]
        self.check_fields(fields, content, (*prompt.also_read, *REASONING_FIELDS))
        return content

    def check_fields(self, fields: Fields, content: Content, also_read: tuple[str, ...] = ()) -> None:
        """Refuses a row with a field that would change its meaning, and that `content` does not have."""
        honoured = list(also_read)
        if isinstance(content, LabelledTokens):
            honoured += _MASK_FIELDS
        if isinstance(content, Conversation):
            kept = self.rules.without_ignored(fields)
            honoured += _fields_in_chat(kept, content)
            for name in (*SYSTEM_FIELDS, *TOOL_FIELDS, "chat_template_kwargs", *also_read):
                if kept is not fields and name not in kept and is_given(fields.get(name)):
                    note_correction(f"`ignore_fields` leaves out `{name}`")
        elif not isinstance(content, PromptResponse):  # Tokens were made from the parts that are left beside them.
            honoured += [*SYSTEM_FIELDS, *TOOL_FIELDS, *REASONING_FIELDS, "history", "chat_template_kwargs"]
        self.rules.check(fields, honoured)

    def read_prompt(self, fields: Fields) -> Prompt | None:
        """Returns a row's prompt, in whichever layout it has one. The messages of a whole chat count as one."""
        if self.prompt_template:
            return Prompt(check_text(self.prompt_template.fill(fields)), "prompt")
        chat_field = chat_field_of(fields)
        if chat_field and not (self.response_template and "prompt" in fields):
            return Prompt(read_message_list(fields[chat_field], chat_field), chat_field)
        if fields.get("prompt") is not None:
            messages = messages_in(fields["prompt"], "prompt")
            return Prompt(check_text(text_of(fields, "prompt")) if messages is None else messages, "prompt")
        if fields.get("instruction") is not None:
            return self._read_alpaca_prompt(fields)
        if fields.get("query") is not None and any(name in fields for name in ("response", "history")):  # ms-swift's.
            return Prompt(_after_history(fields, text_of(fields, "query")), "query", ("history",))
        return _prompt_of_log(fields)

    def read_chat(self, messages: Messages, fields: Fields, name: str) -> Conversation:
        """Reads messages as a chat, with the system prompt and the tools that the row has beside them."""
        has_instructions = fields.get("instructions") and _is_log(fields) and not self.prompt_template
        if has_instructions and not any(map(fields.get, SYSTEM_FIELDS)):
            fields = copy.copy(fields)
            fields["system"] = fields["instructions"]
        return read_conversation(messages, fields, name, self._config.ignore_fields)

    def read_answered(self, prompt: Prompt, answer: Messages, fields: Fields, name: str) -> Conversation:
        """Reads a prompt and its answer as one chat, in which the prompt's unmarked replies are only context."""
        context, answer = split_at_answer(as_messages(prompt.value, "user"), answer, prompt.field, name)
        chat = self.read_chat(context + answer, fields, name)
        replies = reply_indices(chat.turns)
        in_answer = 1
        if len(replies) > 1 and (len(answer) > 1 or role_of(answer[0]) != "assistant"):
            in_answer = len(reply_indices(self.read_chat(answer, {}, name).turns))  # Several items may make one reply.
        for index in replies[:-in_answer]:
            if chat.turns[index].is_marked and not self._config.keeps_groups_whole:
                note_correction("a reply that is marked in the `prompt` is trained")
            else:
                chat.turns[index].weight = 0
        return chat

    def _read_content(self, fields: Fields) -> tuple[Content, tuple[str, ...]]:
        """Returns what a row says, and the fields that only its layout reads."""
        has_template = self.prompt_template or self.response_template
        if not has_template and not chat_field_of(fields):
            if fields.get("turns") is not None and "prompt" not in fields:
                return self._read_token_turns(fields["turns"]), ()
            if _is_tokenised(fields):
                if not has_mask(fields) and _are_labels_the_response(fields):
                    return self._read_token_turns([fields]), ()
                return self._read_labelled_tokens(fields), ()
        prompt = self.read_prompt(fields)
        if prompt is None:
            for name in ("prompt", "instruction"):
                if name in fields:
                    text_of(fields, name)  # It is null, which this reports.
            raise _unknown_schema(fields)
        if prompt.field in CHAT_FIELDS and not self.response_template:
            return self._read_history(prompt, fields), ()
        name = _response_field_of(fields, prompt.field) if not self.response_template else "response_template"
        answer = self._read_answer(fields, name, prompt)
        if isinstance(prompt.value, str) and isinstance(answer, str):
            return PromptResponse(prompt.value, answer), ()
        answer = as_messages(answer, "assistant")
        if "history" in prompt.also_read:  # These replies are trained as `target_responses` says, as in LLaMA-Factory.
            history, answer = split_at_answer(as_messages(prompt.value, "user"), answer, prompt.field, name)
            return self.read_chat(history + answer, fields, prompt.field), prompt.also_read
        chat = self.read_answered(prompt, answer, fields, name)
        self._mark_answer(chat)
        return chat, prompt.also_read

    def _read_answer(self, fields: Fields, name: str, prompt: Prompt) -> str | Messages:
        if self.response_template:
            return check_text(self.response_template.fill(fields))
        if name not in fields and prompt.field == "instruction":
            raise _unknown_schema(fields)
        value = fields.get(name)
        is_chat = isinstance(prompt.value, list) and prompt.field != "instruction"
        if is_chat or _is_answer_of_messages(value, name):
            messages = messages_in(value, name)
            if messages is not None:
                return messages
        return check_text(text_of(fields, name))

    def _mark_answer(self, chat: Conversation) -> None:
        """Has every reply of an answer trained, whatever `target_responses` says of a chat's earlier replies."""
        trained = [turn for turn in chat.turns if turn.is_reply and turn.weight]
        if len(trained) > 1 and self._config.target_responses == "last":
            note_correction("every reply of a `completion` is trained")
            for turn in trained:
                turn.is_marked = True

    def _read_history(self, prompt: Prompt, fields: Fields) -> Conversation:
        """Reads a chat, whose last reply may stand in a field of its own."""
        history = list(prompt.value)
        has_last_reply = bool(history) and role_of(history[-1]) == "assistant"
        names = ["response", "completion"] if has_last_reply else ["response", "completion", "output"]
        # A table has an empty cell where a whole chat needs no response.
        given = [name for name in names if fields.get(name) is not None and (fields[name] or not has_last_reply)]
        if not given:
            awaits_reply = bool(history) and role_of(history[-1]) == "user"
            if awaits_reply and is_given(fields.get("answer")) and not self.rules.is_settled(fields, "answer"):
                raise unread_field("answer", 'is not read as the last reply. Set `response_template: "{answer}"`.')
            return self.read_chat(history, fields, prompt.field)
        name = given[0] if given == ["output"] else _response_field_of(fields, prompt.field)
        answer = as_messages(self._read_answer(fields, name, prompt), "assistant")
        if has_last_reply and _repeats_reply(answer, history[-1]):
            return self.read_chat(history, fields, prompt.field)
        history = with_request(history, fields.get("prompt") or fields.get("query"))
        if history and role_of(history[-1]) == "assistant" and not opens_with_request(answer):
            raise unread_field(name, f"differs from the reply that ends `{prompt.field}`. Keep one of the two.")
        note_correction(f"a `{name}` beside messages is their last reply")
        history, answer = split_at_answer(history, answer, prompt.field, name)
        return self.read_chat(history + answer, fields, prompt.field)

    def _read_alpaca_prompt(self, fields: Fields) -> Prompt:
        """Reads `instruction` and `input`, as a chat wherever there is a template or the row needs one."""
        request = text_of(fields, "instruction")
        if fields.get("input") not in (None, ""):
            request += "\n\n" + text_of(fields, "input")
        if self._has_chat_template or fields.get("history") or any(map(fields.get, SYSTEM_FIELDS)):
            return Prompt(_after_history(fields, request), "instruction", ("history",))
        return Prompt(check_text(f"### Instruction:\n{request}\n\n### Response:\n"), "instruction")

    def token_ids(self, fields: Fields, name: str, ignored: int | None = None) -> np.ndarray:
        """Returns a field as ids of the tokenizer. `ignored` is one more value that may stand among them."""
        return self._tokenizer.checked_ids(fields.get(name), name, self._config.token_encoding_type, ignored=ignored)

    def _read_token_turns(self, turns: object) -> TokenTurns:
        if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
            raise BadRow("The field `turns` must be a list of objects with `input_ids` and `labels`.")
        return TokenTurns(
            [(self.token_ids(turn, "input_ids").tolist(), self.token_ids(turn, "labels").tolist()) for turn in turns]
        )

    def _read_labelled_tokens(self, fields: Fields) -> LabelledTokens:
        tokens = self.token_ids(fields, "input_ids")
        if fields.get("labels") is None and not has_mask(fields):
            raise BadRow("The row has `input_ids` but no `labels`. Add them, or train all tokens with `padless_text`.")
        labels = tokens if fields.get("labels") is None else self.token_ids(fields, "labels", IGNORED)
        if not _are_labels_of(labels, tokens):
            raise BadRow("The field `labels` must be `input_ids`, unshifted, with -100 where a token is not trained.")
        is_trained = labels != IGNORED
        for name in _MASK_FIELDS:
            if fields.get(name) is not None:
                is_trained &= _read_mask(fields, name, len(tokens))
        if fields.get("attention_mask") is not None:
            is_real = _read_mask(fields, "attention_mask", len(tokens))
            tokens, is_trained = tokens[is_real], is_trained[is_real]
        return LabelledTokens(tokens.tolist(), is_trained)


def chat_field_of(fields: Fields) -> str | None:
    """Returns the name of the field that holds a row's messages, if it has one."""
    for name in CHAT_FIELDS:
        if fields.get(name) not in (None, ""):
            return name
    return None


def is_token_ids(value: object) -> bool:
    """Whether a prompt or an answer is given as token ids."""
    if isinstance(value, list):
        return bool(value) and type(value[0]) is int
    return isinstance(value, bytes | np.ndarray)


def has_mask(fields: Fields) -> bool:
    """Whether a row has a field that masks its tokens for the loss."""
    return any(fields.get(name) is not None for name in _MASK_FIELDS)


def describe_fields(fields: Fields) -> str:
    """Lists a row's first fields, for an error that says which it lacks."""
    return ", ".join(f"`{name}`" for name in list(fields)[:_FIELDS_SHOWN]) or "no fields"


def _unknown_schema(fields: Fields) -> UnknownSchema:
    return UnknownSchema(
        f"The row has {describe_fields(fields)}, but no `prompt` and `response`, `messages`, `conversations`, "
        "`contents`, `instruction` and `output`, or `input_ids`. "
        "Name its fields in `prompt_template` and `response_template`."
    )


def _after_history(fields: Fields, request: str) -> Messages:
    """Returns the pairs in a row's `history` as messages, and then this request."""
    return alpaca_messages({"history": fields.get("history"), "output": ""}, request)[:-1]


def _is_log(fields: Fields) -> bool:
    """Whether a row is a request to OpenAI's Responses API, with its `instructions` and `input`."""
    has_other_prompt = chat_field_of(fields) or fields.get("prompt") is not None or fields.get("instruction")
    return fields.get("input") is not None and not has_other_prompt


def _prompt_of_log(fields: Fields) -> Prompt | None:
    """Returns the `input` of such a request. Two plain texts, with no `instructions`, could be any layout."""
    if not _is_log(fields):
        return None
    messages = messages_in(fields["input"], "input")
    if messages and any(map(role_of, messages)):
        return Prompt(messages, "input")
    if fields.get("instructions") or messages_in(fields.get("output"), "output"):
        return Prompt(as_messages(text_of(fields, "input"), "user"), "input")
    return None


def _fields_in_chat(fields: Fields, chat: Conversation) -> list[str]:
    """Returns the fields beside a chat's messages whose content the chat has."""
    names = ["chat_template_kwargs"]
    for spellings in (SYSTEM_FIELDS, TOOL_FIELDS):  # Of several spellings, only the first is read.
        given = [name for name in spellings if fields.get(name)]
        names += [name for name in given if fields[name] == fields[given[0]]]
    for name in REASONING_FIELDS:
        thought = fields.get(name)
        if isinstance(thought, str) and any(thought.strip() == turn.reasoning.strip() for turn in chat.turns):
            names.append(name)
    return names


def _is_answer_of_messages(value: object, name: str) -> bool:
    """Whether the response to a plain text is messages. As JSON text, a whole chat may be just what is to be learnt."""
    if isinstance(value, str):
        beginning = value[:40]
        return "assistant" in beginning and '"role"' in beginning
    messages = messages_in(value, name)
    return bool(messages and role_of(messages[0]))


def _repeats_reply(answer: Messages, reply: object) -> bool:
    """Whether an answer ends as this reply does. Either may have reasoning in front."""
    first, second = (text_in(message).rpartition("</think>")[2].strip() for message in (answer[-1], reply))
    return first == second


def _response_field_of(fields: Fields, prompt_field: str) -> str:
    if prompt_field in ("instruction", "input"):
        return "output"
    if fields.get("response") is None:
        return "completion" if "completion" in fields else "response"
    if fields.get("completion") is not None and fields["response"] != fields["completion"]:
        raise BadRow("The row has both `response` and `completion`. Choose one with `response_template`.")
    return "response"


def _is_tokenised(fields: Fields) -> bool:
    """Whether a row is read from `input_ids`. Beside a `prompt`, those count only with labels or a mask."""
    if fields.get("input_ids") is None:
        return False
    return "labels" in fields or has_mask(fields) or "prompt" not in fields


def _read_mask(fields: Fields, name: str, length: int) -> np.ndarray:
    flags = fields[name]
    if not isinstance(flags, list | np.ndarray) or len(flags) != length or any(flag not in (0, 1) for flag in flags):
        raise BadRow(f"The field `{name}` must be as long as `input_ids`, and hold only 0 and 1.")
    return np.asarray(flags) != 0


def _are_labels_of(labels: np.ndarray, tokens: np.ndarray) -> bool:
    return len(labels) == len(tokens) and bool(np.all((labels == tokens) | (labels == IGNORED)))


def _are_labels_the_response(fields: Fields) -> bool:
    """Whether `input_ids` is a prompt and `labels` its response, as old MDS shards keep them, in bytes or arrays."""
    tokens, labels = fields["input_ids"], fields.get("labels")
    if isinstance(tokens, np.ndarray) and isinstance(labels, np.ndarray):
        return not _are_labels_of(labels, tokens)
    return isinstance(tokens, bytes)
