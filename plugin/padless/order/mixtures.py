"""What a checkpoint holds of a run's sources and mixtures. It is enough to go on without the data of the past."""

import base64
import zlib
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

from padless.data.sources.mds import is_same_content
from padless.util.disk import digest
from padless.util.secrets import config_without_secrets


def stored(name: str, default: object = ...) -> Any:
    """Declare a field that checkpoints hold under this name, whatever the code calls it."""
    return Field(default, validation_alias=name, serialization_alias=name)


def packed_sizes(sizes: np.ndarray) -> str:
    """Write the sizes of a stream's shards as `SourceRecord.shards` holds them, since there may be very many."""
    return base64.b64encode(zlib.compress(sizes.astype("<i8").tobytes())).decode()


class StoredModel(BaseModel):
    """A part of a checkpoint. An unknown field is refused, since ignoring it would silently give another order."""

    model_config = ConfigDict(frozen=True, extra="forbid", populate_by_name=True)


class SourceRecord(StoredModel):
    """A source that the run has had. One whose tokens change becomes another."""

    name: str = stored("name")
    digest: str = stored("digest")  # A checksum of its tokens, or of a stream's index.
    examples: int = stored("sequences", 0)
    tokens: int = stored("tokens", 0)
    # The tokens that count toward its share of a mixture. For a stream, its rows or packs do.
    weighed_tokens: int = stored("weighed", 0)
    keys: dict[str, object] = stored("keys", {})  # To read it again, once it is no longer in the YAML.
    # The rest is for a stream.
    address: str = stored("address", "")
    shards: str = stored("shards", "")  # The rows or packs of each shard, from which Streaming's order follows.
    shard_content: dict[str, str] = stored("shard_content", {})  # Checksums, where the index has none.
    seed: int = stored("seed", 0)  # The run's, as the stream joined it.

    @property
    def shard_sizes(self) -> np.ndarray:
        """The rows or packs of each shard of a stream."""
        return np.frombuffer(zlib.decompress(base64.b64decode(self.shards)), "<i8")

    @property
    def checksum(self) -> str:
        """A checksum of all that is known of its data."""
        return digest([self.digest, self.weighed_tokens, self.shard_content]) if self.shards else self.digest

    def has_data_of(self, other: "SourceRecord") -> bool:
        """Tell whether two records are of the same data, wherever that lies."""
        if self.digest != other.digest or not is_same_content(self.shard_content, other.shard_content):
            return False
        return self.shards == other.shards or np.array_equal(self.shard_sizes, other.shard_sizes)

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
    owed: float = stored("owed", 0)  # By how many places rounding has left it short of its shares so far.


class Share(StoredModel):
    """One source's part in a mixture."""

    passes: float = stored("passes", 1)  # In an epoch, by the source's own keys. 0 once it is removed.
    weight: float | None = stored("weight", None)
    repeat: float | None = stored("repeat", None)
    # The rest is for a mixture that is not joint. A joint mixture of streams has the first two.
    places: int = stored("places", 0)  # The places of one pass.
    rate: float = stored("rate", 0)  # Its places in an epoch. For other than whole passes, only their ratios count.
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
    empty_rate: float = stored("empty", 0)  # The part of all epochs whose last place holds nothing.
    version: int = stored("version", 2)  # The `ORDER_VERSION` that the run began in.

    @property
    def joint_passes(self) -> tuple[float, ...]:
        """The passes that an epoch of a joint mixture makes over each source."""
        return tuple(share.rate / share.places if share.places else share.passes for share in self.shares)

    def size_of(self, epoch: int) -> int:
        return self.first_size if epoch == self.epoch else self.size
