"""Typed Arrow data as blocks, with one spelling of each type."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from feature_builder.errors import InputError
from input_fn.readers import limits
from input_fn.readers.names import column_names
from input_fn.source import Block

_TEXT_TYPES = (
    types.is_string,
    types.is_large_string,
    types.is_string_view,
    types.is_binary,
    types.is_large_binary,
    types.is_binary_view,
    types.is_fixed_size_binary,
)
_LIST_TYPES = (
    types.is_list,
    types.is_large_list,
    types.is_fixed_size_list,
    types.is_list_view,
    types.is_large_list_view,
)


def block_of_table(table: pa.Table, name: str) -> Iterator[Block]:
    """Yield an in-memory table as blocks. Messages call it `name`."""
    rows = block_rows(table.num_rows, table.nbytes)
    parts = (table.slice(start, rows) for start in range(0, table.num_rows, rows))
    return blocks_of_parts(parts, name)


def blocks_of_parts(parts: Iterable[pa.Table], name: str) -> Iterator[Block]:
    """Yield a block for each of a table's consecutive parts."""
    first_row = 1
    for part in parts:
        yield _block(part, name, first_row)
        first_row += part.num_rows


def block_rows(rows: int, size: int) -> int:
    """Return how many rows make a block, given that `rows` of them take `size` bytes."""
    return max(1, min(limits.BLOCK_ROWS, limits.BLOCK_BYTES * rows // max(size, 1)))


def as_text(column: pa.Array) -> pa.Array:
    """Decode bytes as UTF-8. In a value that is not, such as a raw hash, odd bytes become \\xNN."""
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:
        values = column.to_pylist()
        texts = [None if raw is None else raw.decode(errors="backslashreplace") for raw in values]
        return pa.array(texts, pa.string())


def _block(table: pa.Table, name: str, first_row: int) -> Block:
    names = column_names(table.column_names, name)
    if not names:
        raise InputError(f"{name} has no columns.")
    columns = [pa.concat_arrays([_plain(chunk) for chunk in column.chunks]) for column in table]
    return Block(
        columns=dict(zip(names, columns, strict=True)),
        rows=table.num_rows,
        path=name,
        place=lambda index: f"{name} row {first_row + index}",
    )


def _plain(column: pa.Array) -> pa.Array:
    """Turn every layout of text into string, and every layout of lists into list."""
    if types.is_dictionary(column.type):
        return _plain(column.dictionary).take(column.indices)
    if any(is_text(column.type) for is_text in _TEXT_TYPES):
        return as_text(column)
    if any(is_list(column.type) for is_list in _LIST_TYPES):
        lengths = pc.list_value_length(column).fill_null(0).cast(pa.int32())
        offsets = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(lengths)])
        return pa.ListArray.from_arrays(offsets, _plain(column.flatten()), mask=column.is_null())
    return column
