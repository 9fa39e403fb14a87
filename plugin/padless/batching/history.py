"""What a checkpoint and an order file hold of a run's schedule."""

from typing_extensions import TypedDict

from padless.batching.timeline import Stage
from padless.order.mixtures import Mixture, SourceRecord, StoredModel, stored


class PlannedStage(TypedDict):
    """An entry of the key `stages`."""

    at: str
    weights: dict[str, float]


class History(StoredModel):
    """The stages that a run has been through. It is enough to go on without the data of the past."""

    stages: list[Stage] = stored("stages")
    run_id: str = stored("origin", "")  # It names the run's order file.
    skipped_steps: list[int] = stored("skipped", [])
    # The rest is for prepared sources and streams, whose mixture may change.
    sources: list[SourceRecord] = stored("sources", [])
    mixtures: list[Mixture] = stored("blends", [])
    planned_stages: list[PlannedStage] = stored("schedule", [])
