"""`python -m padless.verify`."""

import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ROOT
from padless.model.attention.by_node import FusedOnCpu
from padless.verify.__main__ import main

SMALL = ["--device", "cpu", "--steps", "1", "--batch-size", "3"]


def test_it_passes_from_a_checkout_with_torch_transformers_and_numpy_alone():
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
    done = subprocess.run([sys.executable, "-c", code, *SMALL], cwd=ROOT / "plugin", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for name in ("fused on CPU, bfloat16: 16 cases", "padded to the longest", "padless, sharing prefixes", " MB"):
        assert name in done.stdout


@pytest.mark.quick
@pytest.mark.parametrize("part", ["fused_forward", pytest.param("fused_backward", marks=pytest.mark.slow)])
def test_it_fails_on_a_broken_kernel(monkeypatch, capsys, tiny, part):
    sound = getattr(FusedOnCpu, part)
    monkeypatch.setattr(FusedOnCpu, part, lambda *given, **named: [1.05 * each for each in sound(*given, **named)])
    Path("lengths.json").write_text("[12, 30,\n 7]")
    assert main([*SMALL, "--model", tiny, "--lengths", "lengths.json"]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert any(line.startswith("fused on CPU, bfloat16: shared prefixes MISMATCH") for line in lines)
    assert any(line.startswith("plain, bfloat16: 16 cases ok") for line in lines)
    assert "Lengths: median 12, longest 30; common prefix 6" in lines
