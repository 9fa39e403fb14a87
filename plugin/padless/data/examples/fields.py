"""Fields that change what a row means. Each is honoured or refused, unless the user reads it or ignores it."""

import copy
import functools
import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from padless.config.dataset import FinetuningConfig
from padless.data.examples.chats.reading import SYSTEM_FIELDS
from padless.data.examples.preprocessing import Preprocessing
from padless.data.sources.rows import Fields
from padless.data.sources.tables import Cells, plain_name
from padless.util.corrections import note_correction
from padless.util.errors import BadRow
from padless.util.json_value import JsonValue
from padless.util.templates import Template, field_of

TOOL_FIELDS = ("tools", "functions", "toolConfig")
REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")

_TEMPLATE_KEYS = ("prompt_template", "response_template", "chosen_template", "rejected_template")
_KEYS_THAT_NAME_A_FIELD = ("weight_field", "reference_field", "group_by")
_SPELLINGS = {"tools": TOOL_FIELDS, "reasoning": REASONING_FIELDS}
# The names of each kind of field, in lower case. They are narrow, so that `system_id` and `body_weight` stay metadata.
_NAMES_BY_KIND = {
    "verdict": "label|kto_tag|kto_label",
    "weight": "((sample|example|row|instance|loss|train|training|importance)_)?weights?|loss_scale",
    "mask": r"(?!attention_)(\w+_)?masks?",
    "history": "history",
    "part": "|".join((*SYSTEM_FIELDS, *TOOL_FIELDS, *REASONING_FIELDS)).lower(),
    "variables": "chat_template_kwargs|enable_thinking",
}
_WEIGH = "Set `weight_field: {name}` to weigh rows by it, which leaves out those with 0 or false."
_FEED = "Put it into the row's messages or into a template, such as `prompt_template`."
_FAULTS = {
    "verdict": f"marks the answer as bad, but it would be trained as a good one. {_WEIGH}",
    "weight": f"is not read, so the row would be trained at full weight. {_WEIGH}",
    "mask": "is not read, so what it masks would be trained. Give the row as `input_ids` with a `loss_mask`.",
    "history": f"has no place in this layout, so the model would not see it. {_FEED}",
    "part": f"has no place in this layout, so the model would not see it. {_FEED}",
    "variables": "would not reach a chat template. A row with messages takes variables in `chat_template_kwargs`.",
}
_EMPTY_CELLS = ("", "[]", "{}", "null")


class FieldRules:
    """Decides what becomes of the fields of a row that its layout does not read."""

    def __init__(self, config: FinetuningConfig) -> None:
        self._weight_field = config.weight_field
        # With a reference of its own, an evaluation does not use the answer that a verdict is about.
        self._uses_answer = not getattr(config, "reference_field", None)
        paths = [path for key in _KEYS_THAT_NAME_A_FIELD if (path := getattr(config, key, None))]
        in_templates = []
        for key in _TEMPLATE_KEYS:
            in_templates += Template(getattr(config, key, None) or "", key).fields
        self._named = _top_names(paths + in_templates + config.columns)
        ignored = [spelling for name in config.ignore_fields for spelling in _SPELLINGS.get(name, (name,))]
        self._ignored = {_plain(name) for name in ignored} - _top_names(in_templates)

    def without_ignored(self, fields: Fields) -> Fields:
        """Returns the row without what `ignore_fields` lists. A field that a template names stays."""
        if not self._ignored:
            return fields
        kept = copy.copy(fields)
        for name in fields:
            if _plain(name) in self._ignored:
                del kept[name]
        return kept

    def check(self, fields: Fields, honoured: Collection[str] = ()) -> None:
        """Raises `BadRow` for a field that would change the row's meaning, and is not among those `honoured`."""
        key_for = getattr(fields, "key_for", str)  # A table's column may be spelt otherwise than it is asked for.
        for name, value in fields.items():
            kind = _kind_of(name)
            if kind is None or not _has_effect(kind, value):
                continue
            if name in map(key_for, honoured) or self.is_settled(fields, name):
                continue
            if kind in ("verdict", "weight") and (not self._uses_answer or self._is_left_out(fields)):
                continue
            raise unread_field(name, _FAULTS[kind].format(name=name))

    def is_settled(self, fields: Fields, name: str) -> bool:
        """Whether the user has said what becomes of this field: by a key, a template or `preprocessing_fn`."""
        plain = _plain(name)
        return plain in self._named or plain in self._ignored or plain in getattr(fields, "read_by_function", ())

    def _is_left_out(self, fields: Fields) -> bool:
        try:
            return bool(self._weight_field) and _as_number(field_of(fields, self._weight_field or "")) == 0
        except BadRow:  # A row need not have the field.
            return False


