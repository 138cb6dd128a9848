"""Values to local ids, for a group of columns at once, so that a wide log has a small graph.

The U values of all the columns lie end to end, and `owners` [U] numbers the column of each.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import tensorflow as tf

from feature_builder.parsing.fingerprints import fingerprint, fingerprints_of
from feature_builder.schema import FIRST_VALUE, MISSING, RARE, Field, Schema

Owners: TypeAlias = tf.Tensor | int


def groups_of(schema: Schema) -> list[list[Field]]:
    """Columns of single values make one group if they have bins, and one for each spelling."""
    groups: dict[tuple, list[Field]] = {}
    for field in schema.fields:
        if field.encoding in ("vocabulary", "bins"):
            column = schema.column(field.sources[0])
            if not column.holds_lists:
                groups.setdefault((field.encoding, column.spelling), []).append(field)
    return list(groups.values())


def vocabulary_ids(
    vocabularies: Sequence[pa.StringArray], tokens: tf.Tensor, owners: Owners
) -> tf.Tensor:
    """One table holds them all. A token's key is its fingerprint less its column's number."""
    keys = [
        fingerprints_of(pa.concat_arrays([pa.array([""]), known])) - owner
        for owner, known in enumerate(vocabularies)
    ]
    ids = [np.delete(np.arange(len(own) + 1, dtype=np.int32), RARE) for own in keys]
    entries = tf.lookup.KeyValueTensorInitializer(np.concatenate(keys), np.concatenate(ids))
    table = tf.lookup.StaticHashTable(entries, RARE)
    return table.lookup(fingerprint(tokens) - tf.cast(owners, tf.int64))


def bin_ids(edges: Sequence[Sequence[float]], numbers: tf.Tensor, owners: Owners) -> tf.Tensor:
    """Not `bucketized_column`, which compares in float32 and gives NaN the top bin.

    A number is ranked among the edges of all the columns, and that rank among its own column's.
    """
    every_edge = np.unique(np.concatenate([[-np.inf], *edges]))
    room = len(every_edge) + 1  # for one column's ranks
    own_ranks = [
        owner * room + np.searchsorted(every_edge, [-np.inf, *own], "right")
        for owner, own in enumerate(edges)
    ]
    edges_before = np.cumsum([0, *map(len, own_ranks)], dtype=np.int32)
    ranks = tf.cast(_passed(every_edge, numbers), tf.int64) + room * tf.cast(owners, tf.int64)
    passed = _passed(np.concatenate(own_ranks), ranks) - tf.gather(edges_before, owners)
    return tf.where(tf.math.is_finite(numbers), passed - 1 + FIRST_VALUE, MISSING)


def _passed(edges: np.ndarray, values: tf.Tensor) -> tf.Tensor:
    """Count the rising edges that each value has reached."""
    found = tf.raw_ops.UpperBound(sorted_inputs=edges[np.newaxis], values=values[tf.newaxis])
    return tf.reshape(found, [-1])
