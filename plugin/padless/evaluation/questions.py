"""Rows to prompts and references, by the readers and templates of training."""

import copy
from collections import Counter
from typing import Any, NamedTuple

from padless.config.evaluation import SetConfig
from padless.data.examples.chats.reading import CHAT_FIELDS
from padless.data.examples.chats.turns import Conversation
from padless.data.examples.chats.writer import MarkedText
from padless.data.examples.encoded import RowLog
from padless.data.examples.finetuning import Draft, FinetuningEncoder, shorten_field
from padless.data.examples.schemas import Pair
from padless.data.examples.tokenizer import Tokenizer, check_text
from padless.data.sources.locate import locate
from padless.data.sources.rows import Fields
from padless.data.sources.streams import StreamRows
from padless.util.errors import BadRow, PadlessError, warn_once
from padless.util.templates import as_written, field_of

_CONTENT_FIELDS = (*CHAT_FIELDS, "prompt", "response", "completion")


class Question(NamedTuple):
    prompt: str
    prompt_tokens: list[int]
    response_tokens: list[int]  # For `loss`: the first reference as training would have it.
    references: list[str]
    is_truncated: bool = False
    file: str = ""
    row: int = 0
    metadata: Fields | None = None


class QuestionReader:
    def __init__(self, config: SetConfig, tokenizer: Tokenizer, max_new_tokens: int | None) -> None:
        """Without `max_new_tokens`, room is left for the response itself."""
        self._config, self._tokenizer, self._max_new_tokens = config, tokenizer, max_new_tokens
        self._encoder = FinetuningEncoder(config.model_copy(update={"target_prompts": "none"}), tokenizer)
        if max_new_tokens and config.decoder_only_format and config.max_seq_len - max_new_tokens < 2:
            raise PadlessError(
                f"`max_new_tokens: {max_new_tokens}` leaves no room for a prompt in `max_seq_len` of "
                f"{config.max_seq_len}. Lower the first, or raise the second."
            )

    def read(self) -> list[Question]:
        config, row_log, questions = self._config, RowLog(), []
        inputs = (
            StreamRows(config.stream_keys().values(), config.cache).inputs
            if config.is_streamed
            else locate(config.location)
        )
        for file, source in enumerate(inputs):
            for row, fields in (row for block in source.blocks() for row in block.rows()):
                try:
                    if isinstance(fields, BadRow):
                        raise fields
                    if (selected := self._encoder.selected(copy.deepcopy(fields), row_log)) is None:
                        continue
                    question = self._fitted(selected)
                    questions.append(question._replace(file=source.name, row=row, metadata=self._metadata(fields)))
                except BadRow as fault:
                    self._encoder.refuse(fault, row, file, source.name, row_log)
        if row_log.notes:
            first = row_log.notes[0]
            warn_once(
                f"The set `{config.name}` skips {len(row_log.notes)} bad rows. Row {first['row']}: {first['reason']}"
            )
        if not questions:
            raise PadlessError(f"There are no rows to evaluate in {inputs[0].name}.")
        return questions

    def _metadata(self, fields: Fields) -> Fields:
        config, key_for = self._config, getattr(fields, "key_for", str)
        if config.group_by:
            field_of(fields, config.group_by)
        used = [config.reference_field] if config.reference_field else []
        if not config.prompt_template:
            used += _CONTENT_FIELDS[: len(CHAT_FIELDS) + 1 if config.reference_field else None]
        left_out = {key_for(name) for name in used if name != config.group_by}
        return type(fields)({name: value for name, value in fields.items() if name not in left_out})

    def _fitted(self, fields: Fields) -> Question:
        config, whole = self._config, self._question(fields)
        kept_free = self._max_new_tokens or min(len(whole.response_tokens), config.max_seq_len // 2)
        room = config.max_seq_len - (kept_free if config.decoder_only_format else 0)
        if self._max_new_tokens is None and len(whole.prompt_tokens) + len(whole.response_tokens) <= config.max_seq_len:
            return whole
        if len(whole.prompt_tokens) <= room:
            return whole
        question = whole
        if config.truncate_field:
            shorter = shorten_field(
                fields, config.truncate_field, lambda f: len(self._question(f).prompt_tokens) <= room
            )
            question = self._question(shorter)._replace(references=whole.references)
        if len(tokens := question.prompt_tokens) > room:
            if config.overlong == "error":
                raise BadRow(f"The prompt has {len(tokens)} tokens, and there is room for {room}. Raise `max_seq_len`.")
            # Training would drop the row, but every row gets a score. The end of a prompt is what asks for the answer.
            head = tokens[: tokens[0] == self._tokenizer.bos]
            tail = tokens[len(tokens) - room + len(head) :]
            text = self._tokenizer.original.decode(tail, clean_up_tokenization_spaces=False)
            question = question._replace(prompt=text, prompt_tokens=head + tail)
        return question._replace(is_truncated=True)

    def _question(self, fields: Fields) -> Question:
        name = self._config.reference_field
        references = _references(field_of(fields, name), name) if name else None
        content = self._encoder.schemas.read(fields) if references is None else self._with_reference(fields, references)
        if isinstance(content, Pair):
            question = self._from_pair(content)
        elif isinstance(content, Conversation):
            question = self._from_chat(content)
        else:
            raise BadRow("The row holds tokens, and a reference must be the original text. Evaluate on the raw rows.")
        if not question.prompt_tokens:
            raise BadRow("The prompt is empty, so there is nothing to answer. Give it text.")
        return question if references is None else question._replace(references=references)

    def _with_reference(self, fields: Fields, references: list[str]) -> Any:
        schemas, first = self._encoder.schemas, next((each for each in references if each.strip()), "")
        if schemas.prompt or isinstance(fields.get("prompt"), str):
            template = schemas.response
            if template and len(template.fields) == 1:
                first = template.fill({template.fields[0]: first})
            elif template:
                first = template.fill(fields)
            return Pair(schemas.prompt_of(fields), check_text(first))
        reply = {"role": "assistant", "content": first or "?"}
        chat = next((key for key in _CONTENT_FIELDS if isinstance(fields.get(key), list)), None)
        if chat is None:
            return schemas.read(fields if "output" in fields else {**fields, "output": first})
        conversation = schemas.read({**fields, "messages": [*fields[chat], reply]})
        assert isinstance(conversation, Conversation)
        if len(conversation.turns) > 1 and conversation.turns[-2].is_reply:
            del conversation.turns[-2]
        return conversation

    def _from_pair(self, pair: Pair) -> Question:
        prompt = self._tokenizer.encode([pair.prompt])[0]
        return Question(
            pair.prompt,
            prompt,
            self._encoder.tokenise([self._encoder.render(pair)])[0][0].tokens[len(prompt) :],
            [pair.response],
        )

    def _from_chat(self, chat: Conversation) -> Question:
        turns = chat.turns[: max(place for place, turn in enumerate(chat.turns) if turn.is_reply) + 1]
        reply = self._encoder.writer(chat).last_reply(chat._replace(turns=turns))
        text = check_text("".join(reply))
        ((example,),) = self._encoder.tokenise(
            [Draft([MarkedText(text, [(len(reply.context), len(text))], [1.0])], Counter())]
        )
        response, reference = example.tokens[example.targets[0][0] :], turns[-1].text
        if turns[-1].calls:  # A call is text only as the template writes it.
            reference = (reply.text + reply.added_stop).removesuffix(self._tokenizer.original.decode(response[-1:]))
        return Question(reply.context, self._tokenizer.encode([reply.context], special=False)[0], response, [reference])


def _references(value: Any, name: str) -> list[str]:
    if isinstance(value, dict) and "text" in value:  # SQuAD's schema.
        value = value["text"]
    values = [
        each["text"] if isinstance(each, dict) and "text" in each else each
        for each in (value if isinstance(value, list) else [value])
    ]
    if any(isinstance(each, list | dict) for each in values):
        raise BadRow(f"The field `{name}` must hold a text, or a list of texts.")
    return [as_written(each, name) for each in values]
