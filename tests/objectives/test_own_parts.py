"""A dataset in a list and an objective over groups of three train and resume, as parts that padless does not have."""

import copy
import json

import pytest
import torch

import padless
from list_dataset import ListDataset, rows_with_answers
from tiny_models import tiny_model

ROWS = rows_with_answers(10, 3)


def best_of_three(scores):
    return -scores.sequence_logprobs.view(-1, 3).log_softmax(1)[:, 0].sum() / scores.step_groups


def steps_by_rank(tokenizer, world_size, rows=ROWS):
    dataset = {"examples": ListDataset(rows), "max_seq_len": 32, "shuffle": True}
    keys = {"global_batch_size": 4, "microbatch_size": 1, "world_size": world_size}
    return [padless.Steps("finetuning", tokenizer, dataset, rank=rank, **keys) for rank in range(world_size)]


def train(network, ranks, step_count):
    """Return the first token of each sequence, step by step."""
    model = padless.FlatModel(network, objective=best_of_three)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []
    while True:
        for by_rank in zip(*ranks, strict=True):
            microbatches = [microbatch for step in by_rank for microbatch in step]
            for microbatch in microbatches:
                (model(microbatch).loss / len(ranks)).backward()  # DDP would average the ranks' gradients.
            optimizer.step()
            optimizer.zero_grad()
            starts = [
                batch["input_ids"][batch["position_ids"] == 0] for batch in microbatches if batch["padless"].lengths
            ]
            seen.append(torch.cat(starts).tolist())
            if len(seen) == step_count:
                return seen


def train_plainly(network, first_tokens_by_step):
    def logprob(prompt, answer):
        logits = network(input_ids=torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(-1)[range(len(answer)), answer].sum()

    optimizer = torch.optim.SGD(network.parameters(), 0.01)
    for first_tokens in first_tokens_by_step:
        rows = [ROWS[token - 10] for token in set(first_tokens)]
        for prompt, answers in rows:
            ranking = torch.stack([logprob(prompt, answer) for answer in answers]).log_softmax(0)
            (-ranking[0] / len(rows)).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_they_train_as_a_plain_loop_does_and_resume_on_other_ranks(numbers):
    network = tiny_model("llama")
    plain, resumed, untrained = (copy.deepcopy(network) for _ in range(3))
    seen = train(network, steps_by_rank(numbers, 1), 5)
    assert sorted(token for step in seen[:3] for token in step) == sorted(list(range(10, 20)) * 3)
    train_plainly(plain, seen)
    torch.testing.assert_close(network.state_dict(), plain.state_dict(), atol=1e-5, rtol=0)
    assert (network.lm_head.weight - untrained.lm_head.weight).abs().max() > 1e-3

    before, after = steps_by_rank(numbers, 2), steps_by_rank(numbers, 3)
    train(resumed, before, 2)
    for steps in after:
        steps.load_state_dict(json.loads(json.dumps(before[0].state_dict())))
    assert list(map(sorted, train(resumed, after, 3))) == list(map(sorted, seen[2:]))
    torch.testing.assert_close(resumed.state_dict(), network.state_dict(), atol=1e-5, rtol=0)


def test_a_list_that_has_changed_does_not_resume(numbers):
    (steps,), (other,) = steps_by_rank(numbers, 1), steps_by_rank(numbers, 1, ROWS[::-1])
    with pytest.raises(padless.PadlessError, match="data: was of checksum"):
        other.load_state_dict(steps.state_dict())
