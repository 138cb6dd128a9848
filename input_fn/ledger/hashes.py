"""Know a row by a hash of its content, whatever its file, its format and its place.

The high bits come from what the model reads of the row, and from its time. The low bits
come from its label and weight, so that a row whose label was corrected is still known.
"""

import zlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.parsing.cells import Cells
from feature_builder.parsing.numbers import Decimal
from feature_builder.ragged import spans
from feature_builder.sampling import hashed
from feature_builder.schema import Schema
from input_fn.block_parser import Notes, ParsedBlock, Parser
from input_fn.source import RawBatch

OUTCOME_BITS = np.uint64(8)


def row_hashes(parsed: ParsedBlock, weight_scale: float) -> np.ndarray:
    """Return uint64 [B]. A missing value adds nothing, and nor does a side table, which changes."""
    batch, sums = parsed.block, np.zeros(parsed.block.rows, np.uint64)
    for name, cells in parsed.cells.items():
        if name not in parsed.joined:
            sums += _of_cells(cells, parsed.distinct[name], _seed(name))
    for name, vectors in parsed.vectors.items():
        if name not in parsed.joined:
            bits = (np.nan_to_num(vectors) + 0).view(np.uint32)
            sums += bits @ hashed(np.arange(bits.shape[1]), _seed(name))
    if batch.times is not None:
        sums += _of_numbers(np.floor(batch.times), seed=1)
    weights = (batch.weights / weight_scale).astype(np.float32)  # as the file has them
    outcomes = _of_numbers(batch.labels, seed=3) + _of_numbers(weights, seed=4)
    if batch.outcomes is not None:
        for place, own in enumerate(batch.outcomes.T[1:]):
            outcomes += _of_numbers(own, seed=5 + place)
    low = (outcomes >> np.uint64(57) << np.uint64(1)) + (batch.labels > 0)
    return (hashed(sums, seed=0) << OUTCOME_BITS) + low


def identities_of(
    batches: Iterable[RawBatch], schema: Schema, decimal: Decimal | None
) -> np.ndarray:
    """Return the rows' hashes without the bits of their outcomes."""
    parser = Parser(schema, Notes(), schema.input_columns)
    hashes = (row_hashes(parser.parse(batch, decimal), 1) for batch in batches if batch.rows)
    return np.concatenate([np.zeros(0, np.uint64), *hashes]) >> OUTCOME_BITS


def _seed(column: str) -> int:
    return zlib.crc32(column.casefold().encode())


def _of_cells(cells: Cells, values: pa.StringArray | np.ndarray, seed: int) -> np.ndarray:
    if isinstance(values, np.ndarray):
        entries = _of_numbers(values.astype(np.float32), seed)[cells.index]
    else:
        entries = _of_tokens(values, seed)[cells.index]
    if cells.values is not None:
        entries *= _of_numbers(cells.values, seed) | np.uint64(1)
    return entries if cells.lengths is None else _sums(entries, cells.lengths)


def _of_numbers(numbers: np.ndarray, seed: int) -> np.ndarray:
    bits = (numbers.astype(float) + 0).view(np.uint64)  # adding 0 makes -0.0 into 0.0
    return hashed(bits, seed) * ~np.isnan(numbers)


def _of_tokens(tokens: pa.StringArray, seed: int) -> np.ndarray:
    """Hash eight bytes at a time. A CSV file's True and 7.0 are a Parquet file's true and 7."""
    tokens = pc.ascii_lower(tokens)
    ends = np.frombuffer(tokens.buffers()[1], np.int32, len(tokens) + 1).astype(np.int64)
    lengths = np.diff(ends) - 2 * pc.ends_with(tokens, ".0").to_numpy(zero_copy_only=False)
    text = bytes(tokens.buffers()[2] or b"") + bytes(8)
    word_at: np.ndarray = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))
    counts = (lengths + 7) // 8
    places = spans(np.zeros_like(counts), counts)
    words = word_at[np.repeat(ends[:-1], counts) + 8 * places]
    beyond_the_end = np.maximum(8 * (places + 1) - np.repeat(lengths, counts), 0)
    words <<= (8 * beyond_the_end).astype(np.uint64)
    return _sums(hashed(words + hashed(places, seed), seed), counts)


def _sums(entries: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Add up consecutive runs of entries, modulo 2^64."""
    running = np.append(np.uint64(0), np.cumsum(entries))
    return np.diff(running[np.cumsum(lengths)], prepend=np.uint64(0))
