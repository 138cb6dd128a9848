"""From a raw row to its counters' keys and, in a graph, to what the export's table holds for them.

A category is its own key, whether the vocabulary knows it or not. A number's key is its bin.
B rows, F features.
"""

import numpy as np
import pyarrow as pa

from feature_builder.batch import FIRST_VALUE, MISSING
from feature_builder.counters import SEPARATOR, Counters, RequestTime, table_name
from feature_builder.kinds import ByField, Field, Form
from feature_builder.kinds.categorical import Categorical
from feature_builder.kinds.numeric import Bins, Numeric
from feature_builder.kinds.timestamp import Timestamp, days_since_1970
from feature_builder.ops import Ops, Raw, Tensor, tf
from feature_builder.parsing.cells import Cells
from feature_builder.parsing.numbers import Decimal
from feature_builder.parsing.spellings import respelt
from feature_builder.parsing.zones import DAY
from feature_builder.schema import Schema


def can_be_key(schema: Schema, name: str) -> bool:
    column = schema.column(name)
    if isinstance(column, Categorical):
        return column.form is Form.TEXT
    return isinstance(column, Numeric) and not schema.field(name).has_values


def key_tokens(schema: Schema, name: str, cells: Cells, decimal: Decimal | None) -> pa.StringArray:
    """Return a column's part [B] of a key, as `_key_tokens` does in a graph."""
    column, field = schema.column(name), schema.field(name)
    values = column.parse([field], cells, decimal).values
    if isinstance(column, Categorical):
        return respelt(values, column.spelling).take(cells.first_entries)
    assert isinstance(field, Bins)
    bins = FIRST_VALUE + np.searchsorted(field.edges, values, "right")
    names = pa.array(_bin_names(field))
    return names.take(np.where(np.isfinite(values), bins, MISSING)[cells.first_entries])


def looked_up(schema: Schema, counters: Counters, raw: Raw, local: ByField, ops: Ops) -> Tensor:
    """Return the features, as float32 [B, F]."""
    tokens = {name: _key_tokens(schema, name, raw, local, ops) for name in counters.key_columns}
    latest = ops.keyed_rows(table_name(None), tf.constant([""]), 1, tf.float64)
    ages = request_times(schema, counters.time, raw, ops)[:, tf.newaxis] - latest
    parts = [tf.cast(ages, tf.float32)]
    for place, counter in enumerate(counters.each):
        keys = ops.join([tokens[name] for name in counter.key], SEPARATOR)
        parts.append(ops.keyed_rows(table_name(place), keys, len(counter.statistics), tf.float32))
    return tf.where(counters.may_see(ages), tf.concat(parts, axis=1), np.float32("nan"))


def _key_tokens(schema: Schema, name: str, raw: Raw, local: ByField, ops: Ops) -> Tensor:
    column, field = schema.column(name), schema.field(name)
    if isinstance(column, Categorical):
        return ops.respell(flat(raw[name]), field.vocabulary, column.spelling)
    return tf.gather(_bin_names(field), local[name])


def _bin_names(field: Field) -> list[str]:
    return [str(local) for local in range(field.size)]


def request_times(schema: Schema, time: RequestTime, raw: Raw, ops: Ops) -> Tensor:
    """Return Unix seconds [B], or NaN, as the log's `Clock` reads them."""
    column = schema.column(time.column)
    if isinstance(column, Timestamp):
        times = flat(column.instants(raw, ops))
    elif time.year and time.month:
        date = tf.stack([flat(raw[name]) for name in (time.year, time.month, time.column)])
        is_known = tf.math.is_finite(tf.reduce_sum(date, axis=0))
        year, month, day = tf.unstack(tf.cast(tf.where(is_known, date, np.float64(1)), tf.int64), 3)
        days = days_since_1970(year, tf.maximum(tf.minimum(month, 12), 1), day)
        times = tf.where(is_known, tf.cast(days * DAY - time.offset, tf.float64), np.nan)
    else:
        times = flat(raw[time.column]) * DAY
    if time.hour:
        hours = flat(raw[time.hour])
        times += 3600 * tf.where(tf.math.is_finite(hours), hours, np.float64(0))
    return tf.floor(times)


def flat(cells: Tensor) -> Tensor:
    return cells if cells.shape.rank == 1 else tf.reshape(cells, [-1])
