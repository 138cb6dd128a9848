"""Piecewise-linear mixture (Gai et al., "Learning Piece-wise Linear Models from Large Scale Data
for Ad Click Prediction", 2017)."""

import tensorflow as tf

from model_fn import head
from model_fn.batch import Batch, Features, Params


def logit_terms(ids: tf.Tensor, values: tf.Tensor, *, w: tf.Tensor, v: tf.Tensor) -> head.Terms:
    """Return the logit [B] of p = sum_m softmax(u_m . x) sigmoid(w_m . x), over M regions.

    Args:
        w: [N], the part of w_m that all regions share, so a rare id is not learned M times.
        v: [N, 2 M]: u_m, then what w_m adds to w.
    """
    sums = tf.reduce_sum(tf.gather(v, ids) * values[:, :, tf.newaxis], axis=1)
    gates, own = tf.split(sums, 2, axis=1)
    scores = own + tf.reduce_sum(tf.gather(w, ids) * values, axis=1, keepdims=True)
    # ln p - ln (1 - p), in which the softmax's denominator cancels.
    click = tf.reduce_logsumexp(gates + tf.math.log_sigmoid(scores), axis=1)
    no_click = tf.reduce_logsumexp(gates + tf.math.log_sigmoid(-scores), axis=1)
    return {"mixture": click - no_click}


def model_fn(
    features: Features, labels: tf.Tensor, mode: str, params: Params
) -> tf.estimator.EstimatorSpec:
    batch = Batch(features, labels, mode, params)
    w, v = batch.linear_weights(), batch.vectors("v", 2 * batch.settings.regions)
    terms = logit_terms(batch.touched.index, batch.values, w=w.rows, v=v.rows)
    return head.spec(batch, terms, [w, v])
