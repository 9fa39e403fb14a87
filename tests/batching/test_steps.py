"""`Steps` and `FlatModel` in a loop of one's own. These need no host."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.overrides import TorchFunctionMode

import padless
import plain_loop
from helpers import ROOT, pairs, sequences, words, write_rows
from padless import FlatModel, PadlessError, Steps
from padless.util.extensions import is_installed
from runs import free_port
from tiny_models import gradient, loss_alone, tiny_model, with_reference

pytestmark = pytest.mark.quick

ROWS = [{**row, "prompt": words([7] * 12) * (n % 2) + " " + row["prompt"]} for n, row in enumerate(pairs(15, 20))]


def steps_of(tokenizer, dataset=(), **keys):
    if not Path("a.jsonl").exists():
        write_rows("a.jsonl", ROWS)
    dataset = {"path": "a.jsonl", "max_seq_len": 64, "shuffle": True, **dict(dataset)}
    return Steps("finetuning", tokenizer, dataset, **{"global_batch_size": 6, "microbatch_size": 2, **keys})


def examples_of(microbatches):
    return [pair for each in microbatches for pair in zip(sequences(each), sequences(each, "labels"), strict=True)]


MIX = {"path": None, "sources": [{"name": "a", "path": "a.jsonl", "repeat": 0.5}, {"name": "b", "path": "a.jsonl"}]}


@pytest.mark.parametrize("world_size", [1, 4])
@pytest.mark.parametrize(
    ("dataset", "keys"),
    [({}, {}), ({"packing": True}, {}), ({"lazy": True}, {"num_workers": 1}), (MIX, {}), ({}, {"collator": "padded"})],
    ids=str,
)
def test_the_gradients_of_a_step_add_up_to_the_mean_over_its_examples_alone(numbers, dataset, keys, world_size):
    model, reference = with_reference("llama")
    wrapped, keys = FlatModel(model), {"persistent_workers": False, "world_size": world_size, **keys}
    for by_rank in zip(*(steps_of(numbers, dataset, rank=rank, **keys) for rank in range(world_size)), strict=True):
        assert len(set(map(len, by_rank))) == 1
        microbatches = [each for step in by_rank for each in step]
        found = sum(wrapped(each).loss for each in microbatches) / world_size  # As DDP averages.
        expected = loss_alone(reference, examples_of(microbatches))
        (found + expected).backward()
        assert found.item() == pytest.approx(expected.item(), rel=1e-5)
        assert (gradient(model) - gradient(reference)).norm() < 1e-4 * gradient(reference).norm()


@pytest.mark.parametrize("can_ask", [False, True])
def test_many_ranks_with_shared_prefixes_agree_on_their_microbatches(numbers, monkeypatch, can_ask):
    write_rows("a.jsonl", [{"prompt": words([7] * 12), "response": words([9 + n] * 30)} for n in range(21)])
    asked = []
    monkeypatch.setattr(padless.batching.rank_batches, "has_peers", lambda: can_ask)
    monkeypatch.setattr(padless.batching.steps, "has_peers", lambda: can_ask)
    monkeypatch.setattr(
        padless.batching.microbatches, "gather_integers", lambda own: asked.append(own[0]) or np.array([own])
    )
    keys = {"global_batch_size": 21, "microbatch_size": 1, "world_size": 20, "share_prefixes": True}
    by_rank = [next(iter(steps_of(numbers, rank=rank, **keys))) for rank in range(20)]
    assert len(asked) == 20
    assert max(asked) > 1
    assert (len(set(asked)) > 1) == can_ask  # Ranks that cannot ask work out the greatest count by themselves.
    assert sum(len(each["padless"].lengths) for step in by_rank for each in step) == 21


@pytest.mark.slow
@pytest.mark.once
def test_two_torchrun_ranks_give_the_weights_and_answers_of_one_under_ddp_and_fsdp2(tiny):
    arguments = tiny, write_rows("a.jsonl", ROWS)  # The last step has one row, so one rank gets filler.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-port", free_port()]
    done = subprocess.run([*torchrun, plain_loop.__file__, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-6000:]
    results = torch.load("results.pt")
    torch.testing.assert_close(results.pop("reference"), plain_loop.reference_log_probs(*arguments), atol=1e-4, rtol=0)
    assert len(results) == 6
    for (_, way), found in results.items():
        keys = {"kind": "preference"} if way == "pairs" else {"lazy": way}
        torch.testing.assert_close(found, plain_loop.train(*arguments, **keys), atol=1e-5, rtol=0)


@pytest.mark.parametrize("dataset", [{}, {"lazy": True}, {"packing": True}], ids=str)
def test_the_state_after_any_step_resumes_on_any_number_of_ranks(numbers, dataset):
    def until_epoch_2(state, world_size):
        every = [steps_of(numbers, dataset, rank=rank, world_size=world_size) for rank in range(world_size)]
        for steps in every if state else ():
            steps.load_state_dict(json.loads(json.dumps(state)))
        while every[0].epoch < 2:
            for by_rank in zip(*every, strict=True):
                yield sorted(examples_of(each for step in by_rank for each in step)), every[-1].state_dict()

    whole = list(until_epoch_2(None, 1))
    assert len(whole) == 2 * len(steps_of(numbers, dataset))
    assert whole[0][0] != whole[len(whole) // 2][0]
    for done, (_, state) in enumerate(whole, 1):
        assert list(until_epoch_2(state, 1 + done % 4)) == whole[done:]


def test_a_step_that_was_only_looked_at_comes_again_and_a_broken_loop_goes_on(numbers):
    whole, steps = [examples_of(step) for step in steps_of(numbers)], steps_of(numbers)
    next(iter(next(iter(steps))))
    assert examples_of(next(iter(steps))) == whole[0]
    assert [examples_of(step) for step in steps] == whole[1:]


class HostReads(TorchFunctionMode):
    """The calls that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("cpu", "numpy", "item", "tolist", "nonzero", "equal", "__bool__", "__int__"):
            self.calls.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gemma2"])
