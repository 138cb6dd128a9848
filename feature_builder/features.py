"""`build_features`: the one definition of raw value -> id, for preparation and for the export.

B rows, S slots, L entries of a list, E entries of all rows, C columns of a group or of the trees.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import tensorflow as tf

from feature_builder.batch import FIRST_VALUE, MISSING, RARE
from feature_builder.counter_lookup import looked_up
from feature_builder.forest import Combination, Forest, TreeInput, combinations_of
from feature_builder.join_lookup import joined_columns
from feature_builder.kinds import ByField, FeatureColumn, Field, Form
from feature_builder.kinds.counted import binned
from feature_builder.ops import Coded, Ops, Raw, each_value, fitted
from feature_builder.ops.tensorflow import TensorFlowOps
from feature_builder.schema import Schema

_WATCHED_ENTRIES = 64


def watched_slots(schema: Schema, ragged: bool) -> dict[str, slice]:
    """Each field's place in the ids that a server watches. Ragged, a long list shows its first."""
    if not ragged:
        return schema.slots
    lists = {field.name for field in schema.list_fields}
    widths = [min(f.slots, _WATCHED_ENTRIES) if f.name in lists else f.slots for f in schema.fields]
    bounds = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return {f.name: slice(*own) for f, own in zip(schema.fields, bounds, strict=True)}


def build_features(schema: Schema, tables: Path | None = None) -> "Features":
    """Return the schema's feature columns and field map, ready to encode raw tensors.

    Counters and side tables are looked up in the files in the folder `tables`.
    Without it, they are all missing.
    """
    return Features(schema, TensorFlowOps(tables))


