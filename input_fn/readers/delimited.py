"""Strict reading of delimited text whose dialect and columns are known."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from input_fn.readers import limits
from input_fn.readers.bad_rows import NOT_UTF8, excerpt, reject
from input_fn.readers.chunks import Chunk
from input_fn.readers.dialect import Dialect, Row
from input_fn.source import Block, Source


@dataclass(frozen=True)
class DelimitedFile:
    """One file's layout, and the parser of its chunks."""

    path: Path
    source: Source
    dialect: Dialect
    names: list[str]
    width: int  # cells in a row; any past the names are a spreadsheet's empty columns

    def parse(self, chunk: Chunk) -> Block:
        """Read a chunk at once if it is flawless, and otherwise weed it row by row first."""
        cells, skipped = self._read_flawless(chunk.data), 0
        if cells is None:
            data, skipped = self._weed(chunk)
            cells = self._read(data, step=len(data))
        written = dict(zip(self.names, cells, strict=False))
        return Block(
            columns={name: _trimmed(column) for name, column in written.items()},
            rows=len(cells[0]),
            path=str(self.path),
            place=lambda index: self._place(chunk, index),
            kept=written,
            skipped=skipped,
        )

    def _read_flawless(self, data: bytes) -> list[pa.DictionaryArray] | None:
        if not self.dialect.is_regular(data):
            return None
        try:
            cells = self._read(data, step=limits.MAX_LINE_BYTES)  # small steps stay in cache
        except pa.ArrowInvalid:
            return None
        surplus_is_empty = all(_is_blank(column).all() for column in cells[len(self.names) :])
        return cells if surplus_is_empty and not _has_blank_row(cells) else None

    def _read(self, data: bytes, step: int) -> list[pa.DictionaryArray]:
        keys = [str(i) for i in range(self.width)]
        if not data:
            return [pa.array([], pa.string()).dictionary_encode() for _ in keys]
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(column_names=keys, use_threads=False, block_size=step),
            csv.ParseOptions(
                delimiter=self.dialect.separator,
                quote_char='"' if self.dialect.quoted else False,
                newlines_in_values=self.dialect.quoted,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
        return [column.dictionary_encode().combine_chunks() for column in table.columns]

    def _weed(self, chunk: Chunk) -> tuple[bytes, int]:
        """Return the well-formed rows, and the number of malformed ones."""
        lines, skipped = [], 0
        for row in self._filled_rows(chunk):
            if problem := self._problem(row):
                reject(self.source, f"{self.path} line {row.line}", problem)
                skipped += 1
            else:
                lines.append(self.dialect.respell(row) + "\n")
        return "".join(lines).encode(), skipped

    def _problem(self, row: Row) -> str | None:
        if not row.is_utf8:
            return NOT_UTF8
        if row.cells is None:
            return (
                f"a quoted cell does not end at its closing quote, in {excerpt(row.text)}. "
                'Close it and write each quote inside it as ""'
            )
        if len(row.cells) != self.width:
            return (
                f"expected {self.width} cells but found {len(row.cells)}, "
                f"in {excerpt(row.text)}. Mend the row"
            )
        if surplus := "".join(row.cells[len(self.names) :]).strip():
            return f"{excerpt(surplus)} is in a column with no name. Name the column"
        return None

    def _place(self, chunk: Chunk, index: int) -> str:
        good = (row for row in self._filled_rows(chunk) if not self._problem(row))
        return f"{self.path} line {next(islice(good, index, None)).line}"

    def _filled_rows(self, chunk: Chunk) -> Iterator[Row]:
        return (row for row in self.dialect.rows(chunk) if not row.is_blank)


def _trimmed(column: pa.DictionaryArray) -> pa.DictionaryArray:
    dictionary = pc.utf8_trim_whitespace(column.dictionary)
    return pa.DictionaryArray.from_arrays(column.indices, dictionary, safe=False)


def _is_blank(column: pa.DictionaryArray) -> np.ndarray:
    lengths = pc.binary_length(_trimmed(column).dictionary).to_numpy()
    return (lengths == 0)[column.indices.to_numpy()]


def _has_blank_row(cells: list[pa.DictionaryArray]) -> bool:
    blank = np.ones(len(cells[0]), bool)
    for column in cells:
        blank &= _is_blank(column)
        if not blank.any():
            return False
    return True
