"""All the files of a source as one stream of blocks, whatever their format."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from feature_builder.errors import InputError, suggestion
from input_fn.readers import criteo, csv, libffm, libsvm, parquet, vw
from input_fn.readers.files import format_of, list_files
from input_fn.readers.lists import split_cells
from input_fn.readers.names import match_names
from input_fn.source import Block, Source

# A reader yields one file's blocks. In `kept` it offers whatever is written otherwise than
# `columns` has it; `read` then picks what the source asks for.
Reader = Callable[[Path, Source], Iterator[Block]]


def _read_tfrecord(path: Path, source: Source) -> Iterator[Block]:
    from input_fn.readers import tfrecord  # TensorFlow takes seconds to import

    return tfrecord.read(path, source)


FORMATS: dict[str, Reader] = {
    "csv": csv.read,
    "criteo": criteo.read,
    "parquet": parquet.read,
    "tfrecord": _read_tfrecord,
    "libffm": libffm.read,
    "libsvm": libsvm.read,
    "vw": vw.read,
}


def read(source: Source) -> Iterator[Block]:
    """Yield every row of every file, in order and in bounded memory."""
    first_names: list[str] = []
    rows = skipped = 0
    for block in _blocks(source):
        if not block.rows and not block.skipped:
            continue
        # A sparse block may lack any column, so only the first rows can show a misspelt one.
        kept = _kept(block, source.keep, required=not block.sparse or rows == 0 < block.rows)
        rows, skipped = rows + block.rows, skipped + block.skipped
        first_names = first_names or list(block.columns)
        columns = block.columns if block.sparse else _spelled_as(first_names, block.columns)
        yield replace(block, columns=split_lists(columns, source.separators), kept=kept)
    if not rows:
        cause = f": all {skipped:,} are malformed. Check --format" if skipped else ""
        raise InputError(f"{', '.join(source.paths)} has no rows of data{cause}.")


def _blocks(source: Source) -> Iterator[Block]:
    if source.format is not None and source.format not in FORMATS:
        raise InputError(
            f'There is no format "{source.format}". {suggestion(source.format, FORMATS)}'
        )
    # Look at every file first, so as not to fail at the last one after an hour.
    readers = []
    for path in list_files(source.paths):
        if not path.exists() or not path.stat().st_size:
            raise InputError(f"{path} is empty. Write it again, or remove it.")
        readers.append((FORMATS[source.format or format_of(path)], path))
    for reader, path in readers:
        yield from reader(path, source)


def _kept(block: Block, keep: tuple[str, ...], *, required: bool) -> dict[str, pa.Array]:
    written = block.columns | block.kept
    matches = match_names(keep, written)
    kept = {}
    for name in keep:
        if name in matches:
            column = written[matches[name]]
            is_coded = pa.types.is_dictionary(column.type)
            kept[name] = column.dictionary_decode() if is_coded else column
        elif required:
            raise InputError(
                f'{block.path} has no column "{name}" for --keep. {suggestion(name, written)}'
            )
        else:
            kept[name] = pa.nulls(block.rows, pa.string())
    return kept


def _spelled_as(names: list[str], columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
    spelling = {present: name for name, present in match_names(names, columns).items()}
    return {spelling.get(name, name): column for name, column in columns.items()}


def split_lists(columns: dict[str, pa.Array], separators: Mapping[str, str]) -> dict[str, pa.Array]:
    columns = dict(columns)
    for wanted, name in match_names(separators, columns).items():
        if not separators[wanted]:
            raise InputError(f'The separator of column "{name}" is empty. Give one, such as "|".')
        # A typed file may hold as real lists what a CSV file holds as text.
        if not pa.types.is_nested(columns[name].type):
            columns[name] = split_cells(columns[name], separators[wanted])
    return columns
