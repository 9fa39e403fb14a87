"""Which rows a slice takes, and what is refused as one."""

import subprocess
import sys
from pathlib import Path

import pytest

from helpers import write_rows
from padless import PadlessError
from padless.config.options import Location
from padless.data.sources.locate import locate


def rows_in(split):
    paths = [write_rows(f"{start}.jsonl", [{"id": start + row} for row in range(5)]) for start in (0, 5)]
    inputs = locate(Location(cache=Path("cache"), path=paths, split=split))
    return [fields["id"] for source in inputs for block in source.blocks() for _, fields in block.rows()]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (":", range(10)),
        (":25%", range(2)),
        (":35%", range(4)),
        ("-30%:", range(7, 10)),
        (" 3 : -2 ", range(3, 8)),
        ("2:70%", range(2, 7)),
        ("20%:7", range(2, 7)),
        ("-150%:150%", range(10)),
        ("-99:99", range(10)),
    ],
)
def test_each_end_of_a_slice_is_a_count_or_a_percentage(text, expected):
    assert rows_in(f"train[{text}]") == list(expected)


@pytest.mark.parametrize(
    "split",
    ["[:5]", "train[5]", "train[:5", "train]", "train[::2]", "train[:2.5%]", "train[a:]", "train[:5][:2]", "a+b"],
)
def test_a_malformed_slice_is_refused(split):
    with pytest.raises(PadlessError, match="must be a name with at most one slice"):
        rows_in(split)


def test_a_split_without_a_slice_does_not_import_datasets():
    program = (
        "import sys; from padless.data.sources.locate import parse_split; parse_split('train'); "
        "print('datasets' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
