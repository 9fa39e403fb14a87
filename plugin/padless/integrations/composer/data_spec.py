"""The loaders, as Composer takes them."""

from collections.abc import Iterator
from typing import Any

from composer.core import DataSpec
from composer.utils import dist

from padless.batching.collators import filler
from padless.batching.counters import count_samples, token_counter
from padless.batching.flat import Batch, is_flat
from padless.batching.loader import BatchLoader
from padless.batching.rank_batches import RankBatches
from padless.batching.ranks import count_data_ranks
from padless.batching.state import Wording
from padless.batching.timeline import Position
from padless.config.dataset import FinetuningConfig, PreferenceConfig, TextConfig
from padless.config.loader import LoaderConfig, parse_loader
from padless.integrations.composer import guards
from padless.integrations.composer.clock_sampler import ClockSampler
from padless.integrations.composer.internals import CallingTrainer
from padless.integrations.composer.models import FlatRowModel
from padless.util.errors import PadlessError, warn_once

__all__ = ["build_finetuning_loader", "build_preference_loader", "build_text_loader"]

HOW_TO_START_AFRESH = (
    "To start the data afresh, name the checkpoint in `load_path`, with a new `save_folder`, and set "
    "`load_weights_only: true`."
)


def build_finetuning_loader(tokenizer: Any, device_batch_size: int, dataset: Any, **keys: Any) -> DataSpec:
    """`padless_finetuning`. The arguments are the keys of its YAML, which docs/keys.md lists."""
    return build_loader(parse_loader(FinetuningConfig, {"dataset": dataset, **keys}), tokenizer, device_batch_size)


def build_preference_loader(tokenizer: Any, device_batch_size: int, dataset: Any, **keys: Any) -> DataSpec:
    """`padless_preference`. The arguments are the keys of its YAML, which docs/keys.md lists."""
    return build_loader(parse_loader(PreferenceConfig, {"dataset": dataset, **keys}), tokenizer, device_batch_size)


def build_text_loader(tokenizer: Any, device_batch_size: int, dataset: Any, **keys: Any) -> DataSpec:
    """`padless_text`. The arguments are the keys of its YAML, which docs/keys.md lists."""
    return build_loader(parse_loader(TextConfig, {"dataset": dataset, **keys}), tokenizer, device_batch_size)


def build_loader(config: LoaderConfig, tokenizer: Any, device_batch_size: int) -> DataSpec:
    if not isinstance(device_batch_size, int) or device_batch_size < 1:
        raise PadlessError(f"The batch size of a device must be a whole number from 1, not {device_batch_size!r}.")
    count_tokens, world_size = token_counter(config.keys.token_counter), dist.get_world_size()
    global_batch_size = device_batch_size * count_data_ranks(world_size, config.dataset.replication)
    batches = _SavedBatches(config, tokenizer, global_batch_size, dist.get_global_rank(), world_size)
    loader = Loader(batches, device_batch_size)
    return DataSpec(
        loader, split_batch=loader.split, get_num_samples_in_batch=count_samples, get_num_tokens_in_batch=count_tokens
    )


class _SavedBatches(RankBatches):
    """Composer looks for a loader's state on its data set."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.sampler = ClockSampler(self)

    def state_dict(self, num_samples: int | None = None, from_beginning: bool = True) -> dict[str, Any]:
        return self.save_state(self.sampler.position(num_samples))

    def load_state_dict(self, state: Any) -> None:
        self.sampler.seek(self.load_state(state, Wording("global_train_batch_size", HOW_TO_START_AFRESH)))


class Loader(BatchLoader):
    sampler: ClockSampler

    def __init__(self, batches: _SavedBatches, device_batch_size: int) -> None:
        super().__init__(batches, batches.sampler)
        self._trainer: CallingTrainer | None = None
        # `auto` microbatching starts from this, which torch allows to be set only if it does the batching.
        object.__setattr__(self, "batch_size", device_batch_size)

    def __len__(self) -> int:
        """All the steps of the current epoch."""
        self.sampler.run_length.note_subset()
        return self.dataset.steps_in(self.sampler.position(None).epoch)

    def __iter__(self) -> Iterator[Batch]:
        trainer, config = CallingTrainer.find(), self.dataset.config
        if trainer is None:
            return self._read_and_count()
        self._trainer, state = trainer, trainer.state
        guards.check_replication(config.dataset.replication, guards.tensor_parallel_degree(state), "dataset")
        guards.check_objective_takes_loader(trainer.model, keeps_groups_whole=config.dataset.keeps_groups_whole)
        if config.dataset.keeps_groups_whole:
            others = [state.train_dataloader, *(each.dataloader.dataloader for each in state.evaluators or ())]
            loaders = [each.dataset for each in (*others, self) if isinstance(each, Loader)]
            trainer.model.prepare_objective(
                [each for each in dict.fromkeys(loaders) if each.keeps_groups_whole], state
            )
        if is_flat(filler(self.dataset.collator)):
            guards.check_model_reads_flat_rows(trainer)
        if not trainer.is_training:
            if any(each.dataset.holdout and not each.dataset.takes_held_out for each in config.sources):
                raise PadlessError("This eval loader has the training side of `holdout`. Give it `evaluation=True`.")
            if config.drop_last:
                warn_once("With `drop_last`, evaluation leaves rows out. Give an eval loader `evaluation=True`.")
            return self.read(Position(), self.dataset.steps_in(0))
        guards.guard_training(trainer)
        if state.dataloader is not self:  # The user's own iterable stands between, and Composer seeks in that.
            return self._read_and_count()
        trainer.leave_seeking_to_the_loader()
        self.dataset.schedule.require_duration()
        first = self.sampler.position(None)
        return self.read(first, self.dataset.steps_in(first.epoch))

    def _read_and_count(self) -> Iterator[Batch]:
        first = self.sampler.opens_at
        if self.dataset.schedule.lacks_duration:
            warn_once("A stage at a fraction of the run begins only where a `Trainer` reads the loader itself.")
        self.sampler.count(first)
        for step, batch in enumerate(self.read(first, self.dataset.steps_in(first.epoch)), first.step + 1):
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
