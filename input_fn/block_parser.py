"""Parse a block's cells into the distinct values that a model's graph takes. No TensorFlow."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from feature_builder.errors import InputError, plural
from feature_builder.kinds import Column, Form
from feature_builder.parsing.cells import VALUES_SUFFIX, Cells, cells_of, missing_cells, with_values
from feature_builder.parsing.numbers import Decimal
from feature_builder.parsing.vectors import vectors_of
from feature_builder.schema import Schema
from input_fn.first_index import check_first_index
from input_fn.lists import bare_lists, formats_of
from input_fn.readers import match_names
from input_fn.readers.text_lists import with_parsed_lists
from input_fn.source import RawBatch

_TOTAL = re.compile(r"(Grand )?(Totals?|TOTALS?|Sum):?")


class Notes:
    """What was changed in the rows on their way in, to be told to the user."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._first: dict[tuple[str, str], str] = {}
        self.skipped = 0  # bad rows

    def add(self, column: str, what: str, rows: np.ndarray, place: Callable[[int], str]) -> None:
        if rows.any():
            self._counts[column, what] += int(rows.sum())
            if (column, what) not in self._first:
                self._first[column, what] = place(int(rows.argmax()))

    def merge(self, later: "Notes") -> None:
        self._counts += later._counts
        self._first = later._first | self._first
        self.skipped += later.skipped

    def drain(self) -> list[str]:
        lines = [
            f'column "{column}", {plural(count, "row")}: {what}; first at '
            f"{self._first[column, what]}."
            for (column, what), count in self._counts.items()
        ]
        if self.skipped:
            lines.append(f"skipped {self.skipped:,} bad rows.")
        self.skipped = 0
        self._counts.clear()
        self._first.clear()
        return lines


@dataclass(frozen=True)
class ParsedBlock:
    """A block's columns, under the model's names for them."""

    block: RawBatch
    cells: dict[str, Cells]
    distinct: dict[str, pa.StringArray | np.ndarray]  # what each of the cells' tokens stands for
    vectors: dict[str, np.ndarray]  # float32 [B, D]
    joined: frozenset[str] = frozenset()  # the columns that come from side tables


class Parser:
    """Whatever a model cannot read of a block is refused here."""

    def __init__(
        self, schema: Schema, notes: Notes, columns: Sequence[Column] | None = None
    ) -> None:
        """By default it reads all of the schema's columns."""
        self._schema, self._notes, self._all = schema, notes, columns or schema.columns
        self._joined = frozenset(name for join in schema.joins for name in join.columns)
        self._formats = formats_of(self._all)
        self._columns = [column for column in self._all if column.form is not Form.VECTOR]
        self._vectors = [column for column in self._all if column.form is Form.VECTOR]

    def parse(self, block: RawBatch, decimal: Decimal | None) -> ParsedBlock:
        """The block must have rows."""
        block = with_parsed_lists(block, self._all)
        self._note_total(block)
        self._note_unmatched(block)
        found = self._spellings(block)
        cells = {c.name: _cells(c, found.get(c.name), block) for c in self._columns}
        check_first_index(self._schema, cells, block.path)
        for name, own in bare_lists(cells, self._formats, block).items():
            cells[name] = own if self._formats[name].aligned_with else own.without_gaps()
        vectors = {c.name: _vectors(c, found.get(c.name), block, decimal) for c in self._vectors}
        distinct = {c.name: self._parse(c, cells[c.name], block, decimal) for c in self._columns}
        return ParsedBlock(block, cells, distinct, vectors, self._joined)

    def _spellings(self, block: RawBatch) -> dict[str, str]:
        """Return the block's name for each of the model's columns that it has."""
        names = [column.name for column in self._all]
        if block.case_sensitive:
            found = {name: name for name in names if name in block.columns}
        else:
            found = match_names(names, block.columns)
        if not block.sparse and (lacking := [name for name in names if name not in found]):
            listed = ", ".join(f'"{name}"' for name in lacking[:5])
            listed += ", ..." if len(lacking) > 5 else ""
            raise InputError(
                f"{block.path} lacks columns that the model was trained on: {listed}. "
                "Add them, empty if unknown."
            )
        every_row = np.ones(block.rows)
        if not found:
            self._notes.add(names[0], "absent, with every other column", every_row, block.place)
        for name in (name for name, own in found.items() if own in block.absent):
            self._notes.add(name, "not in their file, so read as missing", every_row, block.place)
        return found

    def _parse(self, column: Column, cells: Cells, block: RawBatch, decimal: Decimal | None) -> Any:
        """Return the column's distinct values, and note what that changes in any row."""
        parsed = column.parse(self._schema.fields_by_column[column.name], cells, decimal)
        for what, tokens in parsed.notes.items():
            if tokens.any():
                self._note_tokens(column.name, what, cells, tokens, block)
        if cells.lengths is not None and not column.history_of:  # which is meant to grow
            what = f"list cut to its first {column.slots}, the longest in training"
            self._notes.add(column.name, what, cells.lengths > column.slots, block.place)
        is_used = column.has_values or column.name + VALUES_SUFFIX in self._schema.fields_by_column
        if cells.values is not None and not is_used and (cells.values != 1).any():
            what = "values read as 1, as training had no others"
            self._notes.add(column.name, what, cells.any_entry(cells.values != 1), block.place)
        return parsed.values

    def _note_tokens(
        self, column: str, what: str, cells: Cells, tokens: np.ndarray, block: RawBatch
    ) -> None:
        entries = tokens[cells.index]
        if entries.any():
            first = cells.tokens[int(cells.index[entries.argmax()])].as_py()[:40]
            rows = cells.any_entry(entries)
            self._notes.add(column, what, rows, lambda row: f'{block.place(row)} ("{first}")')

    def _note_unmatched(self, block: RawBatch) -> None:
        if block.unmatched is not None:
            for join, rows in zip(self._schema.joins, block.unmatched.T, strict=False):
                what = "not in its side table, whose columns are then missing"
                self._notes.add(join.key, what, rows > 0, block.place)

    def _note_total(self, block: RawBatch) -> None:
        if not block.columns:
            return
        name, first = next(iter(block.columns.items()))
        if pa.types.is_dictionary(first.type) and _TOTAL.fullmatch(str(first[-1].as_py())):
            what = "it looks like a spreadsheet's total, but is read as a row of the log"
            self._notes.add(name, what, np.arange(block.rows) == block.rows - 1, block.place)


def _cells(column: Column, spelt: str | None, block: RawBatch) -> Cells:
    if spelt is None:
        return missing_cells(block.rows)
    columns = with_values(spelt, block.columns) if column.has_values else block.columns
    return cells_of(spelt, columns, keep_gaps=bool(column.history_of))


def _vectors(
    column: Column, spelt: str | None, block: RawBatch, decimal: Decimal | None
) -> np.ndarray:
    array = pa.nulls(block.rows) if spelt is None else block.columns[spelt]
    return vectors_of(column.name, array, column.slots, decimal, block.place)
