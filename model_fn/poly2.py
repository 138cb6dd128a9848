"""Degree-2 polynomial with hashed pair weights (Chang et al., JMLR 2010)."""

import numpy as np
import tensorflow as tf

from model_fn import head, lr
from model_fn.batch import Batch, Features, Params
from model_fn.tables import Touched, Weights, filled

_PRIME = 2**31 - 1


def pairs(ids: tf.Tensor, values: tf.Tensor, buckets: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the bucket h(i, j) = h(j, i) and the value x_i x_j of each pair of slots [B, P]."""
    first, second = np.triu_indices(ids.shape[1], k=1)
    # A product of scrambled ids is symmetric, and stays inside int64.
    ids = tf.cast(ids, tf.int64) + 1
    scrambled = (ids * 48_271 % _PRIME) * (ids * 69_621 % _PRIME + 12_345) % _PRIME
    scrambled, values = tf.transpose(scrambled), tf.transpose(values)  # whole rows gather quickly
    products = tf.gather(scrambled, first) * tf.gather(scrambled, second)
    bucket = tf.cast(tf.bitwise.right_shift(products, 16) % buckets, tf.int32)
    return tf.transpose(bucket), tf.transpose(tf.gather(values, first) * tf.gather(values, second))


def model_fn(
    features: Features, labels: tf.Tensor, mode: str, params: Params
) -> tf.estimator.EstimatorSpec:
    """logit = lr + sum_{i<j} p[h(i, j)] x_i x_j, which is LR again, over the pairs."""
    batch = Batch(features, labels, mode, params)
    settings, w = batch.settings, batch.linear_weights()
    buckets, products = pairs(batch.ids, batch.values, settings.pair_buckets)
    touched = Touched.by(buckets, products, batch.row_weights)
    table = batch.table("pairs", settings.pair_buckets, (), filled(0.0))
    # Pairs are not counted, so each row that holds one pays the same L2.
    p = Weights(table, touched, settings.learning_rate, lambda: tf.constant(settings.l2))
    terms = lr.logit_terms(batch.touched.index, batch.values, w=w.rows)
    terms["interaction"] = lr.logit_terms(touched.index, products, w=p.rows)["linear"]
    return head.spec(batch, terms, [w, p])
