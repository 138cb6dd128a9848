"""Find a log's clock, from its first rows and its folders, so that all partitions read it alike."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder import time_columns
from feature_builder.errors import InputError, suggestion
from feature_builder.options import FeatureOptions
from feature_builder.parsing.cells import Cells, cells_of
from feature_builder.parsing.numbers import parse_numbers, spells_missing
from feature_builder.parsing.times import read_times
from feature_builder.parsing.zones import DAY, LOCAL, UTC, zone_of
from input_fn.clock import DAYS, SEQUENCE, Clock
from input_fn.files import list_files
from input_fn.log import Log, column_of
from input_fn.readers import match_names
from input_fn.source import RawBatch

Features = Mapping[str, FeatureOptions]

_GLANCE = 200  # rows, which show whether a column is worth reading
_MOSTLY = 0.95
_LONGEST_LOG = 3 * 365 * DAY  # times that span more, in no order, are more likely dates of birth
_FORMATS_WITHOUT_TIMES = ("criteo", "libsvm", "libffm")


class FoundClock(NamedTuple):
    clock: Clock | None
    doubt: str | None = None  # why a log that has times has no clock


class _Candidate(NamedTuple):
    clock: Clock
    times: np.ndarray  # [B] of the first rows

    @property
    def is_filled(self) -> bool:
        return np.isfinite(self.times).mean() >= _MOSTLY

    @property
    def is_in_order(self) -> bool:
        """Whether the rows follow it, one way or the other, far more often than by chance."""
        steps = np.diff(self.times[np.isfinite(self.times)])
        rises, falls = np.sum(steps > 0), np.sum(steps < 0)
        return bool(max(rises, falls) >= max(_MOSTLY * (rises + falls), 3))


def named_clock(log: Log, name: str, features: Features) -> Clock:
    """Return the clock of a column that the user has named. It may be a mere counter."""
    log = log.with_head_apart()
    for batch in _batches_with_rows(log):
        if batch.sparse and not match_names([name], batch.columns):
            continue
        cells = column_of(batch, name, "--time")
        if spells_missing(cells.tokens).all():
            continue
        if clock := _of_date_folders(name, batch.columns, _folders(log), features):
            return clock
        if clock := _of_column(log, batch, name, features, is_declared=True):
            return _with_hours(clock, _folders(log))
        counts_days = time_columns.names_a_day(name)
        return Clock(column=name, layout=DAYS if counts_days else SEQUENCE)
    hint = suggestion(name, next(_batches_with_rows(log)).columns)
    raise InputError(f'--time "{name}" holds no date or number. Name another column. {hint}')


def with_arrivals(log: Log, features: Features) -> Log:
    """Settle how to read the times at which the log's late labels arrive."""
    arrivals = {}
    for target in (target for target in log.targets if target.time):
        name, option = str(target.time), f"[labels.{target.name}] time"
        if not (log.clock and log.clock.has_days):
            raise InputError(f"{option} needs the time of each row too. Name it with --time.")
        if match_names([name], log.clock.columns):
            raise InputError(f'{option} "{name}" is the clock. Name when the label arrived.')
        column_of(next(_batches_with_rows(log.with_head_apart())), name, option)
        try:
            own = named_clock(log, name, features)
        except InputError as error:
            raise InputError(str(error).replace("--time", option)) from error
        if own.has_dates != log.clock.has_dates:
            raise InputError(
                f'{option} "{name}" must tell the time as the clock "{log.clock.column}" does: '
                "both in dates, or both in numbers of days."
            )
        zone = _options_of(name, features).zone or (log.clock.zone if own.zone == UTC else own.zone)
        layout = own.layout if own.has_dates else DAYS
        arrivals[name] = Clock(column=name, layout=layout, zone=zone)
    if not (log.clock and arrivals):
        return log
    return dataclasses.replace(log, clock=log.clock.model_copy(update={"arrivals": arrivals}))


