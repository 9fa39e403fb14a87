"""Evaluation by generation, as a Composer callback."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from composer.core import Callback, Event, State, get_precision_context
from composer.loggers import Logger
from composer.utils import create_interval_scheduler, dist
from tqdm import tqdm

from padless.batches.collators import collator_factory
from padless.composer.data_spec import Loader
from padless.composer.guards import tensor_parallel_degree
from padless.composer.internals import unwrapped_model
from padless.composer.models import FlatRowModel, device_of
from padless.composer.object_stores import Destination
from padless.config.evaluation import WHERE, EvaluationKeys, SetConfig, parse_sets
from padless.config.options import CollatorOptions
from padless.evaluation.generation import Generator, batch_size_for, check_options
from padless.evaluation.metrics import score_text, summarise, summarise_groups, text_metrics
from padless.evaluation.predictions import as_json_lines
from padless.evaluation.questions import Question, QuestionReader
from padless.examples.encoded import Seq
from padless.examples.tokenizer import Tokenizer
from padless.loader.distributed import all_finish_together
from padless.model.patching import patched_attributes
from padless.model.sequence_losses import sequence_losses
from padless.util.errors import PadlessError

__all__ = ["GenerationEval"]

Answer = dict[str, Any]


class GenerationEval(Callback):
    """`padless_generation_eval`. The arguments are the keys of its YAML, which docs/evaluation.md lists."""

    def __init__(self, **keys: Any) -> None:
        self._keys = EvaluationKeys.parse(keys, WHERE)
        self._metrics = text_metrics(self._keys.metrics)
        check_options(self._keys)
        try:
            ends = {Event.BATCH_END, Event.EPOCH_END}
            self._is_due = create_interval_scheduler(self._keys.interval, checkpoint_events=False, final_events=ends)
        except ValueError:
            raise PadlessError(
                f"`{WHERE}.interval` cannot be {self._keys.interval!r}. Use a time, such as 500ba."
            ) from None
        self._sets: list[tuple[SetConfig, list[Question]]] = []
        self._last_step: int | None = None

    def _training_keys(self, state: State) -> Mapping[str, Any]:
        if not isinstance(state.train_dataloader, Loader):
            return {}
        return state.train_dataloader.dataset.feed.config.dataset.given_values()

    def _read_sets(self, state: State) -> None:
        if self._sets:
            return
        if getattr(unwrapped_model(state), "tokenizer", None) is None:
            raise PadlessError(f"`{WHERE}` needs a `HuggingFaceModel` that was given its tokenizer.")
        tokenizer = Tokenizer(unwrapped_model(state).tokenizer)
        new_tokens = self._keys.max_new_tokens if self._keys.generates else None
        sets = parse_sets(self._keys, self._training_keys(state))
        self._sets = [(config, QuestionReader(config, tokenizer, new_tokens).read()) for config in sets]
        self._destination = Destination(self._keys.output_dir, state.run_name)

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
        self._read_sets(state)
        self._last_step = step = state.timestamp.batch.value
        results = {}
        for config, questions in self._sets:
            with _leaving_no_trace(state):
                answers = self._answer(state, config, questions)
            lines = [_line(question, answers[number], config) for number, question in enumerate(questions)]
            address = self._destination.save(f"{config.name}-step{step}.jsonl", as_json_lines(lines))
            scores = summarise(lines)
            groups = summarise_groups(lines, config.group_by) if config.group_by else {}
            named = {f"{config.group_by}={group}/{name}": v for group, own in groups.items() for name, v in own.items()}
            logger.log_metrics({f"metrics/generation/{config.name}/{key}": v for key, v in {**scores, **named}.items()})
            results[config.name] = {**scores, **({"groups": groups} if groups else {}), "predictions": address}
            if dist.get_global_rank() == 0:
                shown = ", ".join(f"{name} {value:.4f}" for name, value in scores.items())
                tqdm.write(f"{config.name} at step {step}: {shown}. Predictions: {address}", sys.stderr)
        return results

    def _answer(self, state: State, config: SetConfig, questions: list[Question]) -> dict[int, Answer]:
        # The ranks of a tensor-parallel group compute one model, so they take the same batches.
        model, group = unwrapped_model(state), tensor_parallel_degree(state)
        rank, world_size = dist.get_global_rank() // group, dist.get_world_size() // group
        is_sharded = dist.get_world_size() > 1 and not state.is_model_ddp
        generate = Generator(model, self._keys, questions, is_sharded=is_sharded) if self._keys.generates else None
        size = batch_size_for(self._keys)
        # Batches are the same on any number of ranks. The longest go first, so that memory runs out early if at all.
        order = sorted(range(len(questions)), key=lambda number: -len(questions[number].prompt_tokens))
        batches = [order[first : first + size] for first in range(0, len(order), size)]
        own = batches[rank::world_size]
        fillers = -(-len(batches) // world_size) - len(own) if is_sharded else 0
        device = device_of(state)
        answers: dict[int, Answer] = {}
        with all_finish_together():
            for turn, numbers in enumerate(
                tqdm(own + [order[-1:]] * fillers, f"Evaluating {config.name}", delay=5, disable=rank > 0)
            ):
                batch = [questions[number] for number in numbers]
                found: list[Answer] = [{"prediction": None, "scores": {}} for _ in batch]
                if generate:
                    _seed(state, device, numbers[0])
                    for answer, question, text in zip(
                        found, batch, generate([q.prompt_tokens for q in batch], device), strict=True
                    ):
                        answer.update(
                            prediction=text,
                            scores=score_text(self._metrics, text, question.references, config.answer_pattern),
                        )
                if "loss" in self._keys.metrics:
                    for answer, (loss, tokens) in zip(found, _losses(state, config, batch), strict=True):
                        answer["scores"]["loss"], answer["loss_tokens"] = loss / max(tokens, 1), tokens
                if turn < len(own):
                    answers.update(zip(numbers, found, strict=True))
        return {number: answer for part in dist.all_gather_object(answers) for number, answer in part.items()}


@contextlib.contextmanager
def _leaving_no_trace(state: State) -> Iterator[None]:
    devices = [torch.cuda.current_device()] if state.device.name == "gpu" else []
    in_eval_mode = patched_attributes(*((module, "training", False) for module in state.model.modules()))
    with (
        torch.random.fork_rng(devices),
        torch.no_grad(),
        in_eval_mode,
        get_precision_context(state.precision, state.precision_config),
    ):
        yield


def _seed(state: State, device: torch.device, number: int) -> None:
    """A sampled answer follows from the run's seed and the row."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(state.rank_zero_seed * 1_000_003 + number)


