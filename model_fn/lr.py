"""Logistic regression."""

import tensorflow as tf

from model_fn import head
from model_fn.batch import Batch, Features, Params


def logit_terms(ids: tf.Tensor, values: tf.Tensor, *, w: tf.Tensor) -> head.Terms:
    """Return the named parts of the logit, each [B]; the head sums them and adds the bias.

        linear = sum_i w_i x_i

    Args:
        ids: [B, S] integers in [0, N).
        values: [B, S] floats, the x_i. An empty slot holds 0 and adds nothing.
        w: [N] linear weights.
    """
    return {"linear": tf.reduce_sum(tf.gather(w, ids) * values, axis=1)}


def model_fn(
    features: Features, labels: tf.Tensor, mode: str, params: Params
) -> tf.estimator.EstimatorSpec:
    batch = Batch(features, labels, mode, params)
    w = batch.linear_weights()
    if batch.fused:
        return head.fused_spec(batch, "lr", w)
    return head.spec(batch, logit_terms(batch.touched.index, batch.values, w=w.rows), [w])