@dataclass(frozen=True)
class Features:
    schema: Schema
    ops: Ops

    @cached_property
    def keys(self) -> dict[str, str]:
        """What a feature column calls its field, whose own name may be any text."""
        return {field.name: f"field_{place}" for place, field in enumerate(self.schema.fields)}

    @cached_property
    def columns(self) -> dict[str, FeatureColumn]:
        """By field. `encode` gives the same ids, but looks up many vocabularies in one table."""
        return {field.name: field.feature_column(self.keys) for field in self.schema.fields}

    @cached_property
    def slot_fields(self) -> tuple[int, ...]:
        return self.schema.layout().slot_fields

    def encode(self, raw: Raw, ragged: bool = False) -> dict[str, tf.Tensor]:
        """Take raw columns to `ids` and `values` [B, S] and, with trees, their `margin` [B].

        If `ragged`, `ids` and `values` [E] leave out the padding of lists. They then come with
        their `slots` [E], the rows' `lengths` [B], and `padded_ids` in `watched_slots`.
        """
        fields, encoded, owners = self.schema.fields, {}, list(self.slot_fields)
        raw, local = self._read(raw)
        ids = {f.name: _model_ids(f, local[f.name]) for f in fields if not f.is_leaf}
        leaf_ids = []
        for name, forest in self.schema.margins.items():
            inputs = self._tree_inputs(raw, local, forest.inputs, forest)
            leaves, encoded[name] = self.ops.walk(forest.trees, inputs, len(fields) - len(local))
            if len(fields) > len(local):
                leaf_ids.append(leaves + FIRST_VALUE)
        first_ids = np.array([field.runs[0][0] for field in fields], np.int32)[owners]
        scales = np.array([field.scale for field in fields], np.float32)[owners]
        watched = watched_slots(self.schema, ragged)
        widths = [own.stop - own.start for own in watched.values()]
        padded_ids = _side_by_side([*self._padded(ids, watched), *leaf_ids])
        padded_ids += np.repeat([field.runs[0][0] for field in fields], widths).astype(np.int32)
        if self.schema.constant_values() is not None:
            values = tf.broadcast_to(scales, tf.shape(padded_ids))
            return encoded | {"ids": padded_ids, "values": values}

        ones = tf.ones(tf.shape(next(iter(ids.values())))[:1])
        values = {field.name: ones for field in fields}
        values |= {f.name: self._values(f, raw, local[f.name]) for f in self.schema.valued_fields}
        if not ragged:
            values = _side_by_side(self._padded(values, watched)) * scales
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
        return self._tree_inputs(*self._read(raw), inputs, self.schema.forest)

    def _read(self, raw: Raw) -> tuple[Raw, ByField]:
        """Return the columns with any counters' features, and the local ids of all but leaves."""
        schema = self.schema
        # A block of a log comes coded, and with the side tables' columns.
        if not any(isinstance(column, Coded) for column in raw.values()):
            raw = {**raw, **joined_columns(schema, raw, self.ops)}
        raw = self._arranged(raw)
        local = self._local_ids(raw)
        if not (counters := schema.counters):
            return raw, local
        if (features := raw.get(counters.column)) is None:
            features = looked_up(schema, counters, raw, local, self.ops)
        features = tf.cast(features, tf.float64)
        if fields := schema.counted_fields:
            local |= binned(fields, counters.feature_names, features)
        return {**raw, counters.column: features}, local

    def _arranged(self, raw: Raw) -> Raw:
        arranged, columns = dict(raw), self.schema.columns
        for kind in dict.fromkeys(type(column) for column in columns):
            arranged |= kind.arranged([c for c in columns if type(c) is kind], raw, self.ops)
        return arranged

    def _local_ids(self, raw: Raw) -> ByField:
        """Return those of the columns' fields, and of their crosses."""
        schema, local = self.schema, ByField()
        for group in schema.groups if self.ops.groups_columns else ():
            local |= zip(group, tf.unstack(self._group_ids(group, raw), len(group)), strict=True)
        for name, fields in schema.fields_by_column.items():
            if name not in local:
                local |= schema.column(name).encode(fields, raw, self.ops)
        for cross in schema.crosses:
            local[cross.name] = cross.encode(local, self.ops)
        return local

    def _group_ids(self, group: tuple[str, ...], raw: Raw) -> tf.Tensor:
        """Return [C, B]."""
        if coded := raw.get(group):
            cells, owners = coded, coded.owners
        else:
            columns = [tf.convert_to_tensor(raw[name]) for name in group]
            cells = tf.stack([x if x.shape.rank == 1 else x[:, 0] for x in columns])
            places = np.arange(len(group))[:, np.newaxis]
            owners = tf.reshape(tf.broadcast_to(places, tf.shape(cells)), [-1])
        first, fields = self.schema.column(group[0]), [self.schema.field(name) for name in group]
        return each_value(cells, lambda x: first.local_ids(fields, x, self.ops, owners))

    def _values(self, field: Field, raw: Raw, local: tf.Tensor) -> tf.Tensor:
        """Return them before scaling."""
        column = self.schema.column(field.sources[0])
        values = column.values(field, raw, local)
        if column.form is not Form.LIST:
            return values
        # An empty list is one MISSING, which weighs as much as a usual row.
        filled = tf.not_equal(local, MISSING)
        empty = ~tf.reduce_any(filled, axis=1, keepdims=True) & _is_first(local)
        plain_scale = sum(not other.is_leaf for other in self.schema.fields) ** -0.5
        return tf.where(filled, values, tf.where(empty, plain_scale / (field.scale or 1), 0.0))

    def _padded(self, parts: ByField, slots: dict[str, slice]) -> Iterable[tf.Tensor]:
        names = [field.name for field in self.schema.list_fields]
        lists = {name: fitted(parts[name], slots[name].stop - slots[name].start) for name in names}
        return (parts | lists).values()

    def _slots_in_use(self, local: ByField) -> tf.Tensor:
        """Return the slot of each column, once the fields stand side by side."""
        numbers = np.arange(len(self.slot_fields), dtype=np.int32)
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

    def _tree_inputs(
        self, raw: Raw, local: ByField, inputs: Sequence[TreeInput], forest: Forest | None
    ) -> tf.Tensor:
        schema, columns = self.schema, []
        if forest:  # a reused id is not the value on which the trees grew
            known = {n: forest.known_ids(n, schema.field(n).size) for n in forest.forgotten}
            local = local | {name: tf.gather(ids, local[name]) for name, ids in known.items()}
        for group in schema.groups:
            if schema.column(group[0]).form is Form.NUMBER and isinstance(raw.get(group), Coded):
                numbers = tf.unstack(each_value(raw[group], tf.identity), len(group))
                raw = {**raw, **dict(zip(group, numbers, strict=True))}
        combined = _combined_ids(combinations_of(inputs), local, self.ops)
        for view, run in itertools.groupby(inputs, lambda x: "table" if x.is_table else x.view):
            items = list(run)
            if view == "table":
                columns.append(self._table_entries(items, combined))
            elif view == "counter" and schema.counters:
                places = [schema.counters.feature_names.index(item.field) for item in items]
                columns.append(tf.gather(raw[schema.counters.column], places, axis=1))
            elif view == "bag":
                for item in items:
                    field, ids = schema.field(item.field), local[item.field]
                    columns.append(_bag(item.table, field.size, ids, self._values(field, raw, ids)))
            else:
                sources = [schema.column(schema.field(item.field).sources[0]) for item in items]
                x = _side_by_side(column.numbers(raw) for column in sources)
                columns.append(tf.where(tf.math.is_finite(x), x, np.float64("nan")))
        return tf.ensure_shape(_side_by_side(columns), [None, sum(i.width for i in inputs)])

    def _table_entries(
        self, items: Sequence[TreeInput], ids: dict[str | Combination, tf.Tensor]
    ) -> tf.Tensor:
        """Return [B, len(items)], by one gather from all their tables laid end to end."""
        tables = []
        for item in items:
            # A value that joined the vocabulary after the trees grew is still rare to them.
            joined = 0 if item.combination else self.schema.field(item.field).size - len(item.table)
            tables.append(np.append(item.table, np.full(joined, item.table[RARE])))
        starts = np.cumsum([0, *map(len, tables[:-1])], dtype=np.int32)
        places = _side_by_side(ids[item.combination or item.field] for item in items) + starts
        return tf.gather(np.concatenate(tables), places)


