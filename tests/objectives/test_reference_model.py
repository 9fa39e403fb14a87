"""The reference is the model at the start of the run, and a pair's reward is free of noise."""

import copy
import pickle

import pytest
import torch

import padless
from helpers import pairs, write_rows
from tiny_models import tiny_model

pytestmark = pytest.mark.quick

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
EXPERTS = {**SIZES, "intermediate_size": 48, "num_key_value_heads": 2, "num_local_experts": 4}
NOISY = {
    "falcon": {**SIZES, "hidden_dropout": 0.3, "attention_dropout": 0.3, "parallel_attn": False},
    "persimmon": {**SIZES, "intermediate_size": 48, "attention_dropout": 0.3},
    "phimoe": {**EXPERTS, "router_jitter_noise": 0.3, "input_jitter_noise": 0.3},
    "mixtral": {"router_jitter_noise": 0.3},
}


def steps_of(tokenizer, name="a.jsonl", rejected="7 7", **keys):
    rows = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": rejected} for row in pairs(6)]
    dataset = {"path": write_rows(name, rows), "max_seq_len": 64}
    return padless.Steps("preference", tokenizer, dataset, global_batch_size=6, **keys)


def rewards(model, steps):
    ((microbatch,),) = steps
    output = model(microbatch)
    return torch.cat([output.chosen_rewards, output.rejected_rewards])


@pytest.mark.parametrize("architecture", NOISY)
def test_noise_is_off_for_pairs_and_the_model_stays_what_it_was(numbers, architecture):
    network, tokens = tiny_model(architecture, **NOISY[architecture]).eval(), torch.arange(5, 40)[None]
    before, config = network(tokens).logits, network.config.to_dict()
    network.gradient_checkpointing_enable()
    model, steps = padless.FlatDPO(network).train(), steps_of(numbers)
    model.compute_reference(steps)
    assert rewards(model, steps).abs().max() < 1e-5

    def gradient():
        model.zero_grad()
        model(next(iter(steps))[0]).loss.backward()
        return network.get_input_embeddings().weight.grad

    torch.testing.assert_close(gradient(), gradient())
    assert torch.equal(network.eval()(tokens).logits, before)
    assert network.config.to_dict() == config


def test_a_rate_in_the_config_stops_sharing_in_training():
    model = padless.FlatModel(tiny_model("persimmon", **NOISY["persimmon"]))
    assert not model.train().layout_options().shares_prefixes


@pytest.mark.parametrize("is_state_loaded_first", [True, False])
def test_trained_weights_never_become_the_reference(numbers, is_state_loaded_first):
    def loaders():
        return steps_of(numbers), steps_of(numbers, "b.jsonl", "8 9", evaluation=True)

    model, (training, evaluation) = padless.FlatDPO(tiny_model("llama")), loaders()
    model.compute_reference(training, evaluation)
    with torch.no_grad():
        model.model.lm_head.weight.mul_(1.5)
    expected, state = rewards(model, evaluation), training.state_dict()
    assert expected.abs().min() > 1e-3

    resumed, (training, evaluation) = padless.FlatDPO(copy.deepcopy(model.model)), loaders()
    if is_state_loaded_first:
        training.load_state_dict(state)
    resumed.compute_reference(evaluation)
    if is_state_loaded_first:
        torch.testing.assert_close(rewards(resumed, evaluation), expected)
    else:
        training.load_state_dict(state)
    resumed.compute_reference(evaluation, training)
    torch.testing.assert_close(rewards(resumed, evaluation), expected)


def test_steps_that_have_no_pairs_are_refused_with_the_cause(numbers):
    dataset = {"path": write_rows("a.jsonl", pairs(5)), "max_seq_len": 64}
    steps = padless.Steps("finetuning", numbers, dataset, global_batch_size=2)
    with pytest.raises(padless.PadlessError, match="the kind of `Steps` is `preference`"):
        padless.FlatDPO(tiny_model("llama")).compute_reference(steps)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_reference_and_weights_of_its_own(numbers, duplicate):
    model, steps = padless.FlatDPO(tiny_model("llama")), steps_of(numbers)
    model.compute_reference(steps)
    twin = duplicate(model)
    with torch.no_grad():
        twin.model.lm_head.weight.mul_(1.5)
    twin.compute_reference(steps)
    assert rewards(twin, steps).abs().min() > 1e-3
    assert rewards(model, steps).abs().max() < 1e-5
