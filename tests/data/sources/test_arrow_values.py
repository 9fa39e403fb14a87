"""What Arrow and Parquet do to JSON, and streams that are not whole."""

import json
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from chat_helpers import call, reply, tokenizer_for, user
from helpers import write_rows
from padless import PadlessError, Steps
from padless.data.sources.arrow import read_arrow, read_parquet
from padless.util.corrections import recording_corrections


def rows_of(blocks):
    return [fields for block in blocks for _, fields in block.rows()]


def through_parquet(table):
    parquet.write_table(table, "a.parquet")
    with recording_corrections() as causes:
        return rows_of(read_parquet(Path("a.parquet"))), causes


def calling(**arguments):
    return [reply("", tool_calls=[{"function": {"name": "f", "arguments": arguments}}]), user("a")]


@pytest.mark.parametrize("column", ["chosen", "dialogue"])
def test_any_column_of_messages_loses_the_nulls_of_a_shared_struct(column):
    rows = [{column: calling(city="Oslo")}, {column: calling(days=2)}]
    found, causes = through_parquet(pa.Table.from_pylist(rows))
    assert found == rows
    assert causes


def test_nested_messages_lose_their_nulls_and_other_values_keep_them():
    rows = [{"input": {"messages": calling(**{name: 1}), "note": None}, "size": {"a": None}} for name in "xy"]
    assert through_parquet(pa.Table.from_pylist(rows))[0] == rows


def test_nulls_that_change_no_token_are_no_correction():
    assert not through_parquet(pa.Table.from_pylist([{"chosen": [user("a"), call("Oslo")]}]))[1]


def as_json(*values):
    return pa.array(map(json.dumps, values)).cast(pa.json_())


def test_the_json_type_is_parsed_at_any_depth_and_keeps_its_nulls():
    arguments = {"city": None}
    message = pa.StructArray.from_arrays([pa.array(["tool"]), as_json(arguments)], ["role", "content"])
    columns = {
        "prompt": as_json([user("a")]),
        "text": as_json("b"),
        "messages": pa.ListArray.from_arrays([0, 2], as_json(user("a"), reply("b"))),
        "chosen": pa.ListArray.from_arrays([0, 1], message),
    }
    (row,), causes = through_parquet(pa.table(columns))
    assert row == {
        "prompt": [user("a")],
        "text": "b",
        "messages": [user("a"), reply("b")],
        "chosen": [{"role": "tool", "content": arguments}],
    }
    assert causes


def test_columns_of_the_json_type_train_what_json_lines_do():
    row = {"prompt": [user("a")], "completion": [reply("b")]}
    parquet.write_table(pa.table({name: as_json(value) for name, value in row.items()}), "a.parquet")

    def tokens(path):
        steps = Steps("finetuning", tokenizer_for("qwen3"), {"path": path, "max_seq_len": 99}, global_batch_size=1)
        return [batch["input_ids"].tolist() for step in steps for batch in step]

    assert tokens("a.parquet") == tokens(write_rows("a.jsonl", [row]))


def write_stream():
    """Returns the bytes of a stream of two batches, and where the first ends."""
    batch = pa.RecordBatch.from_pylist([{"text": "a", "zero": 0}])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
        first_end = sink.tell()
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes(), first_end


def test_a_stream_is_refused_wherever_it_was_cut():
    stream, _ = write_stream()
    path = Path("a.arrow")
    path.write_bytes(stream)
    assert len(rows_of(read_arrow(path))) == 2
    for damaged in [*(stream[:size] for size in range(8, len(stream))), stream + stream]:
        path.write_bytes(damaged)
        with pytest.raises((pa.ArrowException, OSError)):
            next(read_arrow(path))


def test_the_error_for_a_cut_stream_names_the_file():
    stream, first_end = write_stream()
    Path("a.arrow").write_bytes(stream[:first_end])
    with pytest.raises(PadlessError, match=r"a\.arrow .* was cut off"):
        list(Steps("text", tokenizer_for("qwen3"), {"path": "a.arrow", "max_seq_len": 9}, global_batch_size=1))
