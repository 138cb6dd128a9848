"""Piecewise-linear mixture (Gai et al., "Learning Piece-wise Linear Models from Large Scale Data
for Ad Click Prediction", 2017)."""

import tensorflow as tf

from model_fn.core import head
from model_fn.core.batch import Batch
from model_fn.core.fused import Kernel


def terms(batch: Batch) -> head.Terms:
    """Return the logit [B] of p = sum_m softmax(u_m . x) sigmoid(w_m . x), over M regions.

    `w` [N] is the part of w_m that all regions share, so a rare id is not learned M times.
    `v` [N, 2 M] holds u_m, and then what w_m adds to w.
    """
    sums = batch.entries.by_row(batch.entry_embeddings(2 * batch.settings.regions, shared=False))
    gates, own = tf.split(sums, 2, axis=1)
    scores = own + batch.linear()[:, tf.newaxis]
    # ln p - ln (1 - p), in which the softmax's denominator cancels.
    click = tf.reduce_logsumexp(gates + tf.math.log_sigmoid(scores), axis=1)
    no_click = tf.reduce_logsumexp(gates + tf.math.log_sigmoid(-scores), axis=1)
    return {"mixture": click - no_click}


model_fn = head.build(terms, Kernel("mlr", terms=lambda linear, rest: [linear + rest]))
