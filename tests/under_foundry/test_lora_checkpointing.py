"""LoRA under Composer's default activation checkpointing, which is reentrant."""

import pytest

from helpers import ROOT, pairs, run_config, write_rows
from runs import launch, train


def test_lora_under_fsdp_with_default_checkpointing_trains_as_on_one_rank(tiny):
    config = run_config(tiny, {"path": write_rows("a.jsonl", pairs(12))}, optimizer={"name": "sgd", "lr": 0.5})
    config["model"]["peft_config"] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 32}
    one_rank = train(config, "one")
    config.update(
        fsdp_config={"mixed_precision": "FULL", "activation_checkpointing": True},
        code_paths=[str(ROOT / "tests" / "as_on_gpus.py")],
        dist_timeout=60,
    )
    record = launch(config, 2)
    assert record.losses == pytest.approx(one_rank.losses, rel=1e-4)
    assert record.has_the_weights_of(one_rank, 1e-5)
