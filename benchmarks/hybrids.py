"""Models that are mostly recurrent layers: with shared prefixes against without, and against an earlier commit."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from benchmarks.duel import LEARNING_RATE, duel, speed_up
from benchmarks.release import on_both
from benchmarks.results import Result
from benchmarks.training import FEW_SHOT_LIMIT, FEW_SHOT_MEASURE, QWEN3, few_shot_file, first_rows_file

_STEPS = 3
_ATTENTION = {"hidden_size": 384, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64}
# Each is the first layers of its family's pattern, at a width that a CPU can train.
MODELS = {
    "Qwen3.5": {
        **_ATTENTION,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 8,  # Three gated delta nets, then attention.
        "intermediate_size": 1344,
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 6),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 64),
    },
    "Nemotron-H": {
        **_ATTENTION,
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M-M-M-M*-M-M-M-",  # Mamba2, MLP and attention.
        "intermediate_size": 2016,
        "mamba_num_heads": 12,
        "mamba_head_dim": 64,
        "ssm_state_size": 64,
        "n_groups": 2,
    },
}


def _command(options: Namespace, model: str, dataset: dict[str, Any], batch_size: int, **changes: Any) -> list[str]:
    settings = {"tokenizer": options.model, "precision": options.precision, "learning_rate": LEARNING_RATE}
    settings.update(config=MODELS[model], dataset={"shuffle": False, **dataset}, share_prefixes=True, is_sampled=False)
    settings["sizes"] = {"global_batch_size": batch_size, "microbatch_size": 1}
    return [options.core_python, "-m", "benchmarks.hybrid_contender", json.dumps({**settings, **changes})]


def _against_no_sharing(options: Namespace, measure: str, dataset: dict[str, Any], batch_size: int) -> Iterator[Result]:
    for model in MODELS:
        shared = _command(options, model, dataset, batch_size)
        unshared = _command(options, model, dataset, batch_size, share_prefixes=False, is_sampled=True)
        timed_steps = duel(options, [shared, unshared], [options.given_steps or _STEPS] * 2)
        yield speed_up(f"a small {model}, {measure}", "no sharing", *timed_steps)


def few_shot(options: Namespace) -> Iterator[Result]:
    if options.data is None:
        yield from _against_no_sharing(
            options, FEW_SHOT_MEASURE, {"path": few_shot_file(options), **FEW_SHOT_LIMIT}, 32
        )


def each_reply(options: Namespace) -> Iterator[Result]:
    if options.data is not None:
        return
    chats = {"path": str(options.data_dir / "tau_airline_openai_tools.jsonl"), "chat_template": str(QWEN3)}
    chats.update(max_seq_len=8192, target_responses="each", shuffle=True)
    yield from _against_no_sharing(options, "tau-bench with `each`", chats, 1)


def against_release(options: Namespace) -> Iterator[Result]:
    dataset = {"path": first_rows_file(options), "max_seq_len": options.max_seq_len * options.batch_size}
    for model in MODELS:
        timed_steps = on_both(options, _command(options, model, dataset, options.batch_size))
        yield speed_up(f"a small {model}, {options.sets[0].name}", f"padless {options.release}", *timed_steps)
