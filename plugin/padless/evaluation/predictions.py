"""Predictions files: writing them, and scoring them again."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from padless.config.evaluation import ScoringKeys
from padless.config.options import ReadOptions
from padless.data.sources.files import DataFile
from padless.data.sources.rows import Fields, Row
from padless.evaluation.metrics import Line, Metric, Summary, score_text, summarise, summarise_groups, text_metrics
from padless.util.errors import BadRow, PadlessError, briefly, warn_once
from padless.util.templates import field_of, text_of

# JSON allows these within a line, but many readers break lines at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def as_json_lines(lines: Iterable[Line]) -> bytes:
    """Return the content of a predictions file that has these lines."""

    def as_json(value: object) -> object:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    text = "".join(json.dumps(line, ensure_ascii=False, default=as_json) + "\n" for line in lines)
    return text.translate(_LINE_BREAKS).encode(errors="backslashreplace")


def has_same_answers(content: bytes, lines: Sequence[Line]) -> bool:
    """Tell whether the content of a predictions file has the answers of these lines, and their losses if any."""
    try:
        earlier_lines = [json.loads(line) for line in content.splitlines()]
        return all(_is_same_answer(earlier, line) for earlier, line in zip(earlier_lines, lines, strict=True))
    except (ValueError, KeyError, TypeError):  # It has other rows, or is no predictions file.
        return False


def _is_same_answer(earlier: Line, line: Line) -> bool:
    if earlier["prompt"] != line["prompt"]:
        return False
    has_prediction = earlier["prediction"] is not None
    if has_prediction and earlier["prediction"] != line["prediction"]:
        return False
    if "loss" in earlier["scores"] and "loss" in line["scores"]:
        # Another batch size rounds a loss differently.
        return math.isclose(earlier["scores"]["loss"], line["scores"]["loss"], rel_tol=1e-4, abs_tol=1e-6)
    return has_prediction


def score_file(path: str, names: Sequence[str] | None, keys: ScoringKeys) -> Summary:
    """Score a predictions file with the named metrics, or else with the defaults and the file's own.

    Text is scored afresh. `loss` needs the model, so it is read from the file.
    """
    lines: list[Line] = []
    metrics: dict[str, Metric] = {}
    for row, fields in _rows_of(path):
        try:
            if isinstance(fields, BadRow):
                raise fields
            if not lines:
                names = names or _default_metrics(fields)
                metrics = text_metrics(names)
            scores = _text_scores(fields, metrics, keys.answer_pattern, path)
            if names and "loss" in names:
                scores["loss"] = field_of(fields, "scores.loss")
            if keys.group_by:  # A missing field is reported here, where the row is known.
                field_of(fields.get("metadata") or {}, keys.group_by)
            lines.append({**fields, "scores": scores})
        except BadRow as fault:
            raise PadlessError(f"{path}, row {row}: {fault}") from None
    if not lines:
        raise PadlessError(f"{path} has no predictions.")
    summary: Summary = {**summarise(lines), "rows": len(lines)}
    if keys.group_by:
        summary["groups"] = summarise_groups(lines, keys.group_by)
    return summary


def _rows_of(path: str) -> Iterator[Row]:
    for block in DataFile(path, Path(path), "jsonl", ReadOptions()).blocks():
        yield from block.rows()


def _default_metrics(first_line: Fields) -> list[str]:
    logged = list(first_line.get("scores") or ())
    if logged == ["loss"]:  # Nothing was generated.
        return logged
    # A file is data, so it never says which code to import.
    for name in logged:
        if ":" in name:
            warn_once(f"The file's metric {briefly(name)} is left out. If you trust that code, name it with --metrics.")
    return list(dict.fromkeys(["token_f1", "exact_match", *(name for name in logged if ":" not in name)]))


def _text_scores(fields: Fields, metrics: Mapping[str, Metric], pattern: str | None, path: str) -> dict[str, float]:
    """Score one line's prediction. Without a `pattern`, the line's own `answer_pattern` applies."""
    if not metrics:
        return {}
    if not pattern:
        pattern = ScoringKeys.parse({"answer_pattern": fields.get("answer_pattern")}, path).answer_pattern
    return score_text(metrics, text_of(fields, "prediction"), _references(fields), pattern)


def _references(fields: Fields) -> list[str]:
    references = field_of(fields, "references")
    if isinstance(references, str):
        return [references]
    if not isinstance(references, list) or not all(isinstance(reference, str) for reference in references):
        raise BadRow("The field `references` must be a list of texts.")
    return references
