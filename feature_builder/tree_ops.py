"""Walk all trees at once, in stock TensorFlow ops."""

import numpy as np
import tensorflow as tf

from feature_builder.forest import Missing, Trees

_ZERO = float(np.float32(1e-35))  # LightGBM reads anything this small as 0


def walk(trees: Trees, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Take float64 inputs [B, C] to each tree's leaf [B, T] and the summed leaf values [B]."""
    rows, width = tf.shape(inputs)[0], inputs.shape[1]
    cells = tf.reshape(_under_each_missing_rule(inputs), [-1])
    row_starts = tf.range(rows)[:, tf.newaxis] * (len(Missing) * width)
    rule = np.where(trees.categorical, Missing.NAN_RIGHT, trees.missing)
    cell_of_node = tf.constant(rule * width + trees.column, tf.int32)
    threshold = tf.constant(np.where(trees.categorical, np.nan, trees.threshold))
    children = tf.constant(trees.children.ravel())
    is_member = _Membership(trees) if trees.categorical.any() else None

    def descend(level: tf.Tensor, node: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        x = tf.gather(cells, row_starts + tf.gather(cell_of_node, node))
        left = x <= tf.gather(threshold, node)
        if is_member:
            left |= is_member(node, x)
        return level + 1, tf.gather(children, 2 * node + tf.cast(~left, tf.int32))

    _, node = tf.while_loop(
        tf.autograph.experimental.do_not_convert(lambda level, _: level < int(trees.depth)),
        tf.autograph.experimental.do_not_convert(descend),
        (0, tf.tile(trees.roots[np.newaxis], [rows, 1])),
    )
    margin = tf.reduce_sum(tf.gather(trees.value, node), axis=1)
    return tf.gather(trees.leaf, node), tf.cast(margin, tf.float32)


def _under_each_missing_rule(x: tf.Tensor) -> tf.Tensor:
    """Rewrite the inputs once for each rule, so that every split is a plain `x <= threshold`."""
    zero, left, right = (tf.constant(value, tf.float64) for value in (0, -np.inf, np.nan))
    x = tf.where(tf.abs(x) <= tf.constant(_ZERO, tf.float64), zero, x)
    is_nan = tf.math.is_nan(x)
    is_zero = is_nan | tf.equal(x, zero)
    rewritten = {
        Missing.NAN_IS_ZERO: tf.where(is_nan, zero, x),
        Missing.NAN_LEFT: tf.where(is_nan, left, x),
        Missing.NAN_RIGHT: x,
        Missing.ZERO_LEFT: tf.where(is_zero, left, x),
        Missing.ZERO_RIGHT: tf.where(is_zero, right, x),
    }
    return tf.concat([rewritten[rule] for rule in Missing], axis=1)


class _Membership:
    """Test whether a node sends a category left. Each node's set is a run of flags."""

    def __init__(self, trees: Trees) -> None:
        node, category = trees.members.T
        lengths = np.zeros(len(trees.column), np.int64)
        np.maximum.at(lengths, node, category + 1)
        starts = 1 + np.cumsum(lengths) - lengths  # flag 0 stays false, for all that is outside
        flags = np.zeros(1 + lengths.sum(), bool)
        flags[starts[node] + category] = True
        self._flags = tf.constant(flags)
        self._starts, self._lengths = (
            tf.constant(starts, tf.int32),
            tf.constant(lengths, tf.float64),
        )

    def __call__(self, node: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        lengths = tf.gather(self._lengths, node)
        inside = (x > -1) & (x < lengths) & (lengths > 0)  # false for NaN; -0.5 is category 0
        flag = tf.gather(self._starts, node) + tf.cast(x, tf.int32)
        return tf.gather(self._flags, tf.where(inside, flag, 0))
