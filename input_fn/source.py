"""What a reader is given, and what it yields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from input_fn.files import LogFile


@dataclass(frozen=True)
class Portion:
    """All of a log's files, or some consecutive ones."""

    files: Sequence[tuple[LogFile, str]]  # each with its format
    declared: Sequence[str]  # the columns that the files of the whole log declare


@dataclass(frozen=True)
class Source:
    """Where a log is, and how to read it."""

    paths: tuple[str, ...]  # files, folders or globs, on disk or in object storage
    format: str | None = None  # by default, from each file's name
    names: tuple[str, ...] | None = None  # for delimited text with no header
    label: str = "label"  # also the name of the label in formats that have no names
    separators: Mapping[str, str] = field(default_factory=dict)  # text columns that hold lists
    keep: tuple[str, ...] = ()  # columns also wanted exactly as written
    skip_bad_rows: bool = False
    portion: Portion | None = None  # to read in place of the whole log

    @property
    def description(self) -> str:
        return ", ".join(str(LogFile(path)) for path in self.paths) or "the frame"


@dataclass(frozen=True)
class Block:
    """Consecutive rows of one file.

    Delimited text gives dictionary-encoded, trimmed strings; typed formats keep their types.
    A multi-valued column is a list column. Real values on its features are a second list column,
    `<column>_values`, of the same lengths. Both null and "" mean missing.
    """

    columns: dict[str, pa.Array]
    rows: int
    path: str
    place: Callable[[int], str]  # a row's index in the block -> "train.csv line 1042"
    sparse: bool = False  # whether a column that is absent from the block is merely missing
    kept: dict[str, pa.Array] = field(default_factory=dict)  # `Source.keep`, untrimmed
    weights: pa.Array | None = None  # row weights that the format itself carries
    skipped: int = 0  # malformed rows dropped since the previous block
    case_sensitive: bool = False  # whether `Site` and `site` are two columns
    absent: frozenset[str] = frozenset()  # empty here, since only other files have them
    outer: frozenset[str] = frozenset()  # from the folders above the log, and alike in every row

    def taken(self, rows: Sequence[int] | np.ndarray) -> "Block":
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return replace(self, columns=columns, rows=len(rows), place=lambda n: self.place(rows[n]))
