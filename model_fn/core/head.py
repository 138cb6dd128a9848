"""The head that every model shares: bias, loss, training op, metrics and predictions.

Training minimises, over the rows r of weight c_r and the ids i that n_i training rows hold,

    sum_r c_r logloss(z_r, y_r) + 1/2 sum_i (linear_l2 w_i^2 + l2 (n_i / 100)^l2_power |v_i|^2)

L2 is applied lazily: each of an id's n_i rows applies 1 / n_i of its penalty, so a batch updates
only the ids that occur in it. The bias has no penalty. Dense weights have that of their Keras
regularizers, which as in Keras counts once for each row.
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from model_fn.core import fused, metrics, optimizers
from model_fn.core.batch import Batch, Features, Params
from model_fn.core.scale import logit_of
from model_fn.core.tables import Touched, Weights, filled

Modes = tf.estimator.ModeKeys
Terms = dict[str, tf.Tensor]

# A training graph's collection of [rows, their weight, their summed loss], on the true scale.
PROGRESS = "ctr_progress"
NOT_TERMS = ("probability", "logit", "class", "learned")  # the other predictions
ATTENTION = "attention/"  # and those whose names are this and a history's


def build(
    terms_of: Callable[[Batch], Terms], kernel: fused.Kernel | None = None
) -> Callable[[Features, tf.Tensor, str, Params], tf.estimator.EstimatorSpec]:
    """Return the `model_fn` whose logit is a bias plus the named terms [B] of `terms_of`.

    It trains every table and dense weight that `terms_of` creates. With a `kernel`, the C++ ops
    can compute the same terms from the same tables.
    """

    def model_fn(
        features: Features, labels: tf.Tensor, mode: str, params: Params
    ) -> tf.estimator.EstimatorSpec:
        batch = Batch(features, labels, mode, params)
        settings, bias = batch.settings, _bias(batch)
        with batch.dense.collecting(settings.seed):
            terms = terms_of(batch)
        if kernel and fused.can_run(kernel, batch):
            if batch.is_training:
                trained = fused.train(kernel, batch)
                terms = dict(zip(terms, trained.terms, strict=True))
                return finish(batch, terms, trained.logits, trained.update, trained.steps)
            terms = dict(zip(terms, fused.terms(kernel, batch), strict=True))
        for name, term in terms.items():
            if name in NOT_TERMS or term.shape.rank != 1:
                raise ValueError(f'term "{name}" must have shape [B], and no name of {NOT_TERMS}.')
        logits = tf.add_n(list(terms.values())) + bias.rows
        if not batch.is_training:
            return finish(batch, terms, logits)
        losses = tf.nn.sigmoid_cross_entropy_with_logits(labels=batch.labels, logits=logits)
        loss = tf.reduce_sum(sum(batch.dense.penalties, start=losses) * batch.row_weights)
        return finish(batch, terms, logits, optimizers.minimize(loss, batch))

    return model_fn


def finish(
    batch: Batch,
    terms: Terms,
    learned: tf.Tensor,
    update: tf.Operation | None = None,
    steps: tf.Tensor | int = 1,
    outputs: Terms | None = None,
) -> tf.estimator.EstimatorSpec:
    """Build the spec from the learned logits and, in training, the op that took `steps` steps.

    The export gives any `outputs` beside the usual ones.
    """
    settings, named = batch.settings, batch.features | terms | {"learned": learned}
    parts = settings.output.parts(named, batch.holds, settings.sampling_shift, _interpolate)
    logits: tf.Tensor = sum(parts.values())
    probability = tf.sigmoid(logits)
    served = {
        "probability": probability,
        "logit": logits,
        "class": tf.cast(probability >= 0.5, tf.int64),
    } | (outputs or {})
    predictions = served | terms | {"learned": learned}
    predictions |= {ATTENTION + name: weights for name, weights in batch.attention.items()}
    if batch.mode == Modes.PREDICT:
        return tf.estimator.EstimatorSpec(batch.mode, predictions, export_outputs=_outputs(served))

    labels, weights = batch.labels, batch.row_weights
    if batch.is_training and (rate := settings.negative_rate) < 1:
        # Each non-click that was kept stands for 1 / rate of them.
        restored = labels + (1 - labels) / rate
        labels, weights = labels / restored, weights * restored
    losses = tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits)
    loss_sum, weight_sum = tf.reduce_sum(losses * weights), tf.reduce_sum(weights)
    loss = tf.math.divide_no_nan(loss_sum, weight_sum)
    if batch.mode == Modes.EVAL:
        rate = batch.layout.click_rate
        ops = metrics.metric_ops(labels, logits, weights, rate) if batch.is_measured else {}
        return tf.estimator.EstimatorSpec(batch.mode, predictions, loss, eval_metric_ops=ops)

    progress = tf.stack([tf.cast(tf.size(logits), tf.float32), weight_sum, loss_sum])
    tf.compat.v1.add_to_collection(PROGRESS, progress)
    if batch.is_measured:
        for name, x in (terms | {"logit": logits, "probability": probability}).items():
            one_step = x[: settings.batch_size]  # all of a fused call's rows would slow it
            finite = tf.gather_nd(one_step, tf.where(tf.math.is_finite(one_step)))
            tf.compat.v1.summary.histogram(name, finite)
    with tf.control_dependencies([update or logits.op]):
        averaged = tf.group(batch.average_step())
    with tf.control_dependencies([averaged]):
        train_op = tf.compat.v1.train.get_global_step().assign_add(steps, read_value=False)
    return tf.estimator.EstimatorSpec(batch.mode, loss=loss, train_op=train_op)


def attention_of(predictions: Terms) -> Terms:
    """Return the attention weights among the predictions, by history."""
    names = [name for name in predictions if name.startswith(ATTENTION)]
    return {name.removeprefix(ATTENTION): predictions[name] for name in names}


def _bias(batch: Batch) -> Weights:
    """The bias is a table of one id, which every row holds. It starts at the prior logit."""
    settings, only_id = batch.settings, tf.constant([0])
    prior = filled(logit_of(batch.layout.click_rate) - settings.sampling_shift)
    touched = Touched(only_id, only_id, tf.reduce_sum(batch.row_weights, keepdims=True))
    return batch.table("bias", (1,), prior, touched, settings.linear_rate, lambda: tf.zeros([1]))


def _interpolate(z: tf.Tensor, x: np.ndarray, y: np.ndarray) -> tf.Tensor:
    """As `np.interp`."""
    slopes = np.concatenate([[0], np.diff(y) / np.diff(x), [0]])
    x, y, slopes = (array.astype(np.float32) for array in (x, y, slopes))
    segment = tf.searchsorted(x, z, side="right")
    anchor = tf.maximum(segment - 1, 0)
    return tf.gather(y, anchor) + tf.gather(slopes, segment) * (z - tf.gather(x, anchor))


def _outputs(served: Terms) -> dict[str, tf.estimator.export.ExportOutput]:
    export, probability = tf.estimator.export, served["probability"]
    return {
        "serving_default": export.PredictOutput(served),
        "classification": export.ClassificationOutput(
            scores=tf.stack([1 - probability, probability], axis=1),
            classes=tf.tile([["0", "1"]], [tf.size(probability), 1]),
        ),
        "regression": export.RegressionOutput(probability),
    }
