"""Count a log, and give each of its rows the table as of the last refresh before it.

The log may be in any order, and of any length. One pass over its partitions writes the rows'
events to disk. Each counter then sweeps through them in order of time, and files the features by
row number. Memory holds the table, and a bounded run of events.
"""

import collections
import functools
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from feature_builder.counters import Counter, Counters
from feature_builder.schema import Schema
from input_fn.counter_column import with_features
from input_fn.enrich.events import Sweep, amount_names, events_of
from input_fn.enrich.sums import KeyedSums
from input_fn.enrich.table import Table, keys_of, tokens_of
from input_fn.prepare.executor import OnRows, Stored, Task, Workers
from input_fn.source import RawBatch

Partition = Callable[[], Iterable[RawBatch]]

_EVENTS_AT_ONCE = 500_000
_BLOCK = 1 << 17  # rows whose features share a file
_TICK = 300  # seconds, to which the log's spread over time is known
_MOST_LATE = 0.1  # of a log's rows, before it is taken to begin earlier than a table
_DUCKDB = {"memory_limit": "300MB", "threads": "1"}
_COLUMNS = "time, rows, {amounts}, row, key_{place} AS key"
# A row that arrives late is counted by the next refresh. A period is asked before it is counted.
_COUNTED = (
    f"SELECT greatest(counted, {{first}}) AS period, true AS is_counted, {_COLUMNS} FROM events "
    "WHERE counted IS NOT NULL AND time < {end}"
)
_ASKING = f"SELECT asks, false, {_COLUMNS} FROM events WHERE asks IS NOT NULL"


