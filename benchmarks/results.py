"""Results, and their table and chart."""

import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    measure: str
    against: str
    value: float
    unit: str  # `x`, `%`, or what follows the number.
    detail: str = ""
    spread: Sequence[float] = ()
    fewer_tokens: float | None = None  # Of a speed-up: the tokens that the other computes, over ours.

    def show(self, value: float) -> str:
        return {"x": f"{value:.2f}x", "%": f"{value:.2%}"}.get(
            self.unit, f"{value:,.{2 * (abs(value) < 10)}f} {self.unit}"
        )

    def line(self) -> str:
        spread = f" ({self.show(min(self.spread))} to {self.show(max(self.spread))})" if len(self.spread) > 1 else ""
        fewer = f"{self.fewer_tokens:.2f}x" if self.fewer_tokens else ""
        return f"| {self.measure} | {self.against} | **{self.show(self.value)}**{spread} | {fewer} | {self.detail} |"


def median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> tuple[float, list[float]]:
    ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
    return statistics.median(ratios), ratios


def table(results: Sequence[Result]) -> str:
    head = ["| Measure | Against | Result (interval) | Token counts explain | Figures |", "|---|---|---|---|---|"]
    return "\n".join([*head, *(result.line() for result in results)]) + "\n"


def draw(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [result for result in reversed(results) if result.fewer_tokens]
    figure = Figure(figsize=(9, 0.9 + 0.5 * len(shown)), layout="constrained")
    axes = figure.subplots()
    labels = [
        f"{result.measure.removeprefix('Training, ')} against {result.against}".replace("`", "") for result in shown
    ]
    labels = [textwrap.fill(label, 52) for label in labels]
    errors = [[abs(edge(result.spread) - result.value) for result in shown] for edge in (min, max)]
    bars = axes.barh(labels, [result.value for result in shown], xerr=errors, color="#3b75af", ecolor="#444444")
    ratios = [f"{result.show(result.value)}\n{result.fewer_tokens:.2f}x from token counts" for result in shown]
    axes.bar_label(bars, ratios, padding=4, fontsize=9)
    axes.axvline(1, color="#999999", linewidth=1)
    axes.set_xlabel("Speed-up in real tokens a second")
    axes.margins(x=0.6)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
