"""Read a run of small delimited files as one block, as every block has a fixed cost."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from input_fn.files import LogFile
from input_fn.readers import csv, limits
from input_fn.readers.chunks import Chunk, line_ends
from input_fn.readers.delimited import DelimitedFile
from input_fn.source import Places, RawBatch, Source

_SMALL = 1 << 19  # bytes on disk
_WHOLE = LogFile("").span


@dataclass(frozen=True)
class SmallFile:
    file: LogFile
    layout: DelimitedFile
    body: Chunk  # all of its rows

    @cached_property
    def lines(self) -> int:
        return len(line_ends(self.body.data))


def in_runs(
    files: Sequence[tuple[LogFile, str]], source: Source
) -> Iterator[list[SmallFile] | tuple[LogFile, str]]:
    """Yield each run of small files that are laid out alike, and each other file as it is."""
    run, size, rows = list[SmallFile](), 0, 0
    for file, format_name in files:
        small = _as_small(file, format_name, source) if len(files) > 1 else None
        has_room = small and size < limits.BLOCK_BYTES and rows + small.lines <= limits.BLOCK_ROWS
        if run and not (small and has_room and _are_alike(run[0], small)):
            yield run
            run, size, rows = [], 0, 0
        if small:
            run.append(small)
            size, rows = size + len(small.body.data), rows + small.lines
        else:
            yield file, format_name
    if run:
        yield run


def read_together(run: Sequence[SmallFile]) -> RawBatch | None:
    """Return None unless each line is a flawless row. A fault is told by its own file."""
    counts = [each.lines for each in run]
    block = run[0].layout.parse_if_flawless(Chunk(b"".join(each.body.data for each in run), 1))
    if not block or block.rows != sum(counts):
        return None
    lines = [each.body.line + np.arange(count) for each, count in zip(run, counts, strict=True)]
    paths, files = tuple(str(each.file) for each in run), np.repeat(np.arange(len(run)), counts)
    return replace(block, place=Places("line", np.concatenate(lines), paths, files))


def _as_small(file: LogFile, format_name: str, source: Source) -> SmallFile | None:
    if format_name not in ("csv", "criteo") or file.span != _WHOLE:
        return None
    file.check_pin()
    with file.reading():
        if file.path.stat().st_size > _SMALL:
            return None
    found = csv.only_chunk(file, source, is_criteo=format_name == "criteo")
    return SmallFile(file, *found) if found else None


def _are_alike(first: SmallFile, second: SmallFile) -> bool:
    def described(each: SmallFile) -> Iterable[object]:
        layout, file = each.layout, each.file
        return layout.dialect, layout.names, layout.width, list(file.partitions), file.outer

    return described(first) == described(second)
