"""Rows that are very large or very deep, and keys that a kind of source does not read."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather, parquet
from transformers import AutoTokenizer

from helpers import (
    ROOT,
    ask,
    closing_streams,
    command,
    loader,
    one_epoch,
    run_config,
    save_yaml,
    sequences,
    words,
    write_mds,
    write_rows,
)
from padless import PadlessError
from padless.config.dataset import TextConfig
from padless.data.examples import long_texts
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources import arrow, rows
from padless.reports import provenance
from padless.util.errors import forget_warnings


def nested(depth):
    return [nested(depth - 1)] if depth else "3"


WRITERS = {
    "parquet": lambda own: parquet.write_table(pa.Table.from_pylist(own), "a.parquet") or "a.parquet",
    "arrow": lambda own: feather.write_feather(pa.Table.from_pylist(own), "a.arrow") or "a.arrow",
    "mds": lambda own: write_mds("mds", own, {"text": "str", "more": "json"}),
}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(("row", "cause"), [({"text": "3 " * 600}, "over the limit"), ({"more": nested(9)}, "nested")])
def test_the_limits_hold_where_another_library_parses_the_row(numbers, monkeypatch, kind, row, cause):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(rows, "MAX_NESTING", 8)
    path = WRITERS[kind]([{"text": "3", "more": None}, {"text": "4", "more": None, **row}])
    with pytest.raises(PadlessError, match=f"row 2: The row is {cause}"):
        loader(numbers, {"path": path}, kind="text")
    assert one_epoch(loader(numbers, {"path": path, "on_bad_row": "skip"}, kind="text")) == [[3, 2]]


def test_a_huge_parquet_row_is_refused_before_it_is_unpacked(numbers, monkeypatch):
    monkeypatch.setattr(arrow, "MAX_ROW_BYTES", 1000)
    monkeypatch.setattr(parquet.ParquetFile, "iter_batches", None)
    with pytest.raises(PadlessError, match="row 1: The row is over the limit"):
        loader(numbers, {"path": WRITERS["parquet"]([{"text": "3 " * 900}])}, kind="text")


def test_a_csv_row_over_many_lines_and_cells_is_refused_at_the_limit(numbers, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROW_CHARACTERS", 1000)
    Path("a.csv").write_text("text,more\n3,4\n" + '"3\n4",' * 500)
    with pytest.raises(PadlessError, match="row 3: The row is over the limit"):
        loader(numbers, {"path": "a.csv", "on_bad_row": "skip"}, kind="text")


@pytest.mark.parametrize("name", ["smollm2", "t5-small"])
def test_a_text_that_is_tokenised_in_windows_has_the_tokens_of_the_whole(smollm2, monkeypatch, name):
    monkeypatch.setattr(long_texts, "WINDOW", 3000)
    monkeypatch.setattr(long_texts, "_OVERLAP", 1000)
    original = smollm2 if name == "smollm2" else AutoTokenizer.from_pretrained(name)
    prose = (ROOT / "docs" / "data.md").read_text() * 3
    assert long_texts.encode_in_windows(Tokenizer(original)._backend, prose, special=True)
    for text in (prose, "你好🙂 é" * 4000, "a" * 20000, "1234567" * 3000, " " * 15000 + prose):
        whole = original(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ((ids, offsets),) = Tokenizer(original).encode_with_offsets([text])
        assert (ids, list(map(tuple, offsets))) == (whole["input_ids"], whole["offset_mapping"])
        assert Tokenizer(original).encode(["a", text])[1] == original(text, verbose=False)["input_ids"]


PEAK = """
import sys
from pathlib import Path
from transformers import AutoTokenizer
import padless

