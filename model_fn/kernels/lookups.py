"""C++ ops that look up and update one table, for a model whose other layers are stock ops.

The rows are given as to `kernels.terms`. U is the number of their distinct ids.
"""

from collections.abc import Sequence

import tensorflow as tf

from model_fn.kernels.library import given, ops


def distinct(
    ids: tf.Tensor,
    values: tf.Tensor,
    weights: tf.Tensor,
    *,
    limit: int,
    slot_fields: Sequence[int],
    slots: tf.Tensor | None = None,
    lengths: tf.Tensor | None = None,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the fields of a `Touched`, for ids below `limit`. The distinct ids rise."""
    found, index, mass = ops().ctr_distinct(
        ids=ids,
        values=values,
        ragged=given(slots, lengths),
        weights=weights,
        limit=limit,
        slot_fields=[int(field) for field in slot_fields],
    )
    return found, index, mass


def pool(
    table: tf.Tensor | tf.Variable,
    ids: tf.Tensor,
    values: tf.Tensor,
    *,
    slot_fields: Sequence[int],
    slots: tf.Tensor | None = None,
    lengths: tf.Tensor | None = None,
) -> tf.Tensor:
    """Return each field's sum of table[i] x_i [B, F, K], where K is 1 for a table [N].

    It has a gradient by the table, if that is a plain tensor.
    """
    (handle,) = given(table)
    sums = ops().ctr_pool(
        ids=ids,
        values=values,
        ragged=given(slots, lengths),
        tables=handle,
        slot_fields=[int(field) for field in slot_fields],
    )
    sums.set_shape([None, slot_fields[-1] + 1, table.shape[1:].num_elements()])
    return sums


@tf.RegisterGradient("CtrPool")
def _pool_gradient(op: tf.Operation, by_sums: tf.Tensor) -> list[tf.Tensor | None]:
    ids, values, *ragged, table = op.inputs
    by_table = ops().ctr_pool_gradient(
        ids=ids,
        values=values,
        ragged=ragged,
        by_sums=by_sums,
        tables=table,
        slot_fields=op.get_attr("slot_fields"),
    )
    return [None] * (len(op.inputs) - 1) + [by_table]


def adagrad_rows(
    table: tf.Variable,
    accumulator: tf.Variable,
    ids: tf.Tensor,
    gradients: tf.Tensor,
    l2: tf.Tensor,
    rate: float,
) -> tf.Operation:
    """Take an AdaGrad step on the rows of U distinct ids, by `gradients` + l2 [U] * row."""
    return ops().ctr_adagrad_rows(
        ids=ids,
        gradients=gradients,
        l2=l2,
        rate=rate,
        tables=table.handle,
        accumulator=accumulator.handle,
    )