def _losses(state: State, config: SetConfig, questions: list[Question]) -> list[tuple[float, int]]:
    """The summed loss of each response, and its number of tokens."""
    model, sequences = unwrapped_model(state), []
    for question in questions:
        context = len(question.prompt_tokens)
        limit = config.max_seq_len + (0 if config.decoder_only_format else context)
        tokens = np.array(question.prompt_tokens + question.response_tokens)[:limit]
        sequences.append(Seq(tokens, np.arange(len(tokens)) >= context))
    is_flat = isinstance(model, FlatRowModel) and model.takes_flat_rows
    options = CollatorOptions(
        name="padding_free" if is_flat else "padded", is_encoder_decoder=not config.decoder_only_format
    )
    collate = collator_factory(options.name)(options, model.tokenizer)
    batch, targets = collate(sequences, 0)
    batch = state.device.batch_to_device(batch)
    losses = sequence_losses(model(batch), batch, shifts_labels=config.decoder_only_format)
    assert losses is not None
    return list(zip(losses.tolist(), targets, strict=True))


def _line(question: Question, answer: Answer, config: SetConfig) -> dict[str, Any]:
    return {
        "file": question.file,
        "row": question.row,
        "prompt": question.prompt,
        "prompt_truncated": question.is_truncated,
        "prediction": answer["prediction"],
        "references": question.references,
        **answer,
        **({"answer_pattern": config.answer_pattern} if config.answer_pattern else {}),
        "metadata": question.metadata,
    }
