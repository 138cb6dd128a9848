"""Decide which rows train and which validate."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from feature_builder.errors import InputError
from feature_builder.sampling import Sampler, uniform
from input_fn.log import Log
from input_fn.source import RawBatch

REPLAY_BYTES = 300 << 20  # a log or a partition this small is parsed once, for all the passes
_TIME_SAMPLE = 1_000_000
_ROWS_TO_MERGE = 1_000_000
_MOST_HELD_OUT = 0.35  # unless more is asked for: one day of three, but not one of two
_MOST_STRADDLING = 0.25  # rows of groups that are cut in two by time, for each row held out


class Times(NamedTuple):
    """One batch's part of a timeline."""

    positions: np.ndarray  # [B] times or row numbers; NaN in a row that has no time
    used: np.ndarray  # [B] which rows have any weight
    groups: np.ndarray  # [B] keys; all 0 in a log with no groups

    def taken(self, rows: np.ndarray) -> "Times":
        return Times(*(array[rows] for array in self))


class Cut(NamedTuple):
    time: float
    fraction: float  # of the rows, about, that it holds out
    groups: np.ndarray | None = None  # the sorted keys of those that start from then on
    is_clean: bool = True  # whether nearly all training rows are earlier


class _NoCut(InputError):
    """No rows are later than the others."""


Enrich = Callable[[RawBatch, bool], RawBatch]  # also takes whether it is of the validation log


def _as_it_is(batch: RawBatch, is_of_valid_log: bool) -> RawBatch:
    return batch


