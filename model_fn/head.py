"""The head that every model shares: bias, loss, training op, metrics and predictions.

Training minimises, over the rows r of weight c_r and the ids i that n_i training rows hold,

    sum_r c_r logloss(z_r, y_r) + 1/2 sum_i (linear_l2 w_i^2 + l2 (n_i / 100)^l2_power |v_i|^2)

Each row pays its share of the penalty of its own ids, so a batch moves only the ids it touches.
The bias has no penalty.
"""

import math

import numpy as np
import tensorflow as tf

from model_fn import kernels, metrics, optimizers
from model_fn.batch import Batch
from model_fn.settings import Output
from model_fn.tables import Touched, Weights, filled

Modes = tf.estimator.ModeKeys
Terms = dict[str, tf.Tensor]

# A training graph's collection of [rows, their weight, their summed loss], on the true scale.
PROGRESS = "ctr_progress"


def spec(batch: Batch, terms: Terms, weights: list[Weights]) -> tf.estimator.EstimatorSpec:
    """Add the bias to the named terms [B], and train `weights` with stock ops."""
    bias = _bias(batch)
    logits = tf.add_n(list(terms.values())) + bias.rows
    if not batch.is_training:
        return finish(batch, terms, logits)
    losses = tf.nn.sigmoid_cross_entropy_with_logits(labels=batch.labels, logits=logits)
    loss = tf.reduce_sum(losses * batch.row_weights)
    return finish(batch, terms, logits, optimizers.minimize(loss, [bias, *weights], batch.settings))


def fused_spec(
    batch: Batch, kind: str, w: Weights, v: Weights | None = None
) -> tf.estimator.EstimatorSpec:
    """The same model and update as `spec` gives `kind`, in the C++ ops."""
    settings, bias = batch.settings, _bias(batch)
    shared = {
        "w": w.table.whole,
        "v": v and v.table.whole,
        "slot_fields": batch.layout.slot_fields,
        "threads": settings.threads,
    }
    if not batch.is_training:
        linear, interaction = kernels.terms(kind, batch.ids, batch.values, **shared)
        return spec(batch, _named(linear, interaction, v), [])

    def squares(weights: Weights) -> tf.Variable:
        return weights.table.slot("accumulator", settings.accumulator).whole

    linear, interaction, logits = kernels.adagrad_steps(
        kind,
        batch.ids,
        batch.values,
        batch.labels,
        batch.row_weights,
        bias=bias.table.whole,
        accumulators=(squares(bias), squares(w), v and squares(v)),
        penalties=batch.penalties,
        batch_size=settings.batch_size,
        linear_rate=settings.linear_rate,
        factor_rate=settings.learning_rate,
        **shared,
    )
    steps = -(-tf.size(logits, tf.int64) // settings.batch_size)
    return finish(batch, _named(linear, interaction, v), logits, logits.op, steps)


def finish(
    batch: Batch,
    terms: Terms,
    learned: tf.Tensor,
    update: tf.Operation | None = None,
    steps: tf.Tensor | int = 1,
) -> tf.estimator.EstimatorSpec:
    """Build the spec from the learned logits and, in training, the op that took `steps` steps."""
    rate = batch.settings.negative_rate
    logits = _served(learned, batch.features.get("margin"), batch.settings.output, rate)
    if batch.mode == Modes.PREDICT:
        return _prediction_spec(logits, terms | {"learned": learned})

    labels, weights = batch.labels, batch.row_weights
    if batch.is_training and rate < 1:
        # Each non-click that was kept stands for 1 / rate of them.
        restored = labels + (1 - labels) / rate
        labels, weights = labels / restored, weights * restored
    losses = tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits)
    loss_sum, weight_sum = tf.reduce_sum(losses * weights), tf.reduce_sum(weights)
    loss = tf.math.divide_no_nan(loss_sum, weight_sum)
    if batch.mode == Modes.EVAL:
        ops = metrics.metric_ops(labels, logits, weights, batch.layout.click_rate)
        return tf.estimator.EstimatorSpec(batch.mode, {"logit": logits}, loss, eval_metric_ops=ops)

    progress = tf.stack([tf.cast(tf.size(logits), tf.float32), weight_sum, loss_sum])
    tf.compat.v1.add_to_collection(PROGRESS, progress)
    for name, x in (terms | {"logit": logits, "probability": tf.sigmoid(logits)}).items():
        tf.compat.v1.summary.histogram(name, tf.boolean_mask(x, tf.math.is_finite(x)))
    with tf.control_dependencies([update or logits.op]):
        train_op = tf.compat.v1.train.get_global_step().assign_add(steps, read_value=False)
    return tf.estimator.EstimatorSpec(batch.mode, loss=loss, train_op=train_op)


def _named(linear: tf.Tensor, interaction: tf.Tensor, v: Weights | None) -> Terms:
    return {"linear": linear, "interaction": interaction} if v else {"linear": linear}


def _bias(batch: Batch) -> Weights:
    """The bias is a table of one id, which every row holds. It starts at the prior logit."""
    prior = metrics.logit_of(batch.layout.click_rate) - math.log(batch.settings.negative_rate)
    table = batch.table("bias", 1, (), filled(prior))
    only_id = tf.constant([0])
    touched = Touched(only_id, only_id, tf.reduce_sum(batch.row_weights, keepdims=True))
    return Weights(table, touched, batch.settings.linear_rate, lambda: tf.zeros([1]))


def _served(learned: tf.Tensor, margin: tf.Tensor | None, output: Output, rate: float) -> tf.Tensor:
    """Blend in the trees, undo the down-sampling of non-clicks, and calibrate."""
    logits = output.model_weight * learned + (output.shift + math.log(rate))
    if margin is not None and output.margin_weight:
        logits += output.margin_weight * margin
    if not output.knots:
        return logits
    x, y = np.array(output.knots, np.float32).T
    slopes = np.concatenate([[1], np.diff(y) / np.diff(x), [1]], dtype=np.float32)
    segment = tf.searchsorted(x, logits, side="right")
    anchor = tf.maximum(segment - 1, 0)
    return tf.gather(y, anchor) + tf.gather(slopes, segment) * (logits - tf.gather(x, anchor))


def _prediction_spec(logits: tf.Tensor, parts: Terms) -> tf.estimator.EstimatorSpec:
    probability = tf.sigmoid(logits)
    served = {
        "probability": probability,
        "logit": logits,
        "class": tf.cast(probability >= 0.5, tf.int64),
    }
    export = tf.estimator.export
    outputs = {
        "serving_default": export.PredictOutput(served),
        "classification": export.ClassificationOutput(
            scores=tf.stack([1 - probability, probability], axis=1),
            classes=tf.tile([["0", "1"]], [tf.size(probability), 1]),
        ),
        "regression": export.RegressionOutput(probability),
    }
    return tf.estimator.EstimatorSpec(Modes.PREDICT, served | parts, export_outputs=outputs)
