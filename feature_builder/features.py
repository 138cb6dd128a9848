"""`build_features`: the one definition of raw value -> id, for preparation and for the export.

B rows, S slots, L entries of a list, D entries of a vector, U distinct values.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf

from feature_builder import lookups
from feature_builder.lookups import Owners
from feature_builder.parsing import spelling_ops, time_ops
from feature_builder.parsing.cells import VALUES_SUFFIX
from feature_builder.parsing.fingerprints import fingerprints_of
from feature_builder.raw import Coded, Raw, each_value, fitted, without_gaps
from feature_builder.schema import FIRST_VALUE, MISSING, RARE, SCALED_LIMIT, Column, Field, Schema
from feature_builder.trees import graph
from feature_builder.trees.forest import Pair, TreeInput, Trees

FeatureColumn = Any  # TensorFlow does not export their base class
ByField = dict[str, tf.Tensor]  # each [B], or [B, L] for a list or a vector


def build_features(schema: Schema) -> "Features":
    """Return the schema's feature columns and field map, ready to encode raw tensors."""
    keys = {field.name: f"field_{place}" for place, field in enumerate(schema.fields)}
    return Features(schema, keys, schema.layout().slot_fields)


def _feature_column(field: Field, keys: dict[str, str], schema: Schema) -> FeatureColumn:
    key, buckets = keys[field.name], field.size - FIRST_VALUE
    if field.encoding == "vocabulary":
        # "" is MISSING, no fingerprint is negative, and the tokens follow from FIRST_VALUE.
        tokens = pa.concat_arrays([pa.array([""]), schema.vocabularies[field.name]])
        known = np.insert(fingerprints_of(tokens), RARE, -2)
        return tf.feature_column.categorical_column_with_vocabulary_list(
            key, known.tolist(), tf.int64, default_value=RARE
        )
    if field.encoding == "hash":
        return tf.feature_column.categorical_column_with_hash_bucket(key, buckets)
    if field.encoding == "cross":
        return tf.feature_column.crossed_column(
            [keys[name] for name in field.sources], max(buckets, 2)
        )
    return tf.feature_column.categorical_column_with_identity(key, field.size)