class Split:
    """Without a validation log, holds out a `fraction` of the rows: the latest, or at random.

    The latest need a clock. Unless the log `needs_times`, random rows stand in for them where its
    times cannot set a fair sample apart.

    `sample_rate` thins the training rows, and `negative_rate` those with no label at all, whose
    weights then make up for it. With a `window` of `positions`, no other row is used,
    and those held out are random ones. If the log has groups, each is held out or thinned whole,
    and its time is that of its earliest row.
    """

    def __init__(
        self,
        log: Log,
        valid: Log | None = None,
        *,
        fraction: float = 0.1,
        seed: int = 0,
        sample_rate: float = 1.0,
        negative_rate: float = 1.0,
        window: tuple[float, float] | None = None,
    ) -> None:
        self._sample_rate, self._negative_rate, self._window = sample_rate, negative_rate, window
        self.log, self.valid, self._seed = log, valid, seed
        self._fraction = 0.0 if valid else fraction
        self._replay: list[RawBatch] | None = None
        self._cut: Cut | None = None
        self._enrich: Enrich = _as_it_is
        self._is_by_time, self._why_random = bool(log.clock), ""

    @property
    def holds_out_the_latest(self) -> bool:
        """Until `find_cut` has run, this only says that it will try to."""
        return self._is_by_time and bool(self._fraction) and not self._window

    @property
    def validates_on_later_rows(self) -> bool:
        """Whether the validation rows show what time does to the traffic."""
        if self.valid:
            return not _begins_before(self.valid, self.log)
        return bool((cut := self.find_cut(self._timeline())) and cut.is_clean)

    @property
    def description(self) -> str:
        held = f'groups of "{self.log.group}"' if self.log.group else "rows"
        if (cut := self.find_cut(self._timeline())) and (clock := self.log.clock):
            start = clock.time_name(cut.time)
            return f'No --valid: holding out the latest {held}, "{clock.column}" from {start} on.'
        if self._fraction:
            why = self._why_random
            return f"No --valid: holding out {self._fraction:.0%} of the {held} at random{why}."
        return "Validating on --valid."

    def narrowed(self, log: Log, valid: Log | None = None) -> "Split":
        """Return this split of a partition of each of its logs."""
        other = copy.copy(self)
        other.log, other.valid, other._replay = log, valid, None
        return other

    def enriched(self, enrich: Enrich) -> "Split":
        """Return this split with more columns in `all_batches`."""
        other = copy.copy(self)
        other._enrich = enrich
        return other

    def training_log(self) -> Iterator[RawBatch]:
        cut = self.find_cut(self._timeline())
        for batch in self.labelled():
            weights = self._weights_in_window(batch)
            valid = weights * self._held_out(batch, cut)
            train = weights - valid
            if self._sample_rate < 1:
                units = batch.row_numbers if batch.groups is None else batch.groups
                train *= uniform(units, self._seed + 2) < self._sample_rate
            if (rate := self._negative_rate) < 1 and batch.outcomes is not None:
                stays = uniform(batch.row_numbers, self._seed + 1) < rate
                train *= np.where(batch.outcomes.any(axis=1), 1, stays / rate)
            yield replace(batch, train=train, valid=valid)

    def all_batches(self) -> Iterator[RawBatch]:
        """Yield the training log, and then any validation log."""
        yield from (self._enrich(batch, False) for batch in self.training_log())
        for batch in self.valid.labelled() if self.valid else ():
            yield self._enrich(replace(batch, train=0 * batch.weights, valid=batch.weights), True)

    def rows_in_window(self) -> Iterator[RawBatch]:
        """Yield the training log, whose `weights` are 0 outside the window, and are not thinned."""
        return (replace(b, weights=self._weights_in_window(b)) for b in self.training_log())

    def _weights_in_window(self, batch: RawBatch) -> np.ndarray:
        if not self._window:
            return batch.weights
        positions = self.positions(batch)
        return batch.weights * ((self._window[0] <= positions) & (positions < self._window[1]))

    def labelled(self) -> Iterator[RawBatch]:
        """Yield the training log's batches before they are split."""
        if self._replay is not None:
            yield from self._replay
            return
        # A partition's next pass may run on another machine.
        kept, room = list[RawBatch](), -1 if self.log.source.ranges else REPLAY_BYTES
        for batch in self.log.labelled():
            room -= batch.nbytes
            kept = [*kept, batch] if room >= 0 else []
            yield batch
        self._replay = kept or None

    def positions(self, batch: RawBatch) -> np.ndarray:
        """Return each row's time or, in a log with no clock, its number."""
        if not self.log.clock:
            return batch.row_numbers.astype(float)
        if batch.times is None:
            return np.full(batch.rows, np.nan)
        borrowed = batch.borrows_time
        return batch.times if borrowed is None else np.where(borrowed, np.nan, batch.times)

    def sample_of_positions(self) -> np.ndarray:
        """Return the `positions` of evenly spaced rows, in bounded memory, and the highest one."""
        return _sample_positions(self._timeline())

    def times_of(self, batch: RawBatch) -> Times:
        groups = np.zeros(batch.rows, np.int64) if batch.groups is None else batch.groups
        return Times(self.positions(batch), batch.weights > 0, groups)

    def find_cut(self, timeline: Iterable[Times]) -> Cut | None:
        """Return where the latest rows begin, if those are held out. Only one call reads times."""
        if self.log.clock and self.holds_out_the_latest and not self._cut:
            known, group = (timeline, self._fraction, self.log.clock.column), self.log.group
            try:
                cut = _cut_between_groups(*known, group) if group else _cut_between_rows(*known)
                self._cut = cut if self.log.needs_times else self._if_fair(cut, known[-1])
            except _NoCut as error:
                if self.log.needs_times:
                    raise InputError(
                        f"{error}. Name another column with --time, or pass --valid."
                    ) from None
                self._is_by_time, self._why_random = False, f", since {error}"
        return self._cut

    def _if_fair(self, cut: Cut, time: str) -> Cut:
        if not cut.is_clean:
            raise _NoCut("they last too long for the latest ones to be typical")
        if not self._fraction / 4 <= cut.fraction <= max(_MOST_HELD_OUT, 1.5 * self._fraction):
            raise _NoCut(f'"{time}" has too few distinct times to set the latest rows apart')
        return cut

    def _timeline(self) -> Iterator[Times]:
        return map(self.times_of, self.labelled())

    def _held_out(self, batch: RawBatch, cut: Cut | None) -> np.ndarray:
        if not self._fraction or not batch.rows:
            return np.zeros(batch.rows, bool)
        if cut:
            if batch.groups is not None and cut.groups is not None:
                return _is_among(batch.groups, cut.groups)
            return self.positions(batch) >= cut.time
        if batch.groups is not None:
            return uniform(batch.groups, self._seed) < self._fraction
        # One row from each run of 1/fraction rows, so a sorted or tiny log is split evenly too.
        run = np.floor(batch.row_numbers * self._fraction)
        first, last = np.ceil(run / self._fraction), np.ceil((run + 1) / self._fraction)
        chosen = first + np.floor(uniform(run, self._seed) * (last - first))
        return batch.row_numbers == np.where(run == 0, 1, chosen)


