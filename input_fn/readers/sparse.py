"""The reading of formats that have one row a line and list only the features that it has."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.errors import InputError
from input_fn.files import LogFile
from input_fn.readers import limits
from input_fn.readers.bad_rows import NOT_UTF8, reject
from input_fn.readers.chunks import Chunk, in_span, line_ends, map_ahead, read_chunks
from input_fn.readers.lists import list_column
from input_fn.readers.tokens import MalformedRows, Tokens
from input_fn.source import Block, Source


@dataclass(frozen=True)
class Parsed:
    """What a format finds in some lines."""

    labels: pa.Array
    fields: Sequence[str]
    features: Tokens
    field_of: np.ndarray  # for each feature, its index in `fields`
    values: np.ndarray  # for each feature, as float32
    kept: dict[str, pa.Array] = field(default_factory=dict)
    weights: pa.Array | None = None


# Takes lines that are not blank, each with its line break. Raises `MalformedRows`.
Parser = Callable[[pa.Array], Parsed]


def read_lines(file: LogFile, source: Source, parse: Parser, comment: str = "") -> Iterator[Block]:
    """Yield a file's rows. Blank lines are not rows, nor is what follows a `comment` mark."""
    chunks = in_span(file, read_chunks(file))
    return map_ahead(partial(_block, file, source, parse, comment), chunks)


def _block(file: LogFile, source: Source, parse: Parser, comment: str, chunk: Chunk) -> Block:
    lines, undecodable = _lines(chunk, comment)
    problems = [(undecodable[0], NOT_UTF8)] if undecodable else []
    good = np.flatnonzero(pc.binary_length(pc.ascii_trim_whitespace(lines)))
    total = len(good) + len(undecodable)
    # Each pass drops all the rows that fail one check, so there are few passes.
    while True:
        try:
            parsed = parse(lines.take(good))
            break
        except MalformedRows as malformed:
            problems.append((good[malformed.rows[0]], malformed.problem))
            good = np.delete(good, malformed.rows)
    line_numbers = chunk.line + good
    if problems:
        index, problem = min(problems)
        reject(source, f"{file} line {chunk.line + index}", problem)

    def place(row: int) -> str:
        return f"{file} line {line_numbers[row]}"

    limits.check_columns(len(parsed.fields), str(file))
    _check_names(parsed, source.label, place)
    return Block(
        columns={source.label: parsed.labels, **_columns(parsed)},
        rows=len(good),
        path=str(file),
        place=place,
        sparse=True,
        case_sensitive=True,
        kept=parsed.kept,
        weights=parsed.weights,
        skipped=total - len(good),
    )


def _lines(chunk: Chunk, comment: str) -> tuple[pa.Array, list[int]]:
    """Return the lines without comments, and the indices of those blanked for not being UTF-8."""
    offsets = np.append(0, line_ends(chunk.data)).astype(np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(chunk.data)]
    raw = pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
    if comment and comment.encode() in chunk.data:
        raw = pc.list_element(pc.split_pattern(raw, comment, max_splits=1), 0)
    try:
        return raw.cast(pa.string()), []
    except pa.ArrowInvalid:
        bad = [line.decode(errors="ignore").encode() != line for line in raw.to_pylist()]
        return pc.if_else(bad, b"", raw).cast(pa.string()), np.flatnonzero(bad).tolist()


def _check_names(parsed: Parsed, label: str, place: Callable[[int], str]) -> None:
    for index, name in enumerate(parsed.fields):
        if label in (name, f"{name}_values"):
            problem = f'the label\'s name "{label}" is also that of features. Pass another --label'
        elif name.endswith("_values"):
            problem = f'"{name}" ends in "_values", which marks a column of values. Rename it'
        else:
            continue
        row = parsed.features.rows[parsed.field_of == index][0]
        raise InputError(f"{place(row)}: {problem}.")


def _columns(parsed: Parsed) -> dict[str, pa.Array]:
    """Give each field a column of feature lists, and one of their values."""
    # NumPy sorts 16-bit keys by radix, and `MAX_COLUMNS` fits.
    order = np.argsort(parsed.field_of.astype(np.uint16), kind="stable")
    ends = np.cumsum(np.bincount(parsed.field_of, minlength=len(parsed.fields)))
    columns = {}
    for name, chosen in zip(parsed.fields, np.split(order, ends), strict=False):
        features = parsed.features[chosen]
        texts = list_column(features.texts.take(features.codes), features.rows, len(parsed.labels))
        columns[name] = texts
        columns[f"{name}_values"] = pa.ListArray.from_arrays(texts.offsets, parsed.values[chosen])
    return columns
