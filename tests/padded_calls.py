"""Padded batches, and holding a patched model's answer to the stock model's."""

import torch

PREFIX = list(range(20, 32))
ROWS = [[*PREFIX, *range(40, 48)], list(range(60, 67)), [*PREFIX, 9, 10, 11], [*PREFIX, 13]]


def pad(rows, side, *, has_labels=False):
    width = max(map(len, rows))

    def padded(values, filler):
        padding = [filler] * (width - len(values))
        return padding + values if side == "left" else values + padding

    batch = {
        "input_ids": [padded(row, 0) for row in rows],
        "attention_mask": [padded([1] * len(row), 0) for row in rows],
    }
    if has_labels:
        batch["labels"] = [padded([-100, *row[1:]], -100) for row in rows]
    return {name: torch.tensor(values) for name, values in batch.items()}


def call_error(model, stock, batch):
    """The largest relative error: of the loss, the outputs and hidden states of real tokens, or the gradient."""
    is_real, results = batch["attention_mask"].bool(), []
    for own in (model, stock):
        own.zero_grad()
        output = own(**batch, output_hidden_states=True)
        main = output["logits"] if "logits" in output else output["last_hidden_state"]
        main = main[is_real] if main.ndim == 3 else main
        loss = output["loss"] if "loss" in output else main.sin().sum()
        loss.backward()
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in own.parameters()]
        states = [
            state[..., is_real, :] for state in output.get("hidden_states", ()) if state.shape[-3:-1] == is_real.shape
        ]
        losses = [loss] if "loss" in output else []
        results.append([main, torch.cat([gradient.flatten() for gradient in gradients]), *states, *losses])
    errors = [
        (found - expected).norm() / expected.norm().clamp(min=1e-9) for found, expected in zip(*results, strict=True)
    ]
    return torch.stack(errors).max().item()


def assert_same_call(model, stock, batch):
    assert call_error(model, stock, batch) < 1e-4
