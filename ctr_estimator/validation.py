"""Score the validation rows inside the training session, with no checkpoint and no new graph."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from ctr_estimator.engine import Engine
from input_fn.dataset import input_fn
from input_fn.records import Records
from model_fn import model_fn_of
from model_fn.metrics import entropy

_FOREVER = 1 << 40


class Validation:
    """Adds the model's EVAL graph to the current one. The two share their variables."""

    def __init__(self, engine: Engine, records: Records, servers: int = 0) -> None:
        self._batches = math.ceil(records.rows / engine.rows_at_once)
        self._entropy = entropy(engine.layout.click_rate)
        with tf.name_scope("validation"), tf.device(None):
            dataset = input_fn(
                records, batch_size=engine.rows_at_once, epochs=_FOREVER, shuffle=False
            )
            iterator = tf.compat.v1.data.make_initializable_iterator(dataset)
            tf.compat.v1.add_to_collection(
                tf.compat.v1.GraphKeys.TABLE_INITIALIZERS, iterator.initializer
            )
            features, labels = iterator.get_next()
            params = {"layout": engine.layout, "settings": engine.settings, "servers": servers}
            spec = model_fn_of(engine.model)(features, labels, tf.estimator.ModeKeys.EVAL, params)
            weight = tf.reduce_sum(features["weights"])
            self._sums = tf.stack([spec.loss * weight, weight])
        self._values = {name: value for name, (value, _) in spec.eval_metric_ops.items()}
        self._update = tf.group([update for _, update in spec.eval_metric_ops.values()])
        accumulators = tf.compat.v1.get_collection(tf.compat.v1.GraphKeys.METRIC_VARIABLES)
        self._reset = tf.compat.v1.variables_initializer(accumulators)

    def metrics(self, session: tf.compat.v1.Session) -> dict[str, Any]:
        session.run(self._reset)
        for _ in range(self._batches):
            session.run(self._update)
        return session.run(self._values)

    def ne(self, session: tf.compat.v1.Session) -> float:
        """Quicker than `metrics`, which clears and scans a large histogram."""
        loss, weight = np.sum([session.run(self._sums) for _ in range(self._batches)], 0, float)
        return loss / weight / self._entropy
