"""Running Foundry's `train` or padless's, in this process or under the real launcher."""

import os
import socket
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from omegaconf import OmegaConf

from helpers import ROOT, command, read_rows, save_yaml
from padless.__main__ import main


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

    @property
    def weights(self):
        return torch.cat([each.flatten().float() for each in torch.load(self.folder / "weights0")])

    def has_the_weights_of(self, other, tolerance=0):
        return (self.weights - other.weights).abs().max() <= tolerance


def _recorded(config, name, kill_at=None):
    logger = {"recorder": {"folder": str(Path(name).resolve()), "kill_at": kill_at}}
    paths = [str(ROOT / "tests" / "recorder.py"), *config.get("code_paths", ())]
    return {**config, "code_paths": paths, "loggers": {**config.get("loggers", {}), **logger}}


def train(config, name="record"):
    from llmfoundry.command_utils.train import train

    train(OmegaConf.create(_recorded(config, name))).close()
    return Record(name)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launcher(ranks, *arguments, cwd=None, port=None, python=sys.executable, **environment):
    program = [python, "-m", "composer", "-n", str(ranks), "--master_port", port or free_port(), *arguments]
    path = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"env": {**os.environ, "PATH": path, **environment}, "cwd": cwd, "start_new_session": True}
    return subprocess.run(program, capture_output=True, text=True, timeout=400, **options)


def launch_nodes(config, nodes, name="record"):
    """Launchers that act as nodes of one rank, each in its own folder and with its own cache."""
    path, port = Path(save_yaml(_recorded(config, name), f"{name}.yaml")).resolve(), free_port()

    def node(number):
        folder = Path(f"{name}-node{number}").resolve()
        folder.mkdir()
        place = ["--world_size", str(nodes), "--node_rank", str(number), "--master_addr", "127.0.0.1"]
        program = ["-m", "llmfoundry.cli.cli", "train", str(path)]
        return launcher(1, *place, *program, cwd=folder, port=port, PADLESS_CACHE=str(folder / "cache"))

    with ThreadPoolExecutor(nodes) as pool:
        for done in pool.map(node, range(nodes)):
            assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return Record(name)


def launch(config, ranks, name="record", *, kill_at=None, **environment):
    """With `kill_at`, the launcher and its ranks get SIGKILL as that step starts."""
    path = save_yaml(_recorded(config, name, kill_at), f"{name}.yaml")
    done = launcher(ranks, "-m", "llmfoundry.cli.cli", "train", path, **environment)
    assert (done.returncode != 0) == bool(kill_at), done.stdout[-3000:] + done.stderr[-6000:]
    return Record(name)


def _for_plain_composer(config, name):
    return save_yaml({**config, "loggers": {"recorder:Recorder": {"folder": name}}}, f"{name}.yaml")


def train_plain(config, name="record"):
    status, _, errors = command("train", _for_plain_composer(config, name), main=main)
    assert status == 0, errors
    return Record(name)


def launch_plain(config, ranks, name="record", **options):
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    done = launcher(ranks, "-m", "padless", "train", _for_plain_composer(config, name), PYTHONPATH=paths, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return Record(name)
