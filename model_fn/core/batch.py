"""One call of a `model_fn`: its tensors and settings, and the weights that it has asked for."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from feature_builder.layout import Layout
from model_fn.core import averaging, tables
from model_fn.core.dense import DenseWeights
from model_fn.core.entries import Entries, Padded, Ragged
from model_fn.core.tables import Initializer, Table, Touched, Weights, filled
from model_fn.kernels import lookups
from model_fn.settings import Settings

Features = dict[str, tf.Tensor]
# `layout` and `settings`. `train` adds `servers`, the number of parameter servers,
# `averages_epochs`, and `is_measured`, which is off where a trial needs no metrics or histograms.
# A blend gives each member a `scope`, with which the names of its variables start.
Params = dict[str, Any]


class Batch:
    """B rows of S slots, which hold ids below N.

    The `entry_` tensors are [B, S, ...] or, if the rows came ragged, [E, ...]. `entries` sums them.
    """

    def __init__(
        self, features: Features, labels: tf.Tensor | None, mode: str, params: Params
    ) -> None:
        self.layout: Layout = params["layout"]
        self.settings: Settings = params.get("settings", Settings())
        self.mode, self.features, self._params = mode, features, params
        self.is_training = mode == tf.estimator.ModeKeys.TRAIN
        ids, values = tf.cast(features["ids"], tf.int32), features["values"]
        slot_fields = self.layout.slot_fields
        self.entries: Entries
        shape: list[int | None]
        if "lengths" in features:
            self.entries = Ragged.of(slot_fields, features["slots"], features["lengths"])
            shape, rows = [None], tf.shape(features["lengths"])
        else:
            self.entries = Padded(slot_fields)
            shape, rows = [None, len(slot_fields)], tf.shape(ids)[:1]
            if values.shape.rank == 1:
                values = tf.broadcast_to(values, tf.shape(ids))
        self.entry_ids, self.entry_values = (tf.ensure_shape(x, shape) for x in (ids, values))
        self.labels: tf.Tensor = None
        if labels is not None:
            self.labels = tf.cast(tf.reshape(labels, [-1]), tf.float32)
        self._unit_weights = tf.ones(rows)
        self.row_weights = features.get("weights", self._unit_weights)

        self._averaged = self.settings.averaged and self.is_training
        self.servers: int = params.get("servers", 0)
        self.is_measured: bool = params.get("is_measured", True)
        self.scope: str = params.get("scope", "")
        self.weights: dict[str, Weights] = {}
        self.attention: dict[str, tf.Tensor] = {}  # by history, on its entries, for `explain`
        self.dense = DenseWeights(self._averaged, self.servers, self.scope)
        self._averages: list[tuple[Table, Weights]] = []  # served and running

    @functools.cached_property
    def ids(self) -> tf.Tensor:
        """[B, S], with every list padded to the longest in training."""
        return self.entries.padded(self.entry_ids, np.array(self.layout.padding_ids, np.int32))

    @functools.cached_property
    def values(self) -> tf.Tensor:
        """[B, S], of which padding is 0."""
        return self.entries.padded(self.entry_values)

    def kernel_rows(self, **changes: Any) -> dict[str, Any]:
        """Return the rows as they came, as arguments of the C++ ops."""
        given = [name for name in ("values", "slots", "lengths") if name in self.features]
        rows = {"ids": self.entry_ids, "slot_fields": self.layout.slot_fields}
        return rows | {name: self.features[name] for name in given} | changes

    def holds(self, slot: int, wanted: int) -> tf.Tensor:
        """Return [B]: 1 for the rows that have an id in the only slot of its field, or else 0."""
        if isinstance(self.entries, Padded):
            return tf.cast(tf.equal(self.ids[:, slot], wanted), tf.float32)
        return self.entries.by_row(tf.cast(tf.equal(self.entry_ids, wanted), tf.float32))

    def linear(self) -> tf.Tensor:
        """Return sum_i w_i x_i [B]."""
        w = self.linear_weights()
        if self.settings.fused:
            one_field = [0] * len(self.layout.slot_fields)
            rows = self.kernel_rows(ids=w.touched.index, slot_fields=one_field)
            return tf.reshape(lookups.pool(w.rows, **rows), [-1])
        return self.entries.by_row(tf.gather(w.rows, self.touched.index) * self.entry_values)

    def embeddings(self, width: int, name: str = "v", shared: bool = True) -> tf.Tensor:
        """Return each slot's v_i x_i [B, S, width], which is 0 for padding.

        Unless `shared` is off, a history's entries have the vectors of its column's values.
        """
        return self.entries.padded(self.entry_embeddings(width, name, shared))

    def entry_embeddings(self, width: int, name: str = "v", shared: bool = True) -> tf.Tensor:
        """As `embeddings`, but ragged if the rows are."""
        v = self.vectors(name, width, shared)
        return self._scaled_rows(v, v.touched.index, self.entry_values)

    def embeddings_within(self, field: int, width: int) -> tuple[Entries, tf.Tensor]:
        """Return the arrangement of one field's entries, and their `entry_embeddings`."""
        v = self.vectors("v", width)
        entries, (index, values) = self.entries.within([field], v.touched.index, self.entry_values)
        return entries, self._scaled_rows(v, index, values)

    def field_embeddings(self, width: int) -> tf.Tensor:
        """Return [B, F, width]: the sum of each field's `embeddings`."""
        if self.settings.fused:
            v = self.vectors("v", width)
            return lookups.pool(v.rows, **self.kernel_rows(ids=v.touched.index))
        return self.entries.by_field(self.entry_embeddings(width))

    def linear_weights(self) -> Weights:
        """Return `w` [N]."""
        rate, l2 = self.settings.linear_rate, self._l2(0, self.touched)
        return self.table("w", (self.layout.size,), filled(0.0), self.touched, rate, l2)

    def vectors(self, name: str, width: int, shared: bool = True) -> Weights:
        """Return a table [N, width] with a random start."""
        settings, shape = self.settings, (self.layout.size, width)
        counts, touched, l2 = self.layout.counts, self.touched, self._l2(1, self.touched)
        if shared and self.layout.shared_runs:
            counts, touched = self.layout.shared_counts, self._shared_touched
            l2 = self._l2(1, touched, shared=True)
        start = tables.random_start(name, settings.init_scale, settings.seed, counts)
        return self.table(name, shape, start, touched, settings.learning_rate, l2)

    def table(
        self,
        name: str,
        shape: tuple[int, ...],
        start: Initializer,
        touched: Touched,
        rate: float,
        l2: Callable[[], tf.Tensor],
    ) -> Weights:
        """Return a table that the head will train. Asked for twice, it is the same one."""
        if name not in self.weights:
            moved = name + averaging.RUNNING if self._averaged else name
            table = Table(self.scope + moved, shape[0], shape[1:], start, self.servers)
            self.weights[name] = Weights(table, touched, rate, l2)
            if self._averaged:
                served = Table(self.scope + name, shape[0], shape[1:], filled(0.0), self.servers)
                self._averages.append((served, self.weights[name]))
        return self.weights[name]

    def average_step(self) -> list[tf.Operation]:
        """Return the ops that take this step into the average, unless the epochs do that."""
        if self._params.get("averages_epochs"):
            return []
        fraction = averaging.fraction_of(
            tf.cast(tf.compat.v1.train.get_global_step() + 1, tf.float32)
        )
        ops = [
            averaging.take_in(served, running, fraction) for served, running in self.dense.averages
        ]
        for served, running in self._averages:
            ops.append(averaging.take_in_rows(served, running.table, running.touched.ids))
        return ops

    @functools.cached_property
    def touched(self) -> Touched:
        return self._touched_as(self.entry_ids)

    def touched_by(self, ids: tf.Tensor, values: tf.Tensor, entries: Entries) -> Touched:
        if self._reads_whole_tables:
            return Touched(None, ids, None)
        return Touched.by(ids, values, entries.each_entry(self.row_weights))

    @functools.cached_property
    def penalties(self) -> tf.Variable:
        """[N, 2]: each id's L2 on its weight and on its vectors, for each row that holds it."""
        return self._penalties("penalties", self.layout.counts)

    @property
    def _reads_whole_tables(self) -> bool:
        """Finding the distinct ids pays only with gradients, or to spare the network."""
        return self.mode == tf.estimator.ModeKeys.PREDICT and not self.servers

    @functools.cached_property
    def _shared_touched(self) -> Touched:
        """Runs of ids are moved, so that the graph needs no array of N."""
        first, shared, length = np.array(self.layout.shared_runs, np.int32).T
        bounds = np.stack([first, first + length], axis=1).ravel()
        moves = np.append(0, np.stack([shared - first, 0 * first], axis=1)).astype(np.int32)
        run = tf.searchsorted(bounds, tf.reshape(self.entry_ids, [-1]), side="right")
        ids = self.entry_ids + tf.reshape(tf.gather(moves, run), tf.shape(self.entry_ids))
        return self._touched_as(ids)

    def _touched_as(self, ids: tf.Tensor) -> Touched:
        """Take an id for each of the batch's own entries."""
        if self.settings.fused and not self._reads_whole_tables:
            # Scoring must work on rows that come with no weights.
            weights = self.row_weights if self.is_training else self._unit_weights
            rows = self.kernel_rows(ids=ids, weights=weights)
            return Touched(*lookups.distinct(**rows, limit=self.layout.size))
        return self.touched_by(ids, self.entry_values, self.entries)

    def _scaled_rows(self, v: Weights, index: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        if not self.settings.fused:
            return tf.gather(v.rows, index) * tf.expand_dims(values, values.shape.rank)
        as_rows = (tf.reshape(x, [-1, 1]) for x in (index, values))  # of one entry each
        vx = lookups.pool(v.rows, *as_rows, slot_fields=[0])
        return tf.reshape(vx, [-1, *values.shape[1:], *v.table.row_shape])

    def _penalties(self, name: str, rows: np.ndarray) -> tf.Variable:
        def compute() -> np.ndarray:
            settings, counts = self.settings, np.maximum(rows, 1)
            on_vectors = settings.l2 * (counts / 100) ** settings.l2_power
            penalties = np.stack([settings.linear_l2 / counts, on_vectors / counts], axis=1)
            leaves = self.layout.leaf_ids
            penalties[leaves.start : leaves.stop] *= settings.leaf_l2_ratio
            return penalties

        shape, local = (self.layout.size, 2), tf.compat.v1.GraphKeys.LOCAL_VARIABLES
        start, beside = functools.partial(tables.from_python, compute), self.entry_values
        with tf.device(beside.device or None), tf.compat.v1.colocate_with(beside):
            return tables.variable(name, start, shape, trainable=False, collection=local)

    def _l2(self, column: int, touched: Touched, shared: bool = False) -> Callable[[], tf.Tensor]:
        def l2() -> tf.Tensor:
            own = (
                self._penalties("shared_penalties", self.layout.shared_counts)
                if shared
                else self.penalties
            )
            return tf.gather(own, touched.ids)[:, column]

        return l2
