"""The results, as one table."""

from collections.abc import Sequence
from typing import NamedTuple

_HEADER = ["", "Result", "Error", "Tokens/s", "Speed", "Fewer tokens", "Peak memory", ""]
_ALIGNMENTS = "<<>>>>><"


class Result(NamedTuple):
    """One row of the table. A figure that is None leaves its cell empty."""

    name: str
    verdict: str  # A verdict in capitals fails the run.
    error: float | None = None
    tokens_per_second: float | None = None
    speed_up: float | None = None
    token_ratio: float | None = None  # The tokens that padded batches compute, over those of this method.
    peak_bytes: int | None = None
    remark: str = ""

    @property
    def has_failed(self) -> bool:
        return self.verdict.isupper()


def failure(name: str, exception: Exception, verdict: str = "FAILED") -> Result:
    """Return the result of a check that raised, with the start of the exception's message as its remark."""
    lines = str(exception).splitlines()
    first_line = lines[0] if lines else ""
    return Result(name, verdict, remark=f"{type(exception).__name__}: {first_line[:200]}")


def as_table(results: Sequence[Result]) -> str:
    """Lay the results out in aligned columns, under a header."""
    rows = [_HEADER, *map(_cells, results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [f"{text:{side}{width}}" for text, side, width in zip(row, _ALIGNMENTS, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _cells(result: Result) -> list[str]:
    megabytes = None if result.peak_bytes is None else result.peak_bytes / 1e6
    return [
        result.name,
        result.verdict,
        _format(result.error, "{:.1e}"),
        _format(result.tokens_per_second, "{:,.0f}"),
        _format(result.speed_up, "{:.2f}x"),
        _format(result.token_ratio, "{:.2f}x"),
        _format(megabytes, "{:,.0f} MB"),
        result.remark,
    ]


def _format(figure: float | None, template: str) -> str:
    return "" if figure is None else template.format(figure)
