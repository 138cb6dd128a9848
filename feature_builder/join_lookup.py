"""In a graph, look a side table's columns up by a request's key. B rows, L entries of a list."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from feature_builder.counter_lookup import flat, request_times
from feature_builder.counters import SEPARATOR
from feature_builder.joins import MOST_ENTRIES, Join, table_name
from feature_builder.kinds import Column, Form
from feature_builder.ops import Ops, Raw, Tensor, tf
from feature_builder.parsing.cells import VALUES_SUFFIX
from feature_builder.schema import Schema

_NOW = 1e18  # a request with no time gets the latest entry


class Stored(NamedTuple):
    """Where an export's table holds what a request would otherwise carry for one input."""

    name: str
    column: Column
    part: Literal["numbers", "texts"]
    places: slice


def layout_of(schema: Schema, join: Join) -> list[Stored]:
    def inputs() -> Iterator[tuple[str, Column, Literal["numbers", "texts"]]]:
        for column in (own for own in schema.columns if own.name in join.columns):
            is_text = column.form in (Form.TEXT, Form.LIST)
            yield column.name, column, "texts" if is_text else "numbers"
            if column.has_values:
                yield column.name + VALUES_SUFFIX, column, "numbers"

    found, widths = [], {"numbers": 0, "texts": 0}
    for name, column, part in inputs():
        start = widths[part]
        widths[part] += column.slots if column.holds_lists else 1
        found.append(Stored(name, column, part, slice(start, widths[part])))
    return found


def joined_columns(schema: Schema, raw: Raw, ops: Ops) -> Raw:
    """Return the columns of all side tables, as a request would have carried them."""
    columns: dict[str, Tensor] = {}
    for place, join in enumerate(schema.joins):
        keys, layout = _keys(schema, place, raw, ops), layout_of(schema, join)
        widths = {stored.part: stored.places.stop for stored in layout}
        dtypes = {"numbers": tf.float64, "texts": tf.string}
        rows = {
            part: ops.keyed_rows(table_name(place, part), keys, width, dtypes[part])
            for part, width in widths.items()
        }
        columns |= {own.name: _as_input(own, rows[own.part][:, own.places]) for own in layout}
    return columns


def _keys(schema: Schema, place: int, raw: Raw, ops: Ops) -> Tensor:
    """With times, a key ends in the number of its entries that had begun by the request's time."""
    join = schema.joins[place]
    keys = ops.respell(flat(raw[join.key]), None, join.spelling)
    if not join.time:
        return keys
    starts = ops.keyed_rows(table_name(place, "times"), keys, MOST_ENTRIES, tf.float64)
    times = request_times(schema, join.time, raw, ops)
    times = tf.where(tf.math.is_nan(times), np.float64(_NOW), times)
    begun = tf.reduce_sum(tf.cast(starts <= times[:, tf.newaxis], tf.int32), axis=1)
    return ops.join([keys, tf.gather([str(n) for n in range(MOST_ENTRIES + 1)], begun)], SEPARATOR)


def _as_input(stored: Stored, cells: Tensor) -> Tensor:
    if not stored.column.holds_lists:
        return tf.reshape(cells, [-1])
    return tf.cast(cells, tf.float32) if stored.part == "numbers" else cells
