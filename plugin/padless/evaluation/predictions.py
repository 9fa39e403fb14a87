"""Predictions files: writing them, and scoring them again."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from padless.config.evaluation import ScoringKeys
from padless.config.options import ReadOptions
from padless.data.sources.files import DataFile
from padless.data.sources.rows import Fields
from padless.evaluation.metrics import Line, score_text, summarise, summarise_groups, text_metrics
from padless.util.errors import BadRow, PadlessError
from padless.util.templates import field_of, text_of

# JSON allows these within a line, but many readers break lines at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def as_json_lines(lines: Iterable[Line]) -> bytes:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    text = "".join(json.dumps(line, ensure_ascii=False, default=plain) + "\n" for line in lines)
    return text.translate(_LINE_BREAKS).encode(errors="backslashreplace")


def score_file(path: str, names: Sequence[str] | None, keys: ScoringKeys) -> dict[str, Any]:
    """Text is scored afresh. `loss` needs the model, so it is read from the file."""
    lines: list[Fields] = []
    for row, fields in (
        row for block in DataFile(path, Path(path), "jsonl", ReadOptions()).blocks() for row in block.rows()
    ):
        try:
            if isinstance(fields, BadRow):
                raise fields
            if not lines:
                logged = list(fields.get("scores") or ())
                names = names or (
                    ["loss"] if logged == ["loss"] else list(dict.fromkeys(["token_f1", "exact_match", *logged]))
                )
                metrics = text_metrics(names)
            scores = {}
            if metrics:
                pattern = (
                    keys.answer_pattern
                    or ScoringKeys.parse({"answer_pattern": fields.get("answer_pattern")}, path).answer_pattern
                )
                scores = score_text(metrics, text_of(fields, "prediction"), _references(fields), pattern)
            if "loss" in (names or ()):
                scores["loss"] = field_of(fields, "scores.loss")
            if keys.group_by:
                field_of(fields.get("metadata") or {}, keys.group_by)
            lines.append({**fields, "scores": scores})
        except BadRow as fault:
            raise PadlessError(f"{path}, row {row}: {fault}") from None
    if not lines:
        raise PadlessError(f"{path} has no predictions.")
    groups = {"groups": summarise_groups(lines, keys.group_by)} if keys.group_by else {}
    return {**summarise(lines), "rows": len(lines), **groups}


def _references(fields: Fields) -> list[str]:
    references = field_of(fields, "references")
    references = [references] if isinstance(references, str) else references
    if not isinstance(references, list) or not all(isinstance(each, str) for each in references):
        raise BadRow("The field `references` must be a list of texts.")
    return references
