"""The second pass over a log: encode its rows, write them, and count their ids."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from feature_builder.batch import EncodedBatch
from feature_builder.layout import Layout
from feature_builder.ragged import Ragged
from feature_builder.schema import Schema
from input_fn.block_encoder import Encoder
from input_fn.block_parser import Notes
from input_fn.labels.arrays import label_arrays
from input_fn.ledger.recording import Recording, stamps_of
from input_fn.lists import without_misaligned_rows
from input_fn.prepare.count import Totals
from input_fn.prepare.executor import OnRows, Stored, Task, scratch_in
from input_fn.prepare.partitions import Partitions
from input_fn.prepare.profile import Profiler
from input_fn.prepare.shuffle import MAX_BUCKETS, chained, gather_buckets, rename_shards
from input_fn.readers.chunks import map_ahead
from input_fn.records import Records, RecordWriter, rows_per_shard
from input_fn.split import Split

_SPARE_ROWS = 200_000
_STORED = ("train", "valid", "spare")
# The first row's number, and the same rows labelled for each use. A row that is left out weighs 0.
_Run = tuple[int, dict[str, EncodedBatch]]


@dataclass
class Encoded:
    """Some consecutive rows of a log."""

    records: dict[str, Records]  # "train", "valid" and "spare"
    counts: np.ndarray  # [N] each id's training rows
    all_counts: np.ndarray  # [N] the same, before down-sampling
    skipped: int
    notes: Notes
    profiler: Profiler
    recording: Recording | None

    def merge(self, later: "Encoded") -> None:
        self.records = {use: chained([self.records[use], later.records[use]]) for use in _STORED}
        self.counts = self.counts + later.counts
        self.all_counts = self.all_counts + later.all_counts
        self.skipped += later.skipped
        self.notes.merge(later.notes)
        self.profiler.merge(later.profiler)
        if self.recording and later.recording:
            self.recording.merge(later.recording)


def encode_log(
    partitions: Partitions,
    schema: Schema,
    totals: Totals,
    folder: Path,
    negative_rate: float,
    seed: int,
    readers: int,
    on_rows: OnRows,
    starts_ledger: bool,
) -> Encoded:
    """Write the shards in `folder`. Those for training are shuffled, and divide among `readers`."""
    entries, clicked = schema.layout().entries, totals.train_clicked_lines
    kept = clicked + (totals.train_lines - clicked) * negative_rate
    shard_rows = rows_per_shard(entries, stores_values=schema.constant_values() is None)
    shards = math.ceil(kept / shard_rows / readers) * readers
    buckets, workers = min(shards, MAX_BUCKETS), partitions.workers
    stamps = stamps_of(partitions.splits[0]) if starts_ledger else {}
    with scratch_in(folder) as scratch:
        stored = workers.store(schema, scratch)
        encode = _Encode(stored, totals.train_lines, buckets, negative_rate, seed, starts_ledger)
        results = workers.map(encode, enumerate(partitions.splits), scratch, on_rows)
        encoded = next(results)()
        for later in results:
            encoded.merge(later())
        if encoded.recording:
            encoded.recording.save(folder, partitions.splits[0], stamps)
        records = encoded.records
        if buckets:
            each, dealt = math.ceil(shards / buckets), records["train"]
            records["train"] = gather_buckets(dealt, each, entries, seed, workers, scratch)
        encoded.records = {use: rename_shards(own, folder / use) for use, own in records.items()}
    return encoded


@dataclass(frozen=True)
class _Encode:
    schema: Stored[Schema]
    lines: int  # the training rows of the whole log, as stored
    buckets: int  # among which to deal the training rows
    negative_rate: float
    seed: int
    starts_ledger: bool

    def __call__(self, partition: tuple[int, Split], task: Task) -> Stored[Encoded]:
        (number, split), schema = partition, self.schema()
        layout, seed = schema.layout(), self.seed + number
        counts, is_sampled = np.zeros(layout.size), self.negative_rate < 1
        all_counts = np.zeros(layout.size) if is_sampled else counts
        recording = Recording(task.folder) if self.starts_ledger else None
        found = Encoded({}, counts, all_counts, 0, Notes(), Profiler(layout, self.seed), recording)
        slots, values, writers = len(layout.slot_fields), schema.constant_values(), {}
        for use in _STORED:
            shards = self.buckets if use == "train" else None
            writers[use] = RecordWriter(
                task.folder / use, slots, values, shards, seed, layout.entries
            )

        def store(run: _Run) -> None:
            first_row, uses = run
            for use in _STORED:
                rows = uses[use].with_weight()
                writers[use].add(rows)
                if use == "train":
                    _as_counted(rows, schema, layout).add_id_counts(counts)
            if is_sampled:
                _as_counted(uses["unsampled"], schema, layout).add_id_counts(all_counts)
            found.profiler.add("train", _profiled(uses["unsampled"]), first_row)
            found.profiler.add("valid", _profiled(uses["valid"]), first_row)

        for _ in map_ahead(store, self._runs(split, schema, found, task.on_rows), threads=1):
            pass  # each run is stored while the next is encoded
        found.records = {use: writer.close() for use, writer in writers.items()}
        return task.store(found)

    def _runs(
        self, split: Split, schema: Schema, found: Encoded, on_rows: OnRows
    ) -> Iterator[_Run]:
        rate, encoder = self.negative_rate, Encoder.of_rows(schema, found.notes)
        spare_fraction = min(1 - rate, _SPARE_ROWS / max(self.lines, 1))
        for batch in split.all_batches():
            batch = without_misaligned_rows(batch, schema.columns)
            found.skipped += batch.skipped
            if not batch.rows:
                continue
            parsed = encoder.parser.parse(batch, split.log.decimal)
            uses = {
                "train": batch.down_sampled(rate, self.seed),
                "unsampled": (batch.labels, batch.train),
                "valid": (batch.labels, batch.valid),
                "spare": batch.spare(spare_fraction, self.seed),
            }
            targets = {use: EncodedBatch(labels=y, weights=w) for use, (y, w) in uses.items()}
            if schema.labels:  # whose split has done any down-sampling
                for use in ("train", "valid"):
                    targets[use] = label_arrays(batch, schema.labels, targets[use]["weights"])
            for run, encoded in encoder.encode(parsed):
                labelled = {use: encoded | own.taken(run) for use, own in targets.items()}
                if batch.groups is not None:
                    labelled["valid"]["groups"] = batch.groups[run]
                yield batch.first_row + run.start, labelled
            if found.recording:
                found.recording.add(parsed, split, schema)
            on_rows(batch.rows)


def _profiled(rows: EncodedBatch) -> EncodedBatch:
    return EncodedBatch(ids=rows["ids"], labels=rows["labels"], weights=rows["weights"])


def _as_counted(rows: EncodedBatch, schema: Schema, layout: Layout) -> EncodedBatch:
    """A field that only the trees see has values of 0, but is no padding."""
    if "values" not in rows or all(field.scale for field in schema.fields):
        return rows
    is_silenced = np.array([not field.scale for field in schema.fields])[list(layout.slot_fields)]
    ids, values = Ragged.of(rows["ids"]), Ragged.of(rows["values"])
    is_real = ids.entries > np.array(layout.padding_ids)[ids.slots]
    marks = np.where(is_silenced[ids.slots], is_real, values.entries)
    return rows | {"ids": ids, "values": values.holding(marks)}
