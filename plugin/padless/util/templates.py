"""Reading a row's fields, by name or through a template that can reach nothing else."""

import json
import re
import string
from typing import Any

from padless.util.errors import BadRow, PadlessError, suggest


def field_of(fields: dict[str, Any], name: str) -> Any:
    """The field of this name, or what a path such as `meta.title` or `answers[0]` leads to within the row."""
    if name in fields:
        return fields[name]
    value: Any = fields
    for part in re.findall(r"[^.\[\]]+", name) or [name]:
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part.isdecimal() and int(part) < len(value):
            value = value[int(part)]
        else:
            raise BadRow(f"The row has no field `{name}`. {suggest(name, map(str, fields)) if fields else ''}")
    return value


def text_of(fields: dict[str, Any], name: str) -> str:
    value = field_of(fields, name)
    if not isinstance(value, str):
        found = "null" if value is None else f"of type {type(value).__name__.removeprefix('_Written').lower()}"
        raise BadRow(f"The field `{name}` is {found}, and must be text. Write it as a string.")
    return value


def as_written(value: Any, name: str) -> str:
    if value is None or value != value:
        raise BadRow(f"The field `{name}` is null. Give it a value, or an empty string.")
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, bool | list | dict) else str(value)


class Template:
    def __init__(self, text: str, key: str) -> None:
        braces = "Write a field as {name}, and a brace that is only text as {{ or }}."
        try:
            self._parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise PadlessError(f"`{key}` is malformed: {error}. {braces}") from None
        for _, name, specification, conversion in self._parts:
            if name == "" or specification or conversion:
                raise PadlessError(f"`{key}` has braces that hold more, or less, than a field's name. {braces}")
        self.fields = [name for _, name, _, _ in self._parts if name]

    def fill(self, fields: dict[str, Any]) -> str:
        return "".join(
            text + as_written(field_of(fields, name), name) if name else text for text, name, _, _ in self._parts
        )