def find_clock(log: Log, features: Features) -> FoundClock:
    """Choose the column that plainly says when each row happened, or else folders of days."""
    folders = _folders(log)
    if log.source.format in _FORMATS_WITHOUT_TIMES and not folders:
        return FoundClock(None)
    log = log.with_head_apart()
    if (batch := next(_batches_with_rows(log), None)) is None:
        return FoundClock(None)
    others = {*match_names([*log.target_columns, *folders], batch.columns).values()}
    found = [
        candidate
        for name in batch.columns
        if name not in others and (candidate := _candidate(log, batch, name, features))
    ]
    likely = _most_likely([each for each in found if each.is_filled], batch)
    if likely and _agree(likely):
        return FoundClock(max(likely, key=lambda each: len(np.unique(each.times))).clock)
    if (clock := _of_folders(log, batch, folders, features)) or not found:
        return FoundClock(clock)
    names = ", ".join(f'"{each.clock.column}"' for each in likely or found)
    if likely:
        return FoundClock(None, f"{names} may each say when a row happened, and they differ")
    return FoundClock(None, f"the times in {names} do not seem to say when each row happened")


def clocks_of_columns(log: Log, batch: RawBatch) -> list[Clock]:
    """Return one for each of a batch's columns that holds times, or numbers of days."""
    found = {name: _candidate(log, batch, name, {}) for name in batch.columns}
    days = [name for name, own in found.items() if not own and time_columns.names_a_day(name)]
    return [own.clock for own in found.values() if own] + [
        Clock(column=n, layout=DAYS) for n in days
    ]


def _most_likely(candidates: list[_Candidate], batch: RawBatch) -> list[_Candidate]:
    by_name = [each for each in candidates if time_columns.names_the_event(each.clock.column)]
    rest = [each for each in candidates if not time_columns.names_another_event(each.clock.column)]
    return (
        [each for each in by_name if each.is_in_order and not _agree(by_name)]
        or by_name
        or [each for each in rest if each.is_in_order]
        or [each for each in rest if not _is_an_attribute(each, batch)]
    )


def _agree(candidates: list[_Candidate]) -> bool:
    """A date beside a time, or a client's time beside the server's, makes no second clock."""
    first, *others = (each.times for each in candidates)
    return all(np.mean(np.abs(times - first) > 1.5 * DAY) <= 1 - _MOSTLY for times in others)


def _is_an_attribute(candidate: _Candidate, batch: RawBatch) -> bool:
    """Tell whether the times belong to something that recurs in the log, such as an item."""
    times = np.nan_to_num(candidate.times)
    if np.nanmax(candidate.times) - np.nanmin(candidate.times) > _LONGEST_LOG:
        return True
    for name, column in batch.columns.items():
        if name != candidate.clock.column and (cells := _single_cells(name, column)):
            order = np.argsort(cells.index, kind="stable")
            # Rows that are next to each other may be of one request, and so of one time.
            recurs = (np.diff(cells.index[order]) == 0) & (np.diff(order) > 1)
            if recurs.mean() > 0.1 and np.mean(np.diff(times[order])[recurs] == 0) >= _MOSTLY:
                return True
    return False


def _candidate(log: Log, batch: RawBatch, name: str, features: Features) -> _Candidate | None:
    column, given = batch.columns[name], _options_of(name, features)
    if not (glance := _single_cells(name, column[:_GLANCE])):
        return None
    tokens = glance.tokens.take(np.unique(glance.index))
    tokens = tokens.filter(~spells_missing(tokens))
    if not (
        given.format
        or time_columns.look_like_dates(tokens)
        or time_columns.layout_of_numbers(name, tokens, np.ones(len(tokens)))
    ):
        return None
    with contextlib.suppress(InputError):  # if the column is a feature, its kind will say so
        clock = _of_column(log, batch, name, features)
        if clock and (times := clock.read(batch)) is not None:
            return _Candidate(clock, times)
    return None


def _of_column(
    log: Log, batch: RawBatch, name: str, features: Features, is_declared: bool = False
) -> Clock | None:
    """Return how to read a column's times, or None if it holds mere numbers or other text."""
    cells, given = column_of(batch, name, "--time"), _options_of(name, features)
    rows = np.bincount(cells.index, minlength=len(cells.tokens))
    layout = given.format or time_columns.layout_of_numbers(name, cells.tokens, rows, is_declared)
    if not layout and rows @ np.isfinite(parse_numbers(cells.tokens, name, ".").values) > 0:
        tokens = cells.tokens.filter(~spells_missing(cells.tokens))
        if not time_columns.look_like_dates(tokens):
            return None
    times = read_times(cells.tokens, name, layout or _order_of_dates(log, name))
    zone = given.zone or getattr(_column(batch, name).type, "tz", None) or UTC
    is_zoned = np.isfinite(times.written - times.offsets)
    if is_zoned.any() and cells.storage != "time" and not given.zone:
        zone = zone_of(times.instants(UTC)[is_zoned], times.offsets[is_zoned])
    return Clock(column=name, layout=times.layout, zone=UTC if zone == LOCAL else zone)