@dataclass(frozen=True)
class Features:
    schema: Schema
    keys: dict[str, str]  # what a feature column calls its field, whose own name may be any text
    slot_fields: tuple[int, ...]

    @cached_property
    def columns(self) -> dict[str, FeatureColumn]:
        """By field. `encode` gives the same ids, but looks up many vocabularies in one table."""
        return {f.name: _feature_column(f, self.keys, self.schema) for f in self.schema.fields}

    def encode(self, raw: Raw, ragged: bool = False) -> dict[str, tf.Tensor]:
        """Take raw columns to `ids` and `values` [B, S] and, with trees, their `margin` [B].

        If `ragged`, `ids` and `values` [E] leave out the padding of lists. They then come with
        their `slots` [E], the rows' `lengths` [B], and the `padded_ids` [B, S].
        """
        fields, encoded = self.schema.fields, {}
        raw = without_gaps(self.schema, raw)
        local = self._local_ids(raw)
        ids = {f.name: _model_ids(f, local[f.name]) for f in fields if f.name in local}
        leaf_ids = []
        if forest := self.schema.forest:
            inputs = self._tree_inputs(raw, local, forest.inputs)
            leaves, encoded["margin"] = self.walk(forest.trees, inputs)
            leaf_ids.append(leaves[:, : len(fields) - len(local)] + FIRST_VALUE)
        first_ids = np.array([field.runs[0][0] for field in fields], np.int32)[self._fields]
        scales = np.array([field.scale for field in fields], np.float32)[self._fields]
        padded_ids = _side_by_side([*self._padded(ids), *leaf_ids]) + first_ids
        if self.schema.constant_values() is not None:
            values = tf.broadcast_to(scales, tf.shape(padded_ids))
            return encoded | {"ids": padded_ids, "values": values}

        ones = tf.ones(tf.shape(next(iter(ids.values())))[:1])
        values = {f.name: self._values(f, raw, local.get(f.name), ones) for f in fields}
        if not ragged:
            values = _side_by_side(self._padded(values)) * scales
            return encoded | {"ids": padded_ids, "values": values}

        slots, kept = self._slots_in_use(local), _side_by_side(self._kept(local, ones))
        places = tf.reshape(tf.where(tf.reshape(kept > 0, [-1])), [-1])
        by_slot = {
            "ids": _side_by_side([*ids.values(), *leaf_ids]) + tf.gather(first_ids, slots),
            "values": _side_by_side(values.values()) * tf.gather(scales, slots),
            "slots": tf.broadcast_to(slots, tf.shape(kept)),
        }
        encoded |= {name: tf.gather(tf.reshape(x, [-1]), places) for name, x in by_slot.items()}
        lengths = tf.cast(tf.reduce_sum(kept, axis=1), tf.int32)
        return encoded | {"lengths": lengths, "padded_ids": padded_ids}

    def tree_inputs(self, raw: Raw, inputs: Sequence[TreeInput]) -> tf.Tensor:
        """Return the float64 matrix [B, C] that trees with these inputs see."""
        return self._tree_inputs(raw, self._local_ids(raw), inputs)

    # The ONNX export replaces the next six steps, which it cannot convert as they are.

    def groups(self) -> list[list[Field]]:
        return lookups.groups_of(self.schema)

    def category_ids(self, fields: Sequence[Field], tokens: tf.Tensor, owners: Owners) -> tf.Tensor:
        """Take tokens [U] to their local ids. The fields of a group are all spelt alike."""
        first = fields[0]
        tokens = spelling_ops.respelt(tokens, self.schema.column(first.name).spelling or ())
        if first.encoding == "vocabulary":
            vocabularies = [self.schema.vocabularies[field.name] for field in fields]
            return lookups.vocabulary_ids(vocabularies, tokens, owners)
        buckets = self._apply(first, {first.name: tokens})
        return tf.where(tf.equal(tokens, ""), MISSING, buckets + FIRST_VALUE)

    def bin_ids(self, fields: Sequence[Field], numbers: tf.Tensor, owners: Owners) -> tf.Tensor:
        return lookups.bin_ids([field.edges for field in fields], numbers, owners)

    def calendar(self, column: Column, times: tf.Tensor) -> list[tf.Tensor]:
        """Take text [U] to its year, month, day and hour."""
        return time_ops.calendar(times, column.name, column.time_format)

    def cross_buckets(self, field: Field, local_ids: list[tf.Tensor]) -> tf.Tensor:
        return self._apply(field, dict(zip(field.sources, local_ids, strict=True)))

    def walk(self, trees: Trees, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return graph.walk(trees, inputs)

    def _local_ids(self, raw: Raw) -> ByField:
        """A list is only as wide as the longest of these rows needs."""
        local: ByField = {}
        for group in self.groups():
            ids = tf.unstack(self._group_ids(group, raw), len(group))
            local |= zip(names_of(group), ids, strict=True)
        for field in self.schema.fields:
            if field.name in local or field.encoding == "leaf":
                continue
            if field.encoding == "cross":
                crossed = [tf.cast(local[name], tf.int64) for name in field.sources]
                bucket = self.cross_buckets(field, crossed) % (field.size - FIRST_VALUE)
                local[field.name] = bucket + FIRST_VALUE
            elif field.encoding == "vector":
                own_ids = np.arange(FIRST_VALUE, field.size, dtype=np.int32)
                local[field.name] = tf.where(tf.math.is_finite(raw[field.name]), own_ids, MISSING)
            elif field.encoding in ("hour", "weekday"):
                local |= self._time_ids(field.sources[0], raw)
            else:
                ids = each_value(self._source(field, raw), partial(self._look_up, [field], 0))
                if ids.shape.rank == 2:
                    ids = fitted(ids, tf.minimum(tf.maximum(tf.shape(ids)[1], 1), field.slots))
                local[field.name] = ids
        return local

    def _group_ids(self, group: Sequence[Field], raw: Raw) -> tf.Tensor:
        """Return [C, B]."""
        if coded := raw.get(names_of(group)):
            return each_value(coded, partial(self._look_up, group, coded.owners))
        columns = [tf.convert_to_tensor(raw[field.name]) for field in group]
        cells = tf.stack([x if x.shape.rank == 1 else x[:, 0] for x in columns])
        owners = tf.broadcast_to(np.arange(len(group))[:, np.newaxis], tf.shape(cells))
        return each_value(cells, partial(self._look_up, group, tf.reshape(owners, [-1])))

    def _look_up(self, fields: Sequence[Field], owners: Owners, x: tf.Tensor) -> tf.Tensor:
        look_up = self.category_ids if fields[0].is_categorical else self.bin_ids
        return look_up(fields, x, owners)

    def _time_ids(self, name: str, raw: Raw) -> ByField:
        """Return the hour and the weekday, which share the reading of the time."""
        column, times = self.schema.column(name), raw[name]
        x = times.distinct if isinstance(times, Coded) else tf.reshape(times, [-1])
        if column.takes_numbers:
            hours, known = time_ops.hours_of_unix(x)
        else:
            hours, known = time_ops.hours_of(*self.calendar(column, x)), tf.not_equal(x, "")
        parts, local = {"hour": time_ops.hour(hours), "weekday": time_ops.weekday(hours)}, {}
        for field in self.schema.fields:
            if field.encoding in parts and field.sources == (name,):
                ids = tf.where(
                    known, tf.cast(parts[field.encoding], tf.int32) + FIRST_VALUE, MISSING
                )
                local[field.name] = tf.gather(ids, times.index) if isinstance(times, Coded) else ids
        return local

    def _apply(self, field: Field, inputs: ByField) -> tf.Tensor:
        """Run a stock column on flat inputs, given as sparse since it drops "" from dense ones."""
        rows = tf.size(next(iter(inputs.values())), out_type=tf.int64)
        positions = tf.pad(tf.expand_dims(tf.range(rows), 1), [[0, 0], [0, 1]])
        shape = tf.stack([rows, 1])
        sparse = {
            self.keys[name]: tf.SparseTensor(positions, x, shape) for name, x in inputs.items()
        }
        cache = tf.__internal__.feature_column.FeatureTransformationCache(sparse)
        column = _feature_column(field, self.keys, self.schema)
        return tf.cast(column.get_sparse_tensors(cache, None).id_tensor.values, tf.int32)

    def _source(self, field: Field, raw: Raw) -> tf.Tensor | Coded:
        """Return what a field reads: its column or, of a vector, float64 [B, D] or a part [B]."""
        column = raw[field.sources[0]]
        if not (entries := self.schema.vector_fields.get(field.sources[0])):
            return column
        if field.encoding == "vector":
            return tf.cast(column, tf.float64)
        if field.entry is not None:
            return tf.cast(tf.gather(column, field.entry, axis=1), tf.float64)
        squares = tf.reduce_sum(tf.square(_standardised(entries, column)), axis=1)
        known = tf.reduce_sum(tf.cast(tf.math.is_finite(column), tf.float64), axis=1)
        return tf.sqrt(squares / known)  # NaN, and so missing, if no entry is known

    def _values(self, field: Field, raw: Raw, local: tf.Tensor, ones: tf.Tensor) -> tf.Tensor:
        """Return a field's values before scaling. Most fields have `ones` [B]."""
        if field.encoding == "scaled":
            x = each_value(raw[field.name], lambda x: (x - field.center) / field.spread)
            x = tf.cast(tf.clip_by_value(x, -SCALED_LIMIT, SCALED_LIMIT), tf.float32)
            return tf.where(tf.equal(local, MISSING), 1.0, x)
        if field.encoding == "vector":
            return tf.cast(_standardised(field, raw[field.name]), tf.float32)
        if local is None or local.shape.rank == 1:
            return ones
        values, filled = 1.0, tf.not_equal(local, MISSING)
        if (name := field.name + VALUES_SUFFIX) in raw and name not in self.keys:
            values = fitted(raw[name], tf.shape(local)[1])
            values = tf.where(tf.math.is_finite(values), values, 0.0)
        # An empty list is one MISSING, which weighs as much as a usual row.
        empty = ~tf.reduce_any(filled, axis=1, keepdims=True) & _is_first(local)
        plain_scale = sum(other.encoding != "leaf" for other in self.schema.fields) ** -0.5
        return tf.where(filled, values, tf.where(empty, plain_scale / (field.scale or 1), 0.0))

    @cached_property
    def _fields(self) -> np.ndarray:
        return np.array(self.slot_fields)

    def _padded(self, parts: ByField) -> Iterable[tf.Tensor]:
        lists = {f.name: fitted(parts[f.name], f.slots) for f in self.schema.list_fields}
        return (parts | lists).values()

    def _slots_in_use(self, local: ByField) -> tf.Tensor:
        """Return the slot of each column, once the fields stand side by side."""
        numbers = np.arange(len(self._fields), dtype=np.int32)
        ends = tf.zeros_like(numbers) + len(numbers)
        for field in self.schema.list_fields:
            own = self.schema.slots[field.name]
            is_own = (own.start <= numbers) & (numbers < own.stop)
            ends = tf.where(is_own, own.start + tf.shape(local[field.name])[1], ends)
        return tf.cast(tf.reshape(tf.where(tf.less(numbers, ends)), [-1]), tf.int32)

    def _kept(self, local: ByField, ones: tf.Tensor) -> Iterable[tf.Tensor]:
        """Mark with 1 a list's entries, and its first slot. Aligned histories keep the same."""
        kept = {field.name: ones for field in self.schema.fields}
        kept |= {name: tf.ones(tf.shape(local[name])) for name in self.schema.vector_fields}
        lists = [[column.name for column in group] for group in self.schema.histories]
        lists += [
            [f.name] for f in self.schema.list_fields if not self.schema.column(f.name).history_of
        ]
        for names in lists:
            filled = tf.not_equal(sum(local[name] for name in names), MISSING)
            kept |= dict.fromkeys(names, tf.cast(filled | _is_first(filled), tf.float32))
        return kept.values()

    def _tree_inputs(self, raw: Raw, local: ByField, inputs: Sequence[TreeInput]) -> tf.Tensor:
        for group in self.groups():
            if group[0].encoding == "bins" and (coded := raw.get(names_of(group))):
                numbers = tf.unstack(each_value(coded, tf.identity), len(group))
                raw = {**raw, **dict(zip(names_of(group), numbers, strict=True))}
        fields, columns = {field.name: field for field in self.schema.fields}, []
        pairs = dict.fromkeys(item.pair for item in inputs if item.pair)
        pair_ids = {pair: _pair_ids(pair, local) for pair in pairs}
        for item in inputs:
            if item.pair:
                columns.append(tf.gather(item.table, pair_ids[item.pair]))
                continue
            field, ids = fields[item.field], local[item.field]
            if item.view in ("number", "vector"):
                x = each_value(self._source(field, raw), tf.identity)
                columns.append(tf.where(tf.math.is_finite(x), x, np.float64("nan")))
            elif item.view == "bag":
                columns.append(
                    _bag(item.table, field.size, ids, self._values(field, raw, ids, None))
                )
            else:
                # A value that joined the vocabulary after the trees grew is still rare to them.
                grown = np.full(field.size - len(item.table), item.table[RARE])
                columns.append(tf.gather(np.concatenate([item.table, grown]), ids))
        return tf.ensure_shape(_side_by_side(columns), [None, sum(i.width for i in inputs)])


def names_of(group: Sequence[Field]) -> tuple[str, ...]:
    return tuple(field.name for field in group)


def _is_first(entries: tf.Tensor) -> tf.Tensor:
    return tf.equal(tf.range(tf.shape(entries)[1]), 0)


def _standardised(field: Field, vectors: tf.Tensor) -> tf.Tensor:
    """Take float32 [B, D] to float64 standard scores, of which a missing entry's is 0."""
    x = (tf.cast(vectors, tf.float64) - np.array(field.centers)) / np.array(field.spreads)
    x = tf.clip_by_value(x, -SCALED_LIMIT, SCALED_LIMIT)
    return tf.where(tf.math.is_finite(vectors), x, np.float64(0))


def _model_ids(field: Field, local: tf.Tensor) -> tf.Tensor:
    """Return ids less the field's first, which is added to all fields at once."""
    if len(field.runs) == 1:
        return local
    return tf.gather((field.ids - field.runs[0][0]).astype(np.int32), local)


def _side_by_side(parts: Iterable[tf.Tensor]) -> tf.Tensor:
    """Join tensors [B] and [B, n] into columns. Stacking rows and transposing once is quicker."""
    blocks = list[tf.Tensor]()
    for rank, run in itertools.groupby(parts, lambda part: part.shape.rank):
        alike = list(run)
        blocks += [tf.transpose(tf.stack(alike))] if rank == 1 else alike
    return tf.concat(blocks, axis=1)


def _pair_ids(pair: Pair, local: ByField) -> tf.Tensor:
    """Return [B]: each row's place in the pair's vocabulary, as a local id."""
    first, second = (
        tf.cast(tf.where(local[name] < size, local[name], RARE), tf.int64)
        for name, size in zip(pair.fields, pair.sizes, strict=True)
    )
    keys, key = tf.constant(pair.keys), first * pair.sizes[1] + second
    place = tf.minimum(tf.searchsorted(keys, key), len(pair.keys) - 1)
    return tf.where(tf.equal(tf.gather(keys, place), key), place + FIRST_VALUE, RARE)


def _bag(chosen: np.ndarray, size: int, ids: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Return [B, len(chosen)]: each chosen local id's summed value in each row."""
    rows, width = tf.shape(ids)[0], len(chosen)
    column = np.full(size, width, np.int32)  # one more column takes the rest
    column[chosen] = np.arange(width)
    cell = tf.range(rows)[:, tf.newaxis] * (width + 1) + tf.gather(column, ids)
    sums = tf.math.unsorted_segment_sum(tf.cast(values, tf.float64), cell, rows * (width + 1))
    return tf.reshape(sums, [rows, width + 1])[:, :width]
