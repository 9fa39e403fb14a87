"""Documents, from text and from tokens."""

import gzip
import itertools
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from helpers import (
    EOS,
    ask,
    ledger,
    loader,
    make_number_tokenizer,
    one_epoch,
    read_rows,
    real_data,
    run_config,
    save_yaml,
    words,
    write_mds,
    write_rows,
)
from padless import PadlessError

pytestmark = pytest.mark.quick

DOCUMENTS = [[5, 6, 7, EOS], [8, EOS], [9, 10, 11, 12, EOS]]
TEXTS = [words(each[:-1]) for each in DOCUMENTS]
FLAT = list(itertools.chain(*DOCUMENTS))


def text_loader(tokenizer, dataset, *arguments, **keys):
    return loader(tokenizer, dataset, *arguments, kind="text", **keys)


@pytest.mark.parametrize("template", [None, "$A </s>"])
@pytest.mark.parametrize("lazy", [False, True])
def test_exactly_one_eos_ends_each_document_and_is_trained(template, lazy):
    Path("a.txt").write_text("\n".join(TEXTS))
    spec = text_loader(make_number_tokenizer(template=template), {"path": "a.txt", "lazy": lazy})
    assert one_epoch(spec) == DOCUMENTS
    assert one_epoch(spec, "labels") == [[-100, *each[1:]] for each in DOCUMENTS]


@pytest.mark.parametrize("name", ["a.txt.gz", "a.txt.zst", "a.jsonl.gz", "a.jsonl.zst", "a.parquet"])
def test_compressed_and_columnar_text(numbers, name):
    if name == "a.parquet":
        parquet.write_table(pa.table({"body": TEXTS}), name, compression="zstd")
    else:
        with pa.output_stream(name) as file:
            file.write("\n".join(json.dumps({"body": text}) if "json" in name else text for text in TEXTS).encode())
    assert one_epoch(text_loader(numbers, {"path": name, "text_field": "body"})) == DOCUMENTS


def test_a_document_a_file(numbers):
    Path("books").mkdir()
    for number, text in enumerate(TEXTS):
        Path(f"books/{number}.txt").write_text(text.replace(" ", "\n\n"))
    assert one_epoch(text_loader(numbers, {"path": "books", "document": "file"})) == DOCUMENTS


@pytest.mark.parametrize(("length", "pieces"), [(7, [7]), (8, [8]), (9, [7, 2]), (16, [8, 8]), (17, [8, 7, 2])])
def test_splitting_keeps_each_token_once_and_a_last_token_takes_one_with_it(numbers, length, pieces):
    document = [*range(10, 9 + length), EOS]
    found = one_epoch(
        text_loader(numbers, {"path": write_rows("a.jsonl", [{"text": words(document[:-1])}]), "max_seq_len": 8})
    )
    assert list(map(len, found)) == pieces
    assert list(itertools.chain(*found)) == document


@given(st.lists(st.integers(0, 30), max_size=20), st.sampled_from(["split", "truncate", "drop"]), st.booleans())
def test_the_ledger_balances(numbers, lengths, overlong, packing):
    path = write_rows("a.jsonl", [{"text": words([5] * length)} for length in [3, *lengths]])
    spec = text_loader(numbers, {"path": path, "max_seq_len": 8, "overlong": overlong, "packing": packing})
    labels, book = list(itertools.chain(*one_epoch(spec, "labels"))), ledger(spec)
    assert book["read"] == sum(length + 1 for length in [3, *lengths] if length)
    assert book["read"] == book["trained"] + book["context"] + book["truncated"] + book["dropped"]
    assert (book["context"], book["trained"]) == (labels.count(-100), len(labels) - labels.count(-100))


def test_overlong_error_names_the_row(numbers):
    with pytest.raises(PadlessError, match=r"a\.jsonl, row 3: It has 5 tokens"):
        path = write_rows("a.jsonl", [{"text": text} for text in TEXTS])
        text_loader(numbers, {"path": path, "max_seq_len": 4, "overlong": "error"})


@pytest.mark.sweep
def test_every_token_of_the_peps_appears_once_in_packs_that_are_99_percent_full(smollm2):
    path = real_data("peps.jsonl")
    spec = text_loader(smollm2, {"path": path, "max_seq_len": 2048, "packing": True, "shuffle": True}, 1)
    fed = np.concatenate([batch["input_ids"][0] for batch in spec.dataloader])
    documents = smollm2([row["text"] for row in read_rows(path)], verbose=False)["input_ids"]
    expected = np.concatenate([[*each, smollm2.eos_token_id] for each in documents])
    assert np.array_equal(np.bincount(fed), np.bincount(expected))
    assert len(fed) / (2048 * len(spec.dataloader)) >= 0.99


@pytest.mark.parametrize("has_header", [True, False])
def test_token_arrays_are_cut_at_eos_and_read_in_place(numbers, has_header):
    array = np.array([*FLAT, 13, 14], np.uint16)
    np.save("a.npy", array) if has_header else array.tofile("a.npy")
    spec = text_loader(numbers, {"path": "a.npy", "dtype": None if has_header else "uint16", "eos_token_id": EOS})
    assert one_epoch(spec) == [*DOCUMENTS, [13, 14]]
    assert next(Path("cache").rglob("tokens.bin")).stat().st_size == 0


