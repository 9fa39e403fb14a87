"""The guide to a loss of one's own, and the built-in losses written as objectives."""

import copy
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

import padless
import policy_loop
from helpers import ROOT, SMOLLM2, save_tiny_llama, words
from tiny_models import gradient, with_reference


def loss_of_step(model, step):
    outputs = [model(microbatch) for microbatch in step]
    loss = sum(output.loss for output in outputs)
    loss.backward()
    return loss.item(), outputs


@pytest.mark.parametrize("microbatch_size", [1, 100])
def test_the_guides_loss_has_the_gradient_of_a_plain_loop(numbers, microbatch_size):
    (net, plain), rows = with_reference("llama"), policy_loop.draw_rollouts(6)
    model = padless.FlatModel(net, objective=policy_loop.policy_loss())
    dataset = {"rows": rows, "columns": policy_loop.COLUMNS, "max_seq_len": 40}
    (step,) = padless.Steps("groups", numbers, dataset, global_batch_size=6, microbatch_size=microbatch_size)
    loss, outputs = loss_of_step(model, step)
    losses, ratios = [], []
    for row in rows:
        rewards = torch.tensor(row["rewards"])
        advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-4)
        for tokens, sampled, advantage in zip(row["completions"], row["sampler_logprobs"], advantages, strict=True):
            logits = plain(torch.tensor([row["prompt"] + tokens])).logits[0, -len(tokens) - 1 : -1]
            ratios.append((logits.log_softmax(-1)[range(len(tokens)), tokens] - torch.tensor(sampled)).exp())
            losses.append(-torch.minimum(ratios[-1] * advantage, ratios[-1].clamp(0.8, 1.2) * advantage))
    expected = torch.cat(losses).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert (gradient(net) - gradient(plain)).norm() < 1e-5 * gradient(plain).norm()
    clipped = ((torch.cat(ratios) - 1).abs() > 0.2).float().mean()
    assert 0.1 < clipped < 0.95
    torch.testing.assert_close(sum(output.objective_outputs["clipped"] for output in outputs), clipped)


@pytest.mark.once
def test_two_ranks_give_the_weights_of_one(tiny):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    subprocess.run([*launcher, "--rdzv-endpoint=127.0.0.1:0", ROOT / "tests" / "policy_loop.py", tiny], check=True)
    start = torch.cat([weight.detach().flatten() for weight in AutoModelForCausalLM.from_pretrained(tiny).parameters()])
    alone = policy_loop.train(tiny)
    assert (torch.load("weights.pt") - alone).norm() < 1e-5 * (alone - start).norm()


def test_cross_entropy_as_an_objective_is_the_built_in_one(numbers):
    def cross_entropy(scores):
        return -(scores.weights * scores.logprobs).sum() / scores.step_targets

    rows = [
        {"prompt": words(range(10, 22)), "response": words(range(30, 31 + row)), "weight": row / 2} for row in (1, 2, 5)
    ]
    results = []
    for net, objective in zip(with_reference("llama"), (cross_entropy, None), strict=True):
        model = padless.FlatModel(net, objective=objective)
        dataset = {"rows": rows, "max_seq_len": 20, "weight_field": "weight"}
        (step,) = padless.Steps("finetuning", numbers, dataset, global_batch_size=3, microbatch_size=1)
        results.append((loss_of_step(model, step)[0], gradient(net)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


def test_a_temperature_may_change_after_the_model_is_made_and_filler_may_raise_anything(numbers):
    def first_logprob(scores):
        assert len(scores.group)
        return scores.logprobs[0]

    net, _ = with_reference("llama")
    model = padless.FlatModel(net, objective=first_logprob)
    first_logprob.temperature = 0.5
    dataset = {"rows": [{"prompt": [5, 6], "completions": [[7]]}], "max_seq_len": 8}
    ranks = [padless.Steps("groups", numbers, dataset, global_batch_size=2, rank=rank, world_size=2) for rank in (0, 1)]
    losses = [model(microbatch).loss.item() for steps in ranks for step in steps for microbatch in step]
    expected = (net(torch.tensor([[5, 6]])).logits[0, -1] / 0.5).log_softmax(0)[7].item()
    assert losses == pytest.approx([2 * expected, 0], rel=1e-5)


def test_dpo_as_an_objective_is_the_built_in_one(numbers):
    def dpo(scores):
        rewards = 0.1 * (scores.sequence_logprobs - scores.columns["reference"]).view(-1, 2)
        return -torch.nn.functional.logsigmoid(rewards[:, 0] - rewards[:, 1]).sum() / scores.step_groups

    own, built_in = with_reference("llama")
    reference, rows = copy.deepcopy(own), []
    for row in range(4):
        prompt, answers = list(range(10, 20 + row)), ([30 + row, 31, 2], [40, 41 + row, 42, 2])
        rows.append({"prompt": prompt, "chosen": answers[0], "rejected": answers[1], "reference": []})
        for answer in answers:
            logits = reference(torch.tensor([prompt + answer])).logits[0, -len(answer) - 1 : -1]
            rows[-1]["reference"].append(logits.log_softmax(-1)[range(len(answer)), answer].sum().item())
    models, results = [padless.FlatModel(own, objective=dpo), padless.FlatDPO(built_in)], []
    for model in models:
        dataset = {"rows": rows, "columns": ["reference"], "max_seq_len": 32}
        steps = padless.Steps("preference", numbers, dataset, global_batch_size=4, microbatch_size=1, model=model)
        model.prepare_objective(steps)
        with torch.no_grad():
            model.model.model.norm.weight.mul_(1.5)
        results.append((loss_of_step(model, next(iter(steps)))[0], gradient(model)))
    assert abs(results[0][0] - 0.6931) > 1e-3
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-6)


def run_guide(changes):
    code = policy_loop.LOSS_CODE + policy_loop.LOOP_CODE
    for old, new in changes.items():
        assert old in code
        code = code.replace(old, new)
    exec(code, names := {})
    return names["mean_rewards"]


def test_the_guides_loop_runs(tmp_path, smollm2):
    changes = {SMOLLM2: save_tiny_llama(tmp_path / "model", smollm2), "range(20)": "range(2)", ": 24": ": 3"}
    assert len(run_guide(changes)) == 2
    assert not (tmp_path / "cache").exists()


@pytest.mark.sweep
def test_the_guides_loop_raises_the_reward_of_a_real_model():
    rewards = run_guide({})
    assert sum(rewards[-10:]) / 10 > sum(rewards[:10]) / 10 + 0.1, rewards
