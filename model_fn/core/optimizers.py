"""Sparse update rules. Each sums an id's gradients over the batch, then updates its row once."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from model_fn.core.batch import Batch
from model_fn.core.tables import Table, Weights
from model_fn.kernels import lookups
from model_fn.settings import Optimizer, Settings

MIN_RATE = 1e-5  # the floor of the rate schemes of He et al. (2014)


@dataclass(frozen=True)
class Step:
    """One shard's part of an update."""

    table: Table
    place: int
    ids: tf.Tensor  # [U]
    gradient: tf.Tensor  # [U, *row_shape]
    rows_seen: tf.Tensor  # [U] the weight of the batch's rows that hold each id
    rate: float
    settings: Settings

    @property
    def weights(self) -> tf.Variable:
        return self.table.shards[self.place]

    @property
    def l1(self) -> float:
        return 0.0 if self.table.name.startswith("bias") else self.settings.l1

    def slot(self, name: str, start: float = 0.0, per_id: bool = False) -> tf.Variable:
        return self.table.slot(name, start, () if per_id else None).shards[self.place]

    def per_row(self, x: tf.Tensor) -> tf.Tensor:
        return x[:, tf.newaxis] if self.table.row_shape else x

    def update(self, slot: tf.Variable, rule: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """Apply a rule to the touched rows of a variable, and return their new values."""
        rows = rule(tf.gather(slot, self.ids))
        stored = tf.raw_ops.ResourceScatterUpdate(
            resource=slot.handle, indices=self.ids, updates=rows
        )
        with tf.control_dependencies([stored]):
            return tf.identity(rows)

    def descend(self, rates: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
        """Step, then shrink by the L1 and L2,1 penalties, which can reach exactly 0."""

        def rule(rows: tf.Tensor) -> tf.Tensor:
            rows -= rates * direction
            pressure = rates * self.per_row(self.rows_seen)
            if self.l1:
                rows = tf.sign(rows) * tf.nn.relu(tf.abs(rows) - pressure * self.l1)
            if self.table.row_shape and self.settings.l21:
                norm = tf.norm(rows, axis=1, keepdims=True)
                pull = tf.reduce_mean(pressure, axis=1, keepdims=True) * self.settings.l21
                rows *= tf.nn.relu(1 - tf.math.divide_no_nan(pull, norm))
            return rows

        return self.update(self.weights, rule)


def adagrad(step: Step) -> tf.Tensor | tf.Operation:
    squares = step.slot("accumulator", step.settings.accumulator)
    if step.settings.l1 or step.settings.l21:
        total = step.update(squares, lambda old: old + tf.square(step.gradient))
        return step.descend(step.rate * tf.math.rsqrt(total), step.gradient)
    return tf.raw_ops.ResourceSparseApplyAdagrad(
        var=step.weights.handle,
        accum=squares.handle,
        lr=step.rate,
        grad=step.gradient,
        indices=step.ids,
    )


def ftrl(step: Step) -> tf.Operation:
    """FTRL-Proximal (McMahan et al., KDD 2013)."""
    start = step.settings.accumulator
    linear = step.slot("linear")
    # FTRL rebuilds a weight from `linear`, and would forget a vector's random start.
    rows = tf.gather(step.weights, step.ids)
    kept = step.update(
        linear, lambda z: tf.where(tf.equal(z, 0), -rows * start**0.5 / step.rate, z)
    )
    with tf.control_dependencies([kept]):
        return tf.raw_ops.ResourceSparseApplyFtrl(
            var=step.weights.handle,
            accum=step.slot("accumulator", start).handle,
            linear=linear.handle,
            grad=step.gradient,
            indices=step.ids,
            lr=step.rate,
            l1=step.l1,
            l2=0.0,
            lr_power=-0.5,
        )


def adam(step: Step) -> tf.Tensor:
    """Lazy Adam: an id's moments and step count move only when a batch touches it."""
    count = step.per_row(step.update(step.slot("steps", per_id=True), lambda old: old + 1))
    mean = step.update(step.slot("mean"), lambda old: 0.9 * old + 0.1 * step.gradient)
    square = step.update(step.slot("square"), lambda old: 0.999 * old + 0.001 * step.gradient**2)
    rates = step.rate / (tf.sqrt(square / (1 - 0.999**count)) + 1e-3)
    return step.descend(rates, mean / (1 - 0.9**count))


def _scheme(rates: Callable[[Step], tf.Tensor]) -> Callable[[Step], tf.Tensor]:
    return lambda step: step.descend(tf.maximum(rates(step), MIN_RATE), step.gradient)


def _squares(step: Step) -> tf.Tensor:
    return step.update(step.slot("squares"), lambda old: old + tf.square(step.gradient))


def _rows_with_id(step: Step) -> tf.Tensor:
    seen = step.update(step.slot("rows", per_id=True), lambda old: old + step.rows_seen)
    return step.per_row(tf.maximum(seen, 1))


def _steps(step: Step) -> tf.Tensor:
    return tf.cast(tf.compat.v1.train.get_global_step() + 1, tf.float32)


RULES: dict[Optimizer, Callable[[Step], tf.Tensor | tf.Operation]] = {
    "adagrad": adagrad,
    "ftrl": ftrl,
    "adam": adam,
    "per-coordinate": _scheme(lambda step: step.rate / (1 + tf.sqrt(_squares(step)))),
    "per-weight-sqrt": _scheme(lambda step: step.rate * tf.math.rsqrt(_rows_with_id(step))),
    "per-weight": _scheme(lambda step: step.rate / _rows_with_id(step)),
    "global": _scheme(lambda step: step.rate * tf.math.rsqrt(_steps(step))),
    "constant": _scheme(lambda step: tf.constant(step.rate)),
}


def minimize(loss: tf.Tensor, batch: Batch) -> tf.Operation:
    """Update the touched rows of each table, with L2 added to their gradients.

    Dense weights see every batch, and take Adam whatever rule the tables have.
    """
    settings, tables = batch.settings, list(batch.weights.values())
    dense = [variable for variable in batch.dense.variables if variable.trainable]
    gradients = tf.gradients(loss, [weights.rows for weights in tables] + dense)
    updates = list(batch.dense.updates)
    if dense:
        pairs = zip(gradients[len(tables) :], dense, strict=True)
        updates.append(tf.compat.v1.train.AdamOptimizer(settings.dense_rate).apply_gradients(pairs))
    for weights, gradient in zip(tables, gradients[: len(tables)], strict=True):
        whole = tf.convert_to_tensor(gradient)  # sums the slices of a repeated id
        updates.append(_apply_with_l2(weights, whole, batch))
    return tf.group(updates)


def _apply_with_l2(weights: Weights, gradient: tf.Tensor, batch: Batch) -> tf.Operation:
    table, touched, settings = weights.table, weights.touched, batch.settings
    l2 = touched.weight * weights.l2()
    if settings.fused and settings.is_plain_adagrad and not batch.servers:
        squares = table.slot("accumulator", settings.accumulator).whole
        return lookups.adagrad_rows(table.whole, squares, touched.ids, gradient, l2, weights.rate)
    gradient += weights.rows * (l2[:, tf.newaxis] if table.row_shape else l2)
    return apply(weights, gradient, settings)


def apply(weights: Weights, gradient: tf.Tensor, settings: Settings) -> tf.Operation:
    """Update the touched rows by their whole gradient, on the machine that holds each shard."""
    table, touched, updates = weights.table, weights.touched, []
    for place, (ids, part, seen) in enumerate(table.split(touched.ids, gradient, touched.weight)):
        step = Step(table, place, ids, part, seen, weights.rate, settings)
        with tf.device(step.weights.device):
            updates.append(RULES[settings.optimizer](step))
    return tf.group(updates)
