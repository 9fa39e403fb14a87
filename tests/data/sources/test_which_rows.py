"""Which files, lines and documents are read under default settings, and what is refused."""

import bz2
import gzip
import json
import lzma
import struct
from pathlib import Path

import numpy as np
import pytest

from helpers import (
    EOS,
    ask,
    command,
    loader,
    make_number_tokenizer,
    one_epoch,
    run_config,
    save_yaml,
    write_mds,
    write_rows,
)
from padless import PadlessError
from padless.config.dataset import FinetuningConfig
from padless.data.sources.locate import locate


def documents(tokenizer, dataset, **keys):
    return one_epoch(loader(tokenizer, dataset, kind="text", **keys))


def folder_of(*names):
    """Each file has one document, whose token is 10 for the first file, 11 for the second, and so on."""
    for token, name in enumerate(names, 10):
        path = Path("data", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        text = f"{token}\n" if path.suffix in (".md", ".txt") else json.dumps({"text": str(token)}) + "\n"
        compress = {".bz2": bz2.compress, ".xz": lzma.compress}.get(path.suffix, bytes)
        path.write_bytes(compress(text.encode()))
    return {"path": "data"}


def rows_of(**keys):
    location = FinetuningConfig.parse({"max_seq_len": 8, **keys}, "dataset").location
    return [row for source in locate(location) for block in source.blocks() for row in block.rows()]


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "test.jsonl", "validation.jsonl"),
        ("train/test_cases.jsonl", "dev/a.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
    ],
)
def test_a_folder_gives_its_train_split_and_an_evaluation_must_name_one(numbers, names):
    dataset = folder_of(*names)
    assert documents(numbers, dataset) == [[10, EOS]]
    for keys in (dataset, {"hf_name": "data"}):
        with pytest.raises(PadlessError, match=r"Set `split` .* to evaluate on"):
            documents(numbers, keys, evaluation=True)
    assert documents(numbers, {**dataset, "split": "train"}, evaluation=True) == [[10, EOS]]
    assert documents(numbers, {**dataset, "holdout": 0.999}, evaluation=True) == [[10, EOS]]


def test_a_folder_of_test_files_is_evaluated_and_not_trained(numbers):
    dataset = folder_of("test-0.jsonl", "test-1.jsonl")
    assert documents(numbers, dataset, evaluation=True) == [[10, EOS], [11, EOS]]
    with pytest.raises(PadlessError, match="Set `split`"):
        documents(numbers, dataset)


@pytest.mark.parametrize("keys", [{}, {"split": "train"}, {"path": "data/*"}], ids=str)
def test_a_folder_gives_all_its_shards_and_nothing_else(numbers, keys):
    shards = ("a.jsonl", "b.jsonl.bz2", "c.jsonl.xz")
    dataset = {**folder_of(*shards, "CHANGELOG.md", "md5sums.txt", "a.jsonl.sha256", "stats.json"), **keys}
    for cache in ("data/cache", "data/cache", "data", "data")[: 2 if "path" in keys else 4]:
        assert documents(numbers, {**dataset, "cache_dir": cache}) == [[10, EOS], [11, EOS], [12, EOS]]


@pytest.mark.parametrize("name", ["b.jsonl.lz4", "b.zip", "b.xlsx", "part-00001", "about.md", "test.jsonl"])
def test_a_file_that_may_be_data_is_not_left_out(numbers, name):
    with pytest.raises(PadlessError, match=rf"{name}.*`path`"):
        documents(numbers, folder_of("a.jsonl", name))


@pytest.mark.parametrize(
    ("name", "content"),
    [("b.jsonl.gz", b""), ("b.jsonl.gz", gzip.compress(b"")), ("b.txt.xz", lzma.compress(b"5 6\n")[:-9])],
    ids=["no bytes", "no content", "cut off"],
)
def test_an_empty_or_cut_shard_is_refused(numbers, name, content):
    dataset = folder_of("a.jsonl")
    Path("data", name).write_bytes(content)
    with pytest.raises(PadlessError, match=name):
        documents(numbers, dataset)


@pytest.mark.parametrize("title", ["Export\n", "Export;;\n;;\n", 'Rows, of May\n"Two\nlines"\n\n', "Prompt\n"])
def test_a_title_above_the_header_is_skipped_and_rows_keep_their_lines(title):
    row = title.count("\n") + 2
    Path("a.csv").write_text(f"{title}Prompt;Response\n5;6\n")
    assert rows_of(path="a.csv") == [(row, {"Prompt": "5", "Response": "6"})]
    Path("b.csv").write_text(f"{title}q,a\n5,6\n")
    assert rows_of(path="b.csv", prompt_template="{q}", response_template="{a}") == [(row, {"q": "5", "a": "6"})]


def test_a_table_with_spaced_delimiters_keeps_a_cells_own_space():
    Path("a.csv").write_text('prompt, chosen, rejected\nSay,  yes, "no,  no"\n')
    assert rows_of(path="a.csv") == [(2, {"prompt": "Say", "chosen": " yes", "rejected": "no,  no"})]
    Path("a.csv").write_text("prompt,   chosen, rejected\nSay,      yes,    no\n")
    assert rows_of(path="a.csv") == [(2, {"prompt": "Say", "chosen": "yes", "rejected": "no"})]


