"""Running Foundry's `train` or padless's, in this process or on several ranks."""

import os
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import torch
from omegaconf import OmegaConf

from helpers import ROOT, command, read_rows, save_yaml
from padless.__main__ import main
from warm_launcher import run_ranks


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


def _rank(rank, world_size, port, **variables):
    """Returns the environment that Composer's launcher gives to a rank of one node."""
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size, "NODE_RANK": 0}
    variables = {**os.environ, **place, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **variables}
    return {name: str(value) for name, value in variables.items()}


def launcher(ranks, *program, python=sys.executable, uses_composer_command=False, **environment):
    """Runs `program` on each rank. Composer's own command costs a start of Python for itself and for every rank."""
    port = free_port()
    if not uses_composer_command:
        places = [(os.getcwd(), _rank(rank, ranks, port, **environment)) for rank in range(ranks)]
        return run_ranks(places, program, python=python)
    arguments = [python, "-m", "composer", "-n", str(ranks), "--master_port", port, *program]
    path = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"env": {**os.environ, "PATH": path, **environment}, "start_new_session": True}
    return subprocess.run(arguments, capture_output=True, text=True, timeout=400, **options)


def launch_nodes(config, nodes, name="record"):
    """Runs nodes of one rank, each in its own folder and with its own cache."""
    path, port, places = Path(save_yaml(_recorded(config, name), f"{name}.yaml")).resolve(), free_port(), []
    for node in range(nodes):
        folder = Path(f"{name}-node{node}").resolve()
        folder.mkdir()
        variables = {"NODE_RANK": node, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "PADLESS_CACHE": folder / "cache"}
        places.append((str(folder), _rank(node, nodes, port, **variables)))
    done = run_ranks(places, ["-m", "llmfoundry.cli.cli", "train", path])
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return Record(name)


def launch(config, ranks, name="record", *, kill_at=None, **options):
    """With `kill_at`, the launcher and its ranks get SIGKILL as that step starts."""
    path = save_yaml(_recorded(config, name, kill_at), f"{name}.yaml")
    done = launcher(ranks, "-m", "llmfoundry.cli.cli", "train", path, **options)
    assert done.returncode == (-signal.SIGKILL if kill_at else 0), done.stdout[-3000:] + done.stderr[-6000:]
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
