"""How large rows of Parquet and Arrow are once unpacked. A dictionary holds a cell once, however many rows have it."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from padless.data.sources.rows import MAX_ROW_BYTES

_WORTH_A_LOOK = 1 << 16  # A column whose rows cannot be larger than this needs no closer measure.
_ROWS_IN_A_SCAN = 1024


def unpacked_bytes(values: pa.Array | pa.ChunkedArray | pa.RecordBatch | pa.Table) -> int:
    """Count the bytes of some values, with a dictionary's cells counted each time that they are used."""
    if isinstance(values, pa.RecordBatch | pa.Table):
        return sum(map(unpacked_bytes, values.columns))
    if isinstance(values, pa.ChunkedArray):
        return sum(map(unpacked_bytes, values.chunks))
    if not _has_dictionary(values.type):
        return values.nbytes
    return sum(map(_bytes_of_leaf, _leaves(values)))


def row_bytes_bound(file: parquet.ParquetFile, path: Path, group_index: int) -> int:
    """Return a bound on the mean unpacked bytes of a row group's rows. One over `MAX_ROW_BYTES` is their real mean."""
    group = file.metadata.row_group(group_index)
    rows, bounds, dictionary_columns = max(group.num_rows, 1), [], []
    for column in map(group.column, range(group.num_columns)):
        stored = max(column.total_uncompressed_size, column.num_values) // rows
        is_text = column.physical_type in ("BYTE_ARRAY", "FIXED_LEN_BYTE_ARRAY")
        has_dictionary = column.physical_type == "BYTE_ARRAY" and column.has_dictionary_page
        longest = column.total_uncompressed_size  # No cell is longer than its column.
        if has_dictionary and longest * column.num_values // rows > _WORTH_A_LOOK:
            first_row = next(_as_dictionaries(file, path, group_index, column.path_in_schema, 1))
            longest = pc.max(pc.binary_length(first_row.dictionary)).as_py() or longest
            dictionary_columns.append(column.path_in_schema)
        may_repeat = is_text and (column.has_dictionary_page or "DELTA_BYTE_ARRAY" in column.encodings)
        bounds.append((stored, max(stored, longest * column.num_values // rows) if may_repeat else stored))
    least, most = sum(stored for stored, _ in bounds), sum(bound for _, bound in bounds)
    if most <= MAX_ROW_BYTES or least > MAX_ROW_BYTES:
        return max(least, min(most, MAX_ROW_BYTES))
    scans = (_as_dictionaries(file, path, group_index, name, _ROWS_IN_A_SCAN) for name in dictionary_columns)
    return max(MAX_ROW_BYTES, sum(_bytes_of_leaf(leaf) for scan in scans for leaf in scan) // rows)


def _as_dictionaries(
    file: parquet.ParquetFile, path: Path, group_index: int, column: str, batch_size: int
) -> Iterator[pa.DictionaryArray]:
    """Read one column of text without unpacking its dictionary."""
    with parquet.ParquetFile(path, metadata=file.metadata, read_dictionary=[column], buffer_size=1 << 20) as packed:
        index = [packed.schema.column(number).path for number in range(len(packed.schema))].index(column)
        for batch in packed.reader.iter_batches(batch_size, [group_index], [index], use_threads=False):
            for leaf in _leaves(batch.column(0)):
                yield leaf if pa.types.is_dictionary(leaf.type) else leaf.dictionary_encode()


def _has_dictionary(kind: pa.DataType) -> bool:
    children = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(_has_dictionary, children))


def _leaves(values: pa.Array) -> Iterator[pa.Array]:
    """Yield the arrays at the bottom of nested lists, maps and structs."""
    if isinstance(values, pa.ExtensionArray):
        yield from _leaves(values.storage)
    elif isinstance(values, pa.StructArray):
        for field in values.flatten():
            yield from _leaves(field)
    elif isinstance(values, pa.ListArray | pa.LargeListArray):  # A map is such a list.
        yield from _leaves(values.values[values.offsets[0].as_py() : values.offsets[-1].as_py()])
    elif isinstance(values, pa.FixedSizeListArray):
        yield from _leaves(values.flatten())
    else:
        yield values


def _bytes_of_leaf(values: pa.Array) -> int:
    if not isinstance(values, pa.DictionaryArray):
        return values.nbytes
    cells = values.dictionary
    if isinstance(cells, pa.StringArray | pa.LargeStringArray | pa.BinaryArray | pa.LargeBinaryArray):
        return pc.sum(pc.binary_length(cells).take(values.indices)).as_py() or 0
    return cells.nbytes * len(values) // max(len(cells), 1)