def test_a_row_that_looks_like_a_header_stays_a_row():
    Path("a.csv").write_text("q,a\nprompt,response\n")
    assert rows_of(path="a.csv", preprocessing_fn=dict) == [(2, {"q": "prompt", "a": "response"})]


@pytest.mark.parametrize(
    ("split", "kwargs"), [("train[:2]", {}), ("train[:1]+train[1:2]", {}), ("train[:2]", {"sep": ","})]
)
def test_a_slice_of_a_csv_keeps_its_cells(split, kwargs):
    Path("a.csv").write_text("prompt,response\nNA,007\nb,1.50\nc,3\n")
    rows = rows_of(hf_name="csv", hf_kwargs={"data_files": "a.csv", "cache_dir": "hf", **kwargs}, split=split)
    assert [list(fields.values()) for _, fields in rows] == [["NA", "007"], ["b", "1.50"]]


@pytest.mark.parametrize("key", ["path", "local", "remote"])
@pytest.mark.parametrize("compression", [None, "gz"])
def test_a_shard_that_does_not_match_its_hash_is_never_read(numbers, key, compression):
    write_mds("mds", [{"text": "55 66"}], {"text": "str"}, hashes=["sha1"], compression=compression)
    (shard,) = Path("mds").glob("shard.*")
    unpack, pack = (gzip.decompress, gzip.compress) if compression else (bytes, bytes)
    shard.write_bytes(pack(unpack(shard.read_bytes()).replace(b"55 66", b"55 67")))
    with pytest.raises(PadlessError, match="sha1 hash is not the one"):
        documents(numbers, {key: "mds"})


@pytest.mark.parametrize("kind", ["array", "json", "lazy", "local", "remote"])
def test_documents_that_another_special_token_separates_are_refused(kind):
    tokenizer = make_number_tokenizer(pad_token="9")
    tokens = np.array([5, 6, 9, 7, 8, 9], np.int32)
    np.save("a.npy", tokens)
    write_rows("a.jsonl", [{"tokens": tokens.tolist()}])
    write_mds("mds", [{"tokens": tokens}], {"tokens": "ndarray:int32"})
    files = {"array": {"path": "a.npy"}, "json": {"path": "a.jsonl"}, "lazy": {"path": "a.jsonl", "lazy": True}}
    dataset = files.get(kind, {kind: "mds"})
    with pytest.raises(PadlessError, match="`eos_token_id: 9`"):
        documents(tokenizer, dataset)
    keys = {"eos_token_id": 9, "override_eos_token_id_mismatch_error": True}
    assert documents(tokenizer, {**dataset, **keys}) == [[5, 6, 9], [7, 8, 9]]


@pytest.mark.parametrize("rows", [[[1, 5, 6], [1, 7, 0, 8]], [[5, 1, 6], [7, EOS]]])
def test_special_tokens_that_separate_nothing_are_allowed(numbers, rows):
    assert documents(numbers, {"path": write_rows("a.jsonl", [{"tokens": row} for row in rows])}) == rows


@pytest.mark.parametrize("window", [2, 3, 100])
def test_a_sidecar_cuts_the_documents_and_an_edited_one_is_noticed(numbers, monkeypatch, window):
    monkeypatch.setattr("padless.data.sources.token_arrays._WINDOW", window)
    np.arange(10, 17, dtype=np.uint32).tofile("a.npy")
    dataset = {"path": "a.npy", "dtype": "uint32"}
    for cut in (2, 3):
        Path("a.csv.gz").write_bytes(gzip.compress(f"0,{cut},x\n{cut},7,y\n".encode()))
        assert documents(numbers, dataset) == [list(range(10, 10 + cut)), list(range(10 + cut, 17))]
    with pytest.raises(PadlessError, match="do not cover the 14 tokens"):
        documents(numbers, {**dataset, "dtype": "uint16"})


def test_megatrons_index_gives_the_type_and_the_documents(numbers):
    Path("data").mkdir()
    np.arange(10, 17, dtype=np.int32).tofile("data/a.bin")
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 4, 3, 3)
    Path("data/a.idx").write_bytes(header + struct.pack("<3i6q", 2, 2, 3, 0, 8, 16, 0, 2, 3))
    for path in ("data/a.bin", "data/a", "data", "data/*"):
        assert documents(numbers, {"path": path}) == [[10, 11, 12, 13], [14, 15, 16]]
    with pytest.raises(PadlessError, match="says int32"):
        documents(numbers, {"path": "data", "dtype": "uint16"})
    np.arange(10, 16, dtype=np.int32).tofile("data/a.bin")
    with pytest.raises(PadlessError, match="lists 7 tokens, and the array has 6"):
        documents(numbers, {"path": "data"})


@pytest.mark.parametrize("lazy", [False, True])
def test_find_reads_a_rows_id_or_says_that_there_is_none(tiny, lazy):
    config = save_yaml(run_config(tiny, {"path": "a.jsonl", "lazy": lazy}, loader_name="padless_text"))
    write_rows("a.jsonl", [{"id": 100 + row, "text": "5 6"} for row in range(8)])
    assert [(entry["step"], entry["row"]) for entry in ask("find", config, "--document", "105")] == [(2, 6)]
    write_rows("a.jsonl", [{"text": "5 6"}] * 8)
    status, _, errors = command("find", config, "--document", "105")
    assert (status, "has no ids" in errors) == (1, True)
