"""Answering and scoring every row of some sets, once, on all ranks together."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import distributed, nn
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from padless.batching.collators import collator_factory
from padless.batching.distributed import all_finish_together, has_peers, rank_and_world_size
from padless.config.evaluation import CALLBACK_NAME, EvaluationKeys, SetConfig, parse_sets
from padless.config.options import CollatorOptions
from padless.config.values import YamlValue
from padless.data.examples.encoded import Example
from padless.data.examples.tokenizer import Tokenizer
from padless.data.leaks import ReadFiles, check_holdout
from padless.evaluation.generation import Generator, batch_size_for, check_options
from padless.evaluation.metrics import Line, Summary, score_text, summarise, summarise_groups, text_metrics
from padless.evaluation.predictions import as_json_lines, has_same_answers
from padless.evaluation.questions import Question, QuestionReader, inputs_of
from padless.model.device import to_device
from padless.model.patching import patched_attributes
from padless.model.sequence_losses import sequence_losses
from padless.util.errors import PadlessError
from padless.util.json_value import JsonValue


class EvaluatedModel(NamedTuple):
    """This is the model to evaluate, with what evaluation must know of where and how it runs."""

    model: nn.Module  # A wrapper that takes a batch and has `generate`.
    device: torch.device
    seed: int
    takes_flat_rows: bool = False
    is_sharded: bool = False  # Then every rank must run it as often.
    ranks_per_model: int = 1  # The ranks of a tensor-parallel group compute one model, so they take the same batches.


class _EvaluationSet(NamedTuple):
    config: SetConfig
    questions: list[Question]


@dataclass
class _Answer:
    prediction: str | None = None  # None if the only metric is `loss`.
    scores: dict[str, float] = field(default_factory=dict)
    loss_tokens: int | None = None


class Evaluation:
    """An evaluation reads its sets once, and can then score a model on them any number of times.

    `training` holds the keys of the training data, from which a set takes what shapes a prompt. `trained` has
    that data's files, where they are open.
    """

    def __init__(
        self,
        keys: EvaluationKeys,
        training: Mapping[str, YamlValue],
        tokenizer: PreTrainedTokenizerBase,
        trained: Sequence[ReadFiles] = (),
    ) -> None:
        check_options(keys)
        self._keys = keys
        self._tokenizer = tokenizer
        self._metrics = text_metrics(keys.metrics)
        max_new_tokens = keys.max_new_tokens if keys.generates else None
        row_tokenizer = Tokenizer(tokenizer)
        self._sets: dict[str, _EvaluationSet] = {}
        for config in parse_sets(keys, training):
            if config.holdout and not config.holdout_by:
                # A resumed run may hash as its checkpoint did, which its keys do not say.
                holdout_by = next((files.keys.holdout_by for files in trained if files.keys.holdout), None)
                config = config.model_copy(update={"holdout_by": holdout_by or training.get("holdout_by")})
            if trained:
                check_holdout(trained, [ReadFiles(config, inputs_of(config))], f"The set `{config.name}`")
            self._sets[config.name] = _EvaluationSet(
                config, QuestionReader(config, row_tokenizer, max_new_tokens).read()
            )

    @property
    def names(self) -> list[str]:
        """These are the names of the sets."""
        return list(self._sets)

    def run(
        self,
        evaluated: EvaluatedModel,
        label: str,
        save: Callable[[str, bytes], str],
        read_earlier: Callable[[str], bytes | None] | None = None,
    ) -> dict[str, Summary]:
        """Score the model on all ranks together. Return each set's scores, and the address of its `predictions`.

        `label` tells the model in the files' names, as `step100` does.
        `save` takes a file's name and content, and returns its address. `read_earlier` returns what a file of that name
        holds now, if there is one. With it, a file of other answers is not replaced.
        """
        rank, _ = rank_and_world_size()
        summaries = {}
        for name, (config, questions) in self._sets.items():
            with _evaluation_mode(evaluated):
                answers = self._answer_all(evaluated, config, questions)
            lines = [_line(question, answers[index], config) for index, question in enumerate(questions)]
            file_name = f"{name}-{label}.jsonl"
            if read_earlier:
                with all_finish_together():
                    if rank == 0:
                        _check_may_replace(file_name, read_earlier(file_name), lines)
            address = save(file_name, as_json_lines(lines))
            scores = summarise(lines)
            groups = {"groups": summarise_groups(lines, config.group_by)} if config.group_by else {}
            summaries[name] = {**scores, **groups, "predictions": address}
            if rank == 0:
                shown = ", ".join(f"{metric} {value:.4f}" for metric, value in scores.items())
                tqdm.write(f"{name} at {label}: {shown}. Predictions: {address}", sys.stderr)
        return summaries

    def as_metrics(self, name: str, summary: Summary) -> dict[str, float]:
        """Return the scores in the summary of the set `name`, under the names that are logged."""
        metrics = {key: value for key, value in summary.items() if key not in ("groups", "predictions")}
        group_by = self._sets[name].config.group_by
        for group, scores in summary.get("groups", {}).items():
            for metric, value in scores.items():
                metrics[f"{group_by}={group}/{metric}"] = value
        return metrics

    def _answer_all(
        self, evaluated: EvaluatedModel, config: SetConfig, questions: list[Question]
    ) -> dict[int, _Answer]:
        """Share the questions among the ranks, and return all ranks' answers by the index of their question."""
        rank, world_size = rank_and_world_size()
        replica, replicas = rank // evaluated.ranks_per_model, world_size // evaluated.ranks_per_model
        generator = None
        if self._keys.generates:
            generator = Generator(
                evaluated.model, self._tokenizer, self._keys, questions, is_sharded=evaluated.is_sharded
            )

        batches = _batches(questions, batch_size_for(self._keys))
        local_batches = batches[replica::replicas]
        fillers = []
        if evaluated.is_sharded:  # A rank that has fewer batches repeats the shortest question, and drops the answer.
            shortest = batches[-1][-1]
            fillers = [[shortest]] * (math.ceil(len(batches) / replicas) - len(local_batches))

        answers: dict[int, _Answer] = {}
        with all_finish_together():
            progress = tqdm(local_batches + fillers, f"Evaluating {config.name}", delay=5, disable=replica > 0)
            for batch_number, indices in enumerate(progress):
                if generator:
                    _seed_sampling(evaluated, indices[0])
                batch_answers = self._answer(evaluated, generator, config, [questions[index] for index in indices])
                if batch_number < len(local_batches):
                    answers.update(zip(indices, batch_answers, strict=True))
        return _gather(answers)

    def _answer(
        self, evaluated: EvaluatedModel, generator: Generator | None, config: SetConfig, questions: list[Question]
    ) -> list[_Answer]:
        """Answer and score one batch of questions."""
        answers = [_Answer() for _ in questions]
        if generator:
            predictions = generator([question.prompt_tokens for question in questions], evaluated.device)
            for answer, question, prediction in zip(answers, questions, predictions, strict=True):
                answer.prediction = prediction
                answer.scores = score_text(self._metrics, prediction, question.references, config.answer_pattern)
        if "loss" in self._keys.metrics:
            for answer, (loss, tokens) in zip(answers, self._losses(evaluated, config, questions), strict=True):
                answer.scores["loss"] = loss / max(tokens, 1)
                answer.loss_tokens = tokens
        return answers

    def _losses(
        self, evaluated: EvaluatedModel, config: SetConfig, questions: list[Question]
    ) -> list[tuple[float, int]]:
        """Return the summed loss of each response, and its number of tokens."""
        sequences = []
        for question in questions:
            prompt_length = len(question.prompt_tokens)
            limit = config.max_seq_len + (0 if config.decoder_only_format else prompt_length)
            tokens = np.array(question.prompt_tokens + question.response_tokens)[:limit]
            sequences.append(Example(tokens, np.arange(len(tokens)) >= prompt_length))
        name = "padding_free" if evaluated.takes_flat_rows else "padded"
        options = CollatorOptions(name=name, is_encoder_decoder=not config.decoder_only_format)
        batch, targets = collator_factory(name)(options, self._tokenizer)(sequences, 0)
        batch = dict(batch)
        for key, value in batch.items():
            if torch.is_tensor(value):
                batch[key] = to_device(value, evaluated.device)
        losses = sequence_losses(evaluated.model(batch), batch, shifts_labels=config.decoder_only_format)
        assert losses is not None
        return list(zip(losses.tolist(), targets, strict=True))


