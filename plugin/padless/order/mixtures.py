"""What a checkpoint holds of a run's sources and mixtures. It is enough to go on without the data of the past."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator

from padless.util.secrets import config_without_secrets


def stored(name: str, default: object = ...) -> Any:
    """Declare a field that checkpoints hold under this name, whatever the code calls it."""
    return Field(default, validation_alias=name, serialization_alias=name)


class StoredModel(BaseModel):
    """A part of a checkpoint. An unknown field is refused, since ignoring it would silently give another order."""

    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True)


class SourceRecord(StoredModel):
    """A source that the run has had. One whose tokens change becomes another."""

    name: str = stored("name")
    digest: str = stored("digest")  # A checksum of its tokens.
    examples: int = stored("sequences", 0)
    tokens: int = stored("tokens", 0)
    weighed_tokens: int = stored("weighed", 0)  # The tokens that count toward its share of a mixture.
    keys: dict[str, object] = stored("keys", {})  # To read it again, once it is no longer in the YAML.

    @field_validator("keys")
    @classmethod
    def _strip_keys(cls, keys: dict[str, object]) -> object:
        """An earlier checkpoint may hold a signed address, which must not pass into the next."""
        return config_without_secrets(keys)


class Cursor(StoredModel):
    """Where a source is in its endless succession of passes, counted in places."""

    position: int = stored("position", 0)
    segment: tuple[int, int] = stored("segment", (0, 0))  # The segment that it is in the midst of: see `Cycle`.
    # The sizes of the passes that a joint mixture left unfinished, which come first. None until they are worked out.
    leftovers: list[int] | None = stored("leftovers", [])
    is_balanced: bool = stored("is_balanced", False)  # Whether long and short examples alternate.


class Share(StoredModel):
    """One source's part in a mixture."""

    passes: float = stored("passes", 1)  # In an epoch, by the source's own keys. 0 once it is removed.
    weight: float | None = stored("weight", None)
    repeat: float | None = stored("repeat", None)
    # The rest is for a mixture that is not joint.
    places: int = stored("places", 0)  # The places of one pass.
    rate: float = stored(
        "rate", 0
    )  # Its places in an epoch. For other than whole passes, only the rates' ratios count.
    quota: int | None = stored("quota", None)  # For whole passes, its places in what is left of the first epoch.
    taken: int = stored("taken", 0)  # Its places in that epoch before the mixture began.
    cursor: Cursor = stored("cursor", Cursor())


class Mixture(StoredModel):
    """The shares of the sources, from the epoch and place where they begin to hold.

    A *joint* mixture shuffles all its sources as one, and only a run's first can be. Any other interleaves them.
    """

    shares: list[Share] = stored("shares")  # In the order of the run's `SourceRecord`s, as far as those had come.
    size: int = stored("size")  # The places of an epoch.
    first_size: int = stored("first_size")  # The places of the epoch that it begins in.
    epoch: int = stored("epoch", 0)
    place: int = stored("place", 0)
    is_joint: bool = stored("is_joint", False)
    stages_begun: int = stored("planned", 0)  # How many entries of the key `stages` have begun.

    def size_of(self, epoch: int) -> int:
        return self.first_size if epoch == self.epoch else self.size
