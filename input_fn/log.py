"""A click log: its batches, with each row's label and weight."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.errors import InputError, suggestion
from feature_builder.parsing.cells import Cells, cells_of
from feature_builder.parsing.numbers import Decimal, mark_of_counts, parse_numbers, spells_missing
from feature_builder.parsing.zones import DAY
from input_fn.clock import Clock
from input_fn.files import list_files
from input_fn.readers import batches_of_table, format_of, limits, match_names, read
from input_fn.readers.stream import CHUNKED_FORMATS, files_of
from input_fn.side_table import SideTables
from input_fn.source import FileRanges, RawBatch, Source

_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}
_HEAVIEST = 1e30
_NEARLY_FULL = 0.999  # a mean of 1, but for rounding


class Target(NamedTuple):
    """How to read one of a log's labels."""

    name: str
    positive: str | None = None
    given: int | None = None  # the place of the label that it needs
    time: str | None = None  # the column that says when it arrived, if that may be late
    window: float = 0  # the seconds within which it must, to count


@dataclass(frozen=True)
class Log:
    source: Source
    positive: str | None = None
    weight: str | None = None
    impressions: str | None = None
    decimal: Decimal | None = None
    table: pa.Table | None = None  # rows in memory, in place of the source's files
    group: str | None = None
    clock: Clock | None = None
    needs_times: bool = False  # a row with no time is bad. Otherwise it has its neighbour's.
    weight_scale: float = 1.0
    without_days: Sequence[int] = ()  # of the clock; their rows are dropped
    targets: Sequence[Target] = ()  # all labels, the source's first, unless that is plain and alone
    known_until: float | None = None  # up to when it holds every late label that has arrived
    side_tables: SideTables | None = None  # whose columns the labelled rows get
    # Of a partition: its first row's number, the whole log's non-click, and any parsed batches.
    first_row: int = 0
    non_click: float | None = None
    stored: Sequence[Callable[[], RawBatch]] | None = None

    @property
    def target_columns(self) -> list[str]:
        others = [name for target in self.targets for name in (target.name, target.time)]
        return [
            name for name in (self.source.label, self.weight, self.impressions, *others) if name
        ]

    @property
    def has_late_labels(self) -> bool:
        return any(target.time for target in self.targets)

    def batches(self) -> Iterator[RawBatch]:
        if self.table is None:
            return read(self.source)
        return (
            replace(batch, skip_bad_rows=self.source.skip_bad_rows)
            for batch in batches_of_table(self.table, "the frame")
        )

    def labelled(self) -> Iterator[RawBatch]:
        first_row = self.first_row
        for batch in (load() for load in self.stored) if self.stored else self._read_labels():
            if self.known_until is not None:
                batch = replace(batch, known_until=np.full(batch.rows, self.known_until))
            yield replace(batch, first_row=first_row)
            first_row += batch.rows

    def with_ranges(self, ranges: FileRanges) -> "Log":
        return replace(self, source=replace(self.source, ranges=ranges))

    def with_head_apart(self) -> "Log":
        """Give the first chunk a range of its own, so that reading it parses no others ahead."""
        if self.table is not None:
            return self
        whole = self.source.ranges or files_of(self.source)
        (file, format_name), *others = whole.files
        if format_name not in CHUNKED_FORMATS:
            return self.with_ranges(whole)
        spans = (0, limits.BLOCK_BYTES), (limits.BLOCK_BYTES, math.inf)
        first = [(replace(file, span=span), format_name) for span in spans]
        return self.with_ranges(replace(whole, files=[*first, *others]))

    def with_full_weights(self) -> "Log":
        """Scale light weights up to a mean of 1. Heavier ones stay, and count as copies of rows.

        Only a log whose first rows are light is read to its end for this.
        """
        if not (self.weight or self._carries_weights):
            return self
        total = rows = 0.0
        for batch in (batch for batch in self.with_head_apart().batches() if batch.rows):
            weights = _Rows(batch, self).weights()
            weights = weights[(weights > 0) & (weights < _HEAVIEST)]
            total, rows = total + weights.sum(), rows + len(weights)
            if total >= _NEARLY_FULL * rows > 0:
                return self
        return replace(self, weight_scale=float(rows / total)) if total else self

    @property
    def _carries_weights(self) -> bool:
        paths = self.source.paths
        return bool(paths) and (self.source.format or format_of(list_files(paths)[0])) == "vw"

    def read_conventions(self) -> tuple[float | None, list[str]]:
        """Return how the first rows write a non-click, and how they spell their columns."""
        negatives, spellings = set[float](), dict[str, object]()
        for batch in self._read_labels(negatives):
            spellings |= dict.fromkeys(() if batch.case_sensitive else batch.columns)
            if negatives or (batch.rows and (self.positive is not None or self.impressions)):
                break
        return min(negatives, default=None), list(spellings)

    def _read_labels(self, negatives: set[float] | None = None) -> Iterator[RawBatch]:
        if negatives is None:
            negatives = set() if self.non_click is None else {self.non_click}
        for batch in self.batches():
            if batch.rows:
                batch = self._of_wanted_days(self._label(batch, negatives))
                yield self.side_tables.added_to(batch) if self.side_tables else batch
            else:
                groups = np.zeros(0, np.int64) if self.group else None
                yield replace(batch, groups=groups, times=np.zeros(0) if self.clock else None)

    def _of_wanted_days(self, batch: RawBatch) -> RawBatch:
        if not (self.without_days and self.clock) or batch.times is None:
            return batch
        is_dropped = np.isin(self.clock.days(batch.times), self.without_days)
        return batch.taken(np.flatnonzero(~is_dropped)) if is_dropped.any() else batch

    def _label(self, batch: RawBatch, negatives: set[float]) -> RawBatch:
        rows = _Rows(batch, self)
        weights = rows.weights() * self.weight_scale
        shown = rows.amounts(self.impressions, "--impressions") if self.impressions else None
        first, *others = self.targets or [Target(self.source.label, self.positive)]
        columns = [rows.labels(first, shown, negatives)]
        columns += [rows.labels(target, shown, set()) for target in others]
        groups = rows.groups(self.group) if self.group else None
        batch = rows.with_times(self.clock) if self.clock else batch
        if self.targets:
            batch = rows.with_outcomes(batch, np.stack(columns, axis=1))
        labels = np.where(
            rows.bad, 0, columns[0] if batch.outcomes is None else batch.outcomes[:, 0]
        )
        weights = np.where(rows.bad, 0, weights if shown is None else weights * shown)
        skipped = batch.skipped + int(rows.bad.sum())
        return replace(batch, labels=labels, weights=weights, skipped=skipped, groups=groups)