class WatchedPreprocessing(Preprocessing):
    """Applies `preprocessing_fn`, and notes which fields it has read, since it may pass those on unchanged."""

    def __init__(self, setting: object, rules: FieldRules) -> None:
        super().__init__(setting)
        self._rules = rules
        self._mapped = _top_names(setting.values()) if isinstance(setting, Mapping) else None

    def __call__(self, fields: Fields) -> Fields | None:
        if self._mapped is not None:  # Like a template, a mapping reads only the fields that it names.
            self._rules.check(fields, [name for name in fields if _plain(name) in self._mapped])
        if not self.is_code or not any(map(_kind_of, fields)):
            return super().__call__(fields)
        watched = _watch(fields)
        result = super().__call__(watched)
        if result is None:
            return None
        asked = set(watched.asked)
        marked = _watch(result)
        marked.read_by_function = {
            _plain(name) for name, value in fields.items() if _plain(name) in asked and result.get(name) is value
        }
        return marked


class _WatchedRow(dict[str, JsonValue]):
    """A row that notes the names that are looked up in it, or in a copy of it."""

    asked: set[str]
    read_by_function: Collection[str] = ()

    def __getitem__(self, name: str) -> JsonValue:
        self.asked.add(_plain(name))
        return super().__getitem__(name)

    def get(self, name: str, default: JsonValue = None) -> JsonValue:
        self.asked.add(_plain(name))
        return super().get(name, default)

    def copy(self) -> "_WatchedRow":
        return copy.copy(self)


class _WatchedCells(_WatchedRow, Cells):
    """A table's row that notes the names that are looked up in it."""


def _watch(fields: Fields) -> _WatchedRow:
    watched = _WatchedCells(fields) if isinstance(fields, Cells) else _WatchedRow(fields)
    watched.asked = set()
    return watched


def unread_field(name: str, fault: str) -> BadRow:
    """Returns the error for a field that cannot be honoured. `fault` goes on from its name, and has a remedy."""
    note_correction(f"a row whose `{name}` is not read is refused")
    return BadRow(f"The field `{name}` {fault} If it is only metadata, set `ignore_fields: [{name}]`.")


def is_given(value: object) -> bool:
    """Whether a field holds anything. Tables and Arrow fill in blanks for the fields that a row lacks."""
    if isinstance(value, str):
        return value.strip() not in _EMPTY_CELLS
    if isinstance(value, dict):
        return any(map(is_given, value.values()))
    if isinstance(value, list | bytes | np.ndarray):
        return len(value) > 0
    is_nan = value != value
    return value is not None and not is_nan


def _plain(name: object) -> str:
    return plain_name(str(name))


def _top_names(paths: Iterable[str]) -> set[str]:
    """Returns the names of the fields that these paths, such as `meta.title`, may reach into."""
    return {_plain(name) for path in paths for name in (path, re.split(r"[.\[]", str(path))[0])}


@functools.lru_cache(4096)
def _kind_of(name: str) -> str | None:
    for kind, names in _NAMES_BY_KIND.items():
        if re.fullmatch(names, _plain(name)):
            return kind
    return None


def _has_effect(kind: str, value: JsonValue) -> bool:
    """Whether a row with this value means something else than the same row without it."""
    if not is_given(value):
        return False
    is_list = isinstance(value, list | bytes | np.ndarray) or (isinstance(value, str) and value.startswith("["))
    if kind == "verdict":  # Any other value is a good answer, or a class.
        return _as_number(value) in (0, -1)
    if kind == "weight":
        return is_list or _as_number(value) not in (None, 1)
    if kind in ("mask", "history"):
        return is_list
    return kind == "variables" or value is not False


def _as_number(value: JsonValue) -> float | None:
    if isinstance(value, str):
        value = {"true": 1, "false": 0}.get(value.strip().lower(), value)
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
