"""Run Arrow blocks through the graph of `build_features`, as their distinct values."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
import tensorflow as tf

from feature_builder.batch import EncodedBatch
from feature_builder.features import build_features
from feature_builder.kinds import Column, Form
from feature_builder.ops import Coded, Raw
from feature_builder.ops.tensorflow import pack, session_config, unpack
from feature_builder.parsing.cells import VALUES_SUFFIX, Cells
from feature_builder.parsing.numbers import Decimal
from feature_builder.ragged import concatenated
from feature_builder.schema import Schema
from input_fn.block_parser import Notes, ParsedBlock, Parser
from input_fn.counter_column import features_of
from input_fn.source import RawBatch

_CELLS_AT_ONCE = 4_000_000
_SHORT = 16  # entries, up to which lists are padded together


class Encoder:
    """Runs a function of the raw columns over blocks, in a graph and session of its own."""

    def __init__(self, schema: Schema, notes: Notes, function: Callable[[Raw], Any]) -> None:
        self.parser, self._counters = Parser(schema, notes), schema.counters
        self._columns = [column for column in schema.columns if column.form is not Form.VECTOR]
        self._vectors = [column for column in schema.columns if column.form is Form.VECTOR]
        layout = schema.layout()
        trees = sum(forest.trees.roots.size for forest in schema.margins.values())
        self._rows_at_once = max(_CELLS_AT_ONCE // max(layout.entries, 2 * trees), 16)
        self._padding = np.array(layout.padding_ids, np.int32)
        self._groups = schema.groups
        grouped = {name for group in self._groups for name in group}
        self._alone = [column for column in self._columns if column.name not in grouped]
        self._distinct: dict[Any, list[tf.Tensor]] = {}
        self._raw: dict[Any, Any] = {}
        with tf.Graph().as_default(), tf.device("/cpu:0"):
            self._make_placeholders(schema)
            self._outputs = function(self._raw)
            self._session = tf.compat.v1.Session(config=session_config())
            self._session.run(tf.compat.v1.tables_initializer())

    @classmethod
    def of_rows(cls, schema: Schema, notes: Notes) -> Self:
        """Its results are encoded batches, which are ragged if there are lists."""

        def encode(raw: Raw) -> dict[str, tf.Tensor]:
            encoded = build_features(schema).encode(raw, ragged=bool(schema.list_fields))
            encoded.pop("padded_ids", None)
            if schema.constant_values() is not None:
                del encoded["values"]
            return encoded

        return cls(schema, notes, encode)

    def _make_placeholders(self, schema: Schema) -> None:
        placeholder = tf.compat.v1.placeholder

        def distinct(key: Any, column: Column) -> tf.Tensor:
            takes_numbers = column.form is Form.NUMBER
            dtypes = [tf.float64] if takes_numbers else [tf.string, tf.int32, tf.int32]
            parts = self._distinct[key] = [placeholder(dtype) for dtype in dtypes]
            return tf.ensure_shape(parts[0] if takes_numbers else unpack(*parts), [None])

        for group in self._groups:
            index, owners = placeholder(tf.int32, [len(group), None]), placeholder(tf.int32, [None])
            self._raw[group] = Coded(distinct(group, schema.column(group[0])), index, owners)
        for column in self._vectors:
            self._raw[column.name] = placeholder(tf.float32, [None, column.slots])
        if counters := schema.counters:
            self._raw[counters.column] = placeholder(
                tf.float32, [None, len(counters.feature_names)]
            )
        for column in self._alone:
            shape = [None, None] if column.holds_lists else [None]
            index = placeholder(tf.int32, shape)
            self._raw[column.name] = Coded(distinct(column.name, column), index)
            if column.has_values:
                self._raw[column.name + VALUES_SUFFIX] = placeholder(tf.float32, shape)

    def run(self, block: RawBatch, decimal: Decimal | None) -> Iterator[tuple[slice, Any]]:
        """Yield runs of the block's rows, each with the function's result."""
        return self.encode(self.parser.parse(block, decimal)) if block.rows else iter(())

    def encode(self, parsed: ParsedBlock) -> Iterator[tuple[slice, Any]]:
        block, cells, vectors = parsed.block, parsed.cells, parsed.vectors
        if counters := self._counters:
            vectors = vectors | {counters.column: features_of(block, counters)}
        shared, firsts = self._distinct_feed(parsed.distinct)
        lengths = {c.name: _room(c, cells[c.name]) for c in self._alone if c.holds_lists}

        def result(rows: slice | np.ndarray) -> Any:
            feed = shared | {self._raw[name]: own[rows] for name, own in vectors.items()}
            for group in self._groups:
                index = np.stack([cells[name].first_entries[rows] for name in group])
                feed[self._raw[group].index] = np.add(index, firsts[group], out=index)
            for column in self._alone:
                own, name = cells[column.name], column.name
                if column.holds_lists:
                    index, values = own.padded(rows, lengths[name][rows].max(initial=1))
                    if column.has_values:
                        feed[self._raw[name + VALUES_SUFFIX]] = values
                else:
                    index = own.first_entries[rows]
                feed[self._raw[name].index] = index
            outputs = self._session.run(self._outputs, feed)
            return (
                EncodedBatch.from_arrays(outputs, self._padding)
                if isinstance(outputs, dict)
                else outputs
            )

        for start in range(0, block.rows, self._rows_at_once):
            run = slice(start, min(start + self._rows_at_once, block.rows))
            entries = [own[run] for own in lengths.values()]
            yield run, _by_length(result, run, np.sum(entries, axis=0)) if entries else result(run)

    def _distinct_feed(self, distinct: dict[str, Any]) -> tuple[dict[tf.Tensor, Any], dict]:
        """Return the feed, and for each group where its columns' values start, as [C, 1]."""
        feed, firsts = {}, {}
        joined: dict[Any, Any] = {column.name: distinct[column.name] for column in self._alone}
        for group in self._groups:
            parts = [distinct[name] for name in group]
            sizes = np.array([len(part) for part in parts], np.int32)
            are_numbers = isinstance(parts[0], np.ndarray)
            joined[group] = np.concatenate(parts) if are_numbers else pa.concat_arrays(parts)
            feed[self._raw[group].owners] = np.repeat(np.arange(len(group)), sizes)
            firsts[group] = (np.cumsum(sizes, dtype=np.int32) - sizes)[:, np.newaxis]
        for key, values in joined.items():
            fed: Sequence[Any] = [values] if isinstance(values, np.ndarray) else pack(values)
            feed |= zip(self._distinct[key], fed, strict=True)
        return feed, firsts


def _room(column: Column, cells: Cells) -> np.ndarray:
    """Return [B]: the entries to feed of each list. A history is cut by the graph, from its end."""
    lengths = np.ones_like(cells.index) if cells.lengths is None else cells.lengths
    return lengths if column.history_of else np.minimum(lengths, column.slots)


def _by_length(result: Callable[[np.ndarray], Any], run: slice, lengths: np.ndarray) -> Any:
    """Encode rows of like lengths together, so that a long list pads none of the short ones."""
    classes = np.log2(np.maximum(lengths, _SHORT)).astype(np.int8) // 2
    order = np.argsort(classes, kind="stable")
    calls = np.cumsum(lengths[order]) // _CELLS_AT_ONCE  # lists may be far longer than in training
    alike = np.split(run.start + order, np.flatnonzero(np.diff(classes[order] + calls)) + 1)
    results, back = [result(rows) for rows in alike], np.argsort(order)
    if len(results) == 1:
        return results[0]
    return tf.nest.map_structure(lambda *parts: concatenated(parts)[back], *results)
