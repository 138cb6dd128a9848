"""The inputs of an export: raw tensors, or serialized tf.Examples that feed the same graph."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from feature_builder.features import build_features
from feature_builder.kinds import Column, Form
from feature_builder.ops.tensorflow_floats import plain_tokens
from feature_builder.parsing.cells import VALUES_SUFFIX
from feature_builder.schema import Schema

IDS = "encoded_ids"  # no signature names this tensor, but the server watches it


def serving_input_receiver(
    schema: Schema, ragged: bool = False, tables: Path | None = None
) -> tf.estimator.export.ServingInputReceiver:
    """Its features are those of `Features.encode`. `tables` is as in `build_features`."""
    serialized = tf.compat.v1.placeholder(tf.string, [None], name="examples")
    defaults = _parsed(schema, serialized)
    raw = {
        name: tf.compat.v1.placeholder_with_default(x, [None, *x.shape[1:]], f"input_{place}")
        for place, (name, x) in enumerate(defaults.items())
    }
    vectors = {
        c.name: _checked(c, raw[c.name]) for c in schema.input_columns if c.form is Form.VECTOR
    }
    features = build_features(schema, tables).encode(raw | vectors, ragged)
    tf.identity(features.pop("padded_ids", features["ids"]), name=IDS)
    inputs = {own: raw[name] for name, own in schema.input_names().items()}
    return tf.estimator.export.ServingInputReceiver(features, inputs, {"examples": serialized})


def missing_row(schema: Schema) -> dict[str, np.ndarray]:
    """Return a request of one row in which every column is missing."""
    row = {}
    for column in schema.input_columns:
        if column.form is Form.VECTOR:
            row[column.name] = np.full((1, column.slots), np.nan, np.float32)
            continue
        cell = np.array([np.nan]) if column.form is Form.NUMBER else np.array([b""], object)
        row[column.name] = cell[np.newaxis] if column.holds_lists else cell
        if column.has_values:
            row[column.name + VALUES_SUFFIX] = np.ones((1, 1), np.float32)
    return {own: row[name] for name, own in schema.input_names().items()}


def _parsed(schema: Schema, serialized: tf.Tensor) -> dict[str, tf.Tensor]:
    spec = {}
    for column in schema.input_columns:
        spec[column.name] = tf.io.RaggedFeature(tf.as_dtype(column.example_type))
        if column.has_values:
            spec[column.name + VALUES_SUFFIX] = tf.io.RaggedFeature(tf.float32)
    parsed = tf.io.parse_example(serialized, spec)

    raw, groups = {}, dict[tuple[str, Form], list[Column]]()
    for column in schema.input_columns:
        if not column.holds_lists:
            groups.setdefault((column.example_type, column.form), []).append(column)
            continue
        read = _vectors if column.form is Form.VECTOR else _raw
        entries = raw[column.name] = read(column, parsed[column.name])
        if column.has_values:
            name = column.name + VALUES_SUFFIX
            raw[name] = parsed[name].to_tensor(1.0, shape=tf.shape(entries))
    for group in groups.values():
        names = [column.name for column in group]
        cells = _raw(group[0], _end_to_end([parsed[name] for name in names]))
        raw |= zip(names, tf.unstack(tf.reshape(cells, [len(names), -1])), strict=True)
    return {name: raw[name] for name in spec}


def _end_to_end(columns: list[tf.RaggedTensor]) -> tf.RaggedTensor:
    """As `tf.concat`, which would add several ops for each column."""
    splits = tf.stack([column.row_splits for column in columns])
    lengths = tf.reshape(splits[:, 1:] - splits[:, :-1], [-1])
    entries = tf.concat([column.flat_values for column in columns], axis=0)
    return tf.RaggedTensor.from_row_lengths(entries, lengths, validate=False)


def _checked(column: Column, vectors: tf.Tensor) -> tf.Tensor:
    """A server may not check an input's shape, and one entry would be broadcast over all."""
    fits = tf.equal(tf.raw_ops.Shape(input=vectors)[-1], column.slots)
    message = f'column "{column.name}" takes vectors of {column.slots} numbers'
    with tf.control_dependencies([tf.raw_ops.Assert(condition=fits, data=[message])]):
        return tf.identity(vectors)


def _vectors(column: Column, parsed: tf.RaggedTensor) -> tf.Tensor:
    """Return float32 [B, D], with NaN for the examples that lack the feature."""
    entries, lengths = parsed.flat_values, parsed.row_lengths()
    if entries.dtype == tf.string:
        entries = tf.strings.to_number(tf.where(tf.equal(entries, ""), "nan", entries), tf.float64)
    wrong = tf.where((lengths > 0) & tf.not_equal(lengths, column.slots))[:1, 0]
    row, length = (
        tf.strings.reduce_join(tf.as_string(x)) for x in (wrong + 1, tf.gather(lengths, wrong))
    )
    told = f': column "{column.name}" has a vector of length '
    message = tf.strings.join(["row ", row, told, length, f", expected {column.slots}"])
    refusal = tf.raw_ops.Assert(condition=tf.equal(tf.size(wrong), 0), data=[message])
    with tf.control_dependencies([refusal]):
        ragged = parsed.with_flat_values(tf.identity(tf.cast(entries, tf.float32)))
    shape = [None, column.slots]
    return tf.ensure_shape(ragged.to_tensor(np.nan, shape=shape), shape)


def _raw(column: Column, parsed: tf.RaggedTensor) -> tf.Tensor:
    entries, takes_numbers = parsed.flat_values, column.form is Form.NUMBER
    if takes_numbers and entries.dtype == tf.string:
        entries = tf.strings.to_number(tf.where(tf.equal(entries, ""), "nan", entries), tf.float64)
    elif takes_numbers:
        entries = tf.cast(entries, tf.float64)
    elif entries.dtype != tf.string:
        entries = plain_tokens(entries) if entries.dtype.is_floating else tf.as_string(entries)
    dense = tf.raw_ops.RaggedTensorToTensor(
        shape=tf.constant([-1, -1 if column.holds_lists else 1], tf.int64),
        values=entries,
        default_value=tf.constant(np.nan if takes_numbers else column.list_filler, entries.dtype),
        row_partition_tensors=[tf.cast(parsed.row_splits, tf.int64)],
        row_partition_types=["ROW_SPLITS"],
    )
    return tf.ensure_shape(dense, [None, None]) if column.holds_lists else tf.reshape(dense, [-1])
