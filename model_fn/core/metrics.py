"""Streaming metrics, summed in float64, as Estimator's `eval_metric_ops`."""

import math

import tensorflow as tf
from tensorboard.plugins.pr_curve import summary as pr_curve

from model_fn.core.scale import BINS, CURVE_POINTS, FARTHEST, FINE, HALF_RANGE, entropy, logit_of

Metric = tuple[tf.Tensor, tf.Operation]


def metric_ops(
    labels: tf.Tensor, logits: tf.Tensor, weights: tf.Tensor, click_rate: float
) -> dict[str, Metric]:
    """`click_rate` is that of the training rows. An undefined metric is NaN."""
    labels, logits, weights = (tf.cast(x, tf.float64) for x in (labels, logits, weights))
    losses = tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits)
    right = tf.where(logits >= 0, labels, 1 - labels)
    per_row = tf.stack([tf.ones_like(labels), labels, tf.sigmoid(logits), losses, right])
    sums = _accumulator("sums", [5])
    add = sums.assign_add(tf.reduce_sum(per_row * weights, axis=1), read_value=False)
    rows, clicks, predicted, loss, correct = tf.unstack(sums)
    values = {
        "rows": rows,
        "log_loss": loss / rows,
        "ne": loss / rows / entropy(click_rate),
        "calibration": predicted / tf.where(clicks > 0, clicks, tf.constant(math.nan, tf.float64)),
        "accuracy": correct / rows,
    }
    summed = {name: (value, add) for name, value in values.items()}
    return summed | _ranking_ops(labels, logits, weights, logit_of(click_rate))


def _ranking_ops(
    labels: tf.Tensor, logits: tf.Tensor, weights: tf.Tensor, prior: float
) -> dict[str, Metric]:
    distance = tf.where(tf.math.is_nan(logits), tf.zeros_like(logits), logits - prior)
    warped = tf.asinh(tf.clip_by_value(distance, -FARTHEST, FARTHEST) / FINE) / HALF_RANGE
    bins = tf.cast((1 - warped) / 2 * (BINS - 1), tf.int32)  # the best scores come first
    clicks_by_bin, rows_by_bin = _accumulator("clicks", [BINS]), _accumulator("rows", [BINS])
    add = tf.group(
        clicks_by_bin.scatter_add(tf.IndexedSlices(weights * labels, bins)).op,
        rows_by_bin.scatter_add(tf.IndexedSlices(weights, bins)).op,
    )

    used = tf.where(rows_by_bin > 0)[:, 0]
    clicks = tf.gather(clicks_by_bin, used)
    misses = tf.gather(rows_by_bin, used) - clicks
    hits, false_alarms = tf.cumsum(clicks), tf.cumsum(misses)
    all_clicks, all_misses = tf.reduce_sum(clicks), tf.reduce_sum(misses)
    auc = tf.reduce_sum(misses * (hits - clicks / 2)) / (all_clicks * all_misses)
    pr_auc = tf.reduce_sum(clicks * hits / (hits + false_alarms)) / all_clicks

    centers = (1 - 2 * (tf.cast(used, tf.float64) + 0.5) / (BINS - 1)) * HALF_RANGE
    curve = _pr_curve(tf.sigmoid(tf.sinh(centers) * FINE + prior), clicks, misses)
    return {"auc": (auc, add), "pr_auc": (pr_auc, add), "pr_curve": (curve, add)}


def _pr_curve(probabilities: tf.Tensor, clicks: tf.Tensor, misses: tf.Tensor) -> tf.Tensor:
    """Return a summary for TensorBoard, which takes the thresholds to be evenly spaced."""
    point = tf.cast(probabilities * (CURVE_POINTS - 1), tf.int32)
    hits, false_alarms = (
        tf.cumsum(tf.math.unsorted_segment_sum(x, point, CURVE_POINTS), reverse=True)
        for x in (clicks, misses)
    )
    with tf.name_scope(""):
        return pr_curve.raw_data_op(
            "pr_curve",
            true_positive_counts=hits,
            false_positive_counts=false_alarms,
            true_negative_counts=false_alarms[0] - false_alarms,
            false_negative_counts=hits[0] - hits,
            precision=tf.math.divide_no_nan(hits, hits + false_alarms),
            recall=tf.math.divide_no_nan(hits, hits[0]),
            num_thresholds=CURVE_POINTS,
            collections=[],
        )


def _accumulator(name: str, shape: list[int]) -> tf.Variable:
    keys = tf.compat.v1.GraphKeys
    return tf.compat.v1.Variable(
        lambda: tf.zeros(shape, tf.float64),
        name=name,
        trainable=False,
        collections=[keys.LOCAL_VARIABLES, keys.METRIC_VARIABLES],
        use_resource=True,
    )
