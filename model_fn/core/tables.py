"""Tables of weights, a row an id, of which a batch reads and updates only the rows it touches."""

import functools
import math
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

Initializer = Callable[[range, tuple[int, ...]], tf.Tensor]  # (ids, a row's shape) -> their start

OWN_VARIABLES = "ctr_own"  # the collection that tells our variables from a model's dense weights

PIECE_WEIGHTS = 1 << 20  # work on a whole table copies so many at a time, which stay in the cache

_MIN_SHARD_WEIGHTS = 1 << 14


def pieces(ids: np.ndarray, row_shape: tuple[int, ...]) -> list[np.ndarray]:
    count = max(PIECE_WEIGHTS // math.prod(row_shape), 1)
    return [ids[start : start + count] for start in range(0, len(ids), count)]


def filled(value: float) -> Initializer:
    return lambda ids, row_shape: tf.fill([len(ids), *row_shape], value)


def random_start(name: str, scale: float, seed: int, counts: np.ndarray) -> Initializer:
    """Ids that no training row has start at 0 and stay there, so they never reach a score."""

    def start(ids: range, row_shape: tuple[int, ...]) -> tf.Tensor:
        key = [seed, zlib.crc32(name.encode()) + ids.start]
        bound = scale * math.sqrt(3)
        noise = tf.random.stateless_uniform(
            [len(ids), *row_shape], tf.constant(key, tf.int64), -bound, bound
        )
        # Not `from_python`: an initializer runs where its variable lives, maybe on another machine.
        # As bits, since every event file and export holds the graph.
        packed = np.packbits(counts[ids.start : ids.stop] > 0, bitorder="little")
        bits = tf.bitwise.right_shift(packed[:, np.newaxis], np.arange(8, dtype=np.uint8))
        is_seen = tf.reshape(tf.bitwise.bitwise_and(bits, 1), [-1] + [1] * len(row_shape))
        return noise * tf.cast(is_seen[: len(ids)], tf.float32)  # in place

    return start


def from_python(array: Callable[[], np.ndarray]) -> tf.Tensor:
    """Return an array as float32, keeping it out of the graph, which every event file holds."""
    return tf.numpy_function(lambda: array().astype(np.float32), [], tf.float32)


def variable(
    name: str,
    start: Callable[[], tf.Tensor],
    shape: tuple[int, ...],
    trainable: bool,
    collection: str = tf.compat.v1.GraphKeys.GLOBAL_VARIABLES,
) -> tf.Variable:
    """Make a variable, or find it if an evaluation shares the training graph."""
    root = tf.compat.v1.VariableScope(tf.compat.v1.AUTO_REUSE)
    with tf.compat.v1.variable_scope(root, auxiliary_name_scope=False):
        return tf.compat.v1.get_variable(
            name,
            shape,
            initializer=lambda *_, **__: tf.reshape(start(), shape),
            trainable=trainable,
            collections=[collection, OWN_VARIABLES],
            use_resource=True,
        )


def on_server(place: int, servers: int) -> AbstractContextManager[None]:
    return tf.device(f"/job:ps/task:{place % servers}" if servers else "")


class Table:
    """A variable [size, *row_shape], cut into runs of ids across the parameter servers."""

    def __init__(
        self,
        name: str,
        size: int,
        row_shape: tuple[int, ...],
        start: Initializer,
        servers: int,
        slot_of: "Table | None" = None,
    ) -> None:
        self.name, self.size, self.row_shape, self._servers = name, size, row_shape, servers
        count = max(1, min(servers, size, size * math.prod(row_shape) // _MIN_SHARD_WEIGHTS))
        if slot_of:
            count = len(slot_of.runs)
        self.runs: list[range] = [
            range(size * place // count, size * (place + 1) // count) for place in range(count)
        ]
        self.shards = [self._shard(place, start, trainable=not slot_of) for place in range(count)]

    @property
    def whole(self) -> tf.Variable:
        (only,) = self.shards
        return only

    def slot(self, name: str, value: float, row_shape: tuple[int, ...] | None = None) -> "Table":
        """Return an optimizer's state for this table, cut and placed in the same way."""
        shape = self.row_shape if row_shape is None else row_shape
        return Table(f"{self.name}/{name}", self.size, shape, filled(value), self._servers, self)

    def split(self, ids: tf.Tensor, *tensors: tf.Tensor) -> list[tuple[tf.Tensor, ...]]:
        """For each shard, return its ids, counted from its first, and their rows of the tensors."""
        if len(self.runs) == 1:
            return [(ids, *tensors)]
        return [
            (tf.gather(ids, own) - run.start, *(tf.gather(x, own) for x in tensors))
            for run, own in zip(self.runs, self._places(ids), strict=True)
        ]

    def gather(self, ids: tf.Tensor) -> tf.Tensor:
        if len(self.runs) == 1:
            return tf.gather(self.whole, ids)
        places = self._places(ids)
        rows = [
            tf.gather(shard, tf.gather(ids, own) - run.start)
            for shard, run, own in zip(self.shards, self.runs, places, strict=True)
        ]
        return tf.dynamic_stitch(places, rows)

    def _places(self, ids: tf.Tensor) -> list[tf.Tensor]:
        """Where each shard's ids are. `dynamic_partition` of whole rows is slower than `gather`."""
        owner = tf.searchsorted([run.stop for run in self.runs], ids, side="right")
        return tf.dynamic_partition(tf.range(tf.size(ids)), owner, len(self.runs))

    def _shard(self, place: int, start: Initializer, trainable: bool) -> tf.Variable:
        run, divided = self.runs[place], len(self.runs) > 1
        name = f"{self.name}/part_{place}" if divided else self.name
        shape = (len(run), *self.row_shape)
        with on_server(place, self._servers):
            shard = variable(name, functools.partial(start, run, self.row_shape), shape, trainable)
        if divided:
            # Saved as a slice of the whole, so that any number of machines can restore it.
            offset, whole = [run.start] + [0] * len(self.row_shape), [self.size, *self.row_shape]
            shard._set_save_slice_info(
                tf.Variable.SaveSliceInfo(self.name, whole, offset, list(shape))
            )
        return shard


@dataclass(frozen=True)
class Touched:
    """The U distinct ids of a batch."""

    ids: tf.Tensor  # [U], or None for a whole table
    index: tf.Tensor  # the batch's ids, as positions in `ids`
    weight: tf.Tensor  # [U] the summed row weight of each id's slots, padding aside

    @classmethod
    def by(cls, ids: tf.Tensor, values: tf.Tensor, row_weights: tf.Tensor) -> "Touched":
        """The rows' weights broadcast to the shape of the ids."""
        distinct, index = tf.unique(tf.reshape(ids, [-1]))
        index = tf.reshape(index, tf.shape(ids))
        weights = tf.where(tf.equal(values, 0), 0.0, row_weights)
        return cls(distinct, index, tf.math.unsorted_segment_sum(weights, index, tf.size(distinct)))


@dataclass(frozen=True)
class Weights:
    """A table, with what training needs to know of it."""

    table: Table
    touched: Touched
    rate: float
    l2: Callable[[], tf.Tensor]  # [U] for each time that a row holds the id

    @functools.cached_property
    def rows(self) -> tf.Tensor:
        """[U, *row_shape]: what the batch reads, to be indexed by `touched.index`."""
        return self.table.whole if self.touched.ids is None else self.table.gather(self.touched.ids)
