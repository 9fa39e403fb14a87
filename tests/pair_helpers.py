"""Pairs of numbers, and plain preference losses that run each answer alone."""

import random

import torch
from torch.nn.functional import logsigmoid

from helpers import EOS, VOCABULARY, words


def preference_rows(count, seed=0):
    draw = random.Random(seed)

    def some(most):
        return [draw.randrange(3, VOCABULARY) for _ in range(draw.randint(1, most))]

    return [
        {"prompt": words([10 + row, *some(30)]), "chosen": words([7, *some(12)]), "rejected": words([7, 8, *some(12)])}
        for row in range(count)
    ]


def tokens_of(row, side):
    prompt = list(map(int, row["prompt"].split()))
    return torch.tensor([[*prompt, *map(int, row[side].split()), EOS]]), len(prompt)


def log_prob(model, row, side):
    tokens, start = tokens_of(row, side)
    each = model(input_ids=tokens).logits[0, start - 1 : -1].log_softmax(-1).gather(1, tokens[0, start:, None])
    return each.sum(), len(each)


def pair_loss(model, reference, row, loss_type="dpo", beta=0.1, label_smoothing=0.0, sft_alpha=0.0):
    (chosen, m), (rejected, n) = (log_prob(model, row, side) for side in ("chosen", "rejected"))
    with torch.no_grad():
        first_chosen, first_rejected = (log_prob(reference, row, side)[0] for side in ("chosen", "rejected"))
    if loss_type == "dpo":
        margin = beta * (chosen - first_chosen - rejected + first_rejected)
        loss = -(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin)
    elif loss_type == "ipo":
        loss = ((chosen - first_chosen) / m - (rejected - first_rejected) / n - 0.5 / beta) ** 2
    elif loss_type == "simpo":
        loss = -logsigmoid(beta * (chosen / m - rejected / n) - 0.5)
    else:
        p, q = (chosen / m).exp(), (rejected / n).exp()
        loss = -chosen / m - beta * logsigmoid(torch.log(p / (1 - p) / (q / (1 - q))))
    return loss - sft_alpha * chosen / m


def score(model, row, side):
    return model(input_ids=tokens_of(row, side)[0]).logits[0, 0]


def reward_loss(model, row):
    return -logsigmoid(score(model, row, "chosen") - score(model, row, "rejected"))
