"""Telling which kind of fine-tuning row this is, from its fields."""

from typing import Any, NamedTuple

import numpy as np

from padless.config.dataset import FinetuningConfig
from padless.examples.conversations import Conversation, alpaca_turns, read_conversation
from padless.examples.tokenizer import Tokenizer, check_text
from padless.sources.rows import Fields
from padless.util.errors import BadRow
from padless.util.labels import IGNORED
from padless.util.templates import Template, text_of


class Pair(NamedTuple):
    prompt: str
    response: str


class Turns(NamedTuple):
    """Prompts and responses that are already tokens, as Foundry's converter writes them."""

    turns: list[tuple[list[int], list[int]]]


class Labelled(NamedTuple):
    tokens: list[int]
    mask: np.ndarray


Content = Pair | Conversation | Turns | Labelled


class SchemaReader:
    def __init__(self, config: FinetuningConfig, tokenizer: Tokenizer, *, has_chat_template: bool) -> None:
        self._config, self._tokenizer, self._has_chat_template = config, tokenizer, has_chat_template
        self.prompt = Template(config.prompt_template, "prompt_template") if config.prompt_template else None
        self.response = Template(config.response_template, "response_template") if config.response_template else None

    def read(self, fields: Fields) -> Content:
        if self.prompt or self.response:
            return self._pair(fields)
        for name in ("messages", "conversations"):
            if fields.get(name) not in (None, ""):
                return read_conversation(fields[name], fields, name)
        if fields.get("turns") is not None and "prompt" not in fields:
            return self._turns(fields["turns"])
        if fields.get("input_ids") is not None and ("labels" in fields or "prompt" not in fields):
            return self._turns([fields]) if _labels_are_response(fields) else self._labelled(fields)
        if isinstance(fields.get("prompt"), list) and isinstance(fields.get("completion"), list):
            context = [{**turn, "weight": 0} if isinstance(turn, dict) else turn for turn in fields["prompt"]]
            return read_conversation(context + fields["completion"], fields, "prompt")
        if "instruction" in fields and "output" in fields and fields.get("prompt") is None:
            return self._alpaca(fields)
        if "prompt" in fields:
            return self._pair(fields)
        raise BadRow(
            f"The row has {', '.join(f'`{name}`' for name in list(fields)[:12]) or 'no fields'}, but no `prompt` and "
            "`response`, `messages`, `conversations`, `instruction` and `output`, or `input_ids`. Name its fields in "
            "`prompt_template` and `response_template`."
        )

    def prompt_of(self, fields: Fields) -> str:
        return check_text(self.prompt.fill(fields) if self.prompt else text_of(fields, "prompt"))

    def _pair(self, fields: Fields) -> Pair:
        prompt = self.prompt_of(fields)
        if self.response:
            return Pair(prompt, check_text(self.response.fill(fields)))
        names = [name for name in ("response", "completion") if fields.get(name) is not None]
        if len(names) > 1 and fields["response"] != fields["completion"]:
            raise BadRow("The row has both `response` and `completion`. Choose one with `response_template`.")
        name = names[0] if names else "completion" if "completion" in fields else "response"
        return Pair(prompt, check_text(text_of(fields, name)))

    def _alpaca(self, fields: Fields) -> Pair | Conversation:
        request = text_of(fields, "instruction")
        if fields.get("input") not in (None, ""):
            request += "\n\n" + text_of(fields, "input")
        if self._has_chat_template or fields.get("history") or fields.get("system"):
            return read_conversation(alpaca_turns(fields, request), fields, "instruction")
        return Pair(
            check_text(f"### Instruction:\n{request}\n\n### Response:\n"), check_text(text_of(fields, "output"))
        )

    def _ids(self, fields: Fields, name: str, ignored: int | None = None) -> np.ndarray:
        return self._tokenizer.checked_ids(fields.get(name), name, self._config.token_encoding_type, ignored=ignored)

    def _turns(self, turns: Any) -> Turns:
        if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
            raise BadRow("The field `turns` must be a list of objects with `input_ids` and `labels`.")
        return Turns([(self._ids(turn, "input_ids").tolist(), self._ids(turn, "labels").tolist()) for turn in turns])

    def _labelled(self, fields: Fields) -> Labelled:
        tokens = self._ids(fields, "input_ids")
        if fields.get("labels") is None:
            raise BadRow("The row has `input_ids` but no `labels`. Add them, or train all tokens with `padless_text`.")
        labels = self._ids(fields, "labels", IGNORED)
        if len(labels) != len(tokens) or np.any((labels != IGNORED) & (labels != tokens)):
            raise BadRow("The field `labels` must be `input_ids`, unshifted, with -100 where a token is not trained.")
        if fields.get("attention_mask") is not None:
            is_real = np.asarray(fields["attention_mask"]) != 0
            if is_real.shape != tokens.shape:
                raise BadRow("The field `attention_mask` must be as long as `input_ids`.")
            tokens, labels = tokens[is_real], labels[is_real]
        return Labelled(tokens.tolist(), labels != IGNORED)


def _labels_are_response(fields: Fields) -> bool:
    """Old MDS shards keep a prompt in `input_ids` and its response in `labels`, as bytes or arrays."""
    ids, labels = fields["input_ids"], fields.get("labels")
    if isinstance(ids, np.ndarray) and isinstance(labels, np.ndarray):
        return not (len(ids) == len(labels) and np.all((labels == ids) | (labels == IGNORED)))
    return isinstance(ids, bytes)
