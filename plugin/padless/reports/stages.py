"""What each stage of a run takes of each source."""

import numpy as np

from padless.batching.timeline import Position, Stage, Timeline
from padless.order.mixed import MixedOrder
from padless.order.planner import passes_made
from padless.reports.printing import Report
from padless.reports.run import Run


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


def _sources(order: MixedOrder, timeline: Timeline, stage: Stage, end: Position) -> list[Report]:
    """Shares are of what weights count, taking each part of a pass to have its part of them."""
    mixture = order.mixtures[stage.mixture]
    end_place = 0 if not end.step and end.epoch > mixture.epoch else timeline.first_place(end)
    passes = passes_made(mixture, end.epoch, end_place) - passes_made(mixture, stage.start.epoch, stage.place)
    records = order.records[: len(passes)]
    tokens = passes * [record.weighed_tokens for record in records]
    return [
        {"name": record.name, "share": float(part), "repeats": float(count)}
        for record, share, part, count in zip(
            records, mixture.shares, tokens / (np.sum(tokens) or 1), passes, strict=True
        )
        if share.passes or share.rate
    ]
