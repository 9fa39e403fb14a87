"""`python -m padless.verify`."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from helpers import ROOT
from padless.model.attention.by_node import FusedOnCpu
from padless.verify.__main__ import main
from padless.verify.methods import LabelledSequence, Method, methods_for
from padless.verify.training import largest_steps_that_fit, time_training
from tiny_models import tiny_model

SMALL = ["--device", "cpu", "--steps", "1", "--batch-size", "3"]


@pytest.mark.once
def test_it_passes_from_a_checkout_with_torch_transformers_and_numpy_alone(tmp_path):
    absent = [
        "composer",
        "llmfoundry",
        "streaming",
        "pydantic",
        "omegaconf",
        "pyarrow",
        "datasets",
        "xxhash",
        "torchmetrics",
    ]
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent})); "
    code += "runpy.run_module('padless.verify', {}, '__main__')"
    done = subprocess.run(
        [sys.executable, "-c", code, *SMALL, "--json", tmp_path / "report.json"],
        cwd=ROOT / "plugin",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for name in ("fused on CPU, bfloat16: 16 cases", "padded to the longest", "padless, sharing prefixes", " MB"):
        assert name in done.stdout
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["machine"]["torch"], report["machine"]["device"]) == (torch.__version__, "CPU, 1 threads")
    ratios = {row["name"]: row["token_ratio"] for row in report["results"] if row["speed_up"]}
    assert ratios["padded to the longest, sdpa"] == 1 < ratios["padless, no sharing"]
    assert (
        ratios["padless, no sharing"]
        < ratios["padless, sharing prefixes"]
        == ratios["padless.patch, on the padded batches"]
    )
    assert ("gated delta nets: padless, sharing prefixes" in ratios) == (transformers.__version__ >= "5")


@pytest.mark.quick
@pytest.mark.parametrize("part", ["fused_forward", pytest.param("fused_backward", marks=pytest.mark.sweep)])
@pytest.mark.once
def test_it_fails_on_a_broken_kernel(monkeypatch, capsys, tiny, part):
    sound = getattr(FusedOnCpu, part)
    monkeypatch.setattr(FusedOnCpu, part, lambda *given, **named: [1.05 * each for each in sound(*given, **named)])
    Path("lengths.json").write_text("[12, 30,\n 7]")
    assert main([*SMALL, "--model", tiny, "--lengths", "lengths.json"]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert any(line.startswith("fused on CPU, bfloat16: shared prefixes MISMATCH") for line in lines)
    assert any(line.startswith("plain, bfloat16: 16 cases ok") for line in lines)
    assert "Lengths: median 12, longest 30; common prefix 6" in lines


CPU = torch.device("cpu")
STEPS = [[LabelledSequence(*[np.arange(3, 3 + length + row)] * 2) for row in range(8)] for length in (10, 20, 30)]


def test_each_shape_is_warmed_up_and_the_best_padded_way_is_the_baseline(monkeypatch):
    model, clock = tiny_model("llama"), [0.0]
    padded = methods_for(model, CPU)[0]

    def taking(seconds):
        shapes = set()

        def loss(step):
            clock[0] += seconds if len(step[0].tokens) in shapes else 5  # A new shape is planned first.
            shapes.add(len(step[0].tokens))
            return padded.loss(step)

        return loss

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    methods = [Method("", taking(seconds), side) for seconds, side in ((4, "padded"), (2, "padded"), (1, "padless"))]
    assert [result.speed_up for result in time_training(model, methods, STEPS, CPU)] == pytest.approx([0.5, 1, 2])


def test_a_gpu_times_the_padded_side_with_cudnn_and_without(monkeypatch):
    monkeypatch.setattr(
        "padless.verify.methods._stock_loss", lambda *_: lambda step: torch.backends.cuda.cudnn_sdp_enabled()
    )
    model = tiny_model("llama")
    model.config._attn_implementation = "sdpa"
    methods = methods_for(model, torch.device("cuda"))
    assert [method.loss(STEPS[0]) for method in methods[:2]] == [True, False]


def test_steps_are_as_large_as_fit_the_device():
    model = tiny_model("llama")
    padded = methods_for(model, CPU)[0]

    def within_memory(step):
        if len(step) * len(step[-1].tokens) > 150:
            raise torch.OutOfMemoryError
        return padded.loss(step)

    assert [len(step) for step in largest_steps_that_fit(model, padded._replace(loss=within_memory), STEPS, CPU)] == [
        4
    ] * 3
