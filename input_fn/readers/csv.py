"""CSV and TSV, as programs, people and spreadsheets write them, and Criteo's raw log."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from statistics import median_high, mode

import pyarrow as pa

from feature_builder.errors import InputError
from feature_builder.parsing.numbers import spells_missing
from input_fn.files import LogFile
from input_fn.readers.chunks import Chunk, in_span, line_ends, map_ahead, read_chunks
from input_fn.readers.delimited import DelimitedFile
from input_fn.readers.dialect import Dialect, Row, sniff
from input_fn.readers.limits import NOT_UTF8, excerpt
from input_fn.readers.names import column_names, match_names
from input_fn.source import RawBatch, Source

_HEAD_ROWS = 100
_CRITEO_FEATURES = [*(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
_FIRST_LINE = re.compile(rb"([^\r\n]+)(?:\r\n|\r|\n)")
# By a header's line and --names. A log's files mostly share one, and sniffing each takes long.
_plain_headers: dict[tuple[bytes, tuple[str, ...] | None] | None, tuple[Dialect, list[str]]] = {}
_MOST_PLAIN_HEADERS = 64
_NUMBER = re.compile(r"\s*[-+]?[\d.,]+\s*")


def read(file: LogFile, source: Source) -> Iterator[RawBatch]:
    """Yield the rows below the title and the header, every cell as text."""
    chunks = read_chunks(file)
    if found := _layout(file, source, chunks):
        layout, body = found
        whole = layout.dialect.whole_rows(chain([body], map(layout.dialect.shortened, chunks)))
        yield from map_ahead(layout.parse, in_span(file, whole))


def read_criteo(file: LogFile, source: Source) -> Iterator[RawBatch]:
    chunks = read_chunks(file)
    if head := next(chunks, None):
        layout = _criteo_layout(file, source, head)
        yield from map_ahead(layout.parse, in_span(file, chain([head], chunks)))


def only_chunk(
    file: LogFile, source: Source, is_criteo: bool
) -> tuple[DelimitedFile, Chunk] | None:
    """Return a file's layout and its rows of data, if they are all in one chunk."""
    chunks = list(islice(read_chunks(file), 2))
    if len(chunks) != 1:
        return None
    if is_criteo:
        return _criteo_layout(file, source, chunks[0]), chunks[0]
    return _layout(file, source, iter(chunks))


def _criteo_layout(file: LogFile, source: Source, head: Chunk) -> DelimitedFile:
    """Tabs, no header, no quotes; 13 counts and 26 categories. The test file has no label."""
    # A vote, so that a malformed first row does not shift every column.
    lines = head.data.splitlines()[:_HEAD_ROWS]
    votes = Counter(line.count(b"\t") + 1 for line in lines if line.strip())
    labelled, unlabelled = votes[len(_CRITEO_FEATURES) + 1], votes[len(_CRITEO_FEATURES)]
    if votes and not labelled and not unlabelled:
        raise InputError(
            f"{file}: Criteo rows have 40 tab-separated fields, or 39 without a label, but these "
            f"have {votes.most_common(1)[0][0]}. For other delimited text, pass --format csv."
        )
    header = [source.label, *_CRITEO_FEATURES] if labelled >= unlabelled else _CRITEO_FEATURES
    names = column_names(header, str(file))
    return DelimitedFile(file, source, Dialect("\t", quoted=False), names, len(names))


def names(file: LogFile, source: Source) -> list[str]:
    found = _layout(file, source, read_chunks(file))
    return found[0].names if found else list(source.names or ())


def _layout(
    file: LogFile, source: Source, chunks: Iterator[Chunk]
) -> tuple[DelimitedFile, Chunk] | None:
    """Read the first chunk. Return what it shows of the file, and its rows of data."""
    if not (head := next((chunk for chunk in chunks if not chunk.data.isspace()), None)):
        return None
    first_line = _FIRST_LINE.match(head.data)
    key = (first_line[1], source.names) if first_line else None
    if key in _plain_headers and first_line and b'\\"' not in head.data:
        dialect, names = _plain_headers[key]
        body = Chunk(head.data[first_line.end() :], head.line + 1)
        if len(next(dialect.rows(body), Row(0, 0, "", names)).cells or ()) == len(names):
            return DelimitedFile(file, source, dialect, names, len(names)), body
    found = _sniffed_layout(file, source, head)
    if found and key and _is_plain(*found, head):
        if len(_plain_headers) >= _MOST_PLAIN_HEADERS:
            _plain_headers.clear()
        _plain_headers[key] = found[0].dialect, found[0].names
    return found


def _is_plain(layout: DelimitedFile, body: Chunk, head: Chunk) -> bool:
    """Tell whether the first line is a header that says all there is to know of the layout."""
    dialect, header = layout.dialect, next(layout.dialect.rows(head)).cells or []
    is_usual = dialect == Dialect(dialect.separator) and body.line == head.line + 1
    return is_usual and all(header) and 1 < len(header) == len(layout.names) == layout.width


