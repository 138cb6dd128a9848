"""Second-order factorization machine (Rendle, "Factorization Machines", ICDM 2010)."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from model_fn.core import head
from model_fn.core.batch import Batch
from model_fn.core.entries import Entries, Padded
from model_fn.core.fused import Kernel


class FieldRows(NamedTuple):
    """One field's slots in B rows."""

    field: int
    field_count: int
    ids: np.ndarray
    values: np.ndarray
    is_vector: bool = False


def interaction(vx: tf.Tensor, entries: Entries | None = None) -> tf.Tensor:
    """Take each slot's v_i x_i [B, S, K] to sum_{i<j} <v_i, v_j> x_i x_j [B], in O(S K) a row.

    interaction = 1/2 * sum_f((sum_i v_if x_i)^2 - sum_i (v_if x_i)^2)

    Ragged embeddings come with their `entries`.
    """
    entries = entries or Padded(range(vx.shape[1] or 0))
    all_pairs = tf.reduce_sum(tf.square(entries.by_row(vx)), axis=1)
    self_pairs = tf.reduce_sum(entries.by_row(tf.square(vx)), axis=1)
    return 0.5 * (all_pairs - self_pairs)


def terms(batch: Batch) -> head.Terms:
    """A history is pooled: its entries pair with the other fields, and not with one another."""
    vx = batch.entry_embeddings(batch.settings.factor_dim)
    pairs = interaction(vx, batch.entries)
    for name in (name for group in batch.layout.histories for name in group):
        history, (own,) = batch.entries.within([batch.layout.field_names.index(name)], vx)
        pairs -= interaction(own, history)
    return {"linear": batch.linear(), "interaction": pairs}


model_fn = head.build(terms, Kernel("fm"))


def pair_term(
    table: Callable[[str], np.ndarray], first: FieldRows, second: FieldRows
) -> np.ndarray:
    """Return [B]: the part of the interaction that has one feature in each of two fields."""
    return vector_pairs(table("v"), table("v"), first, second)


def vector_pairs(v: np.ndarray, u: np.ndarray, first: FieldRows, second: FieldRows) -> np.ndarray:
    """Return the sum of <v_i, u_j> x_i x_j [B], with i in the first field and j in the second."""
    left = v[first.ids] * first.values[:, :, np.newaxis]
    right = u[second.ids] * second.values[:, :, np.newaxis]
    term = np.sum(left.sum(axis=1) * right.sum(axis=1), axis=1)
    return term if first.field != second.field else (term - np.sum(left**2, axis=(1, 2))) / 2
