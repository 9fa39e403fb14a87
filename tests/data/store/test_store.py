"""The cache: when it is rebuilt, and what it survives."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from helpers import EOS, ledger, loader, make_number_tokenizer, one_epoch, pairs, write_rows
from padless import PadlessError
from padless.data.examples.finetuning import FinetuningEncoder
from padless.data.store import chunks, merge
from padless.util.disk import digest

pytestmark = pytest.mark.quick

FORK = multiprocessing.get_context("fork")


def stores():
    return sorted(path.parent for path in Path("cache/stores").glob("*/manifest.json"))


@pytest.fixture
def many_chunks(monkeypatch):
    """A file of many chunks. Each batch of rows that is tokenised leaves its first row in `encoded.log`."""
    monkeypatch.setattr("padless.data.sources.lines.BLOCK_SIZE", 1000)
    monkeypatch.setattr("padless.data.sources.rows.BLOCK_SIZE", 1000)
    monkeypatch.setattr(chunks, "_SMALLEST_CHUNK", 1000)
    encode = FinetuningEncoder.encode

    def logged(self, rows, *rest):
        if rows[0][0] > 200 and Path("die").exists():
            os.killpg(0, signal.SIGKILL)
        time.sleep(0.01)
        encoded = encode(self, rows, *rest)
        with open("encoded.log", "a") as log:
            print(rows[0][0], file=log)
        return encoded

    monkeypatch.setattr(FinetuningEncoder, "encode", logged)
    return {"path": write_rows("many.jsonl", pairs(400))}


def encoded_rows():
    return list(map(int, Path("encoded.log").read_text().split()))


def has_all_rows(spec):
    expected = [[*map(int, f"{row['prompt']} {row['response']}".split()), EOS] for row in pairs(400)]
    return one_epoch(spec) == expected


def test_settings_that_leave_the_tokens_alone_rebuild_nothing(numbers):
    path = write_rows("a.jsonl", pairs(9))
    loader(numbers, {"path": path})
    shutil.copy(path, "copy.jsonl")
    loader(
        numbers, {"path": "copy.jsonl", "shuffle": True, "packing": True, "shuffle_seed": 1}, 8, seed=2, num_workers=1
    )
    assert len(stores()) == 1


def test_another_tokenizer_of_the_same_class_or_an_edited_template_or_file_rebuilds(numbers):
    dataset = {"path": write_rows("a.jsonl", [{"prompt": "5", "response": "6"}])}
    assert one_epoch(loader(numbers, dataset)) == [[5, 6, EOS]]
    assert one_epoch(loader(make_number_tokenizer(template="<s> $A"), dataset)) == [[1, 5, 6, EOS]]
    assert one_epoch(loader(numbers, {**dataset, "prompt_template": "{prompt} 9"})) == [[5, 9, 6, EOS]]
    times = os.stat("a.jsonl")
    write_rows("a.jsonl", [{"prompt": "7", "response": "6"}])
    os.utime("a.jsonl", ns=(times.st_atime_ns, times.st_mtime_ns))
    assert one_epoch(loader(numbers, dataset)) == [[7, 6, EOS]]


def test_an_edited_chat_template_file_rebuilds(numbers):
    chat = [{"role": "user", "content": "5"}, {"role": "assistant", "content": "6"}]
    dataset = {"path": write_rows("a.jsonl", [{"messages": chat}]), "chat_template": "chat.jinja"}
    for mark in (8, 9):
        header = f"{{{{ {mark} if m.role == 'user' else 7 }}}}"
        Path("chat.jinja").write_text(f"{{% for m in messages %}}{header} {{{{ m.content }}}} </s> {{% endfor %}}")
        assert one_epoch(loader(numbers, dataset)) == [[mark, 5, EOS, 7, 6, EOS]]


def test_an_edited_preprocessing_function_or_its_helper_rebuilds(numbers, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    dataset = {"path": write_rows("a.jsonl", [{"q": "5"}]), "preprocessing_fn": "my_rows:shape"}
    for own, helped in ((6, 7), (8, 7), (8, 9)):
        Path("my_helper.py").write_text(f"def tail():\n    return ' {helped}'\n")
        Path("my_rows.py").write_text(
            f"from my_helper import tail\ndef shape(row): return dict(prompt=row['q'], response='{own}' + tail())\n"
        )
        assert one_epoch(loader(numbers, dataset)) == [[5, own, helped, EOS]]
        del sys.modules["my_rows"], sys.modules["my_helper"]


def test_a_closure_over_another_value_rebuilds(numbers):
    path = write_rows("a.jsonl", [{"prompt": "5"}])
    for token in (6, 7):
        dataset = {"path": path, "preprocessing_fn": lambda row, token=token: {**row, "response": str(token)}}
        assert one_epoch(loader(numbers, dataset)) == [[5, token, EOS]]


def test_four_processes_share_the_chunks_of_one_store(numbers, many_chunks):
    processes = [
        FORK.Process(target=lambda: sys.exit(not has_all_rows(loader(numbers, many_chunks)))) for _ in range(4)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
    assert [process.exitcode for process in processes] == [0] * 4
    assert len(encoded_rows()) == len(set(encoded_rows())) > 15
    assert [path for path in Path("cache/stores").iterdir() if path.is_dir()] == stores()


def test_after_a_kill_finished_chunks_are_not_done_again(numbers, many_chunks):
    Path("die").touch()
    process = FORK.Process(target=lambda: (os.setsid(), loader(numbers, many_chunks)))
    process.start()
    process.join(120)
    assert (process.exitcode, stores()) == (-signal.SIGKILL, [])
    finished = len(list(Path("cache/stores").glob("*/*.npz")))
    Path("die").unlink()
    Path("encoded.log").unlink()
    assert has_all_rows(loader(numbers, many_chunks))
    assert finished > 3
    assert min(encoded_rows()) > 50


@pytest.mark.parametrize(
    "fails", ["numpy.savez", "padless.data.store.merge.write_json", "padless.data.store.merge.write_by_length"]
)
def test_a_full_disk_is_a_clear_error_and_the_next_run_goes_on(numbers, many_chunks, monkeypatch, fails):
    monkeypatch.setattr(merge, "_BYTES_BETWEEN_SAVES", 3000)
    write_json, calls = merge.write_json, iter(range(99))

    def full(*arguments, **_):
        if fails.endswith("write_json") and next(calls) < 2:
            return write_json(*arguments)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(PadlessError, match=r"No space left on device.*cache_dir"):
        patch.setattr(fails, full)
        loader(numbers, many_chunks)
    assert stores() == []
    spec = loader(numbers, many_chunks)
    assert has_all_rows(spec)
    assert ledger(spec)["rows"] == 400


def test_a_bad_row_in_a_worker_names_its_line(numbers, many_chunks):
    with open(many_chunks["path"], "a") as file:
        file.write("\n{broken\n")
    with pytest.raises(PadlessError, match=r"many\.jsonl, row 402: The row is not valid JSON"):
        loader(numbers, many_chunks)


def test_a_damaged_or_later_store_is_refused(numbers):
    dataset = {"path": write_rows("a.jsonl", pairs(9))}
    loader(numbers, dataset)
    manifest = stores()[0] / "manifest.json"
    (stores()[0] / "tokens.bin").write_bytes(b"12")
    with pytest.raises(PadlessError, match=r"damaged.*Delete"):
        loader(numbers, dataset)
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "version": 99}))
    with pytest.raises(PadlessError, match="later padless"):
        loader(numbers, dataset)


def test_a_manifest_with_an_unknown_field_is_refused(numbers):
    dataset = {"path": write_rows("a.jsonl", pairs(8))}
    loader(numbers, dataset)
    path = stores()[0] / "manifest.json"
    manifest = {**json.loads(path.read_text()), "counts": {}}
    del manifest["sum"]
    path.write_text(json.dumps({**manifest, "sum": digest(manifest)}))
    with pytest.raises(PadlessError, match=r"manifest\.json: version 4 has no field `counts`"):
        loader(numbers, dataset)
