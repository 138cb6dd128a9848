"""All the files of a source as one stream of blocks, whatever their format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import pyarrow as pa

from feature_builder.errors import InputError, suggestion
from input_fn.files import LogFile, list_files
from input_fn.readers import csv, jsonl, libsvm, small_files, sparse, tables, vw
from input_fn.readers.formats import format_of
from input_fn.readers.names import column_names, match_names
from input_fn.source import FileRanges, RawBatch, Source

# A reader yields one file's blocks. In `kept` it offers whatever is written otherwise than
# `columns` has it; `read` then picks what the source asks for.
Reader = Callable[[LogFile, Source], Iterator[RawBatch]]


def _read_tfrecord(file: LogFile, source: Source) -> Iterator[RawBatch]:
    from input_fn.readers import tfrecord  # TensorFlow takes seconds to import

    return tfrecord.read(file, source)


FORMATS: dict[str, Reader] = {
    "csv": csv.read,
    "criteo": csv.read_criteo,
    "jsonl": jsonl.read,
    "parquet": tables.read_parquet,
    "orc": tables.read_orc,
    "tfrecord": _read_tfrecord,
    "libffm": partial(sparse.read_lines, parse=libsvm.parse_libffm),
    "libsvm": partial(sparse.read_lines, parse=libsvm.parse_libsvm, comment="#"),
    "vw": partial(sparse.read_lines, parse=vw.parse),
}
# The formats whose readers keep to a file's `span`.
CHUNKED_FORMATS = ("csv", "criteo", "jsonl", "libffm", "libsvm", "vw")
# The formats in which a file declares its columns.
_HEADERS = {"csv": csv.names, "parquet": tables.parquet_names, "orc": tables.orc_names}


def read(source: Source) -> Iterator[RawBatch]:
    """Yield every row of every file, in order and in bounded memory."""
    rows = skipped = 0
    for block in _blocks(source):
        # A sparse block may lack any column, so only the first rows are checked for a misspelt one.
        if not block.sparse or rows == 0 < block.rows:
            _check_kept(block, source)
        rows, skipped = rows + block.rows, skipped + block.skipped
        yield replace(block, kept=_kept(block, source.keep), skip_bad_rows=source.skip_bad_rows)
    if not rows and not source.ranges:
        raise no_rows(source, skipped)


def no_rows(source: Source, skipped: int) -> InputError:
    cause = f": all {skipped:,} are malformed. Check --format" if skipped else ""
    return InputError(f"{source.description} has no rows of data{cause}.")


def _blocks(source: Source) -> Iterator[RawBatch]:
    """Yield blocks that have the columns of all the files, each under one spelling."""
    ranges = source.ranges or files_of(source)
    spellings = dict.fromkeys([*ranges.declared, *ranges.spellings])
    for block in _blocks_of_files(ranges, source):
        if block.rows or block.skipped:
            if not block.case_sensitive:
                block = _spelled_as(list(spellings), block)
                spellings |= dict.fromkeys(block.columns)
            yield _with_columns(block, ranges.declared)


def _blocks_of_files(ranges: FileRanges, source: Source) -> Iterator[RawBatch]:
    for run in small_files.in_runs(ranges.files, source):
        if isinstance(run, tuple):
            file, format_name = run
            file.check_pin()
            yield from (
                _with_partitions(each, [file]) for each in FORMATS[format_name](file, source)
            )
        elif len(run) > 1 and (block := small_files.read_together(run)):
            yield _with_partitions(block, [each.file for each in run])
        else:
            yield from (_with_partitions(each.layout.parse(each.body), [each.file]) for each in run)


def files_of(source: Source) -> FileRanges:
    """Look at every file first, so as not to fail at the last one after an hour."""
    if source.format is not None and source.format not in FORMATS:
        raise InputError(
            f'There is no format "{source.format}". {suggestion(source.format, FORMATS)}'
        )
    listed = [file for file in list_files(source.paths) if file.address not in source.without_files]
    files = [(file, source.format or format_of(file)) for file in listed]
    return FileRanges(files, _declared_columns(files, source) if len(files) > 1 else [])


def _declared_columns(files: list[tuple[LogFile, str]], source: Source) -> list[str]:
    """Return the columns of all the files, as first spelt. No file may lack the label."""
    union, last = dict[str, None](), None
    for file, format_name in files:
        header = _HEADERS[format_name](file, source) if format_name in _HEADERS else []
        if (seen := (header, list(file.partitions))) == last:
            continue
        last = seen
        for names in (column_names(header, str(file)), file.partitions):
            known = set(match_names(union, names).values())
            union |= dict.fromkeys(name for name in names if name not in known)
    label = match_names([source.label], union).values()
    outer = {name for file, _ in files for name in file.outer}
    return [name for name in union if name not in label and name not in outer]


def _with_partitions(block: RawBatch, files: Sequence[LogFile]) -> RawBatch:
    """A column of the file itself wins over a folder of the same name."""
    stored, added = match_names(files[0].partitions, block.columns), {}
    for name in (name for name in files[0].partitions if name not in stored):
        values = pa.array([file.partitions[name].strip() for file in files]).dictionary_encode()
        added[name] = values.take(block.files[1])
    return replace(block, columns=block.columns | added, outer=files[0].outer.intersection(added))


def _spelled_as(names: list[str], block: RawBatch) -> RawBatch:
    spelling = {present: name for name, present in match_names(names, block.columns).items()}

    def respelt(columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
        return {spelling.get(name, name): column for name, column in columns.items()}

    return replace(block, columns=respelt(block.columns), kept=respelt(block.kept))


def _with_columns(block: RawBatch, names: Sequence[str]) -> RawBatch:
    absent = [name for name in names if name not in block.columns]
    columns = block.columns | dict.fromkeys(absent, pa.nulls(block.rows))
    return replace(block, columns=columns, absent=frozenset(() if block.sparse else absent))


def _check_kept(block: RawBatch, source: Source) -> None:
    def lacking(names: Sequence[str], block: RawBatch) -> list[str]:
        found = match_names(names, block.columns | block.kept)
        return [name for name in names if name not in found]

    unknown = lacking(source.keep, block)
    later = _blocks(source) if block.sparse else iter(())
    while unknown and (other := next(later, None)):
        unknown = lacking(unknown, other)
    if unknown:
        hint = suggestion(unknown[0], block.columns | block.kept)
        raise InputError(f'{block.path} has no column "{unknown[0]}" for --keep. {hint}')


def _kept(block: RawBatch, keep: tuple[str, ...]) -> dict[str, pa.Array]:
    written = block.columns | block.kept
    kept = dict.fromkeys(keep, pa.nulls(block.rows, pa.string()))
    for name, own in match_names(keep, written).items():
        is_coded = pa.types.is_dictionary(written[own].type)
        kept[name] = written[own].dictionary_decode() if is_coded else written[own]
    return kept
