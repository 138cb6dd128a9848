"""What the trees' splits read. A *reading* is one input column under one rule for missing values.

Its splits cut the number line into intervals, and a row's interval is found once. After that a
split of any kind is one lookup: whether that interval goes right. B rows, C columns, U readings,
M nodes.
"""

import numpy as np
import tensorflow as tf

from feature_builder.forest import Missing, Trees

_ZERO = float(np.float32(1e-35))  # LightGBM reads anything this small as 0
_LEFT, _RIGHT = -np.inf, np.nan
# What stands in for (NaN, zero) under each rule.
_STAND_INS = {
    Missing.NAN_IS_ZERO: (0.0, 0.0),
    Missing.NAN_LEFT: (_LEFT, 0.0),
    Missing.NAN_RIGHT: (_RIGHT, 0.0),
    Missing.ZERO_LEFT: (_LEFT, _LEFT),
    Missing.ZERO_RIGHT: (_RIGHT, _RIGHT),
}


class Readings:
    """Interval k of a reading is (edges[k - 1], edges[k]]. NaN lies beyond the last edge."""

    def __init__(self, trees: Trees) -> None:
        distinct, self.of_node = np.unique(
            np.stack([trees.column, trees.missing], axis=1), axis=0, return_inverse=True
        )
        self._columns, self._rules = distinct.T
        # LightGBM truncates a code, so category c is [c, c + 1), and 0 reaches down towards -1.
        node, code = trees.members.T
        below = np.where(code == 0, -1, np.nextafter(code, -np.inf))
        above = np.nextafter(code + 1, -np.inf)
        edges = np.concatenate([trees.threshold, below, above])
        owners = np.concatenate([self.of_node, self.of_node[node], self.of_node[node]])
        self.edges = [np.unique(edges[owners == place]) for place in range(len(distinct))]
        self.lengths = np.array([len(edges) for edges in self.edges], np.int32)

    def values(self, inputs: tf.Tensor) -> tf.Tensor:
        """Take inputs [B, C] to numbers [U, B], which go left up to a threshold. NaN goes right."""
        x = tf.gather(tf.transpose(inputs), self._columns)
        for_nan, for_zero = np.hsplit(np.array([_STAND_INS[rule] for rule in self._rules]), 2)
        is_zero = tf.abs(x) <= tf.constant(_ZERO, tf.float64)
        return tf.where(tf.math.is_nan(x), for_nan, tf.where(is_zero, for_zero, x))

    def intervals(self, inputs: tf.Tensor) -> tf.Tensor:
        """Take inputs [B, C] to each reading's interval [U, B]."""
        x = self.values(inputs)
        edges = np.full((len(self.edges), self.lengths.max()), np.inf)
        edges[np.arange(edges.shape[1]) < self.lengths[:, np.newaxis]] = np.concatenate(self.edges)
        found = tf.raw_ops.LowerBound(sorted_inputs=edges, values=x)
        return tf.where(tf.math.is_nan(x), self.lengths[:, np.newaxis], found)

    def interval_of(self, nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the interval of each value in the reading of its node."""
        found, owners = np.zeros(len(nodes), np.int64), self.of_node[nodes]
        for place, edges in enumerate(self.edges):
            found[owners == place] = np.searchsorted(edges, values[owners == place])
        return found


def turns(trees: Trees, readings: Readings) -> tuple[np.ndarray, np.ndarray]:
    """Return `starts` [M] and flags, where flag `starts[node] + interval` means "go right".

    Numeric splits share one run of flags that turns from left to right, each entering it at its
    own place. A leaf enters so early that it never turns. A categorical split has its own run.
    """
    nodes, step = np.arange(len(trees.column)), readings.lengths.max() + 1
    starts = step - 1 - readings.interval_of(nodes, trees.threshold)
    starts[trees.left_child == nodes] = 0
    runs = np.where(trees.categorical, readings.lengths[readings.of_node] + 1, 0)
    starts = np.where(trees.categorical, 2 * step + np.cumsum(runs) - runs, starts)
    goes_right = np.repeat([False, True], [step, step + runs.sum()])
    node, code = trees.members.T
    goes_right[starts[node] + readings.interval_of(node, code)] = False
    return starts.astype(np.int32), goes_right
