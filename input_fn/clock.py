"""A log's clock: the column that says when each row happened, and how to read it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from feature_builder.parsing.cells import cells_of
from feature_builder.parsing.numbers import parse_numbers
from feature_builder.parsing.times import COMPACT, NUMERIC, iso_text, read_times
from feature_builder.parsing.zones import DAY, UTC, offsets_of
from input_fn.readers import match_names
from input_fn.source import RawBatch

DAYS = "days"  # the layout of numbers that count days, as the folders `day=10` and `day=11` do
SEQUENCE = "sequence"  # the layout of numbers that only put the rows in order

_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# 0001-01-01 and 9999-12-31 stand for no time.
_EARLIEST, _LATEST = np.array(["1000", "9999"], "datetime64[s]").astype(float)


class Clock(BaseModel, frozen=True):
    column: str
    layout: str | None = None  # `DAYS`, `SEQUENCE`, or one that `read_times` takes
    zone: str = UTC  # in which days begin, and of the times that name none
    ignores_offsets: bool = False  # a time is what is written in it, whatever its zone
    # Where `column` is only the day of the month, or has no hours: the columns that complete it.
    year: str | None = None
    month: str | None = None
    hour: str | None = None
    arrivals: dict[str, "Clock"] = {}  # by column, how to read the times at which labels arrive

    @property
    def columns(self) -> list[str]:
        return [name for name in (self.year, self.month, self.column, self.hour) if name]

    @property
    def has_days(self) -> bool:
        """If not, its times are mere numbers. They order the rows, but measure no duration."""
        return self.layout != SEQUENCE

    @property
    def has_dates(self) -> bool:
        return self.layout not in (DAYS, SEQUENCE)

    def in_own_numbers(self) -> "Clock":
        """If the column holds numbers, return a clock whose times are those very numbers."""
        is_numeric = self.layout in (DAYS, *NUMERIC, *COMPACT)
        return Clock(column=self.column, layout=SEQUENCE) if is_numeric else self

    def days(self, times: np.ndarray) -> np.ndarray:
        """Return each time's day in the zone, counted from 1970. Without `has_days`, it is 0."""
        if not self.has_days:
            return np.zeros(len(times), np.int64)
        return ((times + offsets_of(self.zone).at(times)) // DAY).astype(np.int64)

    def day_name(self, day: int) -> str:
        return str(np.datetime64(int(day), "D")) if self.has_dates else f"{self.column}={day}"

    def time_name(self, time: float) -> str:
        if not self.has_dates:
            return f"{time / DAY if self.has_days else time:.15g}"
        times = np.array([time])
        return iso_text(times + offsets_of(self.zone).at(times))[0].as_py()

    def read(self, batch: RawBatch) -> np.ndarray | None:
        """Return [B] Unix seconds, NaN where unreadable, or None if the batch lacks a column."""
        found = match_names(self.columns, batch.columns)
        columns = {name: batch.columns[own] for name, own in found.items()}
        if len(found) < len(self.columns) or any(
            pa.types.is_nested(column.type) for column in columns.values()
        ):
            return None
        if self.year and self.month:
            parts = (_numbers(name, columns) for name in (self.year, self.month, self.column))
            times = self._instants_of_dates(*parts)
        elif not self.has_dates:
            times = _numbers(self.column, columns) * (DAY if self.has_days else 1)
        else:
            times = self._instants(columns)
            times = np.where((times > _EARLIEST) & (times < _LATEST), times, np.nan)
        return times + 3600 * np.nan_to_num(_numbers(self.hour, columns)) if self.hour else times

    def _instants(self, columns: dict[str, pa.Array]) -> np.ndarray:
        column = columns[self.column]
        if pa.types.is_timestamp(column.type) and not (column.type.tz and self.ignores_offsets):
            # Its ticks give the same times as its text would, many times as fast.
            ticks = column.cast(pa.int64()).fill_null(0).to_numpy()
            is_null = pc.is_null(column).to_numpy(zero_copy_only=False)
            seconds = np.where(is_null, np.nan, ticks // _TICKS_A_SECOND[column.type.unit])
            return seconds if column.type.tz else self._instants_of_clock_times(seconds)
        cells = cells_of(self.column, columns)
        times = read_times(cells.tokens, self.column, self.layout)
        return (times.written if self.ignores_offsets else times.instants(self.zone))[cells.index]

    def _instants_of_dates(
        self, year: np.ndarray, month: np.ndarray, day: np.ndarray
    ) -> np.ndarray:
        months = (year - 1970) * 12 + month - 1
        firsts = np.nan_to_num(months).astype("datetime64[M]").astype("datetime64[D]").astype(float)
        days = np.where(np.isnan(months), np.nan, firsts + day - 1)
        return self._instants_of_clock_times(days * DAY)

    def _instants_of_clock_times(self, seconds: np.ndarray) -> np.ndarray:
        return seconds - offsets_of(self.zone).at_clock_times(seconds)


def _numbers(name: str, columns: dict[str, pa.Array]) -> np.ndarray:
    cells = cells_of(name, columns)
    return parse_numbers(cells.tokens, name, ".").values[cells.index]