def test_token_arrays_are_cut_at_bos_and_at_the_ends_of_rows(numbers):
    np.save("a.npy", np.array([[1, 5, 1, 6], [7, 8, 1, 9]]))
    assert one_epoch(text_loader(numbers, {"path": "a.npy", "bos_token_id": 1})) == [[1, 5], [1, 6], [7, 8], [1, 9]]


@pytest.mark.parametrize(("dtype", "cause"), [(None, "Set `dtype`"), ("uint32", "Check `dtype`")])
def test_a_missing_or_wrong_dtype_is_refused(numbers, dtype, cause):
    np.array([*FLAT, 5], np.uint16).tofile("a.npy")
    with pytest.raises(PadlessError, match=cause):
        text_loader(numbers, {"path": "a.npy", "dtype": dtype})


def test_show_and_find_use_the_document_ids_of_a_sidecar(tiny):
    Path("olmo").mkdir()
    np.array(FLAT, np.uint16).tofile("olmo/part.npy")
    Path("olmo/part.csv.gz").write_bytes(gzip.compress(b"0,4,first,src,1\n4,6,second,src,2\n6,11,third,src,3\n"))
    config = save_yaml(
        run_config(tiny, {"path": "olmo", "dtype": "uint16", "max_seq_len": 4}, loader_name="padless_text")
    )
    keys = ("document_id", "row", "start", "end", "file_offset")
    shown = [tuple(each[key] for key in keys) for each in ask("show", config, "--step", 1)]
    assert shown == [("first", 1, 0, 4, 0), ("second", 2, 0, 2, 4), ("third", 3, 0, 3, 6), ("third", 3, 3, 5, 9)]
    assert [tuple(each[key] for key in keys) for each in ask("find", config, "--document", "third")] == shown[2:]


@pytest.mark.parametrize("key", ["path", "local", "remote"])
@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize(
    ("columns", "rows"),
    [
        ({"text": "str"}, [{"text": text} for text in TEXTS]),
        ({"tokens": "ndarray:int32"}, [{"tokens": np.array(part, np.int32)} for part in (FLAT[:6], FLAT[6:])]),
        ({"tokens": "bytes"}, [{"tokens": np.array(FLAT, np.int64).tobytes()}]),
    ],
    ids=["text", "tokens", "legacy"],
)
def test_each_text_layout_of_mds(numbers, columns, rows, compression, key):
    folder = write_mds("mds", rows, columns, compression=compression)
    assert one_epoch(text_loader(numbers, {key: folder, "eos_token_id": EOS})) == DOCUMENTS


def sources():
    """The first token tells the source."""
    sizes = {"a": (10, 300, 50), "b": (11, 900, 9), "c": (12, 40, 20)}
    return [
        {
            "name": name,
            "path": write_rows(
                f"{name}.jsonl", [{"text": words([first] * (1 + row * 7 % longest))} for row in range(rows)]
            ),
        }
        for name, (first, rows, longest) in sizes.items()
    ]


@pytest.mark.parametrize("packing", [False, True])
def test_mixed_shares_are_within_1_percent_and_new_weights_tokenise_nothing(numbers, packing):
    for weights in ([0.2, 0.5, 0.3], [6, 1, 1]):
        mix = [{**source, "weight": weight} for source, weight in zip(sources(), weights, strict=True)]
        spec = text_loader(numbers, {"sources": mix, "shuffle": True, "packing": packing}, 32)
        for _ in range(2):
            found = one_epoch(spec)
            tokens = np.bincount([each[0] - 10 for each in found], list(map(len, found)))
            np.testing.assert_allclose(tokens / tokens.sum(), np.divide(weights, sum(weights)), rtol=0.01)
    assert len(list(Path("cache").rglob("manifest.json"))) == 3


def test_fine_tuning_weights_share_out_trained_tokens(numbers):
    short = [{"prompt": words([10] * 40), "response": words([5] * (1 + row % 3))} for row in range(200)]
    long = [{"prompt": "11", "response": words([6] * (20 + row % 9))} for row in range(200)]
    mix = [
        {"name": name, "path": write_rows(f"{name}.jsonl", rows), "weight": 1}
        for name, rows in (("a", short), ("b", long))
    ]
    labels = one_epoch(loader(numbers, {"sources": mix}, 32), "labels")
    trained = np.bincount([each[-2] - 5 for each in labels], [len(each) - each.count(-100) for each in labels])
    assert trained[0] == pytest.approx(trained[1], rel=0.01)


def test_plan_shows_asked_and_real_shares_and_repeats(tiny):
    def planned(key, values):
        mix = [{**source, key: value} for source, value in zip(sources(), values, strict=True)]
        return ask("plan", save_yaml(run_config(tiny, {"sources": mix}, loader_name="padless_text")))["sources"]

    assert [each["repeats"] for each in planned("repeat", [0.5, 1, 3])] == [0.5, 1, 3]
    for source, asked in zip(planned("weight", [2, 1, 1]), [0.5, 0.25, 0.25], strict=True):
        assert source["asked_share"] == asked == pytest.approx(source["share"], rel=0.01)