def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
padless.Steps("text", tokenizer, {"path": "short.jsonl", "max_seq_len": 64}, global_batch_size=1)
before = peak()
padless.Steps("text", tokenizer, {"path": "long.jsonl", "max_seq_len": 64}, global_batch_size=1)
print(peak() - before)
"""


@pytest.mark.sweep
def test_a_long_row_takes_a_small_multiple_of_its_size(smollm2):
    write_rows("short.jsonl", [{"text": "A row."}])
    size = Path(write_rows("long.jsonl", [{"text": "The quick brown fox jumps. " * 300_000}])).stat().st_size
    assert int(subprocess.check_output([sys.executable, "-c", PEAK, smollm2.name_or_path])) < 35 * size


def test_find_text_decodes_a_long_document_only_a_few_times(tiny, monkeypatch):
    decoded, decode = [], provenance._decode
    monkeypatch.setattr(
        provenance, "_decode", lambda tokenizer, tokens: decoded.append(len(tokens)) or decode(tokenizer, tokens)
    )
    path = write_rows("a.jsonl", [{"text": words([7, 8, *[9] * 125] * 200)}])
    found = ask("find", save_yaml(run_config(tiny, {"path": path}, loader_name="padless_text")), "--text", "7 8")
    assert {each["start"] // 64 for each in found} == {(127 * n + own) // 64 for n in range(200) for own in (0, 1)}
    assert sum(decoded) < 2 * 127 * 200


DOCUMENTS = [{"text": words([10 + row] * (3 + row)), "body": "9"} for row in range(12)]


def text_file(name, text):
    Path(name).write_text(text)
    return {"path": name}


SOURCES = {
    "jsonl": lambda: {"path": write_rows("a.jsonl", DOCUMENTS)},
    "lazy": lambda: {"path": write_rows("a.jsonl", DOCUMENTS), "lazy": True},
    "csv": lambda: text_file("a.csv", "text,body\n" + "".join(f"{row['text']},9\n" for row in DOCUMENTS)),
    "text": lambda: text_file("a.txt", "".join(f"{row['text']}\n" for row in DOCUMENTS)),
    "parquet": lambda: {"path": WRITERS["parquet"](DOCUMENTS)},
    "tokens": lambda: (
        np.save("a.npy", [t for row in range(12) for t in [10 + row] * (3 + row) + [2]]) or {"path": "a.npy"}
    ),
    "mds": lambda: {"path": write_mds("mds", DOCUMENTS, {"text": "str", "body": "str"})},
    "stream": lambda: {"local": write_mds("mds", DOCUMENTS, {"text": "str", "body": "str"})},
    "mix": lambda: {"sources": {"a": {"path": write_rows("a.jsonl", DOCUMENTS)}}},
}
# Each value changes these documents or their order, wherever it is read.
KEYS = {
    **{"split": "train[:3]", "holdout": 0.5, "preprocessing_fn": lambda row: {"text": "5"}, "format": "arrow"},
    **{"encoding": "utf-16", "delimiter": ";", "text_field": "body", "document": "file", "dtype": "uint16"},
    **{"hf_kwargs": {"data_dir": "x"}, "hf_name": "json", "safe_load": True, "max_seq_len": 5, "eos_token_id": 11},
    **{"shuffle": True, "shuffle_seed": 3, "packing": True, "replication": 2, "skip_steps": [1], "epoch_size": 5},
    **{"stages": [{"at": "1ba", "weights": {"b": 1}}], "validate_hash": "sha1", "mlm_probability": 0.5},
    **{"cache_limit": 1, "num_canonical_nodes": 99, "remote": "nowhere", "streams": {"a": {"local": "nowhere"}}},
}


@pytest.mark.parametrize("kind", SOURCES)
@closing_streams()
def test_no_key_is_accepted_and_ignored(numbers, kind, caplog):
    def outcome(dataset):
        forget_warnings()
        caplog.clear()
        try:
            return [sequences(batch) for batch in loader(numbers, dataset, kind="text").dataloader]
        except PadlessError as error:
            return str(error)

    source = SOURCES[kind]()
    plain, ignored = outcome(source), []
    assert isinstance(plain, list)
    for key, value in KEYS.items():
        if outcome({**source, key: value}) == plain and f"`{key}`" not in caplog.text:
            ignored.append(key)
    assert ignored == []
    assert set(KEYS) <= set(TextConfig.model_fields)


@pytest.mark.parametrize(
    "dataset",
    [
        {"eos_token_id": 0, "packing_ratio": "auto", "allow_pad_trimming": False, "decoder_only_format": True},
        {"packing_ratio": None, "split": "train", "shuffle": False, "preprocessing_fn": None},
        {"packing_ratio": 9, "shuffle_seed": 17, "remote": None, "local": None},
    ],
)
def test_the_loader_blocks_of_foundrys_own_yamls_are_accepted(numbers, dataset):
    kwargs = {"data_files": write_rows("a.jsonl", [{"prompt": "5", "response": "6"}])}
    keys = {"drop_last": False, "pin_memory": True, "prefetch_factor": 2, "persistent_workers": True, "timeout": 0}
    assert one_epoch(loader(numbers, {"hf_name": "json", "hf_kwargs": kwargs, **dataset}, **keys)) == [[5, 6, 2]]


@pytest.mark.parametrize("manifest", ["dataset_dict.json", "train/state.json"])
@pytest.mark.parametrize("content", ["{", "[]", json.dumps({"splits": 1, "_data_files": [{}]})])
def test_a_damaged_manifest_is_named_once_and_counts_of_one_are_singular(tiny, manifest, content):
    from datasets import Dataset, DatasetDict

    DatasetDict(train=Dataset.from_list([{"prompt": "5", "response": "6"}])).save_to_disk("saved")
    path = save_yaml(run_config(tiny, {"path": "saved", "split": "train", "predownload": 3}))
    _, output, notices = command("plan", path)
    assert "1 sequence from 1 row\n" in output
    assert notices.count("padless:") == 1
    Path("saved", manifest).write_text(content)
    assert f"{manifest} is damaged" in command("plan", path)[2]
