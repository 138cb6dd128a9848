"""Serve an average of the weights that the epochs ended on, which is less noisy than the last.

With `Settings.averaged`, training moves tables named `<name>/running`, and every other mode reads
`<name>`. The caller runs `Averaging.end_epoch` after each epoch.
"""

import tensorflow as tf

from model_fn.tables import Initializer, Table, filled

RUNNING = "/running"

_PAIRS = "ctr_averaged"  # a collection of served and running variables, in turn


def running_table(
    name: str, size: int, row_shape: tuple[int, ...], start: Initializer, servers: int
) -> Table:
    served = Table(name, size, row_shape, filled(0.0), servers)
    running = Table(name + RUNNING, size, row_shape, start, servers)
    for pair in zip(served.shards, running.shards, strict=True):
        tf.compat.v1.get_collection_ref(_PAIRS).extend(pair)
    return running


class Averaging:
    """Adds its op to the current training graph. It does nothing if no table is averaged."""

    def __init__(self) -> None:
        self._share = tf.compat.v1.placeholder(tf.float32, [])
        variables, self._updates = tf.compat.v1.get_collection(_PAIRS), []
        for served, running in zip(variables[::2], variables[1::2], strict=True):
            with tf.device(served.device):
                self._updates.append(
                    served.assign_add(self._share * (running - served), read_value=False)
                )

    def end_epoch(self, session: tf.compat.v1.Session, epoch: int) -> None:
        """Epoch n, from 1, weighs n (n + 1) in the average, so the early ones soon fade."""
        session.run(self._updates, {self._share: 3 / (epoch + 2)})
