"""Write encoded rows to sharded TFRecords. Each record is one tf.Example of many rows."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel, Field

from feature_builder.batch import BY_SLOT, EncodedBatch
from feature_builder.errors import Damaged, stored
from feature_builder.ragged import Ragged

SHARD_BYTES = 16 << 20  # `input_fn` holds a few shards in memory


class Records(BaseModel, frozen=True):
    """A set of shards, and how to read them."""

    files: tuple[Path, ...]
    file_rows: tuple[int, ...]
    slots: int
    arrays: tuple[str, ...]
    values: tuple[float, ...] | None  # where every row has the same, they are not stored
    padding: tuple[tuple[int, int], ...] = ()  # of ragged rows: (a padding id, its slots)
    # With a label's key, `batches` yields the rows that it learns from, which may be fewer.
    label: str | None = Field(default=None, exclude=True)

    @property
    def padding_ids(self) -> np.ndarray:
        """[S]: what the slots with no entry hold, once ragged rows are padded."""
        return np.array([id_ for id_, slots in self.padding for _ in range(slots)], np.int32)

    @property
    def rows(self) -> int:
        return sum(self.file_rows)

    @property
    def shards(self) -> list[tuple[Path, int]]:
        """Each file, with its number of rows."""
        return list(zip(self.files, self.file_rows, strict=True))

    def with_shards(self, shards: Iterable[tuple[Path, int]]) -> "Records":
        files, rows = tuple(zip(*shards, strict=True)) or ((), ())
        return self.model_copy(update={"files": files, "file_rows": rows})

    def partition(self, index: int, count: int) -> "Records":
        """Return the shards that are one reader's among `count`."""
        return self.with_shards(self.shards[index::count])

    def under(self, folder: Path) -> "Records":
        return self.with_shards((folder / file.name, rows) for file, rows in self.shards)

    def batches(self) -> Iterator[EncodedBatch]:
        """Yield the rows in their stored order, as NumPy arrays."""
        for file, count in self.shards:
            with stored(file):
                parts = list(_read_shard(file, self.slots, self.padding_ids))
            if sum(len(rows["ids"]) for rows in parts) != count:
                raise Damaged(file)
            for rows in parts:
                if self.label:
                    rows = rows.of_label(self.label).as_learned().with_weight()
                if rows.size:
                    yield rows.with_values(self.values)

    def copied(self, stem: Path) -> "Records":
        """Write what `batches` yields, in that order."""
        values = None if self.values is None else np.array(self.values)
        entries = self.rows and sum(file.stat().st_size for file in self.files) // self.rows // 4
        writer = RecordWriter(stem, self.slots, values, None, 0, entries if self.padding else None)
        for rows in self.model_copy(update={"values": None}).batches():
            writer.add(rows)
        copy = writer.close()
        return copy if copy.rows else self.with_shards([])

    def in_memory(self) -> list[dict[str, np.ndarray]]:
        """Return the arrays of each shard, as `input_fn` would read them."""
        shards, as_stored = [], self.model_copy(update={"values": None})
        for shard in self.shards:
            parts = [rows.as_arrays() for rows in as_stored.with_shards([shard]).batches()]
            shards.append({name: _aligned([own[name] for own in parts]) for name in self.arrays})
        return shards

    def check(self) -> None:
        """Read every shard. `tf.data` takes one that is cut between two records for whole."""
        for _ in self.model_copy(update={"values": None}).batches():
            pass


def read_records(path: Path, compression: str = "") -> Iterator[bytes]:
    """Unlike `tf.data`, this builds no op, so it works in any graph and in any mode."""
    import tensorflow as tf  # the counting pass runs before its import has finished

    return tf.compat.v1.io.tf_record_iterator(str(path.absolute()), compression)


def _read_shard(path: Path, slots: int, padding: np.ndarray) -> Iterator[EncodedBatch]:
    import tensorflow as tf

    for record in read_records(path):
        features, arrays = tf.train.Example.FromString(record).features.feature, {}
        for name in sorted(features):
            array: np.ndarray = np.frombuffer(features[name].bytes_list.value[0], dtype_of(name))
            is_padded = name in BY_SLOT and "lengths" not in features
            arrays[name] = array.reshape(-1, slots) if is_padded else array
        yield EncodedBatch.from_arrays(arrays, padding)


