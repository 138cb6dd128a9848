"""Raw columns as tensors, and the cutting of their lists [B, L] to the room that they have."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from feature_builder.parsing.cells import VALUES_SUFFIX
from feature_builder.schema import Column, Schema


class Coded(NamedTuple):
    """A column as its U distinct values, so that each of them is looked up once."""

    distinct: tf.Tensor  # [U]
    index: tf.Tensor  # [B], or [B, L] for a list, or [C, B] for a group of C columns
    owners: tf.Tensor | int = 0  # [U] in a group, the column of each value


# By a column's name. A group that comes coded as a whole has the tuple of its columns' names.
Raw = Mapping[Any, tf.Tensor | Coded]


def each_value(column: tf.Tensor | Coded, function: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    if isinstance(column, Coded):
        return tf.gather(function(column.distinct), column.index)
    if column.shape.rank == 1:
        return function(column)
    found = tf.reshape(function(tf.reshape(column, [-1])), tf.shape(column))
    return tf.ensure_shape(found, column.shape)


def fitted(entries: tf.Tensor, slots: int | tf.Tensor) -> tf.Tensor:
    """Keep the first entries of each list [B, L], and pad a short one with 0."""
    kept = entries[:, :slots]
    padded = tf.pad(kept, [[0, 0], [0, slots - tf.shape(kept)[1]]])
    return tf.ensure_shape(padded, [None, tf.get_static_value(slots)])


def without_gaps(schema: Schema, raw: Raw) -> Raw:
    """Move each list's entries to its front, so that padding never crowds them out."""
    moved = dict(raw)
    for column in schema.columns:
        is_plain_list = column.multi_valued and not column.history_of
        if is_plain_list and not isinstance(entries := raw[column.name], Coded):
            order = tf.argsort(tf.cast(tf.equal(entries, ""), tf.int32), stable=True)
            moved[column.name] = tf.gather(entries, order, batch_dims=1)
            if column.has_values and (name := column.name + VALUES_SUFFIX) in raw:
                values = fitted(raw[name], tf.shape(entries)[1])
                moved[name] = tf.gather(values, order, batch_dims=1)
    for group in schema.histories:
        moved |= _latest_entries(group, raw)
    return moved


def _latest_entries(group: list[Column], raw: Raw) -> Raw:
    """Cut aligned histories alike. A place is padding only if it is empty in all of them."""
    masks = [
        each_value(raw[c.name], lambda x: tf.cast(tf.not_equal(x, ""), tf.int32)) for c in group
    ]
    length = tf.reduce_max([1, *(tf.shape(mask)[1] for mask in masks)])
    filled = tf.minimum(sum(fitted(mask, length) for mask in masks), 1)
    is_recent = tf.cumsum(filled, axis=1, reverse=True) <= group[0].slots
    order = tf.argsort(1 - filled * tf.cast(is_recent, tf.int32), stable=True)[:, : group[0].slots]

    def moved(entries: tf.Tensor, padding: tf.Tensor) -> tf.Tensor:
        missing = [tf.shape(entries)[0], length - tf.shape(entries)[1]]
        return tf.gather(tf.concat([entries, tf.fill(missing, padding)], 1), order, batch_dims=1)

    latest: dict[Any, tf.Tensor | Coded] = {}
    for column in group:
        if isinstance(entries := raw[column.name], Coded):  # whose last value is ""
            index = moved(entries.index, tf.size(entries.distinct) - 1)
            latest[column.name] = Coded(entries.distinct, index)
        else:
            latest[column.name] = moved(entries, "")
        if column.has_values and (name := column.name + VALUES_SUFFIX) in raw:
            latest[name] = moved(fitted(raw[name], length), 0.0)
    return latest
