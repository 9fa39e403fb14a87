"""Tokenizers for TRL's chat templates, and what padless trains under them."""

import datetime
import functools
import importlib.metadata
import itertools
import re
from unittest import mock

import tokenizers
from transformers import PreTrainedTokenizerFast

from padless.config.dataset import FinetuningConfig
from padless.data.examples.finetuning import FinetuningEncoder
from padless.data.examples.tokenizer import Tokenizer

TEMPLATES = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
MARKER = r"<[|｜][^<>\s'\"{}]+>|<[\w/]+\|>|</?think>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]"
FORECAST = {
    "name": "forecast",
    "description": "The weather tomorrow",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Name"}},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": FORECAST}]


@functools.cache
def tokenizer_for(template):
    """A token for each byte, and the template's markers. `template` is the name of one of TRL's, or a template."""
    text = template if "{" in template else (TEMPLATES / f"{template}.jinja").read_text()
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({each: at for at, each in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    special = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "additional_special_tokens": sorted(set(re.findall(MARKER, text))),
    }
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=text, **special)


def rendered_by_transformers(template, messages, **keys):
    """The text of a chat on the default `chat_date`, by transformers alone."""
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.datetime(2024, 7, 26)
        return tokenizer_for(template).apply_chat_template(messages, tokenize=False, date_string="26 Jul 2024", **keys)


def encoder_for(template, **keys):
    config = FinetuningConfig.parse({"path": "a", "max_seq_len": 99999, "target_responses": "all", **keys}, "dataset")
    return FinetuningEncoder(config, Tokenizer(tokenizer_for(template)))


def read(template, row, **keys):
    """Each sequence's text with the text of its runs of trained tokens; and the ledger."""
    return read_with(encoder_for(template, **keys), row)


def read_with(encoder, row):
    encoded, decode = encoder.encode([(1, row)], 0, "a.jsonl"), encoder.tokenizer.original.decode
    found = []
    for path in (path for each in encoded.sequences() for path in each.sequences()):
        runs = itertools.groupby(zip(path.tokens.tolist(), path.mask, strict=True), lambda pair: pair[1])
        found.append((decode(path.tokens), [decode([token for token, _ in run]) for trained, run in runs if trained]))
    return found, encoded.row_log.counts


def trained(template, row, **keys):
    return [run for _, runs in read(template, row, **keys)[0] for run in runs]


def user(text):
    return {"role": "user", "content": text}


def reply(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def call(*cities, text=None, **keys):
    calls = [
        {"id": f"call{city:_>5}", "type": "function", "function": {"name": "forecast", "arguments": {"city": city}}}
        for city in cities
    ]
    return reply(text, tool_calls=calls, **keys)


def result(city, text):
    return {"role": "tool", "tool_call_id": f"call{city:_>5}", "name": "forecast", "content": text}
