"""The interface of the sources that a mixed order draws from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from padless.config.loader import LoaderConfig
from padless.data.concat import ConcatDataset
from padless.data.dataset import Dataset
from padless.order.mixtures import Mixture, Share, SourceRecord
from padless.order.planner import MixturePlanner
from padless.util.json_value import JsonValue

SHARDS = "content of the shards"  # The entry of a checkpoint's settings that has each stream's checksums.


class SourcePool(ABC):
    """The sources of the YAML, and earlier ones that can be reopened. It keeps what takes a while to open or shuffle.

    Attributes:
        records, shares: These describe the present sources.
        keys_followed: What `Order.keys_followed` is for their mixture.
        knows_lengths: Whether the tokens of any step can be counted without reading rows.
        reopens_past_sources: Whether sources that are no longer trained on are opened too. Only reports need them.
    """

    records: list[SourceRecord]
    shares: list[Share]
    keys_followed: tuple[str, ...]
    knows_lengths = True
    reopens_past_sources = False

    def __init__(self, config: LoaderConfig, dataset: ConcatDataset) -> None:
        self.config, self.dataset = config, dataset

    @abstractmethod
    def planner(self, records: Sequence[SourceRecord], first_batch_size: int) -> MixturePlanner:
        """Return the planner for all the sources that a run has had."""

    @abstractmethod
    def past_dataset(self, record: SourceRecord) -> Dataset | None:
        """Open a source that is no longer in the YAML, or return None if its data is gone."""

    @abstractmethod
    def fingerprint(self) -> dict[str, object]:
        """Return `Order.fingerprint` for the present sources."""

    @abstractmethod
    def joint_mixture_of(
        self, data_digest: str, settings: Mapping[str, JsonValue], batch_size: int
    ) -> tuple[list[SourceRecord], Mixture] | None:
        """Work out the sources and the mixture of a checkpoint that lists none, if they can be found."""

    def tokens_of(self, records: Sequence[SourceRecord]) -> list[float]:
        """Return the tokens of a pass over each of a run's sources. Without `knows_lengths`, they are estimates."""
        return [record.tokens for record in records]
