"""Walk all trees at once, in stock TensorFlow ops. B rows, C columns, U readings, T trees.

Small trees are not descended at all. One sum of whole rows of a table gives each tree a word with
a bit for every split that goes right. Such a split rules out the leaves on its left, and the first
leaf that remains is the row's (QuickScorer; Lucchese et al., SIGIR 2015).
"""

import functools
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from feature_builder.forest import Trees
from feature_builder.ops.tree_readings import Readings, turns

_BYTES = 3  # of a word, since a float32 sums 24 bits exactly
_MOST_LEAVES = 8 * _BYTES + 1
_MOST_WORDS = 8_000_000


def walk(trees: Trees, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Take float64 inputs [B, C] to each tree's leaf [B, T] and the summed leaf values [B]."""
    readings = Readings(trees)
    intervals = tf.transpose(readings.intervals(inputs))
    if words := _Words.of(trees, readings):
        places = words.places(intervals)
        values, leaves = trees.value[words.nodes], trees.leaf[words.nodes]
    else:
        places = _descended(trees, readings, intervals)
        values, leaves = trees.value, trees.leaf
    margin = tf.reduce_sum(tf.gather(values, places), axis=1)
    return tf.gather(leaves, places), tf.cast(margin, tf.float32)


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

    _, node = tf.while_loop(
        tf.autograph.experimental.do_not_convert(lambda level, _: level < int(trees.depth)),
        tf.autograph.experimental.do_not_convert(descend),
        (0, tf.tile(trees.roots[np.newaxis], [rows, 1])),
    )
    return node


class _Words(NamedTuple):
    """A tree's leaves are numbered from the left, and a split as the last leaf on its left."""

    table: np.ndarray  # [intervals of all readings, T] the bits of the splits that go right
    first_rows: np.ndarray  # [U] of each reading in it
    remaining: np.ndarray  # [_BYTES, T, 256] the bits of the leaves that a word's byte leaves
    nodes: np.ndarray  # [T * _MOST_LEAVES] the node of each leaf

    @classmethod
    def of(cls, trees: Trees, readings: Readings) -> "_Words | None":
        """Return None if a tree has too many leaves, or if the table would be too large."""
        sizes, count = readings.lengths + 1, len(trees.roots)
        splits = np.flatnonzero(trees.left_child != np.arange(len(trees.left_child)))
        pairs = list(zip(splits.tolist(), trees.left_child[splits].tolist(), strict=True))
        leaves = np.ones(len(trees.left_child), np.int64)  # under each node
        for node, left in reversed(pairs):  # children come after their parents
            leaves[node] = leaves[left] + leaves[left + 1]
        if leaves.max() > _MOST_LEAVES or sizes.sum() * count > _MOST_WORDS:
            return None

        first = np.zeros_like(leaves)  # the first leaf under a node, counted through all trees
        first[trees.roots] = _MOST_LEAVES * np.arange(count)
        table, first_rows = np.zeros((sizes.sum(), count), np.float32), sizes.cumsum() - sizes
        remaining, byte = np.full((_BYTES, count, 256), -1, np.int32), np.arange(256)
        starts, goes_right = turns(trees, readings)
        for node, left in pairs:
            first[left], first[left + 1] = first[node], first[node] + leaves[left]
            tree, leaf = divmod(int(first[node]), _MOST_LEAVES)
            bit, reading = leaf + int(leaves[left]) - 1, readings.of_node[node]
            own = table[first_rows[reading] :][: sizes[reading], tree]
            own[goes_right[starts[node] :][: sizes[reading]]] += 2**bit
            on_its_left = 2 ** (bit + 1) - 2**leaf
            remaining[bit // 8, tree, byte & 2 ** (bit % 8) > 0] &= ~on_its_left
        nodes = np.zeros(count * _MOST_LEAVES, np.int64)
        nodes[first[leaves == 1]] = np.flatnonzero(leaves == 1)
        return cls(table, first_rows.astype(np.int32), remaining, nodes)

    def places(self, intervals: tf.Tensor) -> tf.Tensor:
        """Take intervals [B, U] to the places [B, T] of the rows' leaves in `nodes`."""
        rows, trees = tf.shape(intervals)[0], np.arange(self.table.shape[1], dtype=np.int32)
        wanted = tf.reshape(intervals + self.first_rows, [-1])
        owners = tf.range(tf.size(wanted)) // len(self.first_rows)
        words = tf.sparse.segment_sum(self.table, wanted, owners, num_segments=rows)
        words, masks = tf.cast(words, tf.int32), []
        for place, remaining in enumerate(self.remaining):
            byte = tf.bitwise.bitwise_and(tf.bitwise.right_shift(words, 8 * place), 255)
            masks.append(tf.gather(remaining.ravel(), byte + 256 * trees))
        left = functools.reduce(tf.bitwise.bitwise_and, masks)
        lowest = tf.cast(tf.bitwise.bitwise_and(left, -left), tf.float32)
        exponents = tf.bitwise.right_shift(tf.bitcast(lowest, tf.int32), 23)  # its log2, plus 127
        return exponents + (_MOST_LEAVES * trees - 127)
