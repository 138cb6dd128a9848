"""Strict reading of delimited text whose dialect and columns are known."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from feature_builder.errors import InputError
from input_fn.files import LogFile
from input_fn.readers import limits
from input_fn.readers.chunks import Chunk, line_ends
from input_fn.readers.dialect import Dialect, Row
from input_fn.readers.limits import NOT_UTF8, excerpt, reject
from input_fn.readers.sparse import NUMBER
from input_fn.readers.text_lists import split_cells, with_floats
from input_fn.source import Places, RawBatch, Source

_NUMBER = re.compile(rf"\s*{NUMBER}\s*")
_AROUND_NAME = '\ufeff"'  # a joined file's byte-order mark, and the quotes that it hides


@dataclass(frozen=True)
class DelimitedFile:
    """One file's layout, and the parser of its chunks."""

    file: LogFile
    source: Source
    dialect: Dialect
    names: list[str]
    width: int  # cells in a row; any past the names are a spreadsheet's empty columns

    def parse(self, chunk: Chunk) -> RawBatch:
        """Read a chunk at once if it is flawless, and otherwise check it row by row first."""
        cells, skipped = self._read_flawless(chunk.data), 0
        if cells is None:
            data, skipped = self._drop_bad_rows(chunk)
            cells = self._read(data, step=len(data))
        return self._batch(chunk, cells, skipped)

    def parse_if_flawless(self, chunk: Chunk) -> RawBatch | None:
        cells = self._read_flawless(chunk.data)
        return None if cells is None else self._batch(chunk, cells, skipped=0)

    def _batch(self, chunk: Chunk, cells: list[pa.DictionaryArray], skipped: int) -> RawBatch:
        if self.dialect.long_separator:
            cells = list(map(self._with_quoted_separators, cells))
        written = dict(zip(self.names, cells, strict=False))
        values = _hive_values if self.dialect.is_hive else _trimmed
        return RawBatch(
            columns={name: values(column) for name, column in written.items()},
            rows=len(cells[0]),
            path=str(self.file),
            place=self._placer(chunk, len(cells[0])),
            kept=written,
            skipped=skipped,
        )

    def _with_quoted_separators(self, column: pa.DictionaryArray) -> pa.DictionaryArray:
        short, long = self.dialect.separator, self.dialect.long_separator
        texts = pc.replace_substring(column.dictionary, short, long)
        return pa.DictionaryArray.from_arrays(column.indices, texts, safe=False)

    def _read_flawless(self, data: bytes) -> list[pa.DictionaryArray] | None:
        if not self.dialect.is_regular(data):
            return None
        try:
            cells = self._read(data, step=limits.MAX_LINE_BYTES)  # small steps stay in cache
        except pa.ArrowInvalid:
            return None
        surplus_is_empty = all(_is_blank(column).all() for column in cells[len(self.names) :])
        if not surplus_is_empty or self._may_have_filler(cells):
            return None
        return None if b'"' in data and any(map(self._may_hold_rows, cells)) else cells

    def _may_have_filler(self, cells: list[pa.DictionaryArray]) -> bool:
        """Tell whether some row holds nothing but column names and blanks."""
        fillers, suspect = pa.array(sorted(self._fillers)), np.ones(len(cells[0]), bool)
        for column in reversed(cells):
            words = pc.utf8_lower(pc.utf8_trim(_trimmed(column).dictionary, _AROUND_NAME))
            suspect &= pc.is_in(words, fillers).to_numpy(zero_copy_only=False)[column.indices]
            if not suspect.any():
                return False
        return True

    def _may_hold_rows(self, column: pa.DictionaryArray) -> bool:
        broken = column.dictionary.filter(pc.match_substring_regex(column.dictionary, r"[\r\n]"))
        most = pc.max(pc.count_substring(broken, self.dialect.separator)).as_py()
        return most is not None and most >= self.width - 1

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
            csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()), check_utf8=not data.isascii()
            ),
        )
        return [column.dictionary_encode().combine_chunks() for column in table.columns]

    def _drop_bad_rows(self, chunk: Chunk) -> tuple[bytes, int]:
        """Return the well-formed rows, and the number of malformed ones."""
        lines, skipped = [], 0
        for row in self._filled_rows(chunk):
            if problem := self._problem(row):
                reject(self.source, f"{self.file} line {row.line}", problem)
                skipped += 1
            else:
                lines.append(self.dialect.respell(row) + "\n")
        return "".join(lines).encode(), skipped

    def _problem(self, row: Row) -> str | None:
        if not row.is_utf8:
            return NOT_UTF8
        text = self.dialect.as_written(row.text)
        if row.cells is None:
            return (
                f"a quoted cell does not end at its closing quote, in {excerpt(text)}. "
                'Close it and write each quote inside it as ""'
            )
        if len(row.cells) != self.width:
            return (
                f"expected {self.width} cells but found {len(row.cells)}, "
                f"in {excerpt(text)}. Mend the row"
            )
        if surplus := "".join(row.cells[len(self.names) :]).strip():
            return f"{excerpt(surplus)} is in a column with no name. Name the column"
        return None

    def _placer(self, chunk: Chunk, rows: int) -> Callable[[int], str]:
        """Where each line is a row, the block need not keep the text to say where a row is."""
        if len(line_ends(chunk.data)) == rows:
            return Places(f"{self.file} line", range(chunk.line, chunk.line + rows))
        return partial(self._place, chunk)

    def _place(self, chunk: Chunk, index: int) -> str:
        good = (row for row in self._filled_rows(chunk) if not self._problem(row))
        return f"{self.file} line {next(islice(good, index, None)).line}"

    def _filled_rows(self, chunk: Chunk) -> Iterator[Row]:
        for row in self.dialect.rows(chunk):
            if not row.is_blank and not self._is_header(row):
                yield from self._swallowed_rows(row) or [row]

    def _is_header(self, row: Row) -> bool:
        """Files that were joined with `cat` repeat their header."""
        words = [_as_name(cell) for cell in row.cells or ()][: len(self.names)]
        if not words or not self._fillers.issuperset(words):
            return False
        names = list(map(_as_name, self.names))
        if [word or f"column_{i}" for i, word in enumerate(words, start=1)] == names:
            return True
        if sorted(words) == sorted(names):
            raise InputError(
                f"{self.file} line {row.line} repeats the header in another order. Pass the files "
                "that were joined one by one."
            )
        return False

    def _swallowed_rows(self, row: Row) -> list[Row]:
        """Where a file quotes nothing, two stray quotes make one cell of the rows between them."""
        if "\n" not in row.text and "\r" not in row.text:
            return []
        lines = [line for line in self.dialect.lines_of(row) if not line.is_blank]
        if len(lines) < 2 or any(len(line.cells or ()) != self.width for line in lines):
            return []
        columns = zip(*(line.cells or () for line in lines), strict=True)
        has_numbers = any(all(map(_NUMBER.fullmatch, column)) for column in columns)
        if self.width > 1 and self.dialect.separator == "\t":
            return lines
        if has_numbers and len(lines) == 2:
            raise InputError(
                f"{self.file} line {row.line}: a quote opens a cell that ends on the next line, "
                "but both lines look like whole rows. Remove the quote, or the line break."
            )
        return lines if has_numbers else []

    @cached_property
    def _fillers(self) -> set[str]:
        return {"", *map(_as_name, self.names)}


def _as_name(cell: str) -> str:
    return cell.strip().strip(_AROUND_NAME).lower()


def _trimmed(column: pa.DictionaryArray) -> pa.DictionaryArray:
    dictionary = pc.utf8_trim_whitespace(column.dictionary)
    if dictionary.equals(column.dictionary):  # a block may be kept, and need not hold both
        return column
    return pa.DictionaryArray.from_arrays(column.indices, dictionary, safe=False)


def _is_blank(column: pa.DictionaryArray) -> np.ndarray:
    lengths = pc.binary_length(_trimmed(column).dictionary).to_numpy()
    return (lengths == 0)[column.indices.to_numpy()]


def _hive_values(column: pa.DictionaryArray) -> pa.Array:
    """Hive writes \\N for null, and Ctrl-B between the items of an array."""
    texts = pc.utf8_trim_whitespace(column.dictionary)
    texts = pc.if_else(pc.equal(texts, "\\N"), "", texts)
    if pc.any(pc.match_substring(texts, "\x02")).as_py():
        return with_floats(split_cells(texts, "\x02")).take(column.indices)
    return pa.DictionaryArray.from_arrays(column.indices, texts, safe=False)
