"""The loaders, as Composer takes them."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from composer.core import DataSpec, State
from composer.utils import dist
from typing_extensions import Unpack

from padless.batching.collators import filler
from padless.batching.counters import count_samples, token_counter
from padless.batching.flat import Batch, is_flat
from padless.batching.loader import BatchLoader
from padless.batching.rank_batches import RankBatches
from padless.batching.ranks import count_data_ranks
from padless.batching.state import LoaderState, Wording
from padless.batching.timeline import Position
from padless.cli.preflight import HOW_TO_START_AFRESH, check_replication
from padless.config.arguments import DatasetKeys, LoaderArguments
from padless.config.dataset import FinetuningConfig, GroupsConfig, PreferenceConfig, TextConfig
from padless.config.keys import check_count
from padless.config.loader import LoaderConfig, parse_loader
from padless.data.leaks import check_holdout
from padless.integrations.composer import guards
from padless.integrations.composer.clock_sampler import ClockSampler
from padless.integrations.composer.internals import CallingTrainer
from padless.integrations.composer.models import FlatRowModel
from padless.model.objective import CrossEntropy
from padless.util.errors import PadlessError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["build_finetuning_loader", "build_groups_loader", "build_preference_loader", "build_text_loader"]


def build_finetuning_loader(
    tokenizer: "PreTrainedTokenizerBase", device_batch_size: int, dataset: DatasetKeys, **keys: Unpack[LoaderArguments]
) -> DataSpec:
    """Build the loader `padless_finetuning`, for prompts with responses and for chats.

    Args:
        tokenizer: The model's tokenizer.
        device_batch_size: The examples of a step on each rank, or their packs.
        dataset: The keys that a YAML has under `dataset`, such as `path` and `max_seq_len`.
        **keys: The loader's own keys, such as `seed`, `num_workers` and `evaluation`.

    Returns:
        The `DataSpec` to give Composer's `Trainer`, whole.

    Example:
        >>> loader = build_finetuning_loader(tokenizer, 8, {"path": "train.jsonl", "max_seq_len": 1024}, seed=17)
        >>> Trainer(model=CausalLM(model, tokenizer), train_dataloader=loader, max_duration="1ep")
    """
    return build_loader(parse_loader(FinetuningConfig, {"dataset": dataset, **keys}), tokenizer, device_batch_size)


def build_preference_loader(
    tokenizer: "PreTrainedTokenizerBase", device_batch_size: int, dataset: DatasetKeys, **keys: Unpack[LoaderArguments]
) -> DataSpec:
    """Build the loader `padless_preference`, for prompts with a chosen and a rejected answer.

    Args:
        tokenizer: The model's tokenizer.
        device_batch_size: The pairs of a step on each rank, or their packs.
        dataset: The keys that a YAML has under `dataset`, such as `path` and `max_seq_len`.
        **keys: The loader's own keys, such as `seed`, `num_workers` and `evaluation`.

    Returns:
        The `DataSpec` to give Composer's `Trainer`, whole.
    """
    return build_loader(parse_loader(PreferenceConfig, {"dataset": dataset, **keys}), tokenizer, device_batch_size)


def build_groups_loader(
    tokenizer: "PreTrainedTokenizerBase", device_batch_size: int, dataset: DatasetKeys, **keys: Unpack[LoaderArguments]
) -> DataSpec:
    """Build the loader `padless_groups`, for prompts with any number of completions. The model needs an `objective`.

    Args:
        tokenizer: The model's tokenizer.
        device_batch_size: The groups of a step on each rank, or their packs.
        dataset: The keys that a YAML has under `dataset`, such as `path`, `columns` and `max_seq_len`.
        **keys: The loader's own keys, such as `seed`, `num_workers` and `evaluation`.

    Returns:
        The `DataSpec` to give Composer's `Trainer`, whole.
    """
    return build_loader(parse_loader(GroupsConfig, {"dataset": dataset, **keys}), tokenizer, device_batch_size)


def build_text_loader(
    tokenizer: "PreTrainedTokenizerBase", device_batch_size: int, dataset: DatasetKeys, **keys: Unpack[LoaderArguments]
) -> DataSpec:
    """Build the loader `padless_text`, for documents and arrays of tokens.

    Args:
        tokenizer: The model's tokenizer.
        device_batch_size: The sequences of a step on each rank, or their packs.
        dataset: The keys that a YAML has under `dataset`, such as `path` and `max_seq_len`.
        **keys: The loader's own keys, such as `seed`, `num_workers` and `evaluation`.

    Returns:
        The `DataSpec` to give Composer's `Trainer`, whole.
    """
    return build_loader(parse_loader(TextConfig, {"dataset": dataset, **keys}), tokenizer, device_batch_size)


def build_loader(config: LoaderConfig, tokenizer: "PreTrainedTokenizerBase", device_batch_size: int) -> DataSpec:
    """Build any of the loaders, for this rank. All ranks call this together."""
    check_count(
        "The batch size of a device, from `global_train_batch_size` or `device_eval_batch_size`,", device_batch_size
    )
    count_tokens, world_size = token_counter(config.keys.token_counter), dist.get_world_size()
    global_batch_size = device_batch_size * count_data_ranks(world_size, config.dataset.replication)
    batches = _SavedBatches(config, tokenizer, global_batch_size, dist.get_global_rank(), world_size)
    loader = Loader(batches, device_batch_size)
    return DataSpec(
        loader, split_batch=loader.split, get_num_samples_in_batch=count_samples, get_num_tokens_in_batch=count_tokens
    )


def _check_holdouts(state: State) -> None:
    if isinstance(state.train_dataloader, Loader):
        for evaluator in state.evaluators or ():
            if isinstance(loader := evaluator.dataloader.dataloader, Loader):
                name = f"The loader `{evaluator.label}`"
                check_holdout(state.train_dataloader.dataset.files(), loader.dataset.files(), name)


class _SavedBatches(RankBatches):
    """Composer looks for a loader's state on its data set."""

    @cached_property
    def sampler(self) -> ClockSampler:
        return ClockSampler(self)

    def state_dict(self, num_samples: int | None = None, from_beginning: bool = True) -> LoaderState:
        return self.save_state(self.sampler.position(num_samples))

    def load_state_dict(self, state: object) -> None:
        self.sampler.seek(self.load_state(state, Wording("global_train_batch_size", HOW_TO_START_AFRESH)))


