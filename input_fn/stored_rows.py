"""Keep labelled raw rows in a file, so that they can be read again without their log."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feature_builder.errors import stored
from feature_builder.parsing.cells import VALUES_SUFFIX
from feature_builder.sampling import uniform
from input_fn.readers import match_names
from input_fn.source import Places, RawBatch, taken_cells

_NUMBERS = "\0"  # starts the name of an array that is no column, such as the labels
_OPTIONS = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)


@dataclass(frozen=True)
class StoredBatch:
    """Some rows of one batch in a file. Call it to read them."""

    file: Path
    offset: int
    rows: np.ndarray  # their places in the batch as it was written
    known_until: float | None = None  # in place of what was written

    def __call__(self) -> RawBatch:
        with stored(self.file), pa.OSFile(str(self.file)) as stream:
            stream.seek(self.offset)
            batch = _from_table(pa.ipc.open_stream(stream).read_all())
        if self.known_until is not None:
            batch = replace(batch, known_until=np.full(batch.rows, self.known_until))
        return batch if len(self.rows) == batch.rows else batch.taken(self.rows)


@dataclass(frozen=True)
class StoredRows:
    batches: Sequence[StoredBatch] = ()

    @classmethod
    def open(cls, files: Iterable[Path]) -> "StoredRows":
        batches = []
        for file in files:
            with stored(file), pa.OSFile(str(file)) as stream:
                while (offset := stream.tell()) < stream.size():
                    rows = len(pa.ipc.open_stream(stream).read_all())
                    batches.append(StoredBatch(file, offset, np.arange(rows)))
        return cls(batches)

    @classmethod
    def joined(cls, parts: Iterable["StoredRows"]) -> "StoredRows":
        return cls([batch for part in parts for batch in part.batches])

    def __len__(self) -> int:
        return sum(len(batch.rows) for batch in self.batches)

    def __add__(self, other: "StoredRows") -> "StoredRows":
        return StoredRows.joined([self, other])

    def read(self) -> Iterator[RawBatch]:
        first_row = 0
        for load in self.batches:
            yield replace(load(), first_row=first_row)
            first_row += len(load.rows)

    def where(self, chosen: np.ndarray) -> "StoredRows":
        """Return the rows that a mask of them all marks. Nothing is read."""
        batches, start = [], 0
        for batch in self.batches:
            own = chosen[start : start + len(batch.rows)]
            start += len(batch.rows)
            if own.any():
                batches.append(replace(batch, rows=batch.rows[own]))
        return StoredRows(batches)

    def with_labels_known_until(self, time: float) -> "StoredRows":
        return StoredRows([replace(batch, known_until=time) for batch in self.batches])

    def sample(self, count: int) -> "StoredRows":
        return self.where(self.is_in_sample(count))

    def is_in_sample(self, count: int, seed: int = 0) -> np.ndarray:
        """Mark so many random rows, or all if they are fewer."""
        if count >= len(self):
            return np.ones(len(self), bool)
        keys = uniform(np.arange(len(self)), seed)
        return keys < np.partition(keys, count)[count]


def append_rows(
    file: Path, batch: RawBatch, columns: Iterable[str], used: np.ndarray
) -> StoredRows:
    """Write the rows at these places, with these columns alone. Others may be private."""
    names = [name + ending for name in columns for ending in ("", VALUES_SUFFIX)]
    wanted = names if batch.case_sensitive else match_names(names, batch.columns).values()
    kept = {name: batch.columns[name] for name in wanted if name in batch.columns}
    table = _as_table(replace(batch, columns=kept), used)
    with file.open("ab") as stream:
        offset = stream.tell()
        with pa.ipc.new_stream(stream, table.schema, options=_OPTIONS) as writer:
            writer.write_table(table)
    return StoredRows([StoredBatch(file, offset, np.arange(len(used)))])


def _as_table(batch: RawBatch, used: np.ndarray) -> pa.Table:
    place = batch.place
    if not isinstance(place, Places):
        place = Places(f"{batch.path} row", batch.row_numbers + 1)
    arrays: dict[str, Any] = dict(batch.columns)
    if len(used) < batch.rows:
        arrays = {name: taken_cells(column, used) for name, column in arrays.items()}
    arrays[_NUMBERS + "place"] = np.asarray(place.taken(used).numbers)
    described: dict[str, Any] = {"place": place.prefix}
    if place.files is not None:
        arrays[_NUMBERS + "files"], described["paths"] = place.files[used], place.paths
    for field in dataclasses.fields(batch):
        value = getattr(batch, field.name)
        if isinstance(value, np.ndarray) and len(value) and field.name not in ("train", "valid"):
            own = value[used]
            if own.ndim == 2:
                own = pa.FixedSizeListArray.from_arrays(own.ravel(), own.shape[1])
            arrays[_NUMBERS + field.name] = own
        elif isinstance(value, bool | str | frozenset):
            described[field.name] = sorted(value) if isinstance(value, frozenset) else value
    return pa.table(arrays, metadata={"batch": json.dumps(described)})


def _as_numpy(array: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_list(array.type):
        return array.flatten().to_numpy().reshape(-1, array.type.list_size)
    return array.to_numpy(zero_copy_only=False)


def _from_table(table: pa.Table) -> RawBatch:
    described = json.loads(table.schema.metadata[b"batch"])
    fields: dict[str, Any] = {
        key: frozenset(x) if isinstance(x, list) else x for key, x in described.items()
    }
    columns = {}
    for name in table.column_names:
        if name.startswith(_NUMBERS):
            fields[name.removeprefix(_NUMBERS)] = _as_numpy(table[name].combine_chunks())
        else:
            columns[name] = table[name].chunk(0)
    fields["place"] = Places(
        described["place"], fields["place"], described.get("paths", ()), fields.pop("files", None)
    )
    fields.pop("paths", None)
    return RawBatch(columns=columns, rows=len(table), **fields)
