"""Answering and scoring every row of some sets, once, on all ranks together."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import distributed
from tqdm import tqdm

from padless.batching.collators import collator_factory
from padless.batching.distributed import all_finish_together, has_peers, rank_and_world_size
from padless.config.evaluation import EvaluationKeys, SetConfig, parse_sets
from padless.config.options import CollatorOptions
from padless.data.examples.encoded import Example
from padless.data.examples.tokenizer import Tokenizer
from padless.evaluation.generation import Generator, batch_size_for, check_options
from padless.evaluation.metrics import score_text, summarise, summarise_groups, text_metrics
from padless.evaluation.predictions import as_json_lines
from padless.evaluation.questions import Question, QuestionReader
from padless.model.device import to_device
from padless.model.patching import patched_attributes
from padless.model.sequence_losses import sequence_losses

Answer = dict[str, Any]


class Subject(NamedTuple):
    """The model to evaluate, in a wrapper that takes a batch and has `generate`."""

    model: Any
    device: torch.device
    seed: int
    takes_flat_rows: bool = False
    is_sharded: bool = False  # Then every rank must run it as often.
    ranks_a_model: int = 1  # The ranks of a tensor-parallel group compute one model, so they take the same batches.


class Evaluation:
    def __init__(self, keys: EvaluationKeys, training: Mapping[str, Any], tokenizer: Any) -> None:
        """`training` holds the keys of the training data."""
        check_options(keys)
        self._keys, self._tokenizer, self._metrics = keys, tokenizer, text_metrics(keys.metrics)
        new_tokens, own = keys.max_new_tokens if keys.generates else None, Tokenizer(tokenizer)
        self._sets = {
            each.name: (each, QuestionReader(each, own, new_tokens).read()) for each in parse_sets(keys, training)
        }

    def run(self, subject: Subject, step: int, save: Callable[[str, bytes], str]) -> dict[str, dict[str, Any]]:
        """Each set's scores, and the address of its `predictions`, which `save` returns."""
        results = {}
        for name, (config, questions) in self._sets.items():
            with _leaving_no_trace(subject):
                answers = self._answer(subject, config, questions)
            lines = [_line(question, answers[number], config) for number, question in enumerate(questions)]
            address, scores = save(f"{name}-step{step}.jsonl", as_json_lines(lines)), summarise(lines)
            groups = {"groups": summarise_groups(lines, config.group_by)} if config.group_by else {}
            results[name] = {**scores, **groups, "predictions": address}
            if rank_and_world_size()[0] == 0:
                shown = ", ".join(f"{metric} {value:.4f}" for metric, value in scores.items())
                tqdm.write(f"{name} at step {step}: {shown}. Predictions: {address}", sys.stderr)
        return results

    def as_metrics(self, name: str, result: Mapping[str, Any]) -> dict[str, float]:
        """A set's result, under the names that are logged."""
        field, groups = self._sets[name][0].group_by, result.get("groups", {})
        by_group = {f"{field}={group}/{key}": value for group, own in groups.items() for key, value in own.items()}
        return {key: value for key, value in result.items() if key not in ("groups", "predictions")} | by_group

    def _answer(self, subject: Subject, config: SetConfig, questions: list[Question]) -> dict[int, Answer]:
        rank, world_size = (each // subject.ranks_a_model for each in rank_and_world_size())
        generate = None
        if self._keys.generates:
            generate = Generator(subject.model, self._tokenizer, self._keys, questions, is_sharded=subject.is_sharded)
        size = batch_size_for(self._keys)
        # Batches are the same on any number of ranks. The longest go first, so that memory runs out early if at all.
        order = sorted(range(len(questions)), key=lambda number: -len(questions[number].prompt_tokens))
        batches = [order[first : first + size] for first in range(0, len(order), size)]
        own = batches[rank::world_size]
        fillers = [order[-1:]] * (-(-len(batches) // world_size) - len(own)) if subject.is_sharded else []
        answers: dict[int, Answer] = {}
        with all_finish_together():
            for turn, numbers in enumerate(tqdm(own + fillers, f"Evaluating {config.name}", delay=5, disable=rank > 0)):
                batch = [questions[number] for number in numbers]
                found: list[Answer] = [{"prediction": None, "scores": {}} for _ in batch]
                if generate:
                    _seed(subject, numbers[0])
                    texts = generate([question.prompt_tokens for question in batch], subject.device)
                    for answer, question, text in zip(found, batch, texts, strict=True):
                        scores = score_text(self._metrics, text, question.references, config.answer_pattern)
                        answer.update(prediction=text, scores=scores)
                if "loss" in self._keys.metrics:
                    for answer, (loss, tokens) in zip(found, self._losses(subject, config, batch), strict=True):
                        answer["scores"]["loss"], answer["loss_tokens"] = loss / max(tokens, 1), tokens
                if turn < len(own):
                    answers.update(zip(numbers, found, strict=True))
        parts = [answers] * rank_and_world_size()[1]
        if has_peers():
            distributed.all_gather_object(parts, answers)
        return {number: answer for part in parts for number, answer in part.items()}

    def _losses(self, subject: Subject, config: SetConfig, questions: list[Question]) -> list[tuple[float, int]]:
        """The summed loss of each response, and its number of tokens."""
        sequences = []
        for question in questions:
            context = len(question.prompt_tokens)
            limit = config.max_seq_len + (0 if config.decoder_only_format else context)
            tokens = np.array(question.prompt_tokens + question.response_tokens)[:limit]
            sequences.append(Example(tokens, np.arange(len(tokens)) >= context))
        name = "padding_free" if subject.takes_flat_rows else "padded"
        options = CollatorOptions(name=name, is_encoder_decoder=not config.decoder_only_format)
        batch, targets = collator_factory(name)(options, self._tokenizer)(sequences, 0)
        batch = {key: to_device(each, subject.device) if torch.is_tensor(each) else each for key, each in batch.items()}
        losses = sequence_losses(subject.model(batch), batch, shifts_labels=config.decoder_only_format)
        assert losses is not None
        return list(zip(losses.tolist(), targets, strict=True))


@contextlib.contextmanager
def _leaving_no_trace(subject: Subject) -> Iterator[None]:
    in_eval_mode = patched_attributes(*((module, "training", False) for module in subject.model.modules()))
    with (
        torch.random.fork_rng([subject.device] if subject.device.type == "cuda" else []),
        torch.no_grad(),
        in_eval_mode,
    ):
        yield


def _seed(subject: Subject, number: int) -> None:
    """A sampled answer follows from the run's seed and the row."""
    device = subject.device
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(subject.seed * 1_000_003 + number)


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
