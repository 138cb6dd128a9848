"""Hands a batch and its tables to the C++ ops that compute a whole model."""

from typing import Any, NamedTuple

import tensorflow as tf

from model_fn import kernels
from model_fn.core import optimizers
from model_fn.core.batch import Batch


class Trained(NamedTuple):
    """Each row's terms and logit before its step, and the op that takes the steps."""

    terms: list[tf.Tensor]
    logits: tf.Tensor
    update: tf.Operation
    steps: tf.Tensor | int


def terms(kernel: str, batch: Batch) -> list[tf.Tensor]:
    """Return the linear and interaction terms."""
    return list(kernels.terms(kernel, **_arguments(batch, pulled=bool(batch.servers))))


def train(kernel: str, batch: Batch) -> Trained:
    if batch.settings.is_plain_adagrad and not batch.servers:
        return _train_in_place(kernel, batch)
    return _train_pulled_rows(kernel, batch)


def _train_in_place(kernel: str, batch: Batch) -> Trained:
    """Take a step on every `batch_size` rows, inside the op."""
    settings = batch.settings
    squares = {
        name: weights.table.slot("accumulator", settings.accumulator).whole
        for name, weights in batch.weights.items()
    }
    *fused_terms, logits = kernels.adagrad_steps(
        kernel,
        labels=batch.labels,
        weights=batch.row_weights,
        bias=batch.weights["bias"].table.whole,
        accumulators=(squares["bias"], squares["w"], squares.get("v")),
        penalties=batch.penalties,
        batch_size=settings.batch_size,
        linear_rate=settings.linear_rate,
        factor_rate=settings.learning_rate,
        **_arguments(batch, pulled=False),
    )
    steps = -(-tf.size(logits, tf.int64) // settings.batch_size)
    return Trained(fused_terms, logits, logits.op, steps)


def _train_pulled_rows(kernel: str, batch: Batch) -> Trained:
    """Take one step: the op gives the gradients of the touched rows, and stock ops apply them."""
    *fused_terms, logits, gradients = kernels.gradients(
        kernel,
        labels=batch.labels,
        weights=batch.row_weights,
        bias=batch.weights["bias"].rows,
        penalties=tf.gather(batch.penalties, batch.touched.ids),
        **_arguments(batch, pulled=True),
    )
    updates = [
        optimizers.apply(batch.weights[name], gradient, batch.settings)
        for name, gradient in zip(("bias", "w", "v"), gradients, strict=False)
    ]
    return Trained(fused_terms, logits, tf.group(updates), steps=1)


def _arguments(batch: Batch, pulled: bool) -> dict[str, Any]:
    """With `pulled`, the op sees only the touched rows of each table, and ids that index those."""
    if "v" in batch.weights and batch.weights["v"].touched is not batch.touched:
        raise ValueError("the C++ ops cannot share a history's embeddings. Set fused=False.")
    rows = batch.kernel_rows()
    if pulled:
        rows["ids"] = tf.reshape(batch.touched.index, tf.shape(rows["ids"]))
    tables = {
        name: weights.rows if pulled else weights.table.whole
        for name, weights in batch.weights.items()
    }
    return rows | {
        "w": tables["w"],
        "v": tables.get("v"),
        "slot_fields": batch.layout.slot_fields,
        "threads": batch.settings.threads,
    }
