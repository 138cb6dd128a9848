"""Field-aware factorization machine (Juan, Zhuang, Chin and Lin, RecSys 2016)."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from model_fn import fm
from model_fn.core import head
from model_fn.core.batch import Batch
from model_fn.core.entries import Entries
from model_fn.core.fused import Kernel
from model_fn.fm import FieldRows


def interaction(vx: tf.Tensor, entries: Entries) -> tf.Tensor:
    """Take the entries' v_i x_i, of width F K, to the interaction [B], in O(F K) an entry.

    With t[f, g] the sum of v[i, g] x_i over the entries i of field f,

        sum_{i<j} <v[i, field(j)], v[j, field(i)]> x_i x_j
            = 1/2 * (sum_{f,g} <t[f, g], t[g, f]> - sum_i |v[i, field(i)] x_i|^2)
    """
    fields = max(entries.slot_fields) + 1
    factors = vx.shape[-1] // fields
    t = entries.by_field(vx)
    if len(entries.slot_fields) == len(set(entries.slot_fields)):
        # A field's only slot has no partner inside it, so the diagonal drops out.
        return _half_mirrored_sum(t, np.kron(1 - np.eye(fields), np.ones(factors)))
    blocks = np.repeat(np.eye(fields, dtype=np.float32), factors, axis=1)  # [F, F K]
    towards_own = vx * tf.gather(blocks, entries.fields)
    self_pairs = entries.by_row(tf.reduce_sum(tf.square(towards_own), axis=-1))
    return _half_mirrored_sum(t, np.ones(t.shape[1:])) - 0.5 * self_pairs


def _half_mirrored_sum(t: tf.Tensor, mask: np.ndarray) -> tf.Tensor:
    """Return 1/2 sum_{f,g} mask[f, g] <t[f, g], t[g, f]> of t [B, F, F K], for a symmetric mask."""
    _, fields, width = t.shape
    by_pair = tf.reshape(t, [-1, fields, fields, width // fields])
    mirrored = tf.reshape(tf.transpose(by_pair, [0, 2, 1, 3]), [-1, fields, width])
    # The gradient is the mirrored tensor itself. Holding it constant spares a second transpose,
    # and gives twice the sum: the other half is taken off as a constant.
    whole = tf.reduce_sum(t * tf.stop_gradient(mirrored * mask.astype(np.float32)), axis=[1, 2])
    return whole - 0.5 * tf.stop_gradient(whole)


def terms(batch: Batch) -> head.Terms:
    """`v` [N, F K] holds each id's K factors towards each of the F fields.

    A history has vectors of its own: towards any field, it means something else than its column.
    """
    vx = batch.entry_embeddings(batch.layout.field_count * batch.settings.factor_dim, shared=False)
    return {"linear": batch.linear(), "interaction": interaction(vx, batch.entries)}


model_fn = head.build(terms, Kernel("ffm"))


def pair_term(
    table: Callable[[str], np.ndarray], first: FieldRows, second: FieldRows
) -> np.ndarray:
    """As `fm.pair_term`, with each field's vectors towards the other."""
    towards = np.split(table("v"), first.field_count, axis=1)
    return fm.vector_pairs(towards[second.field], towards[first.field], first, second)
