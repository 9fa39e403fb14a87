"""One rank's batches, by epoch and step. `Steps` and Composer's `DataSpec` both read them from here."""

import contextlib
import json
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch

from padless.batching.assignment import assignment_for
from padless.batching.collators import Collator, collator_factory, filler
from padless.batching.cost import Cost, cost_of_model
from padless.batching.data_check import check_data, weights_need_flat_rows
from padless.batching.distributed import all_finish_together, has_peers
from padless.batching.earlier_rules import corrected_row_error, corrections_in, hashes_whole_rows
from padless.batching.fed_model import FedModel, default_model
from padless.batching.fingerprint import RULES
from padless.batching.flat import LOSS_WEIGHTS, Batch, is_flat
from padless.batching.layout import LayoutOptions
from padless.batching.metadata import METADATA, BatchMetadata
from padless.batching.microbatches import Splitter
from padless.batching.opening import open_schedule
from padless.batching.ranks import count_data_ranks
from padless.batching.state import OBJECTIVE, STATE_KEY, LoaderState, Wording, fingerprint_at, load_state, state_of
from padless.batching.timeline import Position
from padless.config.loader import LoaderConfig
from padless.data.examples.columns import SequenceColumns
from padless.data.examples.encoded import Example
from padless.data.leaks import ReadFiles, common_files, files_of
from padless.util.errors import PadlessError, warn_once
from padless.util.json_value import JsonValue

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


# The loaders that have a `holdout`. Those of one file must set the same rows aside, whatever a checkpoint says of that.
_with_holdout: "weakref.WeakSet[RankBatches]" = weakref.WeakSet()
# The loaders that have been given a state, by id, in the order of loading.
_resumed: "weakref.WeakValueDictionary[int, RankBatches]" = weakref.WeakValueDictionary()


def resumed_loaders() -> list["RankBatches"]:
    """Return the loaders of this process that have been given a saved state, the latest first."""
    return list(_resumed.values())[::-1]


def make_batch(
    examples: list[Example], sources: list[int], collator: Collator, epoch: int = 0, *, keeps_groups_whole: bool = False
) -> Batch:
    """Collate some examples, given the source of each. Without any, the batch is filler."""
    groups = [example.sequences() for example in examples] if any(example.forks for example in examples) else None
    sequences = [sequence for group in groups for sequence in group] if groups else examples
    batch, targets = collator(sequences, epoch) if sequences else (filler(collator), [])
    metadata = BatchMetadata([len(sequence.tokens) for sequence in sequences], targets, sources)
    metadata.keeps_groups_whole = keeps_groups_whole
    if groups:
        metadata.examples = [number for number, group in enumerate(groups) for _ in group]
        metadata.sources = [sources[number] for number in metadata.examples]
        metadata.is_first = [index == 0 for group in groups for index in range(len(group))]
        metadata.repeated = [common for example in examples for _, common in ((0, 0), *example.forks)]
        if any(example.margin for example in examples):
            metadata.margins = [example.margin for example in examples]
    if any(example.columns for example in examples):
        no_columns = SequenceColumns({}, {})  # Another source may name none.
        metadata.columns = [
            own for example in examples for own in example.columns or [no_columns] * (1 + len(example.forks))
        ]
    if any(sequence.weights is not None for sequence in sequences):
        if not is_flat(batch):
            raise weights_need_flat_rows()
        batch[LOSS_WEIGHTS] = torch.from_numpy(np.concatenate(list(map(_token_weights, sequences))))[None]
    batch[METADATA] = metadata
    return batch


def _token_weights(sequence: Example) -> np.ndarray:
    return np.ones(len(sequence.tokens), np.float32) if sequence.weights is None else sequence.weights


