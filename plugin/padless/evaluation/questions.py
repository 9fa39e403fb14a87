"""Rows to prompts and references, by the readers and templates of training."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from padless.config.dataset import DatasetConfig
from padless.config.evaluation import SetConfig
from padless.data.examples.chats.reading import CHAT_FIELDS
from padless.data.examples.chats.turns import Conversation, Json, reply_indices
from padless.data.examples.chats.writer import MarkedText
from padless.data.examples.encoded import RowLog
from padless.data.examples.escapes import unescape
from padless.data.examples.finetuning import FinetuningEncoder
from padless.data.examples.prompted import shorten_field
from padless.data.examples.schemas import Content, PromptResponse
from padless.data.examples.tokenizer import Tokenizer, check_text
from padless.data.sources.locate import locate
from padless.data.sources.rows import Fields, Input
from padless.data.sources.streams import StreamRows
from padless.util.errors import BadRow, PadlessError, warn_once
from padless.util.templates import as_written, field_of

_PROMPT_FIELDS = (*CHAT_FIELDS, "prompt")
_CONTENT_FIELDS = (*_PROMPT_FIELDS, "response", "completion")


class Question(NamedTuple):
    """One row of an evaluation set: a prompt for the model, and the answers that count as right."""

    prompt: str
    prompt_tokens: list[int]
    response_tokens: list[int]  # For `loss`: the first reference as training would have it.
    references: list[str]
    is_truncated: bool = False
    file: str = ""
    row: int = 0
    metadata: Fields | None = None  # The row's other fields.


def inputs_of(config: DatasetConfig) -> Sequence[Input]:
    """Returns the files of a set, or of any source."""
    if config.is_streamed:
        return StreamRows(config.stream_keys().values(), config.cache).inputs
    return locate(config.location)


class QuestionReader:
    """Reads the questions of one evaluation set.

    A prompt is shortened to leave room for `max_new_tokens`, or without that for the response itself.
    """

    def __init__(self, config: SetConfig, tokenizer: Tokenizer, max_new_tokens: int | None) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._max_new_tokens = max_new_tokens
        self._encoder = FinetuningEncoder(config.model_copy(update={"target_prompts": "none"}), tokenizer)
        if max_new_tokens and config.decoder_only_format and config.max_seq_len - max_new_tokens < 2:
            raise PadlessError(
                f"`max_new_tokens: {max_new_tokens}` leaves no room for a prompt in `max_seq_len` of "
                f"{config.max_seq_len}. Lower the first, or raise the second."
            )

    def read(self) -> list[Question]:
        """Returns a question for each row, in the files' order. Raises `PadlessError` if there is none."""
        config, row_log = self._config, RowLog()
        inputs = inputs_of(config)
        questions = []
        for file, source in enumerate(inputs):
            questions += self._read_input(source, file, row_log)
        if row_log.notes:
            first = row_log.notes[0]
            warn_once(
                f"The set `{config.name}` skips {len(row_log.notes)} bad rows. Row {first['row']}: {first['reason']}"
            )
        if not questions:
            raise PadlessError(f"There are no rows to evaluate in {inputs[0].name}.")
        return questions

    def _read_input(self, source: Input, file: int, row_log: RowLog) -> list[Question]:
        questions = []
        for block in source.blocks():
            for row, fields in block.rows():
                try:
                    question = self._read_row(fields, row_log)
                except BadRow as fault:
                    self._encoder.refuse(fault, row, file, source.name, row_log)
                    continue
                if question is not None:
                    questions.append(question._replace(file=source.name, row=row))
        return questions

    def _read_row(self, fields: Fields | BadRow, row_log: RowLog) -> Question | None:
        if isinstance(fields, BadRow):
            raise fields
        selected = self._encoder.selected(copy.deepcopy(fields), row_log)  # Preprocessing may change its row.
        if selected is None or self._encoder.row_weight(selected) == 0:
            return None
        return self._fitted_question(selected)._replace(metadata=self._metadata(fields))

    def _metadata(self, fields: Fields) -> Fields:
        """Returns the row without the fields that its prompt and references came from."""
        config = self._config
        if config.group_by:
            field_of(fields, config.group_by)  # It must be there.
        used = [config.reference_field] if config.reference_field else []
        if not config.prompt_template:
            used += _PROMPT_FIELDS if config.reference_field else _CONTENT_FIELDS
        key_for = getattr(fields, "key_for", str)  # A table's column may be spelt otherwise than it is asked for.
        left_out = {key_for(name) for name in used if name != config.group_by}
        return type(fields)({name: value for name, value in fields.items() if name not in left_out})

    def _prompt_room(self, question: Question) -> int:
        """Returns how many tokens the prompt may have."""
        limit = self._config.max_seq_len
        if not self._config.decoder_only_format:
            return limit
        return limit - (self._max_new_tokens or min(len(question.response_tokens), limit // 2))

    def _fitted_question(self, fields: Fields) -> Question:
        config = self._config
        whole = self._question(fields)
        room = self._prompt_room(whole)
        if len(whole.prompt_tokens) <= room:
            return whole
        if self._max_new_tokens is None and len(whole.prompt_tokens) + len(whole.response_tokens) <= config.max_seq_len:
            return whole

        def fits(shorter: Fields) -> bool:
            return len(self._question(shorter).prompt_tokens) <= room

        question = whole
        if config.truncate_field:
            question = self._question(shorten_field(fields, config.truncate_field, fits))
        if len(question.prompt_tokens) > room:
            question = self._with_end_of_prompt(question, room)
        return question._replace(references=whole.references, is_truncated=True)

    def _with_end_of_prompt(self, question: Question, room: int) -> Question:
        tokens = question.prompt_tokens
        if self._config.overlong == "error":
            raise BadRow(f"The prompt has {len(tokens)} tokens, and there is room for {room}. Raise `max_seq_len`.")
        # Training would drop the row, but every row gets a score. The end of a prompt is what asks for the answer.
        bos = tokens[:1] if tokens[0] == self._tokenizer.bos else []
        tail = tokens[len(tokens) - room + len(bos) :]
        text = self._tokenizer.original.decode(tail, clean_up_tokenization_spaces=False)
        return question._replace(prompt=text, prompt_tokens=bos + tail)

    def _question(self, fields: Fields) -> Question:
        name = self._config.reference_field
        if not name:
            return self._from_content(self._encoder.schemas.read(fields))
        references = _read_references(field_of(fields, name), name)
        first_reference = next((reference for reference in references if reference.strip()), "")
        content = self._encoder.schemas.read_with_response(fields, first_reference)
        return self._from_content(content)._replace(references=references)

    def _from_content(self, content: Content) -> Question:
        if isinstance(content, PromptResponse):
            question = self._from_prompt_response(content)
        elif isinstance(content, Conversation):
            question = self._from_chat(content)
        else:
            raise BadRow("The row holds tokens, and a reference must be the original text. Evaluate on the raw rows.")
        if not question.prompt_tokens:
            raise BadRow("The prompt is empty, so there is nothing to answer. Give it text.")
        return question

    def _from_prompt_response(self, content: PromptResponse) -> Question:
        builder = self._encoder.builder
        rendered = builder.render(content, Counter())
        assert isinstance(rendered, PromptResponse)
        prompt_tokens = self._tokenizer.without_second_bos(self._tokenizer.encode([rendered.prompt])[0])
        (sequence,) = builder.tokenise([rendered])[0]
        reference = builder.special_tokens.without_eos(content.response)
        return Question(content.prompt, prompt_tokens, sequence.tokens[len(prompt_tokens) :], [reference])

    def _from_chat(self, chat: Conversation) -> Question:
        """Asks for the chat's last reply."""
        builder = self._encoder.builder
        chat = builder.special_tokens.in_chat(chat, Counter())
        turns = chat.turns[: reply_indices(chat.turns)[-1] + 1]
        reply = builder.writer(chat).last_reply(chat._replace(turns=turns))
        text = check_text(reply.with_context)
        marked = MarkedText(text, [(len(reply.context), len(text))], [1.0])
        (sequence,) = builder.tokenise([[marked]])[0]
        response_tokens = sequence.tokens[sequence.targets[0][0] :]
        reference = turns[-1].text
        if turns[-1].calls:  # A call is text only as the template writes it.
            stop = self._tokenizer.original.decode(response_tokens[-1:])
            reference = (reply.text + reply.added_stop).removesuffix(stop)
        prompt_tokens = self._tokenizer.encode([reply.context], special=False)[0]
        return Question(unescape(reply.context), prompt_tokens, response_tokens, [unescape(reference)])


def _read_references(value: Json, name: str) -> list[str]:
    value = _unwrap_text(value)
    references = [_unwrap_text(entry) for entry in value] if isinstance(value, list) else [_unwrap_text(value)]
    if any(isinstance(reference, list | dict) for reference in references):
        raise BadRow(f"The field `{name}` must hold a text, or a list of texts.")
    return [as_written(reference, name) for reference in references]


def _unwrap_text(value: Json) -> Json:
    """Returns what an object holds under `text`, as in SQuAD's schema, or else the value itself."""
    return value["text"] if isinstance(value, dict) and "text" in value else value
