"""One call of a `model_fn`: its tensors and settings, and the tables that models have in common."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from feature_builder.schema import Layout
from model_fn.averaging import running_table
from model_fn.settings import Settings
from model_fn.tables import (
    Initializer,
    Table,
    Touched,
    Weights,
    filled,
    from_python,
    random_start,
    variable,
)

Features = dict[str, tf.Tensor]
# `layout` and `settings`; on a cluster also `servers`, the number of parameter servers.
Params = dict[str, Any]


class Batch:
    """B rows of S slots, which hold ids below N."""

    def __init__(
        self, features: Features, labels: tf.Tensor | None, mode: str, params: Params
    ) -> None:
        self.layout: Layout = params["layout"]
        self.settings: Settings = params.get("settings", Settings())
        self.servers: int = params.get("servers", 0)
        self.mode, self.features = mode, features
        self.is_training = mode == tf.estimator.ModeKeys.TRAIN
        shape = [None, len(self.layout.slot_fields)]
        self.ids = tf.ensure_shape(tf.cast(features["ids"], tf.int32), shape)
        self.values = tf.ensure_shape(features["values"], shape)
        self.labels: tf.Tensor = (
            None if labels is None else tf.cast(tf.reshape(labels, [-1]), tf.float32)
        )
        self.row_weights = (
            features["weights"] if "weights" in features else tf.ones(tf.shape(self.ids)[:1])
        )

    @property
    def fused(self) -> bool:
        """Whether the C++ ops take this batch."""
        settings = self.settings
        trainable = settings.optimizer == "adagrad" and not settings.l1 and not settings.l21
        return settings.fused and (trainable or not self.is_training)

    @functools.cached_property
    def touched(self) -> Touched:
        return Touched.by(self.ids, self.values, self.row_weights)

    @functools.cached_property
    def penalties(self) -> tf.Variable:
        """[N, 2]: each id's L2 on its weight and on its vectors, for each row that holds it."""

        def compute() -> np.ndarray:
            settings, counts = self.settings, np.maximum(self.layout.counts, 1)
            on_vectors = settings.l2 * (counts / 100) ** settings.l2_power
            penalties = np.stack([settings.linear_l2 / counts, on_vectors / counts], axis=1)
            leaves = self.layout.leaf_ids
            penalties[leaves.start : leaves.stop] *= settings.leaf_l2_ratio
            return penalties

        local = [tf.compat.v1.GraphKeys.LOCAL_VARIABLES]
        with tf.device(self.values.device or None), tf.compat.v1.colocate_with(self.values):
            shape = (self.layout.size, 2)
            return variable(
                "penalties", lambda: from_python(compute), shape, collections=local, trainable=False
            )

    def table(self, name: str, size: int, row_shape: tuple[int, ...], start: Initializer) -> Table:
        make = running_table if self.settings.averaged and self.is_training else Table
        return make(name, size, row_shape, start, self.servers)

    def linear_weights(self) -> Weights:
        """Return `w` [N]."""
        table = self.table("w", self.layout.size, (), filled(0.0))
        return Weights(table, self.touched, self.settings.linear_rate, lambda: self._l2(0))

    def vectors(self, name: str, width: int) -> Weights:
        """Return a table [N, width] with a random start."""
        start = random_start(name, self.settings.init_scale, self.settings.seed, self.layout.counts)
        table = self.table(name, self.layout.size, (width,), start)
        return Weights(table, self.touched, self.settings.learning_rate, lambda: self._l2(1))

    def _l2(self, column: int) -> tf.Tensor:
        return tf.gather(self.penalties, self.touched.ids)[:, column]
