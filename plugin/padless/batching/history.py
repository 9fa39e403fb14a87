"""What a checkpoint and an order file hold of a run's course. It is enough to go on without the data of the past."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from padless.batching.timeline import Stage


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class SourceRecord(Record):
    name: str
    digest: str  # Of its tokens.
    sequences: int = 0
    tokens: int = 0
    weighed: int = 0  # The tokens that a weight counts.
    keys: dict[str, Any] = {}  # To read it again, once it is no longer in the YAML.


class Cursor(Record):
    """Where a source is in its endless succession of passes, counted in places."""

    position: int = 0
    segment: tuple[int, int] = (0, 0)  # The stretch that it is in the midst of: see `Cycle`.
    # The sizes of the leftovers of a joint blend, which come before its passes. None until they are worked out.
    leftovers: list[int] | None = []
    is_balanced: bool = False


class Share(Record):
    """One source's part in a blend."""

    passes: float = 1  # In an epoch, by the source's own keys. 0 once it is removed.
    weight: float | None = None
    repeat: float | None = None
    # The rest is for a blend that is not joint.
    places: int = 0  # Of one pass.
    rate: float = 0  # Its places in an epoch. Where they are no whole passes, only the ratios of the rates count.
    quota: int | None = None  # Where they are whole passes: its places in what is left of the first epoch.
    taken: int = 0  # Its places in that epoch before the blend began.
    cursor: Cursor = Cursor()


class Blend(Record):
    """A mix, from where it begins. A joint one shuffles all its sources as one, and only a run's first can be."""

    shares: list[Share]  # In the order of `History.sources`, as far as they had come.
    size: int  # The places of an epoch.
    first_size: int  # Those of the epoch that it begins in.
    epoch: int = 0
    place: int = 0
    is_joint: bool = False
    planned: int = 0  # How many of the key `stages` have begun.

    def size_of(self, epoch: int) -> int:
        return self.first_size if epoch == self.epoch else self.size


class History(Record):
    stages: list[Stage]
    origin: str = ""  # Names the run's order file.
    skipped: list[int] = []
    sources: list[SourceRecord] = []  # Every one that the run has had. A changed one is another.
    blends: list[Blend] = []
    schedule: list[dict[str, Any]] = []  # The key `stages`.
