"""Give rows what no request carries: a version's side tables, and its counters.

The counters come from the table as it stands, or as service would have had them.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ctr_estimator.run.version import Version
from feature_builder.counters import duration_name
from input_fn.block_parser import Notes
from input_fn.enrich.events import at_scale
from input_fn.enrich.replay import Events, Features
from input_fn.enrich.table import Table
from input_fn.log import with_times
from input_fn.manifest import Manifest
from input_fn.source import RawBatch

Parts = Callable[[], Iterable[RawBatch]]


class Enricher:
    """Without side tables and counters, it changes nothing."""

    def __init__(self, version: Version, notes: Notes) -> None:
        self._version, self._notes, self._counters = version, notes, version.model.schema.counters
        self._replayed: dict[Parts, tuple[Features, tempfile.TemporaryDirectory]] = {}

    def joined(self, block: RawBatch) -> RawBatch:
        if not (joins := self._version.model.schema.joins) or not block.rows:
            return block
        timed, clock = block, self._version.clock if any(join.time for join in joins) else None
        if clock and (times := clock.read(block)) is not None:  # as a request, if it has none
            timed = replace(block, times=np.nan_to_num(times, nan=np.inf))
        return replace(self._version.sides.added_to(timed), times=block.times)

    def added_to(self, block: RawBatch) -> RawBatch:
        """Use the table as it stands, unless the rows have their features already."""
        block = self.joined(block)
        if not (counters := self._counters) or counters.column in block.columns:
            return block
        table, clock = self._version.counts, self._version.clock
        assert table and clock
        times = clock.read(block)
        ages = np.full(block.rows, np.nan) if times is None else np.floor(times) - table.time
        for rows, why in (
            (ages <= 0, "no later than the rows that their table has counted; see --replay"),
            (
                ages > counters.oldest_age,
                f"over {duration_name(counters.oldest_age)} after the last refresh",
            ),
        ):
            self._notes.add(clock.column, f"scored without counters, as {why}", rows, block.place)
        return table.added_to(block, ages)

    def replayed(self, parts: Parts) -> Iterator[RawBatch]:
        """Yield labelled rows with the table as of the last refresh before each."""
        if not self._counters:
            yield from map(self.joined, parts())
            return
        if parts not in self._replayed:
            scratch = tempfile.TemporaryDirectory(prefix="ctr-replay-")
            self._replayed[parts] = self._features(parts, Path(scratch.name)), scratch
        yield from map(self._replayed[parts][0].added_to, map(self.joined, parts()))

    def _features(self, parts: Parts, scratch: Path) -> Features:
        """Start from the latest table that has not counted these rows."""
        schema, table = self._version.model.schema, self._version.counts
        events = Events.of(schema, [lambda: map(self._to_count, parts())], scratch)
        assert table
        if not events.follow(table):
            table = self._version.learned_counts or table
        return events.replayed(table if events.follow(table) else Table.empty(schema)).features

    def _to_count(self, batch: RawBatch) -> RawBatch:
        """The training rows of a split are counted, even where only the others are scored."""
        assert self._version.clock
        batch = self.joined(batch)
        if batch.rows and batch.times is None:
            batch = with_times(batch, self._version.clock.read(batch))
        if len(batch.train):
            return replace(batch, weights=batch.train + batch.valid)
        return at_scale(batch, self._version.run.state.config.weight, self._weight_scale)

    @cached_property
    def _weight_scale(self) -> float:
        """Only the manifest of `train` has it, and a pickled model has only its latest one."""
        first = self._version.trees_folder
        return Manifest.load(first if first.exists() else self._version.prepared).weight_scale
