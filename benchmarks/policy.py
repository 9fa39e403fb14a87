"""A loss of one's own on groups, against the same loss in a padded loop of plain transformers."""

import json
import sys
from argparse import Namespace
from collections.abc import Iterator

from benchmarks.duel import LEARNING_RATE, duel, memory_ratio, speed_up
from benchmarks.patching import SHOTS, groups_of_solutions
from benchmarks.results import Result
from benchmarks.sets import save

_GROUPS_IN_STEP = 4
_AGAINST = "a padded loop"


def policy(options: Namespace) -> Iterator[Result]:
    if options.data is not None:
        return
    steps, groups, rows = options.given_steps or 3, groups_of_solutions(options), []
    for _ in range(_GROUPS_IN_STEP * (1 + steps)):
        group = next(groups)
        rows.append(
            {"prompt": group["prompt_ids"], "completions": group["completion_ids"], "rewards": group["rewards"]}
        )
        # The sampler was another model. Any numbers cost as much.
        rows[-1]["sampler_logprobs"] = [[-1.0] * len(completion) for completion in group["completion_ids"]]
    settings = {"model": options.model, "precision": options.precision, "learning_rate": LEARNING_RATE}
    settings.update(path=save(rows, options.scratch / "groups.jsonl"), groups_in_step=_GROUPS_IN_STEP, max_seq_len=3072)
    commands = [
        [sys.executable, "-m", "benchmarks.policy_contender", json.dumps({**settings, "is_padless": is_padless})]
        for is_padless in (True, False)
    ]
    ours, theirs = duel(options, commands, [steps] * 2)
    yield speed_up(
        f"a policy loss on {_GROUPS_IN_STEP} groups of GSM8K solutions behind {SHOTS} shots", _AGAINST, ours, theirs
    )
    yield memory_ratio("Peak memory, the policy loss", _AGAINST, ours[-1]["memory"], theirs[-1]["memory"])
