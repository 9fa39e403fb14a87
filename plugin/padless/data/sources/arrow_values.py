"""Turns the values of Arrow's columns back into the JSON that they were made from.

A column has one schema, so each tool call comes back with null for the arguments of all the others. And a value of the
JSON type, which `datasets` calls `Json`, comes back as text.
"""

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from padless.data.sources.json_rows import parse_json
from padless.util.corrections import note_correction
from padless.util.json_value import JsonValue

Converter = Callable[[JsonValue], JsonValue]

_CHAT_COLUMNS = ("messages", "conversations", "contents", "tools", "toolConfig", "system", "prompt", "completion")
_TOOL_FIELDS = ("tools", "functions", "tool_calls")
# A struct that has all the fields of one of these sets is a message.
_MESSAGE_FIELDS = (
    {"role"},
    {"from", "value"},
    {"type", "call_id"},
    {"type", "content"},
    {"type", "data"},
)
# A template writes these values whole, so a null in them would be trained.
_WRITTEN_FIELDS = ("tools", "functions", "arguments", "args", "input", "parameters", "response", "output", "json")


def column_converters(schema: pa.Schema) -> dict[str, Converter]:
    """Return a converter for each column that holds messages, tools or JSON. The other columns need none."""
    converters = {}
    for column in schema:
        convert = _converter(column, column.name, drops_nulls=column.name in _CHAT_COLUMNS, is_written=False)
        if convert:
            converters[column.name] = convert
    return converters


def _converter(field: pa.Field, column: str, *, drops_nulls: bool, is_written: bool) -> Converter | None:
    """Return what converts the values of a field of this column, or None if they stay as they are."""
    if _is_json(field):
        return partial(_convert_json, column)
    kind = field.type
    drops_nulls = drops_nulls or field.name in _TOOL_FIELDS or _is_message(kind)
    is_written = is_written or (drops_nulls and field.name in _WRITTEN_FIELDS and field.name != column)
    is_written = is_written or field.name == "functions" or (field.name == "content" and pa.types.is_struct(kind))
    child_converter = partial(_converter, column=column, drops_nulls=drops_nulls, is_written=is_written)
    if pa.types.is_struct(kind):
        children = {child.name: convert for child in kind if (convert := child_converter(child))}
        if not children and not drops_nulls:
            return None
        is_correction = is_written and column not in _CHAT_COLUMNS
        return partial(_convert_struct, children, drops_nulls, is_correction)
    if pa.types.is_map(kind):
        convert = child_converter(kind.item_field)
        return partial(_convert_map, convert) if convert or drops_nulls else None
    if hasattr(kind, "value_field"):  # Any of Arrow's kinds of list.
        convert = child_converter(kind.value_field)
        return partial(_convert_list, convert) if convert else None
    return None


def _is_json(field: pa.Field) -> bool:
    if isinstance(field.type, pa.BaseExtensionType):
        return field.type.extension_name == "arrow.json"
    # A version of Arrow that does not know the type leaves its name in the metadata.
    return (field.metadata or {}).get(b"ARROW:extension:name") == b"arrow.json"


def _is_message(kind: pa.DataType) -> bool:
    if not pa.types.is_struct(kind):
        return False
    names = {field.name for field in kind}
    return any(required <= names for required in _MESSAGE_FIELDS)


def _convert_json(column: str, text: JsonValue) -> JsonValue:
    """Parse a value of the JSON type. Its nulls stay, since no schema has added them."""
    if not isinstance(text, str):
        return text
    note_correction("values of Arrow's JSON type are parsed")
    return parse_json(text, f"A value in the column `{column}`", "Correct it, or store the column as text.")


def _convert_struct(
    children: dict[str, Converter], drops_nulls: bool, is_correction: bool, struct: JsonValue
) -> JsonValue:
    if not isinstance(struct, dict):
        return struct
    converted = {}
    for key, value in struct.items():
        if value is not None or not drops_nulls:
            converted[key] = children[key](value) if key in children else value
    if is_correction and len(converted) < len(struct):
        note_correction("the nulls that Arrow adds to calls and tools are left out")
    return converted


def _convert_map(convert: Converter | None, pairs: JsonValue) -> JsonValue:
    if not isinstance(pairs, list):
        return pairs
    return {key: convert(value) if convert else value for key, value in pairs}


def _convert_list(convert: Converter, items: JsonValue) -> JsonValue:
    return [convert(item) for item in items] if isinstance(items, list) else items
