"""Cut a log's files into consecutive portions of about equal size."""

import math
from dataclasses import replace

from input_fn.files import LogFile
from input_fn.readers.stream import CHUNKED_FORMATS, whole_of
from input_fn.source import Portion, Source


def portions(source: Source, count: int) -> list[Portion]:
    """Return `count` of them, some perhaps empty. Only plain text can be cut within a file."""
    whole = whole_of(source)
    files = [(file.pinned(), format_name) for file, format_name in whole.files]
    sizes = [file.path.stat().st_size for file, _ in files]
    width, start = sum(sizes) / count, 0
    dealt: list[list[tuple[LogFile, str]]] = [[] for _ in range(count)]
    for (file, format_name), size in zip(files, sizes, strict=True):
        first, last = int(start / width), int((start + size - 1) / width)
        if format_name not in CHUNKED_FORMATS or file.compression:
            first = last = int((start + size / 2) / width)
        cuts = [0, *(n * width - start for n in range(first + 1, last + 1)), math.inf]
        for n, own in enumerate(dealt[first : last + 1]):
            own.append((replace(file, span=(cuts[n], cuts[n + 1])), format_name))
        start += size
    return [replace(whole, files=own) for own in dealt]