def _aligned(parts: list[np.ndarray]) -> np.ndarray:
    """Join them on a cache line, as Arrow allocates. TensorFlow would copy any other array."""
    dtype = (
        np.promote_types(parts[0].dtype, np.int32) if parts[0].dtype.kind == "u" else parts[0].dtype
    )
    room = pa.allocate_buffer(sum(part.size for part in parts) * dtype.itemsize)
    return np.concatenate(parts, out=np.frombuffer(room, dtype).reshape(-1, *parts[0].shape[1:]))


def dtype_of(array: str) -> type:
    whole = {"ids": np.int32, "groups": np.int64, "slots": np.uint16, "lengths": np.int32}
    return whole.get(array, np.float32)


class RecordWriter:
    """Writes rows in order or, given `shards`, deals each row to a random one."""

    def __init__(
        self,
        stem: Path,
        slots: int,
        values: np.ndarray | None,
        shards: int | None,
        seed: int,
        entries: int | None = None,
    ) -> None:
        """Ragged rows usually have so many `entries`."""
        self._padding = np.zeros(0, np.int32)
        self._stem, self._slots, self._values, self._shards = stem, slots, values, shards
        self._random = np.random.default_rng(seed)
        # Chunks of a fixed size, so that the shards do not depend on how the log's files divide.
        self._chunk_rows = rows_per_shard(entries or slots, values is None)
        self._pending: list[EncodedBatch] = []
        self._arrays: tuple[str, ...] = ()
        self._file_rows: dict[Path, int] = {}
        self._writers: dict[Path, Any] = {}

    def add(self, rows: EncodedBatch) -> None:
        self._pending.append(rows)
        self._arrays = tuple(rows.as_arrays())
        if isinstance(rows["ids"], Ragged):
            self._padding = rows["ids"].padding
        if sum(len(part["labels"]) for part in self._pending) >= self._chunk_rows:
            self._flush(whole_chunks=True)

    def close(self) -> Records:
        self._flush(whole_chunks=False)
        for writer in self._writers.values():
            writer.close()
        file_rows = dict(sorted(self._file_rows.items()))
        return Records(
            files=tuple(file_rows),
            file_rows=tuple(file_rows.values()),
            slots=self._slots,
            arrays=self._arrays,
            values=None if self._values is None else tuple(self._values.tolist()),
            padding=tuple(
                (id_, len(list(run))) for id_, run in itertools.groupby(self._padding.tolist())
            ),
        )

    def _flush(self, whole_chunks: bool) -> None:
        rows = EncodedBatch.joined(self._pending) if self._arrays else EncodedBatch()
        count = len(rows["labels"]) if rows else 0
        end = count - count % self._chunk_rows if whole_chunks else count
        for start in range(0, end, self._chunk_rows):
            places = np.arange(start, min(start + self._chunk_rows, end))
            if self._shards is None:
                self._write(len(self._file_rows), rows, places).close()
                continue
            shards = self._random.permutation(self._shards)
            dealt = np.array_split(self._random.permutation(places), len(shards))
            for shard, own in zip(shards, dealt, strict=True):
                if own.size:
                    self._write(shard, rows, np.sort(own))
        self._pending = [rows.taken(slice(end, None))]

    def _write(self, shard: int, rows: EncodedBatch, places: np.ndarray) -> Any:
        import tensorflow as tf

        path = self._stem.with_name(f"{self._stem.name}-{shard:05}.tfrecord")
        if path not in self._writers:
            self._writers[path] = tf.io.TFRecordWriter(str(path))
        example = tf.train.Example()
        for name, array in rows.taken(places).as_arrays().items():
            packed = array.astype(dtype_of(name), copy=False).tobytes()
            example.features.feature[name].bytes_list.value.append(packed)
        self._writers[path].write(example.SerializeToString(deterministic=True))
        self._file_rows[path] = self._file_rows.get(path, 0) + len(places)
        return self._writers[path]


def rows_per_shard(entries: int, stores_values: bool) -> int:
    return max(SHARD_BYTES // (4 * (entries * (2 if stores_values else 1) + 2)), 1)