def _order_of_dates(log: Log, name: str) -> str | None:
    """Read on for as long as either the day or the month may come first."""
    ambiguity = None
    for batch in _batches_with_rows(log):
        if not match_names([name], batch.columns):
            continue
        try:
            times = read_times(column_of(batch, name, "--time").tokens, name)
        except InputError as error:
            ambiguity = ambiguity or error
            continue
        if times.layout or not (ambiguity or _has_year_last(batch, name)):
            return times.layout
    if ambiguity:
        raise ambiguity
    return None


def _has_year_last(batch: RawBatch, name: str) -> bool:
    """01/01/2024 can be read, but says nothing of the order."""
    tokens = column_of(batch, name, "--time").tokens
    return bool(pc.any(pc.match_substring_regex(tokens, r"^\d\d?[-/.]\d\d?[-/.]")).as_py())


def _of_folders(log: Log, batch: RawBatch, folders: list[str], features: Features) -> Clock | None:
    targets = match_names(log.target_columns, folders).values()
    names = [name for name in match_names(folders, batch.columns) if name not in targets]
    clocks = []
    for name in names:
        if clock := _of_date_folders(name, batch.columns, folders, features):
            return clock
        if time_columns.names_another_event(name):
            continue
        if (dated := _candidate(log, batch, name, features)) and dated.is_filled:
            clocks.append(dated.clock)
        elif time_columns.names_a_day(name) and not _named("month", folders):
            counter = Clock(column=name, layout=DAYS)
            if (times := counter.read(batch)) is not None and np.isfinite(times).all():
                clocks.append(counter)
    clocks = [each for each in clocks if time_columns.names_the_event(each.column)] or clocks
    return _with_hours(clocks[-1], folders) if clocks else None  # the innermost is the finest


def _of_date_folders(
    name: str, columns: Mapping[str, pa.Array], folders: list[str], features: Features
) -> Clock | None:
    """Return the clock of `year=2024/month=5/day=3`, if `name` is its day."""
    year, month = _named("year", folders), _named("month", folders)
    if not (year and month and match_names([name], [_named("day", folders) or ""])):
        return None
    day = cells_of(own := match_names([name], columns)[name], {own: columns[own]})
    if not (parse_numbers(day.tokens, name, ".").values[day.index] <= 31).all():
        return None
    zone = _options_of(name, features).zone or UTC
    return _with_hours(Clock(column=name, year=year, month=month, zone=zone), folders)


def _with_hours(clock: Clock, folders: list[str]) -> Clock:
    hour = _named("hour", folders) if match_names([clock.column], folders) else None
    return clock if hour == clock.column else clock.model_copy(update={"hour": hour})


def _named(unit: str, folders: list[str]) -> str | None:
    short = {"year": ("y", "yr", "yyyy"), "month": ("m", "mo"), "day": ("d", "dd")}
    names = (unit, *short.get(unit, ("h", "hr", "hh")))
    return next((name for name in folders if name.casefold() in names), None)


def _folders(log: Log) -> list[str]:
    """Return the names of the partition folders, the outermost first."""
    files = list_files(log.source.paths)
    return list(dict.fromkeys(name for file in files for name in file.partitions))


def _batches_with_rows(log: Log) -> Iterator[RawBatch]:
    return (batch for batch in log.batches() if batch.rows)


def _column(batch: RawBatch, name: str) -> pa.Array:
    return batch.columns[match_names([name], batch.columns)[name]]


def _single_cells(name: str, column: pa.Array) -> Cells | None:
    with contextlib.suppress(InputError):
        return None if pa.types.is_nested(column.type) else cells_of(name, {name: column})
    return None


def _options_of(name: str, features: Features) -> FeatureOptions:
    own = match_names([name], features).get(name)
    return features[own] if own else FeatureOptions()