class RankBatches(torch.utils.data.Dataset[Batch]):
    """Gives this rank's batch of any step. All ranks make one together.

    Attributes:
        data_ranks: How many ranks get batches of their own. With `replication`, the others get copies.
        objective_state: What the objective keeps in checkpoints, such as which weights are DPO's reference.
        prepared_state: The same, as it was when the objective was last prepared.
    """

    def __init__(
        self,
        config: LoaderConfig,
        tokenizer: "PreTrainedTokenizerBase",
        global_batch_size: int,
        rank: int,
        world_size: int,
    ) -> None:
        if tokenizer is None:
            raise PadlessError("padless needs a tokenizer. In a YAML, add the top-level `tokenizer` key.")
        self.config, self.tokenizer = config, tokenizer
        self.data_ranks = count_data_ranks(world_size, config.dataset.replication)
        self.data_rank, self._replica = divmod(rank, config.dataset.replication)
        self.collator = collator_factory(config.keys.collator)(config.collator, tokenizer)
        with all_finish_together() if world_size > 1 else contextlib.nullcontext():
            self.schedule = open_schedule(config, tokenizer, global_batch_size)
        self.schedule.dataset.start("evaluation" if config.keys.evaluation else "training")
        for warning in check_data(self.schedule, config):
            warn_once(warning)
        self.keeps_groups_whole = self.schedule.dataset.keeps_groups_whole
        self.assignment = assignment_for(config, self.schedule, self.data_ranks, can_ask_ranks=has_peers())
        self.split = Splitter(
            self.collator, config.dataset.max_seq_len, finds_prefixes=config.shares_prefixes, data_ranks=self.data_ranks
        )
        self.objective_state: dict[str, JsonValue] | None = None
        self.prepared_state: dict[str, JsonValue] | None = None
        self._lock = threading.Lock()  # The schedule keeps what it has last worked out.
        self._awaits_corrections = False  # Whether it has resumed from earlier rules, on rows that are yet unread.
        self._has_holdout_of_checkpoint = False
        if any(source.dataset.holdout for source in config.sources):
            _with_holdout.add(self)
            self._align_holdouts()

    def __len__(self) -> int:
        return self.steps_in(self.schedule.resumed_at.epoch)

    def __getitem__(self, position: Position) -> Batch:
        batch = self.of_rank(self.data_rank, position)
        metadata: BatchMetadata = batch[METADATA]
        metadata.is_replica, metadata.is_skipped = self._replica > 0, self.schedule.is_left_out(position)
        if self.data_ranks == 1:  # There is nobody to ask.
            metadata.rank_loads, metadata.step = [], metadata.own_counts
        return batch

    def steps_in(self, epoch: int) -> int:
        return self.schedule.timeline.steps_in(epoch)

    def of_rank(self, data_rank: int, position: Position) -> Batch:
        """Make any rank's batch of a step."""
        with self._lock:
            part = self.assignment.read(position, data_rank)
            batch = self._collate(part.examples, part.sources, position.epoch)
        if self._awaits_corrections and (causes := corrections_in(part.counts or ())):
            raise corrected_row_error(causes)
        metadata: BatchMetadata = batch[METADATA]
        metadata.origins, metadata.counts = part.origins, part.counts
        if part.origins is not None:
            dataset, files = self.schedule.dataset, set(zip(part.sources, part.origins["file"].tolist(), strict=True))
            metadata.file_names = {
                (source, file): (dataset.names[source], dataset.inputs[source][file].name) for source, file in files
            }
        metadata.rank_loads, metadata.step = part.rank_loads, part.step
        return batch

    def examples(self) -> Iterator[list[Example]]:
        """Yield every example of the data once, in the order of the files, some at a time."""
        dataset = self.schedule.dataset
        return (dataset.read(indices)[1].examples for indices in dataset.scan())

    def example_count(self) -> int | None:
        """Count the examples of the data, if that is known without reading it."""
        stores = self.schedule.dataset.known_stores()
        return sum(map(len, stores)) if stores else None

    def microbatches(self, examples: list[Example], options: LayoutOptions) -> list[Batch]:
        """Collate any examples into the smallest microbatches that training has. All ranks call this together."""
        return self.split(self._collate(examples, [0] * len(examples), 0), 1, options)

    def layout_options(self, model: FedModel | None = None) -> LayoutOptions | None:
        """Return what the given model, or else the default one, would do with a flat row. None if there is no model."""
        model = model or default_model()
        if model is not None:
            return model.layout_options()
        keys = self.config.keys
        return LayoutOptions(bool(keys.share_prefixes)) if keys.given("share_prefixes") else None

    def balance_for(self, model_config: Mapping[str, JsonValue]) -> None:
        """Balance ranks by the work of this model from now on. All ranks call this before the same step."""
        cost = cost_of_model(model_config, self.config.dataset.max_seq_len)
        if cost != self.assignment.cost:
            with self._lock:
                self._assign_by(cost)

    def save_state(self, position: Position) -> LoaderState:
        """Return the state that resumes at this step."""
        with self._lock:
            fingerprint = fingerprint_at(self.schedule, position)
        if self._awaits_corrections:
            del fingerprint[RULES]
        if self.objective_state:
            fingerprint[OBJECTIVE] = self.objective_state
        return state_of(fingerprint, position)

    def load_state(self, state: object, wording: Wording) -> Position:
        """Go on from a saved state, and return its next step."""
        if self in _with_holdout and isinstance(state, Mapping) and STATE_KEY in state:
            self._has_holdout_of_checkpoint = hashes_whole_rows(json.loads(state["fingerprint"]))
            if self._has_holdout_of_checkpoint:
                self._hash_whole_rows()
                self._align_holdouts()
        with self._lock:
            saved = load_state(state, self.schedule, self.config.dataset, wording)
        self._awaits_corrections = self.config.dataset.on_change != "continue" and not saved.corrections.is_complete
        self.objective_state = saved.fingerprint.get(OBJECTIVE) or self.objective_state
        _resumed[id(self)] = self
        return saved.position

    def files(self) -> list[ReadFiles]:
        """Return the files of each source, with its keys."""
        return files_of(self.config, self.schedule.dataset)

    def _align_holdouts(self) -> None:
        """Make each evaluation loader follow a training loader of its files that has taken a checkpoint's holdout."""
        loaders = list(_with_holdout)
        for resumed in (loader for loader in loaders if loader._has_holdout_of_checkpoint):
            trained = [file for source in resumed.files() for file in source.inputs]
            for loader in loaders:
                files = [file for source in loader.files() for file in source.inputs]
                if loader.config.keys.evaluation and any(common_files(trained, files)):
                    loader._hash_whole_rows()

    def _hash_whole_rows(self) -> None:
        config = self.config.with_holdout_by_all_fields()
        if config == self.config:
            return
        with self._lock:
            earlier, self.config = self.schedule, config
            self.schedule = open_schedule(
                config, self.tokenizer, earlier.batch_size, may_download=True, reopened=earlier
            )
            self.schedule.set_length(earlier.duration, earlier.subset)
            self._assign_by(self.assignment.cost)

    def _assign_by(self, cost: Cost) -> None:
        self.assignment = assignment_for(self.config, self.schedule, self.data_ranks, cost, can_ask_ranks=has_peers())

    def _collate(self, examples: list[Example], sources: list[int], epoch: int) -> Batch:
        return make_batch(examples, sources, self.collator, epoch, keeps_groups_whole=self.keeps_groups_whole)
