"""`padless score-rows`. It needs no trainer, and under a launcher each rank holds the whole model."""

import contextlib
import os
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from padless.batching.distributed import rank_and_world_size
from padless.batching.flat import Batch
from padless.cli.run_config import LOADERS, loaders_of
from padless.cli.runs import loader_config
from padless.cli.saved_model import autocast_for, load_saved_model, set_up_device
from padless.cli.training_yaml import TrainingYaml
from padless.config.dataset import DatasetConfig
from padless.config.loader import LoaderConfig
from padless.data.examples.kinds import encoder_for
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.rows import Input
from padless.evaluation.predictions import as_json_lines
from padless.evaluation.questions import inputs_of
from padless.evaluation.row_scores import RowScorer
from padless.model.flat_model import FlatModel
from padless.model.hugging_face.scoring import take_pad_token
from padless.model.objective import Objective
from padless.model.scores import Scores
from padless.util.disk import atomic_write
from padless.util.errors import PadlessError

# These keys of `model` concern only training, and some need Foundry.
_OF_TRAINING = ("additional_train_metrics", "additional_eval_metrics", "objective")
_SIZE_KEYS = ("device_eval_microbatch_size", "device_train_microbatch_size")


class _SequenceScores(Objective):
    """Gives a number for each sequence in the place of a loss."""

    def __init__(self, *, gives_rewards: bool) -> None:
        self.needs = "score" if gives_rewards else "logprobs"

    def __call__(self, scores: Scores) -> Tensor:
        return scores.score if self.needs == "score" else scores.sequence_logprobs


def score_rows(
    config: TrainingYaml, loader: str | None, checkpoint: str | None, output: Path, *, counts_stop_token: bool
) -> Counter[str]:
    """Write a line for each row of a loader, and return how many there are of each fate, and in all."""
    gives_rewards = (config.get("model") or {}).get("name") == "padless_reward"
    if gives_rewards and not counts_stop_token:
        raise PadlessError("A reward is read at the last token, as in training. Remove --without-stop-token.")
    loaders = [loader_config(config, role) for role in _roles(config, loader)]
    tokenizer = Tokenizer(config.tokenizer)
    sources = [source for keys in loaders for source in _sources_of(keys)]
    _check_output(output, [file for _, inputs in sources for file in inputs], config)
    device = set_up_device()
    model = _load(config, checkpoint, gives_rewards=gives_rewards).to(device).eval()

    def score(microbatch: Batch) -> Tensor:
        return model.objective(model(microbatch, scores_only=True))  # type: ignore[return-value]

    is_writer, counts = rank_and_world_size()[0] == 0, Counter(rows=0)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(autocast_for(config, device))
        model.scorer.may_train = False
        model.scorer.run_check(model.model, device)
        size = next((size for size in map(config.get, _SIZE_KEYS) if isinstance(size, int) and size > 0), 1)
        scorer = RowScorer(
            score, model.layout_options(), size, gives_rewards=gives_rewards, counts_stop_token=counts_stop_token
        )
        file = stack.enter_context(atomic_write(output)) if is_writer else None
        bar = stack.enter_context(tqdm(desc="Scoring", unit=" rows", disable=not is_writer))
        for keys, inputs in sources:
            encoder = encoder_for(keys, tokenizer)
            for lines in (lines for source in inputs for lines in scorer.lines(encoder, source)):
                if file:
                    file.write(as_json_lines(lines))
                counts.update(["rows"] * len(lines) + [line["fate"] for line in lines if "fate" in line])
                bar.update(len(lines))
    return counts


def _roles(config: TrainingYaml, loader: str | None) -> list[str]:
    """Return the loader that is asked for, or else the eval loaders, or else the train loader."""
    if loader:
        return config.roles(loader)
    eval_roles = [role for role in loaders_of(config) if role != "train"]
    for role in eval_roles:
        if loaders_of(config)[role].get("name") not in LOADERS:
            config.roles(role)  # This says what to change.
    return eval_roles or config.roles("train")


def _sources_of(loader: LoaderConfig) -> list[tuple[DatasetConfig, list[Input]]]:
    if not loader.collator.is_causal:
        raise PadlessError("`score-rows` is for causal models. Remove `decoder_only_format` and `mlm_probability`.")
    return [(source.dataset, list(inputs_of(source.dataset))) for source in loader.sources]


def _check_output(output: Path, inputs: list[Input], config: TrainingYaml) -> None:
    if output.is_dir() or ":/" in str(output) or any(folder.is_file() for folder in output.parents):
        raise PadlessError(f"--output must name a local file, and {output} does not.")
    read_paths: list[str | Path] = [config.path, *(path for source in inputs for path in source.paths)]
    if output.exists() and any(os.path.samefile(output, path) for path in read_paths):
        raise PadlessError(f"--output would replace {output}, which is being read. Name another file.")


def _load(config: TrainingYaml, checkpoint: str | None, *, gives_rewards: bool) -> FlatModel:
    keys = {key: value for key, value in (config.get("model") or {}).items() if key not in _OF_TRAINING}
    if keys.get("name") == "padless_mpt":
        raise PadlessError("`score-rows` takes a model of transformers, and Foundry's MPT is none.")
    if keys.get("name") == "hf_causal_lm":
        keys["name"] = "padless_causal_lm"
    model, _ = load_saved_model(config, keys, checkpoint, _SequenceScores(gives_rewards=gives_rewards))
    was_classifier = "SequenceClassification" in str(model.scorer.backbone.inner.config.architectures)
    if was_classifier and not (gives_rewards or checkpoint):
        name = keys["pretrained_model_name_or_path"]
        raise PadlessError(f"{name} is a reward model, and predicts no tokens. Set `model.name=padless_reward`.")
    if gives_rewards:
        if not (was_classifier or checkpoint or keys.get("pretrained_lora_id_or_path")):
            raise PadlessError(
                f"{keys['pretrained_model_name_or_path']} has no trained score, so its rewards would be random. Name "
                "the reward model's export or checkpoint with --checkpoint."
            )
        take_pad_token(model.scorer.backbone.config, config.tokenizer)
    return model
