"""The keys of a message or a call: which are read, which are ignored, and which cannot be passed over."""

import functools
import re
from collections.abc import Collection

from padless.data.examples.chats.turns import Json, JsonObject, Turn
from padless.util.corrections import note_correction
from padless.util.errors import BadRow

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
WEIGHT_KEYS = (
    *("weight", "loss_weight", "loss_scale", "train", "trainable", "training", "loss", "loss_mask", "step_loss_mask"),
)
MASK_KEYS = ("masked", "mask")  # True means that the turn is not trained.

# `ignore_fields` may name one of these for a row's field. No message can do without them.
_ESSENTIAL_KEYS = ("role", "from", "content", "value", "parts")
# What a key is about, by the words that its name may hold. The first subject that fits counts.
_WORDS_BY_SUBJECT = {
    "metadata": r"ids?|uuid|name|type|time|timestamp|date|at|ms|seconds|duration|count|length|tokens|usage|"
    r"signature|hash|meta|metadata|format|language|lang|model|source|version|effort",
    "verdict": r"label|kto|desirable|chosen|preferred|correct",
    "loss": r"weights?|mask(s|ed)?|loss|train(ed|able|ing)?|learn(able)?|supervised?|ignored?|skip|excluded?|"
    r"rejected|advantages?",
    "reasoning": r"reasoning|think(ing)?|thoughts?|analysis|rationale|scratchpad|cot",
    "media": r"images?|img|audios?|videos?|media|files?|attachments?",
    "content": r"contents?|text|parts|refusal|prefix|prefill|system|instructions?|context|documents?|tools?|"
    r"functions?|calls?|arguments|kwargs|observations?|output|response|recipient|channel|namespace",
}
_CONSEQUENCES = {
    "verdict": "marks it as bad, and it would be trained all the same. Give a bad reply `weight: 0`",
    "loss": "is about what is trained, and is not read there. Use a reply's `weight` or `target_prompts`",
    "reasoning": "holds reasoning that would be lost. Put its text in `reasoning_content`",
    "media": "holds what is not text, and would be lost. Remove images, audio and the like",
    "content": "would be lost, since the chat template does not read it. Move it to `content` or `tool_calls`",
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_USUAL_VALUES = {"channel": "final", "recipient": "all"}  # These say what holds of any reply.


def extras_of(message: JsonObject, known_keys: set[str]) -> JsonObject:
    """Returns the keys of a message that padless does not read, and that a template may."""
    extras = {}
    for key, value in message.items():
        # A flag that says what holds anyway, that this turn is not trained, is nothing to report.
        if key not in known_keys and not _says_untrained(key, value):
            extras[key] = value
    return extras


def without_ignored_keys(message: JsonObject, ignored: Collection[str]) -> JsonObject:
    """Returns a message without the keys that `ignore_fields` names."""
    kept = {}
    for key, value in message.items():
        if key in _ESSENTIAL_KEYS or key not in ignored:
            kept[key] = value
        elif _was_always_read(key, value, message):
            note_correction(f"`ignore_fields` leaves out a message's `{key}`")
    return kept


def drop_ignored_extras(turns: list[Turn], ignored: Collection[str]) -> None:
    """Removes the unread keys of turns and calls that `ignore_fields` names. `reasoning` covers all its spellings."""
    all_extras = [turn.extras for turn in turns] + [call.extras or {} for turn in turns for call in turn.calls]
    for extras in all_extras:
        for key in list(extras):
            if key in ignored or ("reasoning" in ignored and _subject_of(str(key)) == "reasoning"):
                del extras[key]


def _was_always_read(key: str, value: Json, message: JsonObject) -> bool:
    """Whether earlier rules, which had no `ignore_fields`, trained a message otherwise for this key."""
    if key in ("mask", "loss_scale") or message.get("role", message.get("from")) in ("system", "user", "human"):
        return False
    if key in WEIGHT_KEYS:
        return str(value).strip().lower() not in ("true", "1", "1.0")
    return key in (*REASONING_KEYS, "masked", "tool_calls", "function_call") and not _is_off(value)


def _is_off(value: Json) -> bool:
    return str(value).strip().lower() in ("", "false", "0", "0.0")


def _says_untrained(key: str, value: Json) -> bool:
    if key in WEIGHT_KEYS:
        return _is_off(value)
    return key in MASK_KEYS and not _is_off(value)


def check_unread_key(turn: Turn, key: str, value: Json, where: str) -> None:
    """Raises `BadRow` if a key that nothing reads changes the meaning of this turn, or of one of its calls."""
    subject = _subject_of(str(key))
    if subject == "metadata" or _changes_nothing(turn, key, value, subject):
        return
    note_correction("a key that changes a message's meaning, and that nothing reads, is refused")
    raise BadRow(f"The key `{key}` of {where} {_CONSEQUENCES[subject]}, or set `ignore_fields: [{key}]`.")


@functools.lru_cache(1024)
def _subject_of(key: str) -> str:
    words = [word.lower() for word in _WORD.findall(key)]
    if words[:1] in (["num"], ["has"]) or "filter" in words:
        return "metadata"
    for subject, pattern in _WORDS_BY_SUBJECT.items():
        # `reasoning_time` is metadata, but `model_reasoning` is not.
        candidates = words[-1:] if subject == "metadata" else words
        if any(re.fullmatch(pattern, word) for word in candidates):
            return subject
    return "metadata"


def _changes_nothing(turn: Turn, key: str, value: Json, subject: str) -> bool:
    if value in ("", [], {}) or value == _USUAL_VALUES.get(key):
        return True
    is_false = _is_off(value)
    if subject == "verdict":  # Any other value is praise, or a class.
        return not (is_false and turn.is_reply and turn.weight)
    if subject == "loss":
        return is_false and bool(re.search("ignore|skip|exclude|rejected", key))
    if isinstance(value, str) and (value.strip() in turn.text or value.strip() in turn.reasoning):
        return True
    if subject == "reasoning" and turn.reasoning and not isinstance(value, str):  # APIs repeat it as signed blocks.
        return True
    if isinstance(value, dict):
        return all(item in (None, "", [], {}) for item in value.values())
    return is_false or (isinstance(value, int | float) and key not in ("prefix", "prefill"))
