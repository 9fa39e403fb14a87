"""Signatures and tokens stay out of what is logged and saved, and the cache is as private as its sources."""

import functools
import http.server
import json
import os
import threading
import traceback
from pathlib import Path

import pytest

import padless
from helpers import pairs, write_rows
from padless.config.keys import plain
from padless.data.sources.downloads import download, reading_signed_copies
from padless.util.errors import PadlessError
from padless.util.permissions import readable_or_own
from padless.util.secrets import config_without_secrets, without_secrets

pytestmark = pytest.mark.quick


class SignedFiles(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if "DUMMY" not in self.path and "public" not in self.path:
            return self.send_error(403)
        if "part=2" in self.path:
            self.path = "/second.jsonl"
        return super().send_head()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host(tmp_path):
    for seed, name in enumerate(("train", "second", "public")):
        write_rows(tmp_path / f"{name}.jsonl", pairs(8, seed=seed))
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(SignedFiles, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def steps_of(tokenizer, **dataset):
    return padless.Steps("finetuning", tokenizer, {"max_seq_len": 64, **dataset}, global_batch_size=4)


def cached(pattern):
    paths = list(Path("cache").glob(pattern))
    assert paths
    return paths


@pytest.mark.parametrize(
    ("address", "stripped"),
    [
        ("https://me:p@ss@h/a.jsonl", "https://h/a.jsonl"),
        ("https://h/a?X-Amz-Date=1&versionId=3&X-Amz-Signature=f", "https://h/a?versionId=3"),
        ("https://h/a?sv=1&se=2026-01-01T00:00:00Z&sp=r&sig=a%3D", "https://h/a"),
        ("https://h/a?Expires=1&Policy=p&Signature=s~_&Key-Pair-Id=k", "https://h/a"),
        ("https://h/get?key=a.jsonl&access_token=t&tokenizer=x", "https://h/get?key=a.jsonl&tokenizer=x"),
        ("No answer from /a?token=t. Why?", "No answer from /a. Why?"),
        ("abfs://container@account/a", "abfs://container@account/a"),
    ],
)
def test_only_secrets_are_stripped(address, stripped):
    assert without_secrets(address) == stripped


def test_a_config_loses_its_secrets_and_keeps_its_templates():
    kept = {"eos_token": "</s>", "prompt_template": "See https://h/a?token={token}", "use_auth_token": True}
    config = {"variables": {"mine": "DUMMY"}, "kwargs": {"token": "DUMMY", **kept}, "path": ["http://h/a?sig=DUMMY"]}
    expected = {"variables": {"mine": "<hidden>"}, "kwargs": kept, "path": ["http://h/a"]}
    assert plain(config) == config_without_secrets(config) == expected


def test_a_signature_is_saved_nowhere_and_may_be_renewed(numbers, host):
    def mixed(signature):
        address = f"http://{host}/train.jsonl?X-Amz-Signature={signature}"
        return steps_of(numbers, sources={"a": {"path": [address, f"{address}&part=2"]}, "b": {"path": "public.jsonl"}})

    first = mixed("DUMMY1")
    next(iter(first))
    state = first.state_dict()
    assert "DUMMY" not in json.dumps(state)
    renewed = mixed("DUMMY2")
    renewed.load_state_dict(state)
    assert renewed.state_dict() == state
    assert not [path for path in cached("**/*") if path.is_file() and b"DUMMY" in path.read_bytes()]
    made_from = [json.loads(path.read_text())["made_from"] for path in cached("stores/*/manifest.json")]
    assert [f"http://{host}/train.jsonl", f"http://{host}/train.jsonl?part=2"] in made_from
    assert len({path.read_bytes() for path in cached("downloads/*/*/train.jsonl")}) == 2


def test_a_traceback_has_no_secret(numbers, host):
    address = f"http://me:DUMMY@{host}/missing.jsonl?sig=DUMMY"
    with pytest.raises(PadlessError, match=r"missing\.jsonl") as error:
        steps_of(numbers, path=address)
    assert "DUMMY" not in "".join(traceback.format_exception(error.value))


def test_only_an_order_file_reads_the_copy_without_the_signature(host, tmp_path):
    address = f"http://{host}/train.jsonl"
    copy = download(f"{address}?sig=DUMMY", tmp_path / "cache")
    with reading_signed_copies():
        assert download(address, tmp_path / "cache") == copy
    with pytest.raises(PadlessError, match="Cannot fetch"):
        download(address, tmp_path / "cache")


@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "store_mode"),
    [(0o644, 0o755, 0o755), (0o600, 0o755, 0o700), (0o644, 0o700, 0o700), (0o640, 0o755, 0o750)],
)
def test_a_store_and_an_index_are_as_private_as_their_source(numbers, file_mode, folder_mode, store_mode):
    Path("data").mkdir(folder_mode)
    write_rows(Path("data/rows.jsonl"), pairs(8))
    Path("data/rows.jsonl").chmod(file_mode)
    for is_lazy in (False, True):
        next(iter(steps_of(numbers, path="data/rows.jsonl", lazy=is_lazy)))
    (tokens,), (index,) = cached("stores/*/tokens.bin"), cached("lines/*.v?")
    modes = [path.stat().st_mode & 0o777 for path in (tokens.parent, tokens, index)]
    assert modes == [store_mode, store_mode & 0o666, store_mode & 0o666]


def test_a_store_is_closed_once_its_source_is(numbers):
    write_rows(Path("rows.jsonl"), pairs(8))
    for mode in (0o644, 0o600):
        Path("rows.jsonl").chmod(mode)
        next(iter(steps_of(numbers, path="rows.jsonl")))
        assert [path.stat().st_mode & 0o777 for path in cached("stores/*/tokens.bin")] == [mode]


@pytest.mark.parametrize(("name", "mode"), [("public.jsonl", 0o755), ("train.jsonl?sig=DUMMY", 0o700)])
def test_only_a_public_download_is_shared(numbers, host, name, mode):
    next(iter(steps_of(numbers, path=f"http://{host}/{name}")))
    folders = [*cached("downloads/*"), cached("stores/*/tokens.bin")[0].parent]
    assert {folder.stat().st_mode & 0o777 for folder in folders} == {mode}


def test_a_user_who_cannot_read_a_copy_gets_their_own(tmp_path, monkeypatch):
    assert readable_or_own(tmp_path) == tmp_path
    monkeypatch.setattr(os, "access", lambda *arguments: False)
    assert readable_or_own(tmp_path).name == f"user{os.getuid()}-{tmp_path.name}"
