"""Evaluation by generation, as a Composer callback."""

import glob
from collections.abc import Mapping

from composer.core import Callback, Event, State, get_precision_context
from composer.loggers import Logger
from composer.utils import create_interval_scheduler, dist
from typing_extensions import Unpack

from padless.config.arguments import GenerationEvalArguments
from padless.config.evaluation import CALLBACK_NAME, EvaluationKeys
from padless.config.values import YamlValue
from padless.evaluation.generation import check_options
from padless.evaluation.metrics import Summary, text_metrics
from padless.evaluation.sets import EvaluatedModel, Evaluation
from padless.integrations.composer.data_spec import Loader
from padless.integrations.composer.guards import tensor_parallel_degree
from padless.integrations.composer.internals import unwrapped_model
from padless.integrations.composer.models import FlatRowModel, device_of
from padless.integrations.composer.object_stores import Destination
from padless.integrations.composer.outputs import OutputGuard
from padless.util.errors import PadlessError

__all__ = ["GenerationEval"]


class GenerationEval(Callback):
    """A Composer callback that generates an answer for every row of some sets, and scores the answers.

    Each evaluation logs `metrics/generation/SET/METRIC` and writes `SET-stepN.jsonl`. It leaves the weights and the
    random generators as they were. In a YAML, it is `padless_generation_eval`. See docs/evaluation.md.

    Args:
        dataset: One set: the keys of a fine-tuning `dataset`, and optionally `name` and `reference_field`. It takes
            `max_seq_len`, the chat settings and the templates from the training data, unless it has its own.
        datasets: Several sets in the place of `dataset`: a mapping from name to set, or a list of sets with a `name`.
        metrics: Any of `token_f1`, `exact_match`, `rouge_l`, `loss` and those that other packages add. The default is
            the first two. With `loss` alone, nothing is generated.
        answer_pattern: A regular expression. Only its last match is scored, or that match's first group.
        group_by: A field of the rows. Each of its values gets scores of its own.
        max_new_tokens: The most tokens in an answer, 64 by default.
        batch_size: The rows that a rank answers at once, 8 by default.
        stop: Strings that end an answer.
        generation_kwargs: transformers' generation options. The default is greedy decoding.
        output_dir: The folder or object-store address for the predictions, `predictions` by default. It may hold
            `{run_name}`.
        interval: How often to evaluate, such as `500ba`. The default is `1ep`. The end of training is always evaluated.
        eval_first: Whether to evaluate before the first step too.
        overwrite: Whether another run's predictions may be replaced. By default, the trainer's `save_overwrite`.

    Example:
        >>> callback = padless.GenerationEval(dataset={"path": "val.jsonl"}, max_new_tokens=32, interval="500ba")
        >>> Trainer(model=model, train_dataloader=loader, max_duration="2ep", callbacks=[callback]).fit()
    """

    def __init__(self, **keys: Unpack[GenerationEvalArguments]) -> None:
        self._keys = EvaluationKeys.parse(keys, CALLBACK_NAME)
        text_metrics(self._keys.metrics)  # A wrong name fails before training starts.
        check_options(self._keys)
        interval, final_events = self._keys.interval, {Event.BATCH_END, Event.EPOCH_END}
        try:
            self._is_due = create_interval_scheduler(interval, checkpoint_events=False, final_events=final_events)
        except ValueError:
            raise PadlessError(
                f"`{CALLBACK_NAME}.interval` cannot be {interval!r}. Use a time, such as 500ba."
            ) from None
        self._evaluation: Evaluation | None = None
        self._last_step: int | None = None
        self._guard = OutputGuard("predictions", CALLBACK_NAME, self._keys.overwrite)

    def _training_keys(self, state: State) -> Mapping[str, YamlValue]:
        """Return the keys of the training data, from which a set takes what shapes a prompt."""
        if not isinstance(state.train_dataloader, Loader):
            return {}
        return state.train_dataloader.dataset.config.dataset.given_values()

    def _read_sets(self, state: State) -> Evaluation:
        if self._evaluation is None:
            tokenizer = getattr(unwrapped_model(state), "tokenizer", None)
            if tokenizer is None:
                raise PadlessError(f"`{CALLBACK_NAME}` needs a `HuggingFaceModel` that was given its tokenizer.")
            trained = state.train_dataloader.dataset.files() if isinstance(state.train_dataloader, Loader) else []
            self._evaluation = Evaluation(self._keys, self._training_keys(state), tokenizer, trained)
            self._destination = Destination(self._keys.output_dir, state.run_name)
        return self._evaluation

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        """Evaluate if it is due, and at most once a step. Composer calls this at every event."""
        self._guard.run_event(event, state)
        if event == Event.FIT_START:
            # Predictions at step 0 may be this very model's, so those are compared when they are written.
            names = [f"{glob.escape(name)}-step[1-9]*.jsonl" for name in self._read_sets(state).names]
            self._guard.check(state, str(self._keys.output_dir), names)
            is_due = self._keys.eval_first and state.timestamp.batch == 0
        elif event in (Event.BATCH_END, Event.EPOCH_END):
            is_due = self._is_due(state, event)
        else:
            is_due = event == Event.FIT_END
        if is_due and self._last_step != state.timestamp.batch.value:
            self.evaluate(state, logger, overwrite=self._guard.overwrites or state.timestamp.batch > 0)

    def evaluate(
        self, state: State, logger: Logger, *, overwrite: bool = True, label: str | None = None
    ) -> dict[str, Summary]:
        """Evaluate now. All ranks call this together.

        Args:
            state: The trainer's `state`.
            logger: The trainer's `logger`, which gets the scores.
            overwrite: Whether a file of this step that holds other answers is replaced. Otherwise it is refused.
            label: What stands for the step in the files' names, as `step100` does by default.

        Returns:
            For each set by name: its score by each metric, the share of `prompt_truncated`, the address of its
            `predictions` file and, with `group_by`, the scores of its `groups`.
        """
        evaluation, model = self._read_sets(state), unwrapped_model(state)
        self._last_step = step = state.timestamp.batch.value
        evaluated = EvaluatedModel(
            model,
            device_of(state),
            state.rank_zero_seed,
            takes_flat_rows=isinstance(model, FlatRowModel) and model.has_passed_check,
            is_sharded=dist.get_world_size() > 1 and not state.is_model_ddp,
            ranks_per_model=tensor_parallel_degree(state),
        )
        with get_precision_context(state.precision, state.precision_config, fp8_autocast_enabled=False):
            read_earlier = None if overwrite else self._destination.read
            summaries = evaluation.run(evaluated, label or f"step{step}", self._destination.save, read_earlier)
        for name, summary in summaries.items():
            metrics = evaluation.as_metrics(name, summary)
            logger.log_metrics({f"metrics/generation/{name}/{metric}": value for metric, value in metrics.items()})
        return summaries
