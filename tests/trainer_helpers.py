"""Training a stock trainer and its patched twin with SGD, and comparing what they did to the weights."""

import random
from typing import NamedTuple

import pytest
import torch
from datasets import Dataset
from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

import padless
from helpers import make_number_tokenizer, words
from tiny_models import tiny_model

VOCABULARY = 64
ARGUMENTS = {
    "output_dir": "run",
    "use_cpu": True,
    "bf16": False,
    "optim": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "max_steps": 2,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def tokenizer():
    return make_number_tokenizer(VOCABULARY)


def small_model(architecture="llama", **overrides):
    return tiny_model(architecture, **{"vocab_size": VOCABULARY, "pad_token_id": 2, **overrides})


def token_rows(count=16, *, common=10):
    """Prompts of several lengths that all begin with `common` equal tokens, each with two completions."""
    generator = random.Random(0)

    def draw(least, most):
        return [generator.randrange(3, VOCABULARY) for _ in range(generator.randint(least, most))]

    beginning = draw(common, common)
    return [(beginning + draw(10, 16), draw(1, 7), draw(1, 7)) for _ in range(count)]


def text_rows(*columns, count=16, common=10):
    """A data set with these names for a prompt and up to two completions."""
    rows = [
        (words(prompt), f" {words(one)}", f" {words(two)}") for prompt, one, two in token_rows(count, common=common)
    ]
    return Dataset.from_list([dict(zip(columns, row, strict=False)) for row in rows])


def plain_trainer(model=None, *, kind=Trainer, side="right", options=None, **arguments):
    rows = [
        {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}
        for prompt, completion, _ in token_rows()
    ]
    numbers, options = tokenizer(), options or {}
    numbers.padding_side = side
    return kind(
        model=None if "model_init" in options else model or small_model(),
        args=TrainingArguments(**ARGUMENTS | arguments),
        train_dataset=rows,
        eval_dataset=rows[:6],
        data_collator=DataCollatorForSeq2Seq(numbers),
        **options,
    )


def weights(model):
    tensors = [weight.detach() for weight in model.parameters()]
    whole = [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in tensors]
    return torch.cat([tensor.flatten() for tensor in whole]).double()


class Run(NamedTuple):
    trainer: Trainer
    update: torch.Tensor

    def logged(self, key):
        return [entry[key] for entry in self.trainer.state.log_history if key in entry]

    @property
    def fed(self):
        return sum(self.logged("padless/tokens_fed"))

    @property
    def computed(self):
        return sum(self.logged("padless/tokens_computed"))


def run(trainer, **options):
    before = weights(trainer.model)
    trainer.train(**options)
    return Run(trainer, weights(trainer.model) - before)


def assert_same_update(stock, patched, tolerance=1e-4):
    assert stock.update.norm() > 1e-3
    assert (patched.update - stock.update).norm() / stock.update.norm() < tolerance


def twins(build, *, metrics=("loss",), tolerance=1e-4, **patch_options):
    """Trains what `build` returns, stock and patched, checks that the results agree, and returns the patched run."""
    stock = run(build())
    patched = run(padless.patch(build(), **patch_options))
    assert_same_update(stock, patched, tolerance)
    for key in metrics:
        assert stock.logged(key), key
        assert patched.logged(key) == pytest.approx(stock.logged(key), rel=tolerance, abs=tolerance), key
    return patched
