"""Telling which kind of fine-tuning row this is, from its fields."""

import re
from typing import NamedTuple

import numpy as np

from padless.config.dataset import FinetuningConfig
from padless.data.examples.chats.reading import CHAT_FIELDS, SYSTEM_FIELDS, alpaca_messages, read_conversation
from padless.data.examples.chats.turns import Conversation
from padless.data.examples.tokenizer import Tokenizer, check_text
from padless.data.sources.rows import Fields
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

_MASK_FIELDS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
_FIELDS_READ_IN_CHATS = (*SYSTEM_FIELDS, "tools", "chat_template_kwargs")
# Names that sound as if the field changed what is trained.
_TRAINING_FIELD = re.compile(
    r"label|(\w*_)?weight|(?!attention_)\w*masks?|system\w*|"
    r"tools|chat_template_kwargs|reasoning(_content)?|(enable_)?thinking"
)
_FIELDS_SHOWN = 12


class SchemaReader:
    """Reads a fine-tuning row in any schema that padless knows, or through the user's templates."""

    def __init__(self, config: FinetuningConfig, tokenizer: Tokenizer, *, has_chat_template: bool) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._has_chat_template = has_chat_template
        prompt, response = config.prompt_template, config.response_template
        self.prompt_template = Template(prompt, "prompt_template") if prompt else None
        self.response_template = Template(response, "response_template") if response else None

    def read(self, fields: Fields) -> Content:
        """Returns what a row says, by the first schema whose fields it has. Raises `BadRow` if it is malformed."""
        if self.prompt_template or self.response_template:
            return self._read_prompt_response(fields)
        if chat_field := chat_field_of(fields):
            return read_conversation(fields[chat_field], fields, chat_field)
        if fields.get("turns") is not None and "prompt" not in fields:
            return self._read_token_turns(fields["turns"])
        if _is_tokenised(fields):
            if not has_mask(fields) and _are_labels_the_response(fields):
                return self._read_token_turns([fields])
            return self._read_labelled_tokens(fields)
        if isinstance(fields.get("prompt"), list) and isinstance(fields.get("completion"), list):
            context = [{**turn, "weight": 0} if isinstance(turn, dict) else turn for turn in fields["prompt"]]
            return read_conversation(context + fields["completion"], fields, "prompt")
        if "instruction" in fields and "output" in fields and fields.get("prompt") is None:
            return self.read_alpaca(fields)
        if "prompt" in fields:
            return self._read_prompt_response(fields)
        raise UnknownSchema(
            f"The row has {describe_fields(fields)}, but no `prompt` and `response`, `messages`, `conversations`, "
            "`contents`, `instruction` and `output`, or `input_ids`. "
            "Name its fields in `prompt_template` and `response_template`."
        )

    def unread_fields(self, fields: Fields, content: Content) -> list[str]:
        """Returns the fields that look as if they were meant to change what is trained, and do not."""
        if self.prompt_template or self.response_template:  # The user has named the fields that matter.
            return []
        return [
            name for name, value in fields.items() if _is_about_training(name, value) and not self._reads(name, content)
        ]

    def _reads(self, name: str, content: Content) -> bool:
        if name == self._config.weight_field:
            return True
        if name in _FIELDS_READ_IN_CHATS:
            return isinstance(content, Conversation)
        return name in _MASK_FIELDS and isinstance(content, LabelledTokens)

    def prompt_of(self, fields: Fields) -> str:
        """Returns a row's prompt as text: `prompt_template` filled in, or else the field `prompt`."""
        return check_text(self.prompt_template.fill(fields) if self.prompt_template else text_of(fields, "prompt"))

    def read_alpaca(self, fields: Fields) -> PromptResponse | Conversation:
        """Reads `instruction`, `input` and `output`, as a chat wherever there is a template or the row needs one."""
        request = text_of(fields, "instruction")
        if fields.get("input") not in (None, ""):
            request += "\n\n" + text_of(fields, "input")
        if self._has_chat_template or fields.get("history") or any(map(fields.get, SYSTEM_FIELDS)):
            return read_conversation(alpaca_messages(fields, request), fields, "instruction")
        prompt = check_text(f"### Instruction:\n{request}\n\n### Response:\n")
        return PromptResponse(prompt, check_text(text_of(fields, "output")))

    def token_ids(self, fields: Fields, name: str, ignored: int | None = None) -> np.ndarray:
        """Returns a field as ids of the tokenizer. `ignored` is one more value that may stand among them."""
        return self._tokenizer.checked_ids(fields.get(name), name, self._config.token_encoding_type, ignored=ignored)

    def _read_prompt_response(self, fields: Fields) -> PromptResponse:
        prompt = self.prompt_of(fields)
        if self.response_template:
            response = self.response_template.fill(fields)
        else:
            response = text_of(fields, _response_field_of(fields))
        return PromptResponse(prompt, check_text(response))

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


def has_mask(fields: Fields) -> bool:
    """Whether a row has a field that masks its tokens for the loss."""
    return any(fields.get(name) is not None for name in _MASK_FIELDS)


def describe_fields(fields: Fields) -> str:
    """Lists a row's first fields, for an error that says which it lacks."""
    return ", ".join(f"`{name}`" for name in list(fields)[:_FIELDS_SHOWN]) or "no fields"


def _is_about_training(name: str, value: object) -> bool:
    if not _TRAINING_FIELD.fullmatch(str(name)) or value is None:
        return False
    if name == "label":  # As a boolean it says whether the answer is good. Otherwise it is a class.
        return str(value).lower() in ("true", "false")
    return bool(value) if isinstance(value, str | list) else True


def _response_field_of(fields: Fields) -> str:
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
