"""Patched trainers on two real ranks."""

import os
import subprocess
import sys

import trainer_ranks
from runs import free_port


def test_two_ranks_make_the_stock_update_under_ddp_and_fsdp2():
    environment = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    program = [sys.executable, trainer_ranks.__file__]
    done = subprocess.run(program, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-8000:]
    assert done.stdout.count("agreed under") == 4
