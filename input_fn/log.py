"""A click log: its blocks, with each row's label and weight."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.errors import InputError, suggestion
from feature_builder.parsing.cells import Cells, cells_of
from feature_builder.parsing.numbers import Decimal, parse_numbers, spells_missing
from input_fn.groups import group_keys
from input_fn.readers import block_of_table, match_names, read
from input_fn.readers.stream import split_lists
from input_fn.source import Block, Source

_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}


@dataclass(frozen=True)
class Labelled:
    block: Block
    labels: np.ndarray  # [B] in [0, 1]; a summed row has its click rate
    weights: np.ndarray  # [B]; 0 for a row that was skipped
    skipped: int
    groups: np.ndarray | None = None  # [B] keys, if the log names a column of groups
    non_click: float | None = None  # 0 or -1, whichever the log has had so far


@dataclass(frozen=True)
class Log:
    source: Source
    positive: str | None = None
    weight: str | None = None
    impressions: str | None = None
    decimal: Decimal | None = None
    table: pa.Table | None = None  # rows in memory, in place of the source's files
    group: str | None = None

    @property
    def target_columns(self) -> list[str]:
        return [name for name in (self.source.label, self.weight, self.impressions) if name]

    def blocks(self) -> Iterator[Block]:
        if self.table is None:
            return read(self.source)
        return (
            dataclasses.replace(block, columns=split_lists(block.columns, self.source.separators))
            for block in block_of_table(self.table, "the frame")
        )

    def labelled(self) -> Iterator[Labelled]:
        negatives: set[float] = set()
        for block in self.blocks():
            if block.rows:
                yield self._label(block, negatives)
            else:
                groups = np.zeros(0, np.int64) if self.group else None
                yield Labelled(block, np.zeros(0), np.zeros(0), block.skipped, groups)

    def _label(self, block: Block, negatives: set[float]) -> Labelled:
        rows = _Rows(block, self)
        weights = np.ones(block.rows)
        if block.weights is not None:
            weights = block.weights.cast(pa.float64()).fill_null(1).to_numpy()
        if self.weight:
            weights = weights * rows.amounts(self.weight, "--weight")
        if self.impressions:
            shown = rows.amounts(self.impressions, "--impressions")
            clicks = rows.amounts(self.source.label, "--label")
            rows.refuse(clicks > shown, self.source.label, f'more than its "{self.impressions}"')
            labels, weights = clicks / np.where(shown > 0, shown, 1), weights * shown
        else:
            labels = rows.labels(negatives)
        groups = rows.groups(self.group) if self.group else None
        labels, weights = np.where(rows.bad, 0, labels), np.where(rows.bad, 0, weights)
        skipped = block.skipped + int(rows.bad.sum())
        return Labelled(block, labels, weights, skipped, groups, min(negatives, default=None))


def column_of(block: Block, name: str, option: str) -> Cells:
    """Return the single-valued column that an option names."""
    if not (found := match_names([name], block.columns)):
        raise no_such_column(block, name, option)
    cells = cells_of(found[name], block.columns)
    if cells.lengths is not None:
        raise InputError(f'{block.path}: {option} "{name}" holds lists, expected one value a row.')
    return cells


def no_such_column(block: Block, name: str, option: str) -> InputError:
    return InputError(
        f'{block.path} has no column "{name}". {suggestion(name, block.columns)} '
        f"Name it with {option}; a file with no header needs --names or --format."
    )


class _Rows:
    """Reads a block's labels, weights and groups, and refuses or marks the bad rows."""

    def __init__(self, block: Block, log: Log) -> None:
        self._block, self._log = block, log
        self.bad = np.zeros(block.rows, bool)

    def amounts(self, name: str, option: str) -> np.ndarray:
        cells = column_of(self._block, name, option)
        amounts = parse_numbers(cells.tokens, name, self._log.decimal).values[cells.index]
        self.refuse(~((amounts >= 0) & (amounts < 1e30)), name, "expected a number from 0 up")
        return amounts

    def groups(self, name: str) -> np.ndarray:
        cells = column_of(self._block, name, "--group")
        self.refuse(~cells.filled, name, "but --group needs a value in every row")
        return group_keys(cells)

    def labels(self, negatives: set[float]) -> np.ndarray:
        name = self._log.source.label
        cells = column_of(self._block, name, "--label")
        words = pc.utf8_lower(pc.utf8_trim_whitespace(cells.tokens))
        numbers = _as_numbers(words)
        if (positive := self._log.positive) is not None:
            self.refuse(spells_missing(words)[cells.index], name, "expected a value")
            wanted = pa.array([positive.strip().lower()])
            same_word = pc.is_in(words, wanted).to_numpy(zero_copy_only=False)
            return (same_word | (numbers == _as_numbers(wanted)))[cells.index].astype(float)
        labels = numbers[cells.index]
        self.refuse(
            ~np.isin(labels, (-1, 0, 1)),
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
            row, cells = int(rows.argmax()), column_of(self._block, name, "")
            token = cells.tokens[cells.index[row]].as_py()
            shown = f'"{token}"' if token else "empty"
            raise InputError(
                f'{self._block.place(row)}: "{name}" is {shown}, {reason}. '
                "--skip-bad-rows drops such rows."
            )
        self.bad |= rows


def _as_numbers(words: pa.Array) -> np.ndarray:
    numbers = parse_numbers(pc.replace_substring(words, ",", "."), "label", ".").values
    word = pc.index_in(words, pa.array(list(_WORDS))).fill_null(-1).to_numpy()
    return np.where(word >= 0, np.array(list(_WORDS.values()))[word], numbers)
