"""Reads a row's fields, by name or through a template that can reach nothing else."""

import json
import re
import string

from padless.util.errors import BadRow, PadlessError, suggest
from padless.util.json_value import JsonValue

_BRACES_HINT = "Write a field as {name}, and a brace that is only text as {{ or }}."


def field_of(fields: dict[str, JsonValue], name: str) -> JsonValue:
    """Return the field of this name, or what a path such as `meta.title` or `answers[0]` leads to in the row."""
    if name in fields:
        return fields[name]
    value: JsonValue = fields
    parts = re.findall(r"[^.\[\]]+", name) or [name]
    for part in parts:
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            suggestion = suggest(name, map(str, fields)) if fields else ""
            raise BadRow(f"The row has no field `{name}`. {suggestion}")
    return value


def text_of(fields: dict[str, JsonValue], name: str) -> str:
    """Return a field that must be a string."""
    value = field_of(fields, name)
    if not isinstance(value, str):
        raise BadRow(f"The field `{name}` is {_describe_type(value)}, and must be text. Write it as a string.")
    return value


def _describe_type(value: object) -> str:
    if value is None:
        return "null"
    if isinstance(value, float):  # The JSON reader gives a subclass, whose name means nothing to users.
        return "of type float"
    return f"of type {type(value).__name__.lower()}"


def as_written(value: object, name: str) -> str:
    """Return the value of the field `name` as text, in the form that it has in a JSON file."""
    is_nan = value != value
    if value is None or is_nan:
        raise BadRow(f"The field `{name}` is null. Give it a value, or an empty string.")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


class Template:
    """A text in which `{name}` stands for a field of a row. Unlike `str.format`, it cannot reach attributes.

    Args:
        text: The template.
        key: The config key that holds it, which errors name.

    Attributes:
        fields: The names of the fields that it uses.
    """

    def __init__(self, text: str, key: str) -> None:
        try:
            parsed = list(string.Formatter().parse(text))
        except ValueError as error:
            raise PadlessError(f"`{key}` is malformed: {error}. {_BRACES_HINT}") from None
        self._parts: list[tuple[str, str | None]] = []  # Each is literal text, and the field that follows it.
        for literal, name, specification, conversion in parsed:
            if name == "" or specification or conversion:
                raise PadlessError(f"`{key}` has braces that hold more, or less, than a field's name. {_BRACES_HINT}")
            self._parts.append((literal, name))
        self.fields = [name for _, name in self._parts if name]

    def fill(self, fields: dict[str, JsonValue]) -> str:
        """Return the text with a row's fields put in."""
        pieces = []
        for literal, name in self._parts:
            pieces.append(literal)
            if name:
                pieces.append(as_written(field_of(fields, name), name))
        return "".join(pieces)
