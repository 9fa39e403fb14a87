"""Running Foundry's `train`, in this process or under the real launcher."""

import os
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from omegaconf import OmegaConf

from helpers import ROOT, read_rows, save_yaml


class Record:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.entries = read_rows(self.folder / "rank0.jsonl")

    def metric(self, name):
        return {each["step"]: each["metrics"][name] for each in self.entries if name in each.get("metrics", ())}

    def values(self, name):
        return list(self.metric(name).values())

    @property
    def losses(self):
        return self.values("loss/train/total")

    @property
    def totals(self):
        return next(each["totals"] for each in self.entries if "totals" in each)

    @property
    def steps(self):
        found = defaultdict(list)
        for entry in (each for file in self.folder.glob("rank*") for each in read_rows(file) if "sequences" in each):
            found[entry["step"]] += entry["sequences"]
        return {step: sorted(found[step]) for step in sorted(found)}

    def has_the_weights_of(self, other):
        import torch

        weights = [torch.load(each.folder / "weights0") for each in (self, other)]
        return all(torch.equal(a, b) for a, b in zip(*weights, strict=True))


def _recorded(config, name, kill_at=None):
    logger = {"recorder": {"folder": str(Path(name).resolve()), "kill_at": kill_at}}
    paths = [str(ROOT / "tests" / "recorder.py"), *config.get("code_paths", ())]
    return {**config, "code_paths": paths, "loggers": {**config.get("loggers", {}), **logger}}


def train(config, name="record"):
    from llmfoundry.command_utils.train import train

    train(OmegaConf.create(_recorded(config, name))).close()
    return Record(name)


def launcher(ranks, *arguments, **environment):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "composer", "-n", str(ranks), "--master_port", str(port), *arguments]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, **environment}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400, start_new_session=True)


def launch(config, ranks, name="record", *, kill_at=None, **environment):
    """With `kill_at`, the launcher and its ranks get SIGKILL as that step starts."""
    path = save_yaml(_recorded(config, name, kill_at), f"{name}.yaml")
    done = launcher(ranks, "-m", "llmfoundry.cli.cli", "train", path, **environment)
    assert (done.returncode != 0) == bool(kill_at), done.stdout[-3000:] + done.stderr[-6000:]
    return Record(name)
