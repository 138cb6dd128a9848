"""Second-order factorization machine (Rendle, "Factorization Machines", ICDM 2010)."""

import tensorflow as tf

from model_fn import head, lr
from model_fn.batch import Batch, Features, Params


def interaction(vx: tf.Tensor) -> tf.Tensor:
    """Take each slot's v_i x_i [B, S, K] to sum_{i<j} <v_i, v_j> x_i x_j [B], in O(S K) a row.

    interaction = 1/2 * sum_f((sum_i v_if x_i)^2 - sum_i (v_if x_i)^2)
    """
    all_pairs = tf.reduce_sum(tf.square(tf.reduce_sum(vx, axis=1)), axis=1)
    self_pairs = tf.reduce_sum(tf.square(vx), axis=[1, 2])
    return 0.5 * (all_pairs - self_pairs)


def logit_terms(ids: tf.Tensor, values: tf.Tensor, *, w: tf.Tensor, v: tf.Tensor) -> head.Terms:
    """As `lr.logit_terms`, with the interaction of the factors v [N, K]."""
    vx = tf.gather(v, ids) * values[:, :, tf.newaxis]
    return lr.logit_terms(ids, values, w=w) | {"interaction": interaction(vx)}


def model_fn(
    features: Features, labels: tf.Tensor, mode: str, params: Params
) -> tf.estimator.EstimatorSpec:
    batch = Batch(features, labels, mode, params)
    w, v = batch.linear_weights(), batch.vectors("v", batch.settings.factor_dim)
    if batch.fused:
        return head.fused_spec(batch, "fm", w, v)
    terms = logit_terms(batch.touched.index, batch.values, w=w.rows, v=v.rows)
    return head.spec(batch, terms, [w, v])
