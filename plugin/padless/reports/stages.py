"""What each stage of a run takes of each source."""

from typing import Any

import numpy as np

from padless.batching.timeline import Position, Stage
from padless.feeds.prepared import PreparedFeed
from padless.order.blending import passes_made
from padless.reports.run import Run


def stage_report(run: Run, steps: int) -> list[dict[str, Any]]:
    """Of the stages that have any of the run's first steps."""
    timeline, report = run.feed.timeline, []
    ends = [*(each.start for each in timeline.stages[1:]), timeline.position(steps)]
    for stage, end in zip(timeline.stages, ends, strict=True):
        first, last = timeline.steps_before(stage.start) + 1, min(timeline.steps_before(end), steps)
        if first <= last:
            size = stage.batch_size * run.feed.config.dataset.replication
            own = {"first_step": first, "last_step": last, "global_batch_size": size}
            sources = _sources(run.feed, stage, timeline.position(last)) if isinstance(run.feed, PreparedFeed) else []
            report.append({**own, "sources": sources})
    return report


def _sources(feed: PreparedFeed, stage: Stage, end: Position) -> list[dict[str, Any]]:
    """Shares are of the tokens that weights count, taking each part of a pass to have its part of them."""
    history, timeline = feed.course.whole, feed.timeline
    blend = history.blends[stage.blend]
    after = passes_made(blend, end.epoch, 0 if not end.step and end.epoch > blend.epoch else timeline.first_place(end))
    passes = after - passes_made(blend, stage.start.epoch, stage.place)
    records = history.sources[: len(passes)]
    tokens = passes * [each.weighed for each in records]
    return [
        {"name": record.name, "share": float(share), "repeats": float(count)}
        for record, own, share, count in zip(records, blend.shares, tokens / np.sum(tokens), passes, strict=True)
        if own.passes
    ]