def _sniffed_layout(
    file: LogFile, source: Source, head: Chunk
) -> tuple[DelimitedFile, Chunk] | None:
    dialect, head = sniff(head)
    rows = list(islice((row for row in dialect.rows(head) if not row.is_blank), _HEAD_ROWS))
    if not rows:
        return None
    if source.names is None and dialect.is_hive and _is_data(rows[0], rows[1:]):
        raise InputError(
            f"{file} is Hive's text, which has no header. Name its {len(rows[0].cells or ())} "
            "columns with --names."
        )
    if source.names is None or _has_own_header(rows, source.names):
        names, above = _header(rows, file)
        given = {own: name for name, own in match_names(source.names or (), names).items()}
        names = [given.get(name, name) for name in names]
    else:
        names = column_names(source.names, "--names")
        above = _title_rows(rows)
        if not source.skip_bad_rows:
            _refuse_other_header(rows[above:], file)
    # Above the data nothing can be skipped, and a UTF-16 file gives itself away in its first row.
    for row in rows[: above or 1]:
        if "\0" in row.text or (above and not row.is_utf8):
            raise InputError(f"{file} line {row.line}: {NOT_UTF8}, or check --format.")

    start = rows[above - 1].end if above else 0
    body = Chunk(head.data[start:], head.line + len(line_ends(head.data[:start])))
    return DelimitedFile(file, source, dialect, names, _width(rows[above:], names)), body


def _header(rows: list[Row], file: LogFile) -> tuple[list[str], int]:
    """Return the column names, and how many of the rows the title and the header take."""
    index = _header_index(rows)
    header, place = rows[index], f"{file} line {rows[index].line}"
    if not header.is_utf8:
        raise InputError(f"{place}: {NOT_UTF8}, or check --format.")
    if header.cells is None:
        raise InputError(f"{place}: the header {excerpt(header.text)} has a broken quote. Mend it.")
    # A nameless last column is real if it holds values.
    count = max(_reach(row) for row in rows[index:] if len(row.cells or ()) == len(header.cells))
    return column_names(header.cells[:count], place), index + 1


def _header_index(rows: list[Row]) -> int:
    """Find the first row that spans the table. What is above it, and narrower, is a title.

    The sniffer's own count is no guide: it skips every row above one that is too long.
    """
    span = median_high(_reach(row) for row in rows[len(rows) // 2 :])
    index = next(i for i, row in enumerate(rows) if _reach(row) >= span or row.cells is None)
    if _is_data(rows[index], rows[index + 1 :]):  # then the header is above, and lacks a name
        return next((i for i in reversed(range(index)) if _reach(rows[i]) > 1), index)
    return index


def _is_data(row: Row, below: list[Row]) -> bool:
    """Tell data from a header: it holds a number, or a value that its column repeats."""
    later = {entry for other in below for entry in enumerate(other.cells or ())}
    filled = ((i, cell) for i, cell in enumerate(row.cells or ()) if cell.strip())
    return any(_NUMBER.fullmatch(cell) or (i, cell) in later for i, cell in filled)


def _has_own_header(rows: list[Row], names: Sequence[str]) -> bool:
    """A run remembers its --names, but a later file's header knows better where its columns are."""
    header = rows[_header_index(rows)]
    cells = (header.cells or [])[: _reach(header)]
    shared = len(match_names(names, cells))
    return shared == len(names) or shared > max(min(len(names), len(cells)) / 2, 1)


def _refuse_other_header(rows: list[Row], file: LogFile) -> None:
    """A header has a word above every column of numbers."""
    if len(rows) < 3 or len({len(row.cells or ()) for row in rows}) > 1:
        return
    columns = zip(*(row.cells or () for row in rows), strict=True)
    tops = [top.strip() for top, *below in columns if all(map(_NUMBER.fullmatch, below))]
    are_words = len(set(tops)) > 1 and all(top[:1].isalpha() for top in tops)
    if are_words and not spells_missing(pa.array(tops)).any():
        raise InputError(
            f"{file} line {rows[0].line}: {excerpt(rows[0].text)} looks like a header, but has "
            "other names than --names. Remove it, or give the columns those names."
        )


def _title_rows(rows: list[Row]) -> int:
    """Count the title rows of a file that has no header."""
    index = _header_index(rows)
    # With no header to mark the start, anything but a lone phrase may be a damaged row.
    return next((i for i, row in enumerate(rows[:index]) if not _is_phrase(row)), index)


def _is_phrase(row: Row) -> bool:
    return len(row.cells or ()) == 1 and not _NUMBER.fullmatch(row.text)


def _width(rows: list[Row], names: list[str]) -> int:
    """Return the number of cells in a row: one a name, and any empty ones that most rows end in."""
    fitting = [len(row.cells) for row in rows if row.cells and _reach(row) <= len(names)]
    if 2 * len(fitting) <= len(rows):
        return len(names)
    return max(len(names), mode(fitting))


def _reach(row: Row) -> int:
    """Return the position of a row's last filled cell."""
    return max((i for i, cell in enumerate(row.cells or (), start=1) if cell.strip()), default=0)