def _begins_before(valid: Log, train: Log) -> bool:
    """Tell whether the first rows of a validation log are among those of training, or earlier."""
    if not (valid.clock and train.clock):
        return False
    early, late = _quantile_of_first_times(valid, 0.1), _quantile_of_first_times(train, 0.9)
    return early < late


def _quantile_of_first_times(log: Log, fraction: float) -> float:
    first = next((batch for batch in log.with_head_apart().labelled() if batch.rows), None)
    return (
        float(np.quantile(first.times, fraction)) if first and first.times is not None else np.nan
    )


def _sample_positions(timeline: Iterable[Times]) -> np.ndarray:
    """Return the positions of evenly spaced rows, in bounded memory, and the highest one."""
    sampler, first_row, highest = Sampler[Times](_TIME_SAMPLE), 0, -np.inf
    for times in timeline:
        numbers = first_row + np.arange(len(times.positions))
        # With these keys, thinning leaves every second row, then every fourth, and so on.
        keys = 0.5 / np.where(numbers > 0, numbers & -numbers, np.inf)
        sampler.add(times, np.where(np.isnan(times.positions), 1, keys))
        first_row, highest = first_row + len(numbers), np.nanmax(times.positions, initial=highest)
    sample = np.concatenate([np.zeros(0), *(times.positions for times in sampler.batches)])
    return sample if sampler.fraction == 1 else np.append(sample, highest)


def _cut_between_rows(timeline: Iterable[Times], fraction: float, time: str) -> Cut:
    sample = _sample_positions(timeline)
    if not sample.size:
        raise _NoCut(f'"{time}" holds no date or number')
    later = sample[sample > sample.min()]
    if not later.size:
        raise _NoCut(f'"{time}" has one value, so no row is later')
    start = float(max(np.quantile(sample, 1 - fraction, method="higher"), later.min()))
    return Cut(start, float(np.mean(sample >= start)))


def _cut_between_groups(timeline: Iterable[Times], fraction: float, time: str, group: str) -> Cut:
    """Hold out the groups that start last, with about that fraction of the rows."""
    tables = [_table(np.zeros(0, np.int64), np.zeros(0))]
    for positions, used, keys in timeline:
        used = used & ~np.isnan(positions)
        tables.append(_table(keys[used], positions[used]))
        if sum(map(len, tables[1:])) > max(len(tables[0]), _ROWS_TO_MERGE):
            tables = [_merged(tables)]
    groups = _merged(tables).sort_by("start")
    keys, starts, ends, rows = (groups[n].to_numpy() for n in ("key", "start", "end", "rows"))
    if not (later := starts[starts > starts.min(initial=np.inf)]).size:
        raise _NoCut(f'no group of "{group}" starts later than the others by "{time}"')
    place = np.searchsorted(np.cumsum(rows), (1 - fraction) * rows.sum(), "right")
    start = float(max(starts[min(place, len(starts) - 1)], later[0]))
    held, straddling = rows[starts >= start].sum(), rows[(starts < start) & (ends >= start)].sum()
    is_clean = bool(straddling <= _MOST_STRADDLING * held)
    return Cut(start, float(held / rows.sum()), np.sort(keys[starts >= start]), is_clean)


def _table(keys: np.ndarray, times: np.ndarray) -> pa.Table:
    return pa.table(
        {"key": keys, "start": times, "end": times, "rows": np.ones(len(keys), np.int64)}
    )


def _merged(tables: list[pa.Table]) -> pa.Table:
    totals = [("start", "min"), ("end", "max"), ("rows", "sum")]
    merged = pa.concat_tables(tables).group_by("key").aggregate(totals)
    return merged.rename_columns({f"{name}_{total}": name for name, total in totals})


def _is_among(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """As `np.isin`, which would sort the second array again for every batch."""
    return np.searchsorted(sorted_keys, keys, "right") > np.searchsorted(sorted_keys, keys)