def test_the_forward_pass_reads_nothing_back_from_the_device(numbers, architecture):
    wrapped, (first, *_) = FlatModel(tiny_model(architecture)), next(iter(steps_of(numbers, microbatch_size=6)))
    wrapped(first)
    with HostReads() as reads:
        assert wrapped(first).computed_tokens < first["input_ids"].numel()
    assert reads.calls == []
    with HostReads() as reads:
        wrapped({key: value for key, value in first.items() if key != "padless"})
    assert "numpy" in reads.calls


@pytest.mark.parametrize("edit", ["mask", "unmask", "shared token"])
def test_a_microbatch_that_is_edited_is_trained_as_edited(numbers, edit):
    (microbatch,) = next(iter(steps_of(numbers, microbatch_size=6)))
    model, reference = with_reference("llama")
    place = int((microbatch["position_ids"][0] == 3).logical_and(microbatch["input_ids"][0] == 7).nonzero()[-1])
    if edit == "mask":
        microbatch["labels"][0, -1] = -100
    else:
        microbatch["labels" if edit == "unmask" else "input_ids"][0, place] = 9
    torch.testing.assert_close(FlatModel(model)(microbatch).loss, loss_alone(reference, examples_of([microbatch])))


@pytest.mark.slow
@pytest.mark.parametrize("is_checkpointed", [pytest.param(False, marks=pytest.mark.sweep), True])
@pytest.mark.once
def test_a_compiled_model_has_the_same_gradient_and_a_bounded_number_of_graphs(numbers, is_checkpointed):
    torch.compiler.reset()
    model, counter, graphs = tiny_model("llama"), CompileCounterWithBackend("aot_eager"), []
    reference = copy.deepcopy(model)
    if is_checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    compiled, steps = torch.compile(FlatModel(model).train(), backend=counter), steps_of(numbers, global_batch_size=2)
    for _ in range(3):
        for (microbatch,) in steps:
            compiled(microbatch).loss.backward()
            loss_alone(reference, examples_of([microbatch])).backward()
            graphs.append(counter.frame_count)
    assert 0 < graphs[len(steps) - 1] == graphs[-1] <= 12
    # That package changes a variable within attention, so a checkpointed layer is not compiled, in stock models either.
    if not (is_checkpointed and is_installed("kernels")):
        assert any("padless.attend" in each.print_readable(False) for each in counter.graphs)
    assert (gradient(model) - gradient(reference)).norm() < 1e-4 * gradient(reference).norm()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"global_batch_size": 0}, "`global_batch_size` must be a whole number"),
        ({"microbatch_size": "auto"}, "`microbatch_size` must be a whole number"),
        ({"rank": 2, "world_size": 2}, "from 0 to 1"),
        ({"sead": 1}, "Did you mean `seed`"),
    ],
)
def test_a_wrong_argument_is_named(numbers, keys, cause):
    with pytest.raises(PadlessError, match=cause):
        steps_of(numbers, **keys)


def test_the_loop_in_the_docs_runs(tiny):
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "plain-loop.md").read_text(), re.DOTALL)[0]
    write_rows("train.jsonl", pairs(70))
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", tiny), scope := {})
    assert (scope["steps"].epoch, type(scope["model"])) == (1, padless.FlatModel)
