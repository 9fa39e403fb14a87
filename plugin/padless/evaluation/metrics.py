"""Scores for a row, and for a set."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from padless.util.extensions import choose
from padless.util.templates import field_of

Metric = Callable[[str, list[str]], float]
Line = Mapping[str, Any]  # Of a predictions file.


def _squad(part: str, prediction: str, references: list[str]) -> float:
    from torchmetrics.functional.text import squad

    def score(text: str, answers: list[str]) -> Any:
        return squad({"prediction_text": text, "id": ""}, {"answers": {"text": answers}, "id": ""})

    # SQuAD 2.0 leaves out references that normalise to nothing, unless there is no other.
    meaningful = [each for each in references if not score("", [each])["exact_match"]]
    return round(float(score(prediction, meaningful or [""])[part]) / 100, 7)  # It comes as a float32 percentage.


def _rouge_l(prediction: str, references: list[str]) -> float:
    from torchmetrics.functional.text import rouge_score

    def words(text: str) -> str:  # The default keeps only a to z and digits.
        return re.sub(r"[\W_]+", " ", text.lower())

    scores = rouge_score([prediction], [references or [""]], normalizer=words, rouge_keys="rougeL")
    return float(scores["rougeL_fmeasure"])


_BUILT_IN = {
    "token_f1": partial(_squad, "f1"),
    "exact_match": partial(_squad, "exact_match"),
    "rouge_l": _rouge_l,
    "loss": None,
}


def text_metrics(names: Iterable[str]) -> dict[str, Metric]:
    """Those of the named metrics that score text, which is all but `loss`."""
    return {name: metric for name in names if (metric := choose("metric", name, _BUILT_IN))}


def score_text(
    metrics: Mapping[str, Metric], prediction: str, references: list[str], pattern: str | None
) -> dict[str, float]:
    if pattern:
        prediction = _last_match(pattern, prediction, "")
        references = [_last_match(pattern, each, each) for each in references]
    return {name: float(metric(prediction, references)) for name, metric in metrics.items()}


def _last_match(pattern: str, text: str, otherwise: str) -> str:
    matches = list(re.finditer(pattern, text))
    return (
        next((group for group in matches[-1].groups() if group is not None), matches[-1][0]) if matches else otherwise
    )


def summarise(lines: Sequence[Line]) -> dict[str, float]:
    """The mean over rows; for `loss`, over tokens."""
    means = {}
    for name in lines[0]["scores"]:
        weights = [line.get("loss_tokens", 1) if name == "loss" else 1 for line in lines]
        total = math.fsum(line["scores"][name] * weight for line, weight in zip(lines, weights, strict=True))
        means[name] = total / max(1, sum(weights))
    return means


def summarise_groups(lines: Sequence[Line], field: str) -> dict[str, dict[str, float]]:
    groups = defaultdict(list)
    for line in lines:
        value = field_of(line.get("metadata") or {}, field)
        groups[value if isinstance(value, str) else json.dumps(value, default=str)].append(line)
    return {name: summarise(groups[name]) for name in sorted(groups)}