class Loader(BatchLoader):
    """The `DataLoader` that Composer reads. Under a trainer, it takes its position from the trainer's clock."""

    sampler: ClockSampler

    def __init__(self, batches: _SavedBatches, device_batch_size: int) -> None:
        super().__init__(batches, batches.sampler)
        self._trainer: CallingTrainer | None = None
        # `auto` microbatching starts from this, which torch allows to be set only if it does the batching.
        object.__setattr__(self, "batch_size", device_batch_size)

    def __len__(self) -> int:
        """Count all the steps of the current epoch."""
        self.sampler.run_length.note_subset()
        return self.dataset.steps_in(self.sampler.position(None).epoch)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]  # torch names a private class.
        trainer = CallingTrainer.find()
        if trainer is None:
            return self._read_and_count()
        self._trainer, state = trainer, trainer.state
        self._meet_model(trainer)
        _check_holdouts(state)
        if not trainer.is_training:
            self._check_suits_evaluation()
            return self.read(Position(), self.dataset.steps_in(0))
        guards.guard_training(trainer)
        if state.dataloader is not self:  # The user's own iterable stands between, and Composer seeks in that.
            self._check_stages_can_begin()
            return self._read_and_count()
        trainer.leave_seeking_to_the_loader()
        self.dataset.schedule.require_duration()
        first = self.sampler.position(None)
        return self.read(first, self.dataset.steps_in(first.epoch))

    def _meet_model(self, trainer: CallingTrainer) -> None:
        """Refuse a model that cannot take this loader's batches, and let its objective see the run's data."""
        batches, model, state = self.dataset, trainer.model, trainer.state
        check_replication(batches.config.dataset.replication, guards.tensor_parallel_degree(state), "dataset")
        guards.check_objective_takes_loader(model, keeps_groups_whole=batches.keeps_groups_whole)
        if isinstance(model, FlatRowModel):
            batches.balance_for(model.config_values())
        if is_flat(filler(batches.collator)):
            guards.check_model_reads_flat_rows(trainer)
        if isinstance(model, FlatRowModel) and not isinstance(model.objective, CrossEntropy):
            model.prepare_objective(self._loaders_of_the_same_kind(state), state)

    def _loaders_of_the_same_kind(self, state: State) -> list[RankBatches]:
        eval_loaders = [evaluator.dataloader.dataloader for evaluator in state.evaluators or ()]
        loaders = [loader for loader in (state.train_dataloader, *eval_loaders, self) if isinstance(loader, Loader)]
        distinct = dict.fromkeys(loader.dataset for loader in loaders)
        return [batches for batches in distinct if batches.keeps_groups_whole == self.dataset.keeps_groups_whole]

    def _check_suits_evaluation(self) -> None:
        config = self.dataset.config
        if any(source.dataset.holdout and not source.dataset.takes_held_out for source in config.sources):
            raise PadlessError("This eval loader has the training side of `holdout`. Give it `evaluation=True`.")
        if config.drop_last:
            raise PadlessError("With `drop_last`, this eval loader would leave rows out. Give it `evaluation=True`.")

    def _check_stages_can_begin(self) -> None:
        if self.dataset.schedule.lacks_duration:
            raise PadlessError(
                "A stage at a fraction of the run would never begin, since the run's length is known only where a "
                "`Trainer` reads the loader itself. Give that stage's `at` in steps, such as `500ba`."
            )

    def _read_and_count(self) -> Iterator[Batch]:
        first = self.sampler.opens_at
        self.sampler.count(first)
        for step, batch in enumerate(self.read(first, self.dataset.steps_in(first.epoch)), first.step + 1):
            if step > first.step + 1:  # A look at one batch is harmless.
                self._check_stages_can_begin()
            self.sampler.count(Position(first.epoch, step))
            yield batch

    def split(self, batch: Batch, microbatch_size: int | float) -> list[Batch]:
        """Composer calls this on every rank for each step, and again after any rank has run out of memory."""
        trainer, options = self._trainer, None
        if trainer is not None and trainer.is_alive:
            trainer.keep_out_of_memory_hooks()
            if is_flat(batch) and isinstance(trainer.model, FlatRowModel):
                # An overflow may have cut the check short on some ranks only, so each try at the first step repeats it.
                is_first_step = trainer.is_training and not trainer.has_trained_a_step
                trainer.model.run_check(trainer.state, again=is_first_step)
                options = trainer.model.layout_options()
        else:
            options = self.dataset.layout_options()
        return self.dataset.split(batch, microbatch_size, options)
