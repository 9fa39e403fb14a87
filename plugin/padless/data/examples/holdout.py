"""Which rows `holdout` sets aside. Stores and checkpoints depend on this hash, so it never changes."""

import contextlib
import json
import re
from collections.abc import Sequence

import numpy as np
import xxhash

from padless.config.dataset import DatasetConfig, GroupsConfig, TextConfig
from padless.data.sources.rows import Fields
from padless.util.errors import BadRow
from padless.util.templates import Template, field_of

# The fields that give each part of an example in some layout, by the key of the template that replaces them.
_FIELDS_OF_PART = {
    "prompt_template": (
        *("prompt", "messages", "conversations", "contents", "instruction", "input", "history", "tools", "toolConfig"),
        *("system", "system_prompt", "system_message", "systemInstruction", "system_instruction", "instructions"),
        *("query", "turns", "input_ids"),
    ),
    "response_template": ("response", "completion", "output", "labels"),
    "chosen_template": ("chosen", "preferred_output", "chosen_response"),
    "rejected_template": ("rejected", "non_preferred_output", "rejected_response", "rejected_messages"),
}
_MESSAGE_METADATA = re.compile(r"(\w+_)?(id|uuid|time|timestamp|date|at)|meta(data)?")


def fields_hashed(config: DatasetConfig) -> list[str]:
    """Return the names of the fields that make an example, after any preprocessing."""
    if isinstance(config, TextConfig):
        return [config.text_field, "tokens", "input_ids"]
    names = {"completions"} if isinstance(config, GroupsConfig) else set()
    for key, usual_names in _FIELDS_OF_PART.items():
        template = getattr(config, key, None)
        names.update(Template(template, key).fields if template else usual_names)
    return sorted(names)


def content_of(fields: Fields, names: Sequence[str]) -> Fields:
    """Return those of these fields that a row has, without the ids and times of its messages."""
    key_for = getattr(fields, "key_for", str)  # A table's column may be spelt otherwise than it is asked for.
    content = {}
    for name in names:
        if name in fields:
            content[key_for(name)] = _without_message_metadata(fields[name])
        elif "." in name or "[" in name:
            with contextlib.suppress(BadRow):
                content[name] = field_of(fields, name)
    return content if any(value is not None for value in content.values()) else fields


def is_held_out(fields: Fields, share: float) -> bool:
    """Tell whether a row with these fields is among the `share` of rows that are set aside.

    Their values alone decide, so that the row's position, its file and the order of its fields do not matter.
    """
    present = {str(name): value for name, value in fields.items() if value is not None}
    text = json.dumps(present, sort_keys=True, default=_as_json)
    return xxhash.xxh3_64_intdigest(text.encode()) < share * 2**64


def _without_message_metadata(value: object) -> object:
    if not (isinstance(value, list) and value and all(isinstance(message, dict) for message in value)):
        return value
    return [
        {
            key: part
            for key, part in message.items()
            if key == "tool_call_id" or not _MESSAGE_METADATA.fullmatch(str(key))
        }
        for message in value
    ]


def _as_json(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.hex() if isinstance(value, bytes) else str(value)
