"""The `input_fn`: prepared TFRecords to batches."""

import numpy as np
import tensorflow as tf

from feature_builder.batch import BY_SLOT
from feature_builder.ragged import Ragged, spans
from input_fn.dropout import Dropout
from input_fn.records import Records, dtype_of

Tensors = dict[str, tf.Tensor]  # some rows, as in `EncodedBatch.as_arrays`

_BY_ENTRY = (*BY_SLOT, "slots")
_MOST_BLOCKS, _MOST_ROWS = 1 << 14, 1 << 30  # more than any shard has
_plain = tf.autograph.experimental.do_not_convert  # converting takes longer than a small epoch


def input_fn(
    records: Records,
    *,
    batch_size: int = 1024,
    epochs: int = 1,
    shuffle: bool = True,
    seed: int = 0,
    first_epoch: int = 0,
    dropout: Dropout | None = None,
    as_stored: bool = False,
    shards: list[dict[str, np.ndarray]] | None = None,
) -> tf.data.Dataset:
    """Return batches of (features, labels). An epoch's last batch may be short.

    The features are `ids` and `values` [B, S], `weights` [B] and, with trees, `margin` [B].
    An epoch's order depends only on its number and the seed, so a resumed run sees the same rows.
    For training, pass the prepared data's `dropout`, which teaches the model its unseen ids.

    Our models are quicker on rows `as_stored`: ragged if there are lists, as `Features.encode`
    describes, and with `values` [S] if every row has the same. The `shards` of
    `Records.in_memory` give the same batches, and save reading the files in each epoch.
    """
    files = tf.constant([str(path) for path in records.files], tf.string)

    def order(size: tf.Tensor, key: tf.Tensor) -> tf.Tensor:
        shuffled = tf.raw_ops.StatelessShuffle
        counter = tf.cast(tf.stack([0, key]), tf.uint64)
        return shuffled(
            value=tf.range(size), key=tf.constant([seed], tf.uint64), counter=counter, alg=1
        )

    @_plain
    def read_epoch(epoch: tf.Tensor) -> tf.data.Dataset:
        key = epoch * (len(records.files) + 1)

        @_plain
        def read_shard(place: tf.Tensor) -> tf.data.Dataset:
            return _whole_shard(files[place], records)

        @_plain
        def held_shard(place: tf.Tensor) -> Tensors:
            return _held_shard(place, shards or [])

        @_plain
        def mix(place: tf.Tensor, rows: Tensors) -> Tensors:
            if dropout:
                dropout_key = tf.cast(tf.stack([seed, key, place]), tf.int64)
                rows["ids"] = _with_dropout(rows, dropout, dropout_key, records)
            if not shuffle:
                return rows
            return _gathered(rows, order(tf.size(rows["labels"]), key + 1 + place))

        places = order(len(records.files), key) if shuffle else tf.range(len(records.files))
        in_turn = tf.data.Dataset.from_tensor_slices(places)
        read = in_turn.map(held_shard) if shards else in_turn.flat_map(read_shard)
        if records.padding:  # reading and mixing then take about as long as each other
            read = read.prefetch(1)
        mixed = read.enumerate().map(mix).prefetch(1)
        if records.padding:
            return _ragged_batches(mixed, batch_size, records.rows)
        return mixed.rebatch(batch_size)

    @_plain
    def with_labels(rows: Tensors) -> tuple[Tensors, tf.Tensor]:
        features = dict(rows)
        if records.values is not None:
            features["values"] = tf.constant(records.values)
        if not as_stored:
            features = _padded(features, records)
        return features, features.pop("labels")

    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    numbers = tf.data.Dataset.range(first_epoch, first_epoch + epochs)
    return numbers.flat_map(read_epoch).map(with_labels).prefetch(2).with_options(options)


def _whole_shard(file: tf.Tensor, records: Records) -> tf.data.Dataset:
    """Return a dataset of one element, which holds all of a shard's rows."""
    spec = {name: tf.io.FixedLenFeature([], tf.string) for name in records.arrays}

    @_plain
    def padded(block: tf.Tensor) -> Tensors:
        parsed = tf.io.parse_single_example(block, spec)
        rows = {name: tf.io.decode_raw(x, dtype_of(name)) for name, x in parsed.items()}
        by_slot = [name for name in BY_SLOT if name in rows]
        return rows | {name: tf.reshape(rows[name], [-1, records.slots]) for name in by_slot}

    @_plain
    def ragged(blocks: tf.Tensor) -> Tensors:
        joined = {
            n: tf.strings.reduce_join(x) for n, x in tf.io.parse_example(blocks, spec).items()
        }
        rows = {name: tf.io.decode_raw(x, dtype_of(name)) for name, x in joined.items()}
        return rows | {"slots": tf.cast(rows["slots"], tf.int32)}

    blocks = tf.data.TFRecordDataset(file, buffer_size=0)
    if records.padding:  # `rebatch` copies less, but needs arrays of one length
        return blocks.batch(_MOST_BLOCKS).map(ragged)
    return blocks.map(padded).rebatch(_MOST_ROWS)


