"""A loss of one's own on groups, against the same loss in a padded loop of plain transformers."""

import itertools
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from benchmarks.duel import LEARNING_RATE, duel, memory_ratio, speed_up
from benchmarks.patching import SHOTS, groups_of_solutions
from benchmarks.results import Result
from benchmarks.sets import save

_GROUPS_IN_STEP, _GROUPS_IN_FILE, _BUDGET = 4, 32, 3072
_AGAINST = "a padded loop"


def _rollouts(options: Namespace, count: int) -> list[dict[str, Any]]:
    rows = []
    for group in itertools.islice(groups_of_solutions(options), count):
        rows.append(
            {"prompt": group["prompt_ids"], "completions": group["completion_ids"], "rewards": group["rewards"]}
        )
        # The sampler was another model. Any numbers cost as much.
        rows[-1]["sampler_logprobs"] = [[-1.0] * len(completion) for completion in group["completion_ids"]]
    return rows


def policy(options: Namespace) -> Iterator[Result]:
    if options.data is not None:
        return
    steps = options.given_steps or 3
    rows = _rollouts(options, _GROUPS_IN_STEP * (1 + steps))
    settings = {"model": options.model, "precision": options.precision, "learning_rate": LEARNING_RATE}
    settings.update(
        path=save(rows, options.scratch / "groups.jsonl"), groups_in_step=_GROUPS_IN_STEP, max_seq_len=_BUDGET
    )
    commands = [
        [sys.executable, "-m", "benchmarks.policy_contender", json.dumps({**settings, "is_padless": is_padless})]
        for is_padless in (True, False)
    ]
    ours, theirs = duel(options, commands, [steps] * 2)
    yield speed_up(
        f"a policy loss on {_GROUPS_IN_STEP} groups of GSM8K solutions behind {SHOTS} shots", _AGAINST, ours, theirs
    )
    yield memory_ratio("Peak memory, the policy loss", _AGAINST, ours[-1]["memory"], theirs[-1]["memory"])


def _scoring_command(
    options: Namespace, files: list[list[dict[str, Any]]], model: dict[str, Any], *, is_padless: bool
) -> list[str]:
    config = {"tokenizer": {"name": options.model}, "precision": options.precision}
    config["model"] = {"name": "padless_causal_lm", "pretrained_model_name_or_path": options.model, **model}
    config["train_loader"] = {"name": "padless_groups", "dataset": {"max_seq_len": _BUDGET}}
    (options.scratch / "scoring.yaml").write_text(json.dumps(config))
    settings = {"model": options.model, "precision": options.precision, "config": str(options.scratch / "scoring.yaml")}
    settings["paths"] = [save(rows, options.scratch / f"scored{number}.jsonl") for number, rows in enumerate(files)]
    return [sys.executable, "-m", "benchmarks.scoring_contender", json.dumps({**settings, "is_padless": is_padless})]


def _peak_memory_of_scoring(options: Namespace, warm_up: list[dict[str, Any]], rows: list[dict[str, Any]]) -> int:
    """Measure in a new process, since every run of the command raises its process's peak."""
    # Without gradients, memory does not depend on the number of layers.
    one_layer = {"config_overrides": {"num_hidden_layers": 1}}
    ((step,),) = duel(options, [_scoring_command(options, [warm_up, rows], one_layer, is_padless=True)], [1])
    return step["memory"]


def score_rows(options: Namespace) -> Iterator[Result]:
    if options.data is not None:
        return
    steps = options.given_steps or 3
    rows = _rollouts(options, _GROUPS_IN_FILE * steps)
    files = [rows[:4], *(rows[first : first + _GROUPS_IN_FILE] for first in range(0, len(rows), _GROUPS_IN_FILE))]
    commands = [_scoring_command(options, files, {}, is_padless=is_padless) for is_padless in (True, False)]
    yield speed_up(
        f"{_GROUPS_IN_FILE} groups of GSM8K solutions behind {SHOTS} shots",
        _AGAINST,
        *duel(options, commands, [steps] * 2),
        work="`score-rows`",
    )
    # Each copy is a group of its own.
    copies = [{**row, "prompt": [*row["prompt"], 100 + copy]} for copy in range(10) for row in rows[:16]]
    few, many = (_peak_memory_of_scoring(options, rows[:4], scored) for scored in (copies[:16], copies))
    yield memory_ratio("Peak memory of `score-rows`, 160 groups", "16 groups", many, few)
