"""Evaluation by generation, as a Composer callback."""

from collections.abc import Mapping
from typing import Any

from composer.core import Callback, Event, State, get_precision_context
from composer.loggers import Logger
from composer.utils import create_interval_scheduler, dist

from padless.config.evaluation import WHERE, EvaluationKeys
from padless.evaluation.generation import check_options
from padless.evaluation.metrics import text_metrics
from padless.evaluation.sets import Evaluation, Subject
from padless.integrations.composer.data_spec import Loader
from padless.integrations.composer.guards import tensor_parallel_degree
from padless.integrations.composer.internals import unwrapped_model
from padless.integrations.composer.models import FlatRowModel, device_of
from padless.integrations.composer.object_stores import Destination
from padless.util.errors import PadlessError

__all__ = ["GenerationEval"]


class GenerationEval(Callback):
    """`padless_generation_eval`. The arguments are the keys of its YAML, which docs/evaluation.md lists."""

    def __init__(self, **keys: Any) -> None:
        self._keys = EvaluationKeys.parse(keys, WHERE)
        text_metrics(self._keys.metrics)
        check_options(self._keys)
        try:
            ends = {Event.BATCH_END, Event.EPOCH_END}
            self._is_due = create_interval_scheduler(self._keys.interval, checkpoint_events=False, final_events=ends)
        except ValueError:
            raise PadlessError(
                f"`{WHERE}.interval` cannot be {self._keys.interval!r}. Use a time, such as 500ba."
            ) from None
        self._evaluation: Evaluation | None = None
        self._last_step: int | None = None

    def _training_keys(self, state: State) -> Mapping[str, Any]:
        if not isinstance(state.train_dataloader, Loader):
            return {}
        return state.train_dataloader.dataset.feed.config.dataset.given_values()

    def _read_sets(self, state: State) -> Evaluation:
        if self._evaluation is None:
            if (tokenizer := getattr(unwrapped_model(state), "tokenizer", None)) is None:
                raise PadlessError(f"`{WHERE}` needs a `HuggingFaceModel` that was given its tokenizer.")
            self._evaluation = Evaluation(self._keys, self._training_keys(state), tokenizer)
            self._destination = Destination(self._keys.output_dir, state.run_name)
        return self._evaluation

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.FIT_START:
            self._read_sets(state)
            is_due = self._keys.eval_first and state.timestamp.batch == 0
        elif event in (Event.BATCH_END, Event.EPOCH_END):
            is_due = self._is_due(state, event)
        else:
            is_due = event == Event.FIT_END
        if is_due and self._last_step != state.timestamp.batch.value:
            self.evaluate(state, logger)

    def evaluate(self, state: State, logger: Logger) -> dict[str, dict[str, Any]]:
        """Evaluate now, on all ranks together. Returns each set's scores, and the address of its `predictions`."""
        evaluation, model = self._read_sets(state), unwrapped_model(state)
        self._last_step = step = state.timestamp.batch.value
        subject = Subject(
            model,
            device_of(state),
            state.rank_zero_seed,
            takes_flat_rows=isinstance(model, FlatRowModel) and model.takes_flat_rows,
            is_sharded=dist.get_world_size() > 1 and not state.is_model_ddp,
            ranks_a_model=tensor_parallel_degree(state),
        )
        with get_precision_context(state.precision, state.precision_config, fp8_autocast_enabled=False):
            results = evaluation.run(subject, step, self._destination.save)
        for name, scores in results.items():
            logger.log_metrics(
                {f"metrics/generation/{name}/{key}": v for key, v in evaluation.as_metrics(name, scores).items()}
            )
        return results
