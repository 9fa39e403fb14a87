"""Files as people really save them."""

import csv
import functools
import http.server
import io
import json
import threading
from pathlib import Path
from unittest import mock

import datasets
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import feather, parquet

from helpers import ledger, loader, one_epoch, pairs, write_rows
from padless import PadlessError
from padless.config.dataset import FinetuningConfig
from padless.data.sources.line_index import LineIndex
from padless.data.sources.locate import locate
from padless.util.errors import BadRow
from padless.util.templates import Template

pytestmark = pytest.mark.quick

ROWS = pairs(5)


def config_of(path, **keys):
    return FinetuningConfig.parse({"path": path, "max_seq_len": 8, **keys}, "dataset")


def read(name, content, **keys):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [
        row for source in locate(config_of(name, **keys).location) for block in source.blocks() for row in block.rows()
    ]


def as_table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([rows[0], *([row[key] for key in rows[0]] for row in rows)])
    return text.getvalue()


@pytest.fixture
def clean(numbers):
    return one_epoch(loader(numbers, {"path": write_rows("clean.jsonl", ROWS)}))


def save(name, text):
    with pa.output_stream(name, compression={".gz": "gzip", ".zst": "zstd"}.get(Path(name).suffix.lower())) as file:
        file.write(text.encode())


LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
WRITERS = {
    "a.json": lambda name: save(name, json.dumps(ROWS, indent=2)),
    "lines.json": lambda name: save(name, LINES),
    "a.json.gz": lambda name: save(name, json.dumps(ROWS)),
    "A.JSONL.ZST": lambda name: save(name, LINES),
    "bom [v2].jsonl": lambda name: save(name, "\ufeff" + LINES.replace("\n", "\r\n\r\n").rstrip()),
    "a.csv": lambda name: save(name, as_table(ROWS)),
    "a.tsv.gz": lambda name: save(name, as_table(ROWS, delimiter="\t")),
    "EXCEL.CSV": lambda name: save(
        name, "\ufeff" + as_table(ROWS, delimiter=";").replace("prompt;", " Prompt ;") + ";\r\n"
    ),
    "a.parquet": lambda name: parquet.write_table(pa.Table.from_pylist(ROWS), name),
    "a.arrow": lambda name: feather.write_feather(pa.Table.from_pylist(ROWS), name),
    "saved": lambda name: datasets.Dataset.from_list(ROWS).save_to_disk(name),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_clean_result(numbers, clean, name):
    WRITERS[name](name)
    assert one_epoch(loader(numbers, {"path": name})) == clean


@pytest.mark.parametrize(
    "keys",
    [
        {"path": "parts"},
        {"path": "parts/*.jsonl"},
        {"path": ["parts/train-0.jsonl", "parts/train-1.jsonl"]},
        {"hf_name": "parts", "split": "train"},
        {"hf_name": "json", "hf_kwargs": {"data_dir": "parts"}, "split": "train"},
        {"hf_name": "json", "hf_kwargs": {"data_files": {"test": "clean.jsonl"}}, "split": "test"},
        {"hf_name": "json", "hf_kwargs": {"data_files": "clean.jsonl", "cache_dir": "hf"}, "split": "train[:5]"},
    ],
    ids=str,
)
def test_folders_globs_lists_and_hf_name(numbers, clean, keys):
    Path("parts").mkdir()
    write_rows("parts/train-0.jsonl", ROWS[:2])
    write_rows("parts/train-1.jsonl", ROWS[2:])
    Path("parts/README.md").write_text("About")
    assert one_epoch(loader(numbers, keys)) == clean


def test_object_store_addresses(numbers, clean, s3):
    s3.upload_file("clean.jsonl", "bucket", "data/train.jsonl")
    assert one_epoch(loader(numbers, {"hf_name": "s3://bucket/data", "split": "train"})) == clean
    assert one_epoch(loader(numbers, {"path": "s3://bucket/data/train.jsonl"})) == clean
    with pytest.raises(PadlessError, match="has no file `test`"):
        loader(numbers, {"hf_name": "s3://bucket/data", "split": "test"})


def test_web_addresses(numbers, clean, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        found = one_epoch(loader(numbers, {"hf_name": f"http://127.0.0.1:{server.server_port}", "split": "clean"}))
        server.shutdown()
    assert found == clean


def test_cells_stay_text_and_json_values_reach_the_template_as_written():
    template = Template("{a}|{b}|{c}|{d}", "prompt_template")
    assert template.fill(read("a.csv", "a,b,c,d\n007,1.50,NA,null\n")[0][1]) == "007|1.50|NA|null"
    rows = read(
        "a.jsonl", '{"a": "2020-01-01", "b": 1.50, "c": true, "d": [1]}\n{"a": 1, "b": 2, "c": "", "d": "{a}", "e": 0}'
    )
    assert [template.fill(fields) for _, fields in rows] == ["2020-01-01|1.50|true|[1]", "1|2||{a}"]


def test_spaces_after_delimiters_are_dropped_only_where_that_is_plainly_meant(caplog):
    assert read("a.csv", 'a, b, c\n1, "x, y", z\n')[0][1] == {"a": "1", "b": "x, y", "c": "z"}
    assert read("a.csv", "a,b,c\n1, y, z\n")[0][1]["c"] == " z"
    assert read("a.csv", "a, b\n1, y\n")[0][1]["b"] == " y"
    assert "space after each delimiter is kept" in caplog.text


@pytest.mark.parametrize("template", ["{a.__class__}", "{a.upper}", "{0}", "{a!r}", "{a:>9}", "{}", "{a"])
def test_a_template_reaches_only_fields(template):
    with pytest.raises(PadlessError, match=r"no field|prompt_template"):
        Template(template, "prompt_template").fill({"a": "text"})


texts = st.text(st.sampled_from('ab é,;"\\{[\t\n\u2028\u2029\x85\x0b'), min_size=1).filter(str.strip)
records = st.lists(st.fixed_dictionaries({"prompt": texts, "response": texts}), min_size=1, max_size=8)


@given(
    records, st.sampled_from(["\n", "\r\n", "\r"]), st.integers(0, 2), st.booleans(), st.booleans(), st.integers(5, 200)
)
def test_json_lines_keep_their_rows_and_true_line_numbers(rows, newline, blanks, has_mark, ends, block):
    text = (newline * (blanks + 1)).join(json.dumps(row, ensure_ascii=False) for row in rows)
    expected = [(1 + number * (blanks + 1), row) for number, row in enumerate(rows)]
    with (
        mock.patch("padless.data.sources.lines.BLOCK_SIZE", block),
        mock.patch("padless.data.sources.rows.BLOCK_SIZE", block),
    ):
        assert read("a.jsonl", "\ufeff" * has_mark + text + newline * ends) == expected
    with mock.patch("padless.data.sources.line_index._BLOCK", block):
        index = LineIndex(locate(config_of("a.jsonl").location), config_of("a.jsonl").cache)
    assert [row for _, row in index.fetch(pa.array(range(len(index))).to_numpy())] == expected


@given(records, st.sampled_from([None, 1]), st.integers(5, 200))
def test_a_json_array_is_read_in_pieces(rows, indent, block):
    with mock.patch("padless.data.sources.rows.BLOCK_SIZE", block):
        assert read("a.json", json.dumps(rows, indent=indent)) == list(enumerate(rows, 1))


@given(
    records,
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_tables_keep_their_cells_and_the_lines_that_rows_begin_on(rows, delimiter, newline, quoting):
    found = read("a.csv", as_table(rows, delimiter=delimiter, lineterminator=newline, quoting=quoting))
    assert [fields for _, fields in found] == rows
    assert found[-1][0] == 1 + len(rows) + sum("".join(row.values()).count("\n") for row in rows[:-1])


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_another_encoding_names_the_key_that_then_reads_it(numbers, name, encoding):
    row = {"prompt": "café", "response": "5"}
    text = as_table([row]) if name == "a.csv" else json.dumps([row] if name == "a.json" else row, ensure_ascii=False)
    assert [fields for _, fields in read(name, text.encode(encoding), encoding=encoding)] == [row]
    with pytest.raises(PadlessError, match="`encoding` key"):
        loader(numbers, {"path": name})


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "5"', "not valid JSON"),
        ('{"prompt": "5", "respons": "6"}', "no field `response`. Did you mean `respons`"),
        ('{"prompt": null, "response": "6"}', "`prompt` is null"),
        ('{"prompt": "5", "response": 6}', "`response` is of type int"),
        ('{"prompt": "5", "prompt": "6"}', "`prompt` appears twice"),
        ('{"prompt": "\\ud83d", "response": "6"}', "half of a character"),
        ('{"input_ids": [5, 999], "labels": [5, 999]}', "the id 999"),
        ('{"input_ids": [5, 6], "labels": [6, -100]}', "unshifted"),
        ('"5"', "not an object"),
        ('{"a": ' + "[" * 200 + "]" * 200 + "}", "nested beyond"),
        ("[" * 100_000, "nested beyond"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_named_or_skipped_and_counted(numbers, line, cause):
    Path("a.jsonl").write_text(f"{json.dumps(ROWS[0])}\n\n{line}\n{json.dumps(ROWS[1])}\n")
    with pytest.raises(PadlessError, match=rf"a\.jsonl, row 3: .*{cause}.*on_bad_row: skip"):
        loader(numbers, {"path": "a.jsonl"})
    spec = loader(numbers, {"path": "a.jsonl", "on_bad_row": "skip"})
    assert (len(one_epoch(spec)), ledger(spec)["skipped_rows"]) == (2, 1)


def test_a_row_over_the_limit_is_refused_and_later_rows_keep_their_numbers(monkeypatch):
    for module in ("rows", "lines"):
        monkeypatch.setattr(f"padless.data.sources.{module}.MAX_ROW_CHARACTERS", 100)
        monkeypatch.setattr(f"padless.data.sources.{module}.BLOCK_SIZE", 20)
    rows = read("a.jsonl", f'{{"a": 1}}\n{{"a": "{"x" * 900}"}}\n{{"a": 3}}\n', on_bad_row="skip")
    assert [(row, isinstance(fields, BadRow)) for row, fields in rows] == [(1, False), (2, True), (3, False)]
    with pytest.raises(PadlessError, match="row 2: The row is over the limit"):
        read("a.jsonl", Path("a.jsonl").read_bytes())


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "", "no rows"),
        ("a.csv", "prompt,response\n", "no rows"),
        ("a.csv", "prompt,response\n5,6,7\n", "row 2: The row has 3 cells"),
        ("a.csv", 'prompt,response\n"5,6\n7,8\n', "row 2: A quote"),
        ("a.csv", "prompt,Prompt\n5,6\n", "two columns"),
        ("a.json", json.dumps(ROWS)[:-30], "row 5"),
        ("a.jsonl.gz", "not gzip", "Cannot read a.jsonl.gz as gzip"),
        ("a.xlsx", "PK", "Set `format`"),
    ],
    ids=lambda value: value[:12],
)
def test_a_broken_file_names_its_cause(numbers, name, content, cause):
    Path(name).write_text(content)
    with pytest.raises(PadlessError, match=cause):
        loader(numbers, {"path": name})