def _held_shard(place: tf.Tensor, shards: list[dict[str, np.ndarray]]) -> Tensors:
    like = shards[0]
    dtypes = [array.dtype for array in like.values()]
    arrays = tf.numpy_function(lambda n: list(shards[n].values()), [place], dtypes, stateful=False)
    return {
        name: tf.ensure_shape(x, [None, *like[name].shape[1:]])
        for name, x in zip(like, arrays, strict=True)
    }


def _with_dropout(rows: Tensors, dropout: Dropout, key: tf.Tensor, records: Records) -> tf.Tensor:
    def applied(key: np.ndarray, ids: np.ndarray, *shape: np.ndarray) -> np.ndarray:
        if not shape:
            return dropout.applied(ids, key)
        slots, lengths = shape
        return dropout.applied(Ragged(ids, slots, lengths, records.padding_ids), key).entries

    arrays = [rows[name] for name in ("ids", "slots", "lengths") if name in rows]
    ids = tf.numpy_function(applied, [key, *arrays], tf.int32, stateful=False)
    return tf.ensure_shape(ids, rows["ids"].shape)


def _gathered(rows: Tensors, places: tf.Tensor) -> Tensors:
    if "lengths" not in rows:
        return {name: tf.gather(x, places) for name, x in rows.items()}
    gathered = {name: tf.gather(x, places) for name, x in rows.items() if name not in _BY_ENTRY}

    def take(starts: np.ndarray, lengths: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        entries = spans(starts, lengths)
        return [array.take(entries) for array in arrays]

    # NumPy moves single numbers several times as fast as `tf.gather` does.
    arrays, starts = [rows[name] for name in _BY_ENTRY], tf.gather(_starts(rows), places)
    taken = tf.numpy_function(
        take, [starts, gathered["lengths"], *arrays], [x.dtype for x in arrays], stateful=False
    )
    return gathered | {
        name: tf.ensure_shape(x, [None]) for name, x in zip(_BY_ENTRY, taken, strict=True)
    }


def _ragged_batches(shards: tf.data.Dataset, size: int, total: int) -> tf.data.Dataset:
    """As `rebatch`, for so many rows in `total`. What fills no batch waits for the next shard."""

    @_plain
    def take_in(state: tuple[Tensors, tf.Tensor], shard: Tensors) -> tuple[tuple, tuple]:
        waiting, unread = state
        rows = {name: tf.concat([waiting[name], x], axis=0) for name, x in shard.items()}
        count, starts = tf.size(rows["labels"], tf.int64), _starts(rows)
        unread -= tf.size(shard["labels"], tf.int64)
        ready = tf.where(unread > 0, count - count % size, count)
        return (_sliced(rows, starts, ready, count), unread), (rows, starts, ready)

    @_plain
    def cut(rows: Tensors, starts: tf.Tensor, ready: tf.Tensor) -> tf.data.Dataset:
        @_plain
        def batch(first: tf.Tensor) -> Tensors:
            return _sliced(rows, starts, first, tf.minimum(first + size, ready))

        return tf.data.Dataset.range(0, ready, size).map(batch)

    # Of unknown length, or `scan` would trace its function twice.
    none = {
        name: tf.compat.v1.placeholder_with_default(tf.zeros([0], spec.dtype), [None])
        for name, spec in shards.element_spec.items()
    }
    return shards.scan((none, tf.constant(total, tf.int64)), take_in).flat_map(cut)


def _starts(rows: Tensors) -> tf.Tensor:
    return tf.pad(tf.cumsum(rows["lengths"]), [[1, 0]])


def _sliced(rows: Tensors, starts: tf.Tensor, first: tf.Tensor, end: tf.Tensor) -> Tensors:
    own, entries = slice(first, end), slice(starts[first], starts[end])
    return {name: x[entries if name in _BY_ENTRY else own] for name, x in rows.items()}


def _padded(features: Tensors, records: Records) -> Tensors:
    """Return `ids` and `values` as [B, S]."""
    if not records.padding:
        return features | {"values": tf.broadcast_to(features["values"], tf.shape(features["ids"]))}
    padded, padding = dict(features), records.padding_ids
    slots, lengths = padded.pop("slots"), padded.pop("lengths")
    rows = tf.RaggedTensor.from_row_lengths(slots, lengths, validate=False).value_rowids()
    cells, shape = tf.stack([rows, slots], axis=1), [tf.size(lengths), records.slots]
    padded["ids"] = tf.tensor_scatter_nd_update(
        tf.broadcast_to(padding, shape), cells, padded["ids"]
    )
    padded["values"] = tf.scatter_nd(cells, padded["values"], shape)
    return padded
