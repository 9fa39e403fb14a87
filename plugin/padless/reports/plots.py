"""The pictures of `padless plan` and `padless losses`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from padless.reports.printing import Report
from padless.util.errors import PadlessError
from padless.util.extensions import require

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.container import BarContainer

_MOST_POINTS = 400


@contextlib.contextmanager
def _figure(path: str, panels: int) -> Iterator[list["Axes"]]:
    require("matplotlib", "`--plot`", "plots")
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(9, 1 + 3 * panels), layout="constrained")
        yield list(figure.subplots(panels, squeeze=False)[:, 0])
        try:
            figure.savefig(path, dpi=120)
        except (OSError, ValueError) as error:
            raise PadlessError(f"Cannot save the plot as {path}: {error}") from None


def _legend(axes: "Axes", handles: Sequence["Artist | BarContainer"], names: Sequence[str]) -> None:
    # matplotlib leaves out a label that begins with an underscore.
    legend = axes.legend(handles, ["-"] * len(names), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


def _mark_stages(axes: "Axes", stages: Sequence[Report]) -> None:
    left, right = axes.get_xlim()
    for number, stage in enumerate(stages[1:], 2):
        if left <= (edge := stage["first_step"] - 0.5) <= right:
            axes.axvline(edge, color="0.3", linestyle="--", linewidth=1)
            axes.text(edge, 1, f" stage {number}", transform=axes.get_xaxis_transform(), va="bottom", fontsize=8)


def plot_losses(by_source: Mapping[str, np.ndarray], stages: Sequence[Report], path: str) -> None:
    """Draw each source's loss over the run. A long run is drawn as means over equal stretches of steps."""
    steps = np.concatenate([sums[:, 0] for sums in by_source.values()])
    width = int(np.ptp(steps) // _MOST_POINTS + 1) if len(steps) else 1
    with _figure(path, 1) as (axes,):
        lines = []
        for step, losses, weights in (sums.T for sums in by_source.values()):
            point = np.unique(step // width, return_inverse=True)[1]
            means = (
                np.bincount(point, step) / np.bincount(point),
                np.bincount(point, losses) / np.bincount(point, weights),
            )
            lines += axes.plot(*means, marker=".", markersize=3, linewidth=1)
        axes.set(xlabel="Step", ylabel="Loss" if width == 1 else f"Loss, over {width} steps")
        axes.locator_params("x", integer=True)
        _legend(axes, lines, list(by_source))
        _mark_stages(axes, stages)


def plot_plan(plan: Report, path: str) -> None:
    """Draw the lengths, what becomes of the tokens, and the mix over time."""
    if plan["examples"] is None:
        raise PadlessError("There is nothing to plot until `padless prepare` has read the data once.")
    whole_run = {"first_step": 1, "last_step": plan["steps"], "sources": plan["sources"]}
    stages = [stage for stage in plan["stages"] if stage["sources"]] or [whole_run]
    with _figure(path, 3) as (lengths, fates, mix):
        _draw_lengths(lengths, plan["lengths"])
        _draw_fates(fates, plan["sources"])
        _draw_mix(mix, stages)


def _draw_lengths(axes: "Axes", bins: Sequence[Report]) -> None:
    edges = [0, *(length_bin["to"] for length_bin in bins)]
    axes.stairs([length_bin["sequences"] for length_bin in bins], edges, fill=True)
    axes.set(title="Lengths", xlabel="Tokens of a sequence", ylabel="Sequences")


def _draw_fates(axes: "Axes", sources: Sequence[Report]) -> None:
    colours = {"trained": "tab:blue", "context": "lightsteelblue", "truncated": "tab:orange", "dropped": "tab:red"}
    rows, left, bars = range(len(sources)), np.zeros(len(sources)), []
    for fate, colour in colours.items():
        shares = np.array([100 * source["tokens"][fate] / source["tokens"]["read"] for source in sources])
        bars.append(axes.barh(rows, shares, left=left, color=colour))
        left = left + shares
    axes.set_yticks(rows, [source["name"] for source in sources])
    axes.set(title="What becomes of the tokens", xlabel="% of those read", xlim=(0, 100))
    _legend(axes, bars, list(colours))


def _draw_mix(axes: "Axes", stages: Sequence[Report]) -> None:
    def percent(stage: Report, name: str) -> float:
        return 100 * sum(source["share"] for source in stage["sources"] if source["name"] == name)

    names = list(dict.fromkeys(source["name"] for stage in stages for source in stage["sources"]))
    steps = [edge for stage in stages for edge in (stage["first_step"] - 0.5, stage["last_step"] + 0.5)]
    areas = axes.stackplot(steps, [np.repeat([percent(stage, name) for stage in stages], 2) for name in names])
    axes.set(xlabel="Step", ylabel="% of the tokens", xlim=(steps[0], steps[-1]), ylim=(0, 100))
    axes.set_title("The mix", pad=16)
    _legend(axes, areas, names)
    _mark_stages(axes, stages)
