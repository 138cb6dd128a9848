"""Look a `Keyed` table up in TensorFlow. It is read from the SavedModel's assets on loading."""

from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

from feature_builder.keyed import END_OF_KEY, files_of

v1 = tf.compat.v1
_Find = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # takes keys, and the row of those it lacks


def keyed_rows(folder: Path, name: str, keys: tf.Tensor, width: int, dtype: tf.DType) -> tf.Tensor:
    known, cells = (tf.io.read_file(_asset(file)) for file in files_of(folder, name))
    known = tf.concat([_unpacked(known), [END_OF_KEY]], axis=0)  # which no request holds
    if dtype == tf.string:  # TensorFlow has no table from text to rows of texts, so it takes two
        numbers = tf.range(tf.size(known, tf.int64))
        places = _rows_or_last(f"{name}-places", known, numbers[:, tf.newaxis], keys, 1)
        find = _table(name, numbers, tf.reshape(_unpacked(cells), [-1, width]), width)
        found = find(tf.reshape(places, [-1]), tf.zeros([width], dtype))
    else:
        rows = tf.reshape(tf.io.decode_raw(cells, dtype), [-1, width])
        found = _rows_or_last(name, known, rows, keys, width)
    return tf.ensure_shape(found, [None, width])


def _rows_or_last(
    name: str, known: tf.Tensor, rows: tf.Tensor, keys: tf.Tensor, width: int
) -> tf.Tensor:
    find = _table(name, known, rows, width)
    return find(keys, find(tf.constant(END_OF_KEY), tf.zeros([width], rows.dtype)))


def _unpacked(text: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.StringSplitV2(input=[text], sep=END_OF_KEY).values[:-1]


def _table(name: str, keys: tf.Tensor, rows: tf.Tensor, width: int) -> _Find:
    table = tf.raw_ops.MutableHashTableOfTensorsV2(
        key_dtype=keys.dtype, value_dtype=rows.dtype, value_shape=[width], shared_name=name
    )
    filling = tf.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=rows)
    v1.add_to_collection(v1.GraphKeys.TABLE_INITIALIZERS, filling)
    return lambda wanted, default: tf.raw_ops.LookupTableFindV2(
        table_handle=table, keys=wanted, default_value=default
    )


def _asset(file: Path) -> tf.Tensor:
    """The export copies the file, and a loader feeds this tensor its new path."""
    path = tf.constant(str(file), name="asset_filepath")
    v1.add_to_collection(v1.GraphKeys.ASSET_FILEPATHS, path)
    return path