def _check_may_replace(file_name: str, earlier: bytes | None, lines: Sequence[Line]) -> None:
    if earlier and not has_same_answers(earlier, lines):
        raise PadlessError(
            f"{file_name} in `output_dir` holds the predictions of another model, or of other settings. Name another "
            f"`output_dir`, or set `{CALLBACK_NAME}.overwrite: true`."
        )


def _batches(questions: list[Question], size: int) -> list[list[int]]:
    """Return the indices of the questions in batches, which are the same on any number of ranks.

    The longest prompts go first, so that memory runs out early if at all.
    """
    order = sorted(range(len(questions)), key=lambda index: -len(questions[index].prompt_tokens))
    return [order[start : start + size] for start in range(0, len(order), size)]


def _gather(answers: dict[int, _Answer]) -> dict[int, _Answer]:
    """Return this rank's answers together with those of all other ranks."""
    if not has_peers():
        return answers
    _, world_size = rank_and_world_size()
    by_rank = [answers] * world_size
    distributed.all_gather_object(by_rank, answers)
    return {index: answer for rank_answers in by_rank for index, answer in rank_answers.items()}


@contextlib.contextmanager
def _evaluation_mode(evaluated: EvaluatedModel) -> Iterator[None]:
    """Run without dropout or gradients, and then restore each module's mode and the random generators."""
    eval_modes = [(module, "training", False) for module in evaluated.model.modules()]
    gpus = [evaluated.device] if evaluated.device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.no_grad(), patched_attributes(*eval_modes):
        yield


def _seed_sampling(evaluated: EvaluatedModel, question_index: int) -> None:
    """Make a sampled answer follow from the run's seed and the row."""
    device = evaluated.device
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(evaluated.seed * 1_000_003 + question_index)


def _line(question: Question, answer: _Answer, config: SetConfig) -> Line:
    """Return a question's line of the predictions file."""
    line: dict[str, JsonValue] = {
        "file": question.file,
        "row": question.row,
        "prompt": question.prompt,
        "prompt_truncated": question.is_truncated,
        "prediction": answer.prediction,
        "references": question.references,
        "scores": answer.scores,
    }
    if answer.loss_tokens is not None:
        line["loss_tokens"] = answer.loss_tokens
    if config.answer_pattern:
        line["answer_pattern"] = config.answer_pattern
    line["metadata"] = question.metadata
    return line
