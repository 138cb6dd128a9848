"""Text files as runs of whole lines, which can be parsed apart from one another."""

import codecs
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from feature_builder.errors import InputError
from input_fn.files import LogFile
from input_fn.readers import limits

A = TypeVar("A")
B = TypeVar("B")

_LF, _CR = b"\n\r"


@dataclass(frozen=True)
class Chunk:
    """Whole lines of a file, each ending in LF, CRLF or CR."""

    data: bytes
    line: int  # the number of the first, counted from 1


def read_chunks(file: LogFile) -> Iterator[Chunk]:
    """Yield a file's lines, a block's worth at a time, without a byte-order mark."""
    line = 1
    with file.open() as stream:
        data = stream.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8)
        while True:
            data += stream.read(max(limits.BLOCK_BYTES - len(data), 1))
            more = stream.read(1)
            if not more and data and not data.endswith((b"\n", b"\r")):
                data += b"\n"
            ends = line_ends(data)
            if more == b"\n" and data.endswith(b"\r"):  # half of a CRLF
                ends = ends[:-1]
            _check_lengths(np.diff(ends, prepend=0, append=len(data)), file, line)
            if more and len(ends) > limits.BLOCK_ROWS:  # odd lines wait for a full block
                ends = ends[: len(ends) - len(ends) % limits.BLOCK_ROWS]
            start = 0
            for first in range(0, len(ends), limits.BLOCK_ROWS):
                part = ends[first : first + limits.BLOCK_ROWS]
                yield Chunk(data[start : part[-1]], line)
                start, line = part[-1], line + len(part)
            if not more:
                return
            data = data[start:] + more


def in_span(file: LogFile, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Yield the chunks whose middle lies in the file's span. Finding lines costs little."""
    (first, last), start = file.span, 0
    for chunk in chunks:
        middle, start = start + len(chunk.data) / 2, start + len(chunk.data)
        if middle >= last:
            return
        if middle >= first:
            yield chunk


def line_ends(data: bytes) -> np.ndarray:
    """Return the offset just past each line break."""
    codes = np.frombuffer(data, np.uint8)
    is_end = codes == _LF
    if _CR in data:
        is_end |= (codes == _CR) & ~np.append(is_end[1:], False)
    return np.flatnonzero(is_end) + 1


def map_ahead(function: Callable[[A], B], items: Iterable[A], threads: int = 2) -> Iterator[B]:
    """Map on other threads, in order, and never more than a few items ahead of the consumer."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _check_lengths(lengths: np.ndarray, file: LogFile, first_line: int) -> None:
    too_long = np.flatnonzero(lengths > limits.MAX_LINE_BYTES)
    if too_long.size:
        raise InputError(
            f"{file} line {first_line + too_long[0]} is longer than the limit of "
            f"{limits.MAX_LINE_BYTES:,} bytes. Check --format, and that each row has its own line."
        )
