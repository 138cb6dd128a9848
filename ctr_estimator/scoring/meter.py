"""The metrics of scored rows, by the same ops as a `model_fn`'s `eval_metric_ops`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from ctr_estimator.scoring.groups import ScoredGroups
from feature_builder.batch import EncodedBatch
from feature_builder.ops.tensorflow import session_config
from model_fn.core.metrics import entropy, metric_ops

v1 = tf.compat.v1


class Meter:
    """Takes rows that have `logit`, `labels` and `weights`. With `groups`, it ranks them too."""

    def __init__(self, click_rate: float, threads: int) -> None:
        self._entropy, self._threads = entropy(click_rate), threads
        with tf.Graph().as_default(), tf.device("/cpu:0"):
            names = ("labels", "logit", "weights")
            self._inputs = {name: v1.placeholder(tf.float32, [None]) for name in names}
            labels, logits, weights = self._inputs.values()
            ops = metric_ops(labels, logits, weights, click_rate)
            self._values = {name: value for name, (value, _) in ops.items()}
            self._add = tf.group([update for _, update in ops.values()])
            self._reset = v1.local_variables_initializer()
            self._session = v1.Session(config=session_config())

    def over(self, batches: Iterable[EncodedBatch]) -> dict[str, Any]:
        with self.measuring() as values:
            for rows in batches:
                self.add(rows)
        return values

    @contextmanager
    def measuring(self) -> Iterator[dict[str, Any]]:
        """`add` rows within the block. What it yields is filled in at its end."""
        values, self._is_grouped = dict[str, Any](), False
        self._session.run(self._reset)
        with ScoredGroups(self._threads) as self._groups:
            yield values
            values |= self._session.run(self._values)
            values |= self._groups.rank(self._entropy) if self._is_grouped else {}

    def add(self, rows: EncodedBatch) -> None:
        self._session.run(self._add, {tensor: rows[name] for name, tensor in self._inputs.items()})
        if "groups" in rows:
            self._is_grouped = True
            self._groups.add(rows["groups"], rows["logit"], rows["labels"], rows["weights"])
