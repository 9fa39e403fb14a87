"""The results, as one table."""

from collections.abc import Sequence
from typing import NamedTuple


class Line(NamedTuple):
    name: str
    verdict: str  # In capitals if the run has failed.
    error: float | None = None
    tokens_a_second: float | None = None
    speed_up: float | None = None
    peak_bytes: int | None = None
    remark: str = ""

    @property
    def has_failed(self) -> bool:
        return self.verdict.isupper()


def failure(name: str, error: Exception, verdict: str = "FAILED") -> Line:
    return Line(name, verdict, remark=f"{type(error).__name__}: {(str(error).splitlines() or [''])[0][:200]}")


def as_table(lines: Sequence[Line]) -> str:
    def cell(value: float | None, form: str) -> str:
        return "" if value is None else form.format(value)

    rows = [["", "Result", "Error", "Tokens/s", "Speed", "Peak memory", ""]]
    for line in lines:
        figures = cell(line.error, "{:.1e}"), cell(line.tokens_a_second, "{:,.0f}"), cell(line.speed_up, "{:.2f}x")
        memory = cell(line.peak_bytes and line.peak_bytes / 1e6, "{:,.0f} MB")
        rows.append([line.name, line.verdict, *figures, memory, line.remark])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    alignments = "<<>>>><"
    return "\n".join(
        "  ".join(f"{text:{side}{width}}" for text, side, width in zip(row, alignments, widths, strict=True)).rstrip()
        for row in rows
    )
