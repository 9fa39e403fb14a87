"""An untrained model is its own reference, whatever the cache holds."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import padless
from helpers import pairs, write_rows
from padless.objectives import reference
from padless.objectives.table import ENTRY
from tiny_models import tiny_model

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.quick


def steps_of(tokenizer):
    rows = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "7 7"} for row in pairs(20)]
    return padless.Steps(
        "preference", tokenizer, {"path": write_rows("a.jsonl", rows), "max_seq_len": 64}, global_batch_size=20
    )


def largest_reward(network, tokenizer, state=None):
    model, steps = padless.FlatDPO(network), steps_of(tokenizer)
    if state:
        steps.load_state_dict(state)
    model.compute_reference(steps)
    ((microbatch,),) = steps
    output = model(microbatch)
    return torch.cat([output.chosen_rewards, output.rejected_rewards]).abs().max()


def with_adapters(alpha=2, active="default"):
    config = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["down_proj"], init_lora_weights=False)
    network = peft.get_peft_model(tiny_model("llama"), config)
    network.add_adapter("other", config)
    network.set_adapter(active)
    return network


def with_layers_swapped():
    network = with_adapters()
    first, second = network.get_base_model().model.layers[:2]
    first.mlp, second.mlp = second.mlp, first.mlp
    return network


CHANGES = {
    "alpha": lambda: with_adapters(alpha=32),
    "active adapter": lambda: with_adapters(active="other"),
    "order of layers": with_layers_swapped,
}


@pytest.mark.parametrize("has_probe", [True, False], ids=["by the probe", "by scoring again"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_with_the_same_weights_that_computes_otherwise_gets_values_of_its_own(
    numbers, monkeypatch, change, has_probe
):
    if not has_probe:
        monkeypatch.setattr(reference, "probe_of", lambda candidate: [0.0])
    for build in (with_adapters, CHANGES[change], with_adapters):
        assert largest_reward(build(), numbers) < 1e-4
    assert len(list(Path("cache/references").glob("*/*"))) == 1 + has_probe


def test_a_damaged_value_is_computed_again(numbers):
    largest_reward(tiny_model("llama"), numbers)
    (file,) = Path("cache/references").glob("*/*/*.v2")
    for index in range(0, 40, 7):
        entries = np.fromfile(file, ENTRY)
        entries["log_prob"][index] -= 0.5
        entries.tofile(file)
        assert largest_reward(tiny_model("llama"), numbers) < 1e-4


def test_a_resume_with_other_settings_is_refused_and_spoils_no_later_run(numbers):
    steps = steps_of(numbers)
    padless.FlatDPO(with_adapters()).compute_reference(steps)
    shutil.rmtree("cache/references")
    with pytest.raises(padless.PadlessError, match="now compute otherwise"):
        largest_reward(with_adapters(alpha=32), numbers, steps.state_dict())
    assert largest_reward(with_adapters(), numbers) < 1e-4
