"""The pictures of `padless plan` and `padless losses`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from padless.util.errors import PadlessError
from padless.util.extensions import require

_MOST_POINTS = 400


@contextlib.contextmanager
def _figure(path: str, panels: int) -> Iterator[list[Any]]:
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


def _legend(axes: Any, handles: Sequence[Any], names: Sequence[str]) -> None:
    # matplotlib leaves out a label that begins with an underscore.
    legend = axes.legend(handles, ["-"] * len(names), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)


def _mark_stages(axes: Any, stages: Sequence[Mapping[str, Any]]) -> None:
    left, right = axes.get_xlim()
    for number, stage in enumerate(stages[1:], 2):
        if left <= (edge := stage["first_step"] - 0.5) <= right:
            axes.axvline(edge, color="0.3", linestyle="--", linewidth=1)
            axes.text(edge, 1, f" stage {number}", transform=axes.get_xaxis_transform(), va="bottom", fontsize=8)


def plot_losses(by_source: Mapping[str, np.ndarray], stages: Sequence[Mapping[str, Any]], path: str) -> None:
    """A long run is drawn as means over equal stretches of steps."""
    steps = np.concatenate([each[:, 0] for each in by_source.values()])
    width = int(np.ptp(steps) // _MOST_POINTS + 1) if len(steps) else 1
    with _figure(path, 1) as (axes,):
        lines = []
        for step, losses, weights in (each.T for each in by_source.values()):
            point = np.unique(step // width, return_inverse=True)[1]
            means = (
                np.bincount(point, step) / np.bincount(point),
                np.bincount(point, losses) / np.bincount(point, weights),
            )
            lines += axes.plot(*means, marker=".", markersize=3, linewidth=1)
        axes.set(xlabel="Step", ylabel="Loss" if width == 1 else f"Loss, over {width} steps")
        axes.xaxis.get_major_locator().set_params(integer=True)
        _legend(axes, lines, list(by_source))
        _mark_stages(axes, stages)


def plot_plan(plan: Mapping[str, Any], path: str) -> None:
    if plan["examples"] is None:
        raise PadlessError("There is nothing to plot until `padless prepare` has read the data once.")
    stages = [each for each in plan["stages"] if each["sources"]] or [
        {"first_step": 1, "last_step": plan["steps"], "sources": plan["sources"]}
    ]
    with _figure(path, 3) as (lengths, fates, mix):
        bins = plan["lengths"]
        lengths.stairs([each["sequences"] for each in bins], [0, *(each["to"] for each in bins)], fill=True)
        lengths.set(title="Lengths", xlabel="Tokens of a sequence", ylabel="Sequences")

        kinds, sources = ("trained", "context", "truncated", "dropped"), plan["sources"]
        shares = np.array([[each["tokens"][kind] / each["tokens"]["read"] for each in sources] for kind in kinds]) * 100
        colours, places = ("tab:blue", "lightsteelblue", "tab:orange", "tab:red"), range(len(sources))
        lefts = shares.cumsum(0) - shares
        bars = [
            fates.barh(places, own, left=left, color=c) for own, left, c in zip(shares, lefts, colours, strict=True)
        ]
        fates.set_yticks(places, [each["name"] for each in sources])
        fates.set(title="What becomes of the tokens", xlabel="% of those read", xlim=(0, 100))
        _legend(fates, bars, kinds)

        names = list(dict.fromkeys(source["name"] for stage in stages for source in stage["sources"]))
        steps = [edge for stage in stages for edge in (stage["first_step"] - 0.5, stage["last_step"] + 0.5)]
        heights = [
            np.repeat([100 * sum(s["share"] for s in stage["sources"] if s["name"] == name) for stage in stages], 2)
            for name in names
        ]
        areas = mix.stackplot(steps, heights)
        mix.set(xlabel="Step", ylabel="% of the tokens", xlim=(steps[0], steps[-1]), ylim=(0, 100))
        mix.set_title("The mix", pad=16)
        _legend(mix, areas, names)
        _mark_stages(mix, stages)
