"""Starts ranks as `composer` does, by forking a process that has imported torch and the hosts already.

A rank of a tiny run spends most of its time on imports, and so does the launcher itself. Here they are paid once for
each environment. The ranks are real processes. They share the seed of `hash`, so a few tests use `composer` itself.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import importlib.util
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

TIMEOUT = 400
GRACE = 5  # After a rank has failed, the others have this many seconds to report what they saw.


@functools.cache
def _server(python):
    """The server ends when its input does, and so with the tests."""
    return subprocess.Popen([python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run_ranks(ranks, program, *, python=sys.executable):
    """Runs `program` once for each rank, and returns the output of all, with a status of 0 if none failed.

    `program` is a script or `-m` and a module, then its arguments. A rank is its folder and its environment variables.
    """
    server = _server(python)
    with tempfile.TemporaryDirectory() as folder:
        output, errors = Path(folder, "output"), Path(folder, "errors")
        request = {"ranks": ranks, "program": list(map(str, program)), "logs": [str(output), str(errors)]}
        print(json.dumps(request), file=server.stdin, flush=True)
        return subprocess.CompletedProcess(
            program, int(server.stdout.readline()), output.read_text(), errors.read_text()
        )


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What libraries print must not be taken for a reply.
    _import_libraries()
    for line in sys.stdin:
        launcher = os.fork()
        if not launcher:
            _launch(**json.loads(line))
        _, status = os.waitpid(launcher, 0)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(launcher, signal.SIGKILL)  # The ranks that wait for a failed one, and any workers.
        print(os.waitstatus_to_exitcode(status), file=replies, flush=True)


def _import_libraries():
    gc.disable()
    from composer.utils.collect_env import get_composer_env_dict
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    if importlib.util.find_spec("llmfoundry"):
        importlib.import_module("llmfoundry.command_utils")
        MODEL_FOR_CAUSAL_LM_MAPPING.values()  # Composer imports every architecture to wrap one.
    get_composer_env_dict()  # Composer remembers the processor's name, which takes a second to find.
    gc.freeze()
    gc.enable()


def _launch(ranks, program, logs):
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in enumerate(logs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    signal.alarm(TIMEOUT)
    for folder, environment in ranks:
        if not os.fork():
            os._exit(_run_rank(folder, environment, program))
    status = 0
    for _ in ranks:
        _, rank_status = os.wait()
        if rank_status:
            status = 1
            signal.alarm(GRACE)
    os._exit(status)


def _run_rank(folder, environment, program):
    os.chdir(folder)
    sys.path.insert(0, folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.stdout.reconfigure(line_buffering=True)
    # Forks have one random state, which would hide ranks that draw without a common seed.
    sys.modules["torch"].seed()
    sys.modules["numpy"].random.seed()
    status = 0
    try:
        if program[0] == "-m":
            sys.argv = program[1:]
            runpy.run_module(program[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = program
            runpy.run_path(program[0], run_name="__main__")
    except SystemExit as stop:
        status = 1 if stop.code else 0
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
        status = 1
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return status


if __name__ == "__main__":
    _serve()