def _is_first(entries: tf.Tensor) -> tf.Tensor:
    return tf.equal(tf.range(tf.shape(entries)[1]), 0)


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


def _combined_ids(
    combinations: Sequence[Combination], local: ByField, ops: Ops
) -> dict[str | Combination, tf.Tensor]:
    """Return the local ids [B] of the fields and of the combinations."""
    ids = dict[str | Combination, tf.Tensor](local.items())
    for length in sorted({len(each.fields) for each in combinations}):
        level = [each for each in combinations if len(each.fields) == length]
        ids |= zip(level, tf.unstack(_level_ids(level, ids, ops), len(level)), strict=True)
    return ids


def _level_ids(
    level: Sequence[Combination], ids: dict[str | Combination, tf.Tensor], ops: Ops
) -> tf.Tensor:
    """Return [C, B], by one search of all their vocabularies laid end to end."""
    first_size, second_size = np.array([each.sizes for each in level]).T[:, :, np.newaxis]
    first, second = (
        tf.stack([ids[c.first] for c in level]),
        tf.stack([ids[c.second] for c in level]),
    )
    first = tf.cast(tf.where(first < first_size.astype(np.int32), first, RARE), tf.int64)
    second = tf.cast(tf.where(second < second_size.astype(np.int32), second, RARE), tf.int64)
    spans, lengths = first_size * second_size, np.array([[len(each.keys)] for each in level])
    first_keys, first_places = spans.cumsum(0) - spans, lengths.cumsum(0) - lengths
    keys = np.concatenate([c.keys + start for c, start in zip(level, first_keys, strict=True)])
    wanted = tf.reshape(first * second_size + second + first_keys, [-1])
    places = tf.reshape(ops.find(wanted, keys), tf.shape(first))
    return tf.where(places >= 0, places - first_places.astype(np.int32) + FIRST_VALUE, RARE)


def _bag(chosen: np.ndarray, size: int, ids: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Return [B, len(chosen)]: each chosen local id's summed value in each row."""
    rows, width = tf.shape(ids)[0], len(chosen)
    column = np.full(size, width, np.int32)  # one more column takes the rest
    column[chosen] = np.arange(width)
    cell = tf.range(rows)[:, tf.newaxis] * (width + 1) + tf.gather(column, ids)
    sums = tf.math.unsorted_segment_sum(tf.cast(values, tf.float64), cell, rows * (width + 1))
    return tf.reshape(sums, [rows, width + 1])[:, :width]
