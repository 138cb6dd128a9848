"""What a reader is given, and what it yields."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from feature_builder.sampling import uniform
from input_fn.files import LogFile

_NOT_YET = functools.partial(np.zeros, 0)
_BY_ROW: tuple[str, ...] = (
    "labels",
    "weights",
    "groups",
    "times",
    "borrows_time",
    "train",
    "valid",
)
_BY_ROW += ("outcomes", "arrivals", "known_until", "known_since", "unmatched")


@dataclass(frozen=True)
class FileRanges:
    """All of a log's files, or some consecutive ones, each with the `span` to read."""

    files: Sequence[tuple[LogFile, str]]  # each with its format
    declared: Sequence[str]  # the columns that the files of the whole log declare
    spellings: Sequence[str] = ()  # the columns of the whole log's first rows


@dataclass(frozen=True)
class Source:
    """Where a log is, and how to read it."""

    paths: tuple[str, ...]  # files, folders or globs, on disk or in object storage
    format: str | None = None  # by default, from each file's name
    names: tuple[str, ...] | None = None  # for delimited text with no header
    label: str = "label"  # also the name of the label in formats that have no names
    keep: tuple[str, ...] = ()  # columns also wanted exactly as written
    skip_bad_rows: bool = False
    without_files: tuple[str, ...] = ()  # addresses among the `paths` that are never opened
    ranges: FileRanges | None = None  # to read in place of the whole log

    @property
    def description(self) -> str:
        return ", ".join(str(LogFile(path)) for path in self.paths) or "the frame"


@dataclass(frozen=True)
class Places:
    """Says where a batch's rows are. Unlike a closure, it can be pickled."""

    prefix: str  # "train.csv line"
    numbers: Sequence[int] | np.ndarray
    # Of a batch of several files, whose `prefix` then names none: each row's place among them.
    paths: Sequence[str] = ()
    files: np.ndarray | None = None

    def __call__(self, row: int) -> str:
        path = "" if self.files is None else f"{self.paths[self.files[row]]} "
        return f"{path}{self.prefix} {self.numbers[row]}"

    def taken(self, rows: Sequence[int] | np.ndarray) -> "Places":
        rows = np.asarray(rows, np.int64)
        if isinstance(self.numbers, range):
            return Places(self.prefix, self.numbers.start + rows)
        files = None if self.files is None else self.files[rows]
        return replace(self, numbers=np.asarray(self.numbers)[rows], files=files)


def taken_cells(column: pa.Array, rows: np.ndarray | pa.Array) -> pa.Array:
    """As `take`, whose dictionary would keep the values of the rows that are left out."""
    taken = column.take(rows)
    is_coded = pa.types.is_dictionary(column.type)
    return taken.dictionary_decode().dictionary_encode() if is_coded else taken


@dataclass(frozen=True)
class RawBatch:
    """B consecutive rows of one file, or of several small ones, with their columns as Arrow arrays.

    Delimited text gives dictionary-encoded, trimmed strings; typed formats keep their types.
    A multi-valued column is a list column. Real values on its features are a second list column,
    `<column>_values`, of the same lengths. Both null and "" mean missing.
    """

    columns: dict[str, pa.Array]
    rows: int
    path: str  # of its first file
    place: Callable[[int], str]  # a row's index in the batch -> "train.csv line 1042"
    sparse: bool = False  # whether a column that is absent from the batch is merely missing
    kept: dict[str, pa.Array] = field(default_factory=dict)  # `Source.keep`, untrimmed
    importance: pa.Array | None = None  # row weights that the format itself carries
    skipped: int = 0  # bad rows: those dropped since the previous batch, and those that weigh 0
    skip_bad_rows: bool = False  # as in `Source`, for the faults that only a schema shows
    case_sensitive: bool = False  # whether `Site` and `site` are two columns
    absent: frozenset[str] = frozenset()  # empty here, since only other files have them
    outer: frozenset[str] = frozenset()  # from the folders above the log, and alike in every row

    # `Log.labelled` adds these.
    first_row: int = 0  # its number in its own log
    labels: np.ndarray = field(default_factory=_NOT_YET)  # [B]; a summed row has its click rate
    weights: np.ndarray = field(default_factory=_NOT_YET)  # [B]
    groups: np.ndarray | None = None  # [B] keys, if the log names a column of groups
    times: np.ndarray | None = None  # [B] Unix seconds, never NaN, if the rows have the log's clock
    borrows_time: np.ndarray | None = None  # [B] which rows had none, and have a neighbour's
    outcomes: np.ndarray | None = None  # [B, L] every label, if the log has `targets`
    # With late labels: when each arrived, or else NaN; and up to when the log knows of arrivals.
    arrivals: np.ndarray | None = None  # [B, L]
    known_until: np.ndarray | None = None  # [B]
    known_since: np.ndarray | None = None  # [B] of a restated row, its earlier `known_until`
    unmatched: np.ndarray | None = None  # [B, J] once joined: 1 where a side table has no entry

    # A `Split` adds each row's weight [B] in each use.
    train: np.ndarray = field(default_factory=_NOT_YET)
    valid: np.ndarray = field(default_factory=_NOT_YET)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    @property
    def row_numbers(self) -> np.ndarray:
        return self.first_row + np.arange(self.rows)

    @property
    def files(self) -> tuple[Sequence[str], np.ndarray]:
        """The paths of its files, and each row's place [B] among them."""
        if isinstance(self.place, Places) and self.place.files is not None:
            return self.place.paths, self.place.files
        return [self.path], np.zeros(self.rows, np.int32)

    @property
    def is_new(self) -> np.ndarray:
        """Mark the rows that are impressions, and do not merely restate one."""
        return np.ones(self.rows, bool) if self.known_since is None else np.isnan(self.known_since)

    def taken(self, rows: Sequence[int] | np.ndarray) -> "RawBatch":
        place = self.place  # as a closure over `self` would keep all of its rows alive
        by_row = {name: getattr(self, name) for name in _BY_ROW}
        return replace(
            self,
            columns={name: column.take(rows) for name, column in self.columns.items()},
            rows=len(rows),
            place=place.taken(rows) if isinstance(place, Places) else lambda n: place(rows[n]),
            **{name: own[rows] for name, own in by_row.items() if own is not None and len(own)},
        )

    def down_sampled(self, rate: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return training labels and weights with only a fraction of the non-clicks."""
        if rate == 1:
            return self.labels, self.train
        stays = uniform(self.row_numbers, seed + 1) < rate
        # A summed row that holds clicks stays, and keeps that fraction of its non-clicks.
        left = np.where(self.labels > 0, self.labels + rate * (1 - self.labels), 1)
        return self.labels / left, self.train * left * (stays | (self.labels > 0))

    def spare(self, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return labels and weights of some of the non-clicks: the first that sampling drops."""
        is_spare = uniform(self.row_numbers, seed + 1) >= 1 - fraction
        return 0 * self.labels, self.train * (1 - self.labels) * is_spare