def with_times(batch: RawBatch, times: np.ndarray | None) -> RawBatch:
    """Take in what a clock has read. A row with no time borrows its neighbour's."""
    if times is None or not (is_known := np.isfinite(times)).any():
        return batch
    if is_known.all():
        return replace(batch, times=times)
    last_known = np.where(is_known, np.arange(len(times)), is_known.argmax())
    return replace(batch, times=times[np.maximum.accumulate(last_known)], borrows_time=~is_known)


def column_of(batch: RawBatch, name: str, option: str) -> Cells:
    """Return the single-valued column that an option names."""
    if not (found := match_names([name], batch.columns)):
        raise no_such_column(batch, name, option)
    cells = cells_of(found[name], batch.columns)
    if cells.lengths is not None:
        raise InputError(f'{batch.path}: {option} "{name}" holds lists, expected one value a row.')
    return cells


def no_such_column(batch: RawBatch, name: str, option: str) -> InputError:
    return InputError(
        f'{batch.path} has no column "{name}". {suggestion(name, batch.columns)} '
        f"Name it with {option}; a file with no header needs --names or --format."
    )


class _Rows:
    """Reads a batch's labels, weights, groups and times, and refuses or marks the bad rows."""

    def __init__(self, batch: RawBatch, log: Log) -> None:
        self._batch, self._log = batch, log
        self.bad = np.zeros(batch.rows, bool)

    def amounts(self, name: str, option: str) -> np.ndarray:
        cells = column_of(self._batch, name, option)
        is_text = cells.storage == "cell"
        decimal = self._log.decimal or (mark_of_counts(cells.tokens) if is_text else None)
        amounts = parse_numbers(cells.tokens, name, decimal).values[cells.index]
        self.refuse(~((amounts >= 0) & (amounts < _HEAVIEST)), name, "expected a number from 0 up")
        return amounts

    def weights(self) -> np.ndarray:
        batch, name, weights = self._batch, self._log.weight, np.ones(self._batch.rows)
        if batch.importance is not None:
            weights = batch.importance.cast(pa.float64()).fill_null(1).to_numpy()
        return weights * self.amounts(name, "--weight") if name else weights

    def with_times(self, clock: Clock) -> RawBatch:
        times = clock.read(self._batch)
        is_known = np.zeros(self._batch.rows, bool) if times is None else np.isfinite(times)
        if (self._log.needs_times or self._log.has_late_labels) and not is_known.all():
            for name in clock.columns:
                column_of(self._batch, name, "--time")
            expected = "a date or a time" if clock.has_dates else "a number, as in the first rows"
            self.refuse(~is_known, clock.column, f"but --time needs {expected}")
        return with_times(self._batch, times)

    def groups(self, name: str) -> np.ndarray:
        cells = column_of(self._batch, name, "--group")
        self.refuse(~cells.filled, name, "but --group needs a value in every row")
        # These keys are the same in any file, format and release.
        tokens = cells.tokens.cast(pa.binary()).to_pylist()
        digests = b"".join(hashlib.blake2b(token, digest_size=8).digest() for token in tokens)
        return np.frombuffer(digests, "<i8")[cells.index]

    def with_outcomes(self, batch: RawBatch, outcomes: np.ndarray) -> RawBatch:
        """Take the labels [B, L] as written. One that arrived after its window does not count."""
        targets, arrivals = self._log.targets, np.full(outcomes.shape, np.nan)
        for place, target in enumerate(targets):
            if target.given is not None:
                reason = f'but it needs "{targets[target.given].name}", which this row lacks'
                self.refuse(outcomes[:, place] > outcomes[:, target.given], target.name, reason)
        for place, target in enumerate(targets):
            if target.time:
                arrivals[:, place] = self._arrivals(batch, target, outcomes[:, place] > 0)
                outcomes[:, place] = np.isfinite(arrivals[:, place])
        for _ in targets:  # a label falls with the one that it needs, down a funnel of any length
            for place, target in enumerate(targets):
                if target.given is not None:
                    outcomes[:, place] = outcomes[:, [place, target.given]].min(axis=1)
        outcomes[self.bad], arrivals[outcomes == 0] = 0, np.nan
        arrivals[self.bad] = np.nan
        return replace(
            batch, outcomes=outcomes, arrivals=arrivals if self._log.has_late_labels else None
        )

    def _arrivals(self, batch: RawBatch, target: Target, has_label: np.ndarray) -> np.ndarray:
        name, clock = str(target.time), self._log.clock
        assert clock
        if (times := clock.arrivals[name].read(batch)) is None:
            if not batch.sparse:
                column_of(batch, name, f"[labels.{target.name}] time")
            times = np.full(batch.rows, np.nan)
        shown = np.zeros(batch.rows) if batch.times is None else batch.times
        self.refuse(has_label & np.isnan(times), target.name, f'but "{name}" does not say when')
        # A date alone is before the row's own time of that day, and two clocks may disagree a bit.
        self.refuse(has_label & (times <= shown - DAY), name, f'before the row\'s "{clock.column}"')
        # Such a label is known only at the end of its day, unless the rows too have dates alone.
        is_mere_date = _is_midnight(times, clock) & ~_is_midnight(shown, clock)
        times = np.maximum(np.where(is_mere_date, times + DAY - 1, times), shown)
        in_time = times - shown <= target.window + is_mere_date * DAY
        return np.where(has_label & in_time, np.minimum(times, shown + target.window), np.nan)

    def labels(self, target: Target, shown: np.ndarray | None, negatives: set[float]) -> np.ndarray:
        """Given how often each row was `shown`, the label counts clicks."""
        name = target.name
        if shown is not None:
            clicks = self.amounts(name, "--label")
            self.refuse(clicks > shown, name, f'more than its "{self._log.impressions}"')
            return clicks / np.where(shown > 0, shown, 1)
        cells = column_of(self._batch, name, "--label")
        words = pc.utf8_lower(pc.utf8_trim_whitespace(cells.tokens))
        numbers = _as_numbers(words)
        # A join leaves the cell empty where no later label has come.
        may_be_empty = bool(target.time) or target.given is not None
        is_empty = spells_missing(words)[cells.index]
        if (positive := target.positive) is not None:
            self.refuse(is_empty & (not may_be_empty), name, "expected a value")
            wanted = pa.array([positive.strip().lower()])
            same_word = pc.is_in(words, wanted).to_numpy(zero_copy_only=False)
            return (same_word | (numbers == _as_numbers(wanted)))[cells.index].astype(float)
        labels = numbers[cells.index]
        self.refuse(
            ~np.isin(labels, (-1, 0, 1)) & ~(is_empty & may_be_empty),
            name,
            "expected 0 or 1. Name the value that means a click with --positive, or, if it counts "
            "clicks, pass --impressions COL",
        )
        if not negatives:
            negatives.update(labels[labels <= 0][:1])
        third = (labels <= 0) & ~np.isin(labels, list(negatives))
        self.refuse(
            third, name, "but the log has both 0 and -1. If neither is a click, pass --positive 1"
        )
        return (labels == 1).astype(float)

    def refuse(self, rows: np.ndarray, name: str, reason: str) -> None:
        if rows.any() and not self._log.source.skip_bad_rows:
            row, cells = int(rows.argmax()), column_of(self._batch, name, "")
            token = cells.tokens[cells.index[row]].as_py()
            shown = f'"{token}"' if token else "empty"
            raise InputError(
                f'{self._batch.place(row)}: "{name}" is {shown}, {reason}. '
                "--skip-bad-rows drops such rows."
            )
        self.bad |= rows


def _is_midnight(times: np.ndarray, clock: Clock) -> np.ndarray:
    known = np.nan_to_num(times)
    return clock.days(known) != clock.days(known - 1)


def _as_numbers(words: pa.Array) -> np.ndarray:
    numbers = parse_numbers(pc.replace_substring(words, ",", "."), "label", ".").values
    word = pc.index_in(words, pa.array(list(_WORDS))).fill_null(-1).to_numpy()
    return np.where(word >= 0, np.array(list(_WORDS.values()))[word], numbers)
