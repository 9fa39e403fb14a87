import os

# Before any library reads them: tests reach only loopback and the model hub.
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    S3_ENDPOINT_URL="http://127.0.0.1:9",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    TOKENIZERS_PARALLELISM="false",
    OMP_NUM_THREADS="1",
)

import contextlib
import gc
import importlib.metadata
import importlib.util
import runpy
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import (
    LOADERS_WITH_WORKERS,
    ROOT,
    SMOLLM2,
    closing_streams,
    make_number_tokenizer,
    save_tiny_llama,
    write_rows,
)
from padless.batching import fed_model
from padless.util.errors import forget_warnings

settings.register_profile(
    "seeded", derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# These hosts run only in the environment that `make test-core` builds. Plain Trainer runs in all.
collect_ignore_glob = []
if not importlib.util.find_spec("trl") or importlib.metadata.version("transformers").startswith("4."):
    collect_ignore_glob.append("under_trainer/test_trl*.py")
if not importlib.util.find_spec("lm_eval"):
    collect_ignore_glob.append("under_lm_eval")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Foundry collects garbage in every run. That is quick once the objects of imported libraries are left out."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("PADLESS_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    forget_warnings()
    monkeypatch.setattr(fed_model, "_latest", None)
    with closing_streams() if "streaming" in sys.modules else contextlib.nullcontext():
        yield
        while LOADERS_WITH_WORKERS:  # Left to the garbage collector, each worker takes five seconds to stop.
            LOADERS_WITH_WORKERS.pop()._iterator = None


@pytest.fixture(scope="session")
def numbers():
    """A tokenizer for which the word `7` is the token 7. Pad and EOS are both 2."""
    return make_number_tokenizer()


@pytest.fixture(scope="session")
def smollm2():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, numbers):
    """The folder of a tiny random Llama, with the tokenizer `numbers`."""
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"), numbers)


@pytest.fixture
def s3(monkeypatch):
    """A client of a real S3 API on loopback, which has the bucket `bucket`."""
    import boto3
    from moto.backends import get_backend
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    monkeypatch.setenv("S3_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    client = boto3.client("s3", endpoint_url=endpoint)
    client.create_bucket(Bucket="bucket")
    yield client
    get_backend("s3").reset()
    server.stop()


@pytest.fixture(scope="session")
def data_and_model(tmp_path_factory, smollm2):
    """The data that the YAMLs read, and a tiny model with their tokenizer."""
    folder = tmp_path_factory.mktemp("yamls")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        runpy.run_path(str(ROOT / "demo" / "make_data.py"))["main"](["--corpora"])
        solutions = [{"is_correct": each, "solution": f"It is {each}."} for each in (True, False)]
        rows = [{"question": f"Is {number} so?", **dict(enumerate(solutions))} for number in range(120)]
        patch.setattr("sys.argv", ["", write_rows("solutions.jsonl", rows)])
        runpy.run_path(str(ROOT / "demo" / "make_pairs.py"))
    return folder / "runs" / "data", save_tiny_llama(folder / "model", smollm2)


class _ProductsInFloat32(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        is_product = operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm)
        if is_product and not keywords and all(tensor.dtype == torch.bfloat16 for tensor in arguments):
            return operator(*(tensor.float() for tensor in arguments)).bfloat16()
        return operator(*arguments, **(keywords or {}))


@pytest.fixture
def fast_bfloat16():
    """Multiplies bfloat16 matrices as a GPU does: it sums in float32, and rounds the result.

    On a CPU without instructions for bfloat16, torch's own way takes minutes for a real model.
    """
    with _ProductsInFloat32():
        yield
