"""Walk all trees at once, in stock TensorFlow ops. B rows, C columns, U readings, T trees.

Small trees are not descended at all (QuickScorer; Lucchese et al., SIGIR 2015). Each interval of
a reading has a row of T masks, with a bit for each leaf that it does not rule out. Whole rows are
far quicker to read than single nodes.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from feature_builder.forest import Trees
from feature_builder.ops.tree_readings import Readings, turns

_MASK_BITS, _MOST_MASKS = 31, 8_000_000
_MASKS_AT_ONCE = 50_000  # which stay in the cache
_plain = tf.autograph.experimental.do_not_convert


def walk(trees: Trees, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Take float64 inputs [B, C] to each tree's leaf [B, T] and the summed leaf values [B]."""
    readings = Readings(trees)
    intervals, masks = readings.intervals(inputs), _Masks.of(trees, readings)
    if masks:
        node = _in_pieces(masks, intervals)
    else:
        node = _descended(trees, readings, tf.transpose(intervals))
    values, leaves = (own[masks.nodes] if masks else own for own in (trees.value, trees.leaf))
    margin = tf.reduce_sum(tf.gather(values, node), axis=1)
    return tf.gather(leaves, node), tf.cast(margin, tf.float32)


def _descended(trees: Trees, readings: Readings, intervals: tf.Tensor) -> tf.Tensor:
    """Take intervals [B, U] to the nodes [B, T] at which the rows end, one level in each step."""
    rows, intervals = tf.shape(intervals)[0], tf.reshape(intervals, [-1])
    row_starts = tf.range(rows)[:, tf.newaxis] * len(readings.edges)
    starts, goes_right = map(tf.constant, turns(trees, readings))
    reading, left_child = tf.constant(readings.of_node, tf.int32), tf.constant(trees.left_child)

    def descend(level: tf.Tensor, node: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        interval = tf.gather(intervals, row_starts + tf.gather(reading, node))
        turn = tf.gather(goes_right, tf.gather(starts, node) + interval)
        return level + 1, tf.gather(left_child, node) + tf.cast(turn, tf.int32)

    node = tf.tile(trees.roots[np.newaxis], [rows, 1])
    _, node = tf.while_loop(
        _plain(lambda level, _: level < int(trees.depth)), _plain(descend), (0, node)
    )
    return node


class _Masks(NamedTuple):
    """Bit n of a mask stands for its tree's n-th leaf from the left."""

    table: np.ndarray  # [intervals of all readings, T]
    first_rows: np.ndarray  # [U] of each reading in it
    nodes: np.ndarray  # [T * _MASK_BITS] the node of each bit

    @classmethod
    def of(cls, trees: Trees, readings: Readings) -> "_Masks | None":
        """Return None if a tree has too many leaves, or if the table would be too large."""
        sizes, count = readings.lengths + 1, len(trees.roots)
        splits = np.flatnonzero(trees.left_child != np.arange(len(trees.left_child)))
        pairs = list(zip(splits.tolist(), trees.left_child[splits].tolist(), strict=True))
        leaves = np.ones(len(trees.left_child), np.int64)
        for node, left in reversed(pairs):  # children come after their parents
            leaves[node] = leaves[left] + leaves[left + 1]
        if leaves.max() > _MASK_BITS or sizes.sum() * count > _MOST_MASKS:
            return None
        first = np.zeros_like(leaves)  # of the bits under a node, counted through all trees
        first[trees.roots] = _MASK_BITS * np.arange(count)
        table, first_rows = np.full((sizes.sum(), count), -1, np.int32), sizes.cumsum() - sizes
        starts, goes_right = turns(trees, readings)
        for node, left in pairs:
            first[left], first[left + 1] = first[node], first[node] + leaves[left]
            (tree, bit), reading = divmod(first[node], _MASK_BITS), readings.of_node[node]
            own = table[first_rows[reading] :][: sizes[reading], tree]
            own[goes_right[starts[node] :][: sizes[reading]]] &= ~((1 << leaves[left]) - 1 << bit)
        nodes = np.zeros(count * _MASK_BITS, np.int64)
        nodes[first[leaves == 1]] = np.flatnonzero(leaves == 1)
        return cls(table, first_rows.astype(np.int32), nodes)

    def leaves(self, intervals: tf.Tensor) -> tf.Tensor:
        """Take intervals [U, B] to places [B, T] in `nodes`: the first leaf not ruled out."""
        table, rows = tf.constant(self.table), intervals + self.first_rows[:, np.newaxis]
        first, *others = tf.unstack(rows, len(self.first_rows))
        left = tf.gather(table, first)
        for own in others:
            left = tf.bitwise.bitwise_and(left, tf.gather(table, own))
        lowest = tf.cast(tf.bitwise.bitwise_and(left, -left), tf.float32)
        bits = tf.cast(tf.math.log(lowest) / np.float32(np.log(2)) + 0.5, tf.int32)
        return bits + _MASK_BITS * np.arange(self.table.shape[1], dtype=np.int32)


def _in_pieces(masks: _Masks, intervals: tf.Tensor) -> tf.Tensor:
    trees, rows = masks.table.shape[1], tf.shape(intervals)[1]
    size = max(_MASKS_AT_ONCE // trees, 128)
    count = tf.maximum((rows + size - 1) // size, 1)

    def step(piece: tf.Tensor, done: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        own = masks.leaves(intervals[:, piece * size : (piece + 1) * size])
        return piece + 1, done.write(piece, own)

    empty = tf.TensorArray(tf.int32, count, infer_shape=False, element_shape=[None, trees])
    _, pieces = tf.while_loop(_plain(lambda piece, _: piece < count), _plain(step), (0, empty))
    return pieces.concat()
