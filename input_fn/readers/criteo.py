"""Criteo's raw log: tabs, no header, no quotes; a label, 13 counts and 26 categories."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from feature_builder.errors import InputError
from input_fn.files import LogFile
from input_fn.readers.chunks import in_span, map_ahead, read_chunks
from input_fn.readers.delimited import DelimitedFile
from input_fn.readers.dialect import Dialect
from input_fn.readers.names import column_names
from input_fn.source import Block, Source

_FEATURES = [*(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
_HEAD_LINES = 100


def read(file: LogFile, source: Source) -> Iterator[Block]:
    """Yield the file's rows. The contest's test file has 39 fields, and so no label."""
    chunks = read_chunks(file)
    if not (head := next(chunks, None)):
        return
    # A vote, so that a malformed first row does not shift every column.
    lines = head.data.splitlines()[:_HEAD_LINES]
    votes = Counter(line.count(b"\t") + 1 for line in lines if line.strip())
    labelled, unlabelled = votes[len(_FEATURES) + 1], votes[len(_FEATURES)]
    if votes and not labelled and not unlabelled:
        raise InputError(
            f"{file}: Criteo rows have 40 tab-separated fields, or 39 without a label, but these "
            f"have {votes.most_common(1)[0][0]}. For other delimited text, pass --format csv."
        )
    header = [source.label, *_FEATURES] if labelled >= unlabelled else _FEATURES
    names = column_names(header, str(file))
    layout = DelimitedFile(file, source, Dialect("\t", quoted=False), names, len(names))
    yield from map_ahead(layout.parse, in_span(file, chain([head], chunks)))
