"""How a batch's entries are arranged: padded to [B, S], or ragged as [E], row after row.

A model that works through these methods runs on either, and a ragged list costs what it holds.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf


@dataclass(frozen=True)
class Padded:
    """The entries are [B, S, ...], and those of padding have the value 0."""

    slot_fields: Sequence[int]

    @property
    def fields(self) -> np.ndarray:
        """The field of each entry, in a shape that broadcasts to theirs."""
        return np.array(self.slot_fields, np.int32)

    def by_row(self, x: tf.Tensor) -> tf.Tensor:
        """Sum the entries to [B, ...]."""
        return tf.reduce_sum(x, axis=1)

    def by_field(self, x: tf.Tensor) -> tf.Tensor:
        """Sum entries of width D to [B, F, D]."""
        fields = max(self.slot_fields) + 1
        if list(self.slot_fields) == list(range(fields)):
            return x
        return tf.matmul(np.eye(fields, dtype=np.float32)[:, self.fields], x)

    def each_entry(self, per_row: tf.Tensor) -> tf.Tensor:
        """Take [B, ...] to a shape that broadcasts to the entries'."""
        return tf.expand_dims(per_row, 1)

    def padded(self, x: tf.Tensor, padding: np.ndarray | None = None) -> tf.Tensor:
        """Return [B, S, ...]. Slots with no entry get their `padding` [S], or else 0."""
        return x

    def within(
        self, fields: Sequence[int], *tensors: tf.Tensor
    ) -> tuple["Entries", list[tf.Tensor]]:
        """Return the arrangement of these fields alone, and their part of each tensor."""
        slots = np.flatnonzero(np.isin(self.fields, fields))
        own = Padded(self.fields[slots].tolist())
        if len(slots) == len(self.slot_fields):
            return own, list(tensors)
        if len(fields) == 1:  # a slice has the cheaper gradient
            return own, [x[:, slots[0] : slots[-1] + 1] for x in tensors]
        return own, [tf.gather(x, slots, axis=1) for x in tensors]

    def pairs(self, *tensors: tf.Tensor) -> tuple["Entries", list[tf.Tensor]]:
        """Return the arrangement of the pairs i < j in each row, and x_i x_j of each tensor."""
        first, second = np.triu_indices(len(self.slot_fields), k=1)
        by_slot = map(tf.transpose, tensors)  # whole rows gather quickly
        products = [tf.transpose(tf.gather(x, first) * tf.gather(x, second)) for x in by_slot]
        return Padded(self.fields[first].tolist()), products


@dataclass(frozen=True)
class Ragged:
    """The entries are [E, ...]. The methods are those of `Padded`."""

    slot_fields: Sequence[int]
    slots: tf.Tensor  # [E]
    rows: tf.Tensor  # [E] in rising order
    row_count: tf.Tensor

    @classmethod
    def of(cls, slot_fields: Sequence[int], slots: tf.Tensor, lengths: tf.Tensor) -> "Ragged":
        return cls(slot_fields, slots, _owners(lengths), tf.size(lengths))

    @functools.cached_property
    def fields(self) -> tf.Tensor:
        return tf.gather(np.array(self.slot_fields, np.int32), self.slots)

    def by_row(self, x: tf.Tensor) -> tf.Tensor:
        return tf.math.unsorted_segment_sum(x, self.rows, self.row_count)

    def by_field(self, x: tf.Tensor) -> tf.Tensor:
        return self._by_column(x, self.fields, max(self.slot_fields) + 1)

    def each_entry(self, per_row: tf.Tensor) -> tf.Tensor:
        return tf.gather(per_row, self.rows)

    def padded(self, x: tf.Tensor, padding: np.ndarray | None = None) -> tf.Tensor:
        if padding is not None:
            return self.padded(x - tf.gather(padding, self.slots)) + padding
        return self._by_column(x, self.slots, len(self.slot_fields))

    def within(
        self, fields: Sequence[int], *tensors: tf.Tensor
    ) -> tuple["Entries", list[tf.Tensor]]:
        is_wanted = np.isin(self.slot_fields, fields)
        if is_wanted.all():
            return self, list(tensors)
        places = tf.reshape(tf.where(tf.gather(is_wanted, self.slots)), [-1])
        return self._at(places), [tf.gather(x, places) for x in tensors]

    def pairs(self, *tensors: tf.Tensor) -> tuple["Entries", list[tf.Tensor]]:
        row_ends = tf.cumsum(self.by_row(tf.ones_like(self.rows)))
        partners = self.each_entry(row_ends) - tf.range(tf.size(self.rows)) - 1
        first = _owners(partners)
        turn = tf.range(tf.size(first)) - tf.gather(tf.cumsum(partners) - partners, first)
        products = [tf.gather(x, first) * tf.gather(x, first + 1 + turn) for x in tensors]
        return self._at(first), products

    def _at(self, places: tf.Tensor) -> "Ragged":
        slots, rows = tf.gather(self.slots, places), tf.gather(self.rows, places)
        return Ragged(self.slot_fields, slots, rows, self.row_count)

    def _by_column(self, x: tf.Tensor, columns: tf.Tensor, width: int) -> tf.Tensor:
        sums = tf.math.unsorted_segment_sum(x, self.rows * width + columns, self.row_count * width)
        return tf.reshape(sums, [-1, width, *x.shape[1:]])


Entries = Padded | Ragged


def _owners(lengths: tf.Tensor) -> tf.Tensor:
    """Repeat each number i, lengths[i] times. `tf.repeat` would pad them all to the longest."""
    total = tf.reduce_sum(lengths)
    ends = tf.math.unsorted_segment_sum(tf.ones_like(lengths), tf.cumsum(lengths), total + 1)
    return tf.cumsum(ends)[:total]
