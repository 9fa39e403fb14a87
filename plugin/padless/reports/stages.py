"""What each stage of a run takes of each source."""

import numpy as np

from padless.batching.timeline import Position, Stage, Timeline
from padless.order.mixed import MixedOrder
from padless.order.planner import passes_made
from padless.reports.printing import Report
from padless.reports.run import Run

_MOST_PLACES_COUNTED, _MOST_EPOCHS_COUNTED = 1 << 16, 100


def stage_report(run: Run, steps: int) -> list[Report]:
    """Describe the stages that have any of the run's first `steps`."""
    timeline, order, report = run.timeline, run.schedule.order, []
    ends = [*(stage.start for stage in timeline.stages[1:]), timeline.position(steps)]
    for stage, end in zip(timeline.stages, ends, strict=True):
        first, last = timeline.steps_before(stage.start) + 1, min(timeline.steps_before(end), steps)
        if first <= last:
            size = stage.batch_size * run.config.dataset.replication
            sources = _sources(order, timeline, stage, timeline.position(last)) if isinstance(order, MixedOrder) else []
            report.append({"first_step": first, "last_step": last, "global_batch_size": size, "sources": sources})
    return report


def _passes_fed(order: MixedOrder, timeline: Timeline, stage: Stage, end: Position) -> np.ndarray:
    """Count a stage's passes over each source, without the ends of epochs that are cut off."""
    mixture, first_epoch = order.mixtures[stage.mixture], stage.start.epoch
    last_epoch = end.epoch if end.step else end.epoch - 1

    def in_epoch(epoch: int) -> np.ndarray:
        last_step = Position(epoch, (end.step if epoch == end.epoch else timeline.steps_in(epoch)) - 1)
        first, stop = stage.place if epoch == first_epoch else 0, int(timeline.places(last_step)[-1]) + 1
        is_part_of_joint = mixture.is_joint and stop - first < mixture.size
        if is_part_of_joint and stop - first <= _MOST_PLACES_COUNTED and not order.missing_sources:
            return order.passes_at(epoch, np.arange(first, stop))[: len(mixture.shares)]
        return passes_made(mixture, epoch, stop) - passes_made(mixture, epoch, first)

    between = range(first_epoch + 1, last_epoch)
    passes = sum((in_epoch(epoch) for epoch in {first_epoch, last_epoch}), np.zeros(len(mixture.shares)))
    if counted := between[:_MOST_EPOCHS_COUNTED]:  # The first of these stand for all.
        passes += sum(map(in_epoch, counted)) * len(between) / len(counted)
    return passes


def _sources(order: MixedOrder, timeline: Timeline, stage: Stage, end: Position) -> list[Report]:
    """Shares are of what weights count, taking each part of a pass to have its part of them."""
    mixture = order.mixtures[stage.mixture]
    passes = _passes_fed(order, timeline, stage, end)
    records = order.records[: len(passes)]
    tokens = passes * [record.weighed_tokens for record in records]
    return [
        {"name": record.name, "share": float(part), "repeats": float(count)}
        for record, share, part, count in zip(
            records, mixture.shares, tokens / (np.sum(tokens) or 1), passes, strict=True
        )
        if share.passes or share.rate
    ]
