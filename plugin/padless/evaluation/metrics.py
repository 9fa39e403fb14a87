"""Scores for a row, and for a set."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from padless.util.extensions import choose
from padless.util.json_value import JsonValue
from padless.util.templates import field_of

# A metric scores a prediction against its references.
Metric: TypeAlias = Callable[[str, list[str]], float]
# One line of a predictions file.
Line: TypeAlias = Mapping[str, JsonValue]
# A set's mean of each metric, beside other entries such as `groups` and `predictions`.
Summary: TypeAlias = dict[str, JsonValue]


_THOUSANDS = re.compile(r"(?<![\d.,])\d{1,3}(?:,\d{3})+(?!,?\d)")
_NUMBER = re.compile(
    r"""
    (?P<sign>(?<![\w-])-(?:[$€£¥(]|\\[a-z]+\{)*)?  # A hyphen after a word, as in COVID-19, is no sign.
    (?P<digits>
        (?:(?<![\w.])\.)?\d+
        (?:(?:[.,]|[eE]-|\ ?[-+*/^:]\ ?[({]?-?)\d+)*  # Decimals, exponents, fractions, times and ranges.
    )
    """,
    re.VERBOSE,
)


def _squad(metric: str, prediction: str, references: list[str]) -> float:
    from torchmetrics.functional.text import squad

    scores = squad({"prediction_text": prediction, "id": ""}, {"answers": {"text": references}, "id": ""})
    return round(float(scores[metric]) / 100, 7)  # It was computed in float32.


def _meaningful(references: list[str]) -> list[str]:
    """SQuAD 2.0 leaves out references that normalise to nothing, unless there is no other."""
    meaningful = [reference for reference in references if not _squad("exact_match", "", [reference])]
    return meaningful or references or [""]


def _token_f1(prediction: str, references: list[str]) -> float:
    return _squad("f1", prediction, _meaningful(references))


def _exact_match(prediction: str, references: list[str]) -> float:
    """This is SQuAD's, among the references that its normalising cannot confuse with the prediction."""
    kept = _lost_in_normalising(prediction)
    candidates = [reference for reference in _meaningful(references) if _lost_in_normalising(reference) == kept]
    return _squad("exact_match", prediction, candidates) if candidates else 0.0


def _lost_in_normalising(text: str) -> tuple[list[str], bool]:
    """Return a text's numbers with their signs and points, and whether it has a word, be that only the choice `A`."""
    ungrouped = _THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)
    numbers = []
    for match in _NUMBER.finditer(ungrouped):
        sign = "-" if match["sign"] else ""
        numbers.append(sign + re.sub(r"[ ({]", "", match["digits"].lower()))
    return numbers, any(character.isalnum() for character in text)


def _rouge_l(prediction: str, references: list[str]) -> float:
    from torchmetrics.functional.text import rouge_score

    def words(text: str) -> str:  # The default keeps only a to z and digits.
        return re.sub(r"[\W_]+", " ", text.lower())

    scores = rouge_score([prediction], [references or [""]], normalizer=words, rouge_keys="rougeL")
    return float(scores["rougeL_fmeasure"])


_BUILT_IN: dict[str, Metric | None] = {
    "token_f1": _token_f1,
    "exact_match": _exact_match,
    "rouge_l": _rouge_l,
    "loss": None,
}


def text_metrics(names: Iterable[str]) -> dict[str, Metric]:
    """Look up those of the named metrics that score text, which is all but `loss`."""
    metrics = {name: choose("metric", name, _BUILT_IN, takes=("prediction", "references")) for name in names}
    return {name: metric for name, metric in metrics.items() if metric}


def score_text(
    metrics: Mapping[str, Metric], prediction: str, references: list[str], pattern: str | None
) -> dict[str, float]:
    """Score one prediction with each metric. With a `pattern`, only its last match in each text counts.

    A prediction without a match scores 0. Another package's metric, for which 0 may be the best, gets it as empty.
    """
    if pattern:
        references = [_last_match(pattern, reference, reference) for reference in references]
        is_unanswered = re.search(pattern, prediction) is None
        if is_unanswered:
            return {name: 0.0 if name in _BUILT_IN else float(metrics[name]("", references)) for name in metrics}
        prediction = _last_match(pattern, prediction, "")
    return {name: float(metric(prediction, references)) for name, metric in metrics.items()}


def _last_match(pattern: str, text: str, default: str) -> str:
    """Return the first group that took part in the last match, or else that whole match."""
    matches = list(re.finditer(pattern, text))
    if not matches:
        return default
    groups = [group for group in matches[-1].groups() if group is not None]
    return groups[0] if groups else matches[-1][0]


def summarise(lines: Sequence[Line]) -> dict[str, float]:
    """Return each score's mean over the rows, and the share of cut prompts. The mean of `loss` is over tokens."""
    means = {}
    for name in lines[0]["scores"]:
        weights = [line.get("loss_tokens", 1) if name == "loss" else 1 for line in lines]
        total = math.fsum(line["scores"][name] * weight for line, weight in zip(lines, weights, strict=True))
        means[name] = total / max(1, sum(weights))
    if all("prompt_truncated" in line for line in lines):
        means["prompt_truncated"] = sum(bool(line["prompt_truncated"]) for line in lines) / len(lines)
    return means


def summarise_groups(lines: Sequence[Line], field: str) -> dict[str, dict[str, float]]:
    """Return the means of the scores for each value that a field of the rows' metadata has."""
    groups = defaultdict(list)
    for line in lines:
        value = field_of(line.get("metadata") or {}, field)
        name = value if isinstance(value, str) else json.dumps(value, default=str)
        groups[name].append(line)
    return {name: summarise(groups[name]) for name in sorted(groups)}
