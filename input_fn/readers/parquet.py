"""Parquet, with its types kept."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from feature_builder.errors import InputError
from input_fn.readers import limits
from input_fn.readers.files import is_gzip, unreadable
from input_fn.readers.tables import block_rows, blocks_of_parts
from input_fn.source import Block, Source

_BUFFER_BYTES = 1 << 16


def read(path: Path, source: Source) -> Iterator[Block]:
    """Yield the file's rows."""
    return blocks_of_parts(_parts(path), str(path))


def _parts(path: Path) -> Iterator[pa.Table]:
    try:
        if is_gzip(path):
            raise InputError(f"{path}: Parquet cannot be streamed through gzip. Run gunzip on it.")
        # Buffered page by page, since one row group may be larger than memory.
        with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            limits.check_columns(len(file.schema_arrow), str(path))
            for batch in file.iter_batches(_batch_rows(file.metadata)):
                yield pa.Table.from_batches([batch])
    except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise unreadable(path, error) from error


def _batch_rows(metadata: pq.FileMetaData) -> int:
    stored = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    # Dictionary and run-length coding make the stored size an underestimate.
    return block_rows(metadata.num_rows, max(stored, 4 * metadata.num_rows * metadata.num_columns))
