"""Put a few batches of a log together in memory, though their columns' types may differ."""

import functools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from feature_builder.errors import InputError
from input_fn.source import RawBatch


def stacked(batches: Sequence[RawBatch], where: str) -> dict[str, pa.Array]:
    """The cells of delimited text stay dictionary-encoded, by which they are known as such."""
    coded = {n for b in batches for n, x in b.columns.items() if pa.types.is_dictionary(x.type)}
    tables = (pa.table(without_dictionaries(batch.columns)) for batch in batches)
    try:
        table = functools.reduce(_stacked, tables)
    except pa.ArrowException as error:
        raise InputError(f"the files of {where} differ in their types: {error}.") from error
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    texts = [name for name in coded if pa.types.is_string(columns[name].type)]
    return columns | {name: columns[name].dictionary_encode() for name in texts}


def without_dictionaries(columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
    coded = [name for name, column in columns.items() if pa.types.is_dictionary(column.type)]
    return columns | {name: columns[name].dictionary_decode() for name in coded}


def _stacked(first: pa.Table, second: pa.Table) -> pa.Table:
    tables = [_listed_like(first, second), _listed_like(second, first)]
    return pa.concat_tables(tables, promote_options="permissive")


def _listed_like(table: pa.Table, other: pa.Table) -> pa.Table:
    """A reader gives single values for a block in which no list happens to be longer than one."""
    lists = {field.name for field in other.schema if pa.types.is_list(field.type)}
    for place, field in enumerate(table.schema):
        if field.name in lists and not pa.types.is_list(field.type):
            values = table[place].combine_chunks()
            offsets = pa.array(np.arange(len(values) + 1, dtype=np.int32))
            table = table.set_column(place, field.name, pa.ListArray.from_arrays(offsets, values))
    return table