@dataclass(frozen=True)
class Features:
    """Those of a log's rows, by their numbers. They last as long as the scratch folder."""

    counters: Counters
    folders: Sequence[Path]  # of each counter

    def added_to(self, batch: RawBatch, shift: int = 0) -> RawBatch:
        """The rows' events had numbers that were higher by `shift`."""
        values = np.full((batch.rows, len(self.counters.feature_names)), np.nan, np.float32)
        first = batch.first_row + shift
        end, start = first + batch.rows, 1
        for counter, folder in zip(self.counters.each, self.folders, strict=True):
            columns = slice(start, start := start + len(counter.statistics))
            for block in range(first // _BLOCK, -(-end // _BLOCK)):
                if (file := folder / f"{block}.npy").exists():
                    low, high = max(first, block * _BLOCK), min(end, (block + 1) * _BLOCK)
                    found = np.load(file, "r")[low % _BLOCK :][: high - low]
                    rows = slice(low - first, low - first + len(found))
                    values[rows, 0], values[rows, columns] = found[:, 0], found[:, 1:]
        return with_features(batch, self.counters, values)


class Replayed(NamedTuple):
    table: Table  # with all of the rows counted
    features: Features

    def added_to(self, batch: RawBatch) -> RawBatch:
        return self.features.added_to(batch)


def replay(
    table: Table, batches: Iterable[RawBatch], scratch: Path, seed: int | None = None
) -> Replayed:
    """With a seed the rows are to be learned from, and some of them see an old table, or none."""
    return Events.of(table.schema, [lambda: batches], scratch, seed).replayed(table)


def counted(table: Table, batches: Iterable[RawBatch], scratch: Path) -> Table:
    """Return the table after a refresh that counts these rows."""
    return Events.of(table.schema, [lambda: batches], scratch).counted(table)


@dataclass(frozen=True)
class Events:
    """Those of a log, on disk."""

    files: list[str]
    ticks: collections.Counter[int]  # the rows in each `_TICK`
    scratch: Path
    workers: Workers
    latest: float = -np.inf  # the time that the log has reached. A later label has yet to arrive

    @classmethod
    def of(
        cls,
        schema: Schema,
        partitions: Sequence[Partition],
        scratch: Path,
        seed: int | None = None,
        workers: Workers | None = None,
        on_rows: OnRows = lambda rows: None,
    ) -> "Events":
        workers = workers or Workers()
        write = functools.partial(_write_events, workers.store(schema, scratch), seed)
        events = cls([], collections.Counter(), scratch, workers)
        for files, ticks, latest in workers.map(write, partitions, scratch, on_rows):
            events += cls(files, ticks, scratch, workers, latest)
        return events

    def __add__(self, more: "Events") -> "Events":
        files, ticks = self.files + more.files, self.ticks + more.ticks
        return replace(self, files=files, ticks=ticks, latest=max(self.latest, more.latest))

    def follow(self, table: Table) -> bool:
        """Tell whether the log begins after the table's rows, but for a few that came late."""
        return self._time_at(_MOST_LATE) + _TICK > table.time

    def counted(self, table: Table) -> Table:
        return self._swept(table, _COUNTED).table

    def replayed(self, table: Table) -> Replayed:
        return self._swept(table, f"{_COUNTED} UNION ALL {_ASKING}")

    def _swept(self, table: Table, query: str) -> Replayed:
        counters, store = table.counters, self.workers.store
        first = int(counters.periods(np.array(table.time))) if table.dated is not None else -(2**62)
        end = min(self._end(counters.refresh), table.latest_believable_time)
        files, pending = self.files, None
        if any(label.delay for label in table.schema.labels):
            end = min(end, max(self.latest, table.time) + 1)
            files, pending = self._with_pending(table.pending, end)
        sweep = _SweepOnDisk(files, query, first, end)
        starts = [
            (place, store(Sweep(counters, counter, own, table.total), self.scratch))
            for place, (counter, own) in enumerate(zip(counters.each, table.each, strict=True))
        ]
        ends, folders = zip(*self.workers.map(sweep, starts, self.scratch), strict=True)
        totals, each = zip(*(end() for end in ends), strict=True)
        return Replayed(Table(table.schema, totals[0], each, pending), Features(counters, folders))

    def _with_pending(
        self, pending: pa.Table | None, end: float
    ) -> tuple[list[str], pa.Table | None]:
        """Add a table's pending labels to the files, and return those that are pending after."""
        files = list(self.files)
        if pending:
            files.append(str(self.scratch / f"pending-{uuid.uuid4().hex}.parquet"))
            pq.write_table(pending, files[-1])
        is_pending = (pc.field("time") >= end) & (pc.field("rows") == 0)
        is_pending &= pc.field("counted").is_valid()
        later = [pq.read_table(file, filters=is_pending, partitioning=None) for file in files]
        return files, pa.concat_tables(later) if later else None

    def _end(self, refresh: int) -> float:
        """Return the time from which rows are strays of a wrong clock, and are not counted.

        One of them would date the table in the future, where no request could see it.
        """
        early, late = self._time_at(0.01), self._time_at(0.99) + _TICK
        return late + max(late - early, refresh, 3600)

    def _time_at(self, fraction: float) -> float:
        ticks = sorted(self.ticks) or [0]
        rows = np.cumsum([self.ticks[tick] for tick in ticks])
        return float(ticks[np.searchsorted(rows, fraction * rows[-1])] * _TICK)


def _write_events(
    stored: Stored[Schema], seed: int | None, partition: Partition, task: Task
) -> tuple[list[str], collections.Counter[int], float]:
    schema, file, writer = stored(), str(task.folder / "events.parquet"), None
    ticks, latest = collections.Counter[int](), -np.inf
    assert schema.counters
    for batch in partition():
        if batch.rows and batch.times is not None:
            events = events_of(batch, schema.counters, seed, schema.labels)
            tokens, rows = tokens_of(batch, schema), events["place"]
            for place, counter in enumerate(schema.counters.each):
                events = events.append_column(f"key_{place}", keys_of(counter, tokens).take(rows))
            writer = writer or pq.ParquetWriter(file, events.schema, use_dictionary=False)
            writer.write_table(events)
            # A restated row is as recent as the log that restates it.
            until = batch.times if batch.known_until is None else batch.known_until
            times = np.where(batch.is_new, batch.times, until)[batch.weights > 0]
            own, counts = np.unique(times // _TICK, return_counts=True)
            ticks.update(dict(zip(own.astype(int).tolist(), counts.tolist(), strict=True)))
            latest = times.astype(float).max(initial=latest)
        task.on_rows(batch.rows)
    if writer:
        writer.close()
    return [file] if writer else [], ticks, latest


@dataclass(frozen=True)
class _SweepOnDisk:
    files: list[str]
    query: str
    first: int  # the period of the table's latest row
    end: float

    def __call__(
        self, start: tuple[int, Stored[Sweep]], task: Task
    ) -> tuple[Stored[tuple[KeyedSums, KeyedSums]], Path]:
        place, sweep = start[0], replace(start[1]())
        for events in self._in_order(place, sweep.counter, task.folder) if self.files else ():
            asking = events.filter(pc.invert(events["is_counted"]))
            values = sweep.advance(events.filter(events["is_counted"]), asking)
            _file_by_block(asking["row"].to_numpy(), values, task.folder)
            task.on_rows(0)
        for file in list(task.folder.glob("*.unsorted")):
            _put_in_order(file, 1 + len(sweep.counter.statistics))
        return task.store((sweep.total, sweep.own)), task.folder

    def _in_order(self, place: int, counter: Counter, folder: Path) -> Iterator[pa.Table]:
        import duckdb  # slow to import

        with duckdb.connect(config={**_DUCKDB, "temp_directory": f"{folder}/sort"}) as database:
            database.read_parquet(self.files, hive_partitioning=False).create_view("events")
            amounts = ", ".join(amount_names(counter.label))
            query = self.query.format(place=place, amounts=amounts, first=self.first, end=self.end)
            result = database.sql(f"{query} ORDER BY period, is_counted, row")
            for batch in result.to_arrow_reader(_EVENTS_AT_ONCE):
                yield pa.Table.from_batches([batch])


def _record_type(width: int) -> np.dtype:
    return np.dtype([("place", np.int32), ("values", np.float32, (width,))])


def _file_by_block(rows: np.ndarray, values: np.ndarray, folder: Path) -> None:
    order = np.argsort(rows, kind="stable")
    records = np.empty(len(rows), _record_type(values.shape[1]))
    blocks, records["place"] = np.divmod(rows[order], _BLOCK)
    records["values"] = values[order]
    distinct, starts = np.unique(blocks, return_index=True)
    for block, own in zip(distinct, np.split(records, starts[1:]), strict=False):
        with (folder / f"{block}.unsorted").open("ab") as file:
            own.tofile(file)


def _put_in_order(file: Path, width: int) -> None:
    records = np.fromfile(file, _record_type(width))
    values = np.full((records["place"].max() + 1, width), np.nan, np.float32)
    values[records["place"]] = records["values"]
    np.save(file.with_suffix(".npy"), values)
    file.unlink()
