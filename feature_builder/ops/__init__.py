"""The primitives from which kinds are built. They exist once for TensorFlow and once for ONNX.

Whatever else a kind computes is plain TensorFlow arithmetic, which the ONNX export converts.
B rows, L entries of a list, C columns of a group, U values.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from feature_builder.forest import Trees
from feature_builder.parsing.spellings import Rule


class _TensorFlow:
    """Is imported on first use, so that kinds can count a log while another thread imports it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("tensorflow"), name)


tf: Any = _TensorFlow()
Tensor: TypeAlias = Any
# Where the U values of a group of columns lie end to end, the column [U] of each. Otherwise 0.
Owners: TypeAlias = Tensor | int


class Ops(Protocol):
    groups_columns: bool  # whether `look_up` and `bin` take several columns at once

    def look_up(
        self,
        tokens: Tensor,
        vocabularies: Sequence[pa.StringArray],
        spelling: Sequence[Rule] = (),
        owners: Owners = 0,
    ) -> Tensor:
        """Take text [U] to local ids: MISSING for "", and RARE if its vocabulary lacks it.

        A null in a vocabulary is a free id, which no text has.
        """

    def respell(
        self, tokens: Tensor, vocabulary: pa.StringArray | None, spelling: Sequence[Rule]
    ) -> Tensor:
        """Take text [U] to the tokens that `look_up` seeks in this vocabulary."""

    def join(self, texts: Sequence[Tensor], separator: str) -> Tensor:
        """Take several texts [B] to one."""

    def keyed_rows(self, name: str, keys: Tensor, width: int, dtype: Any) -> Tensor:
        """Take text [B] to its rows [B, width] of the export's `Keyed` table of that name."""

    def bin(self, numbers: Tensor, edges: Sequence[Sequence[float]], owners: Owners = 0) -> Tensor:
        """Take float64 [U] to the local ids of their bins, or to MISSING if they are not finite."""

    def calendar(
        self, times: Tensor, column: str, layout: str | None, unix: bool = False
    ) -> list[Tensor]:
        """Take text [U] to its year, month, day, hour, minute, offset and Unix time (int64).

        Text is in ISO 8601, in the `layout` if that is one of `COMPACT`, or with `unix` a Unix time
        in any unit. Other text fails. The offset is in minutes, or `NO_OFFSET`. "" and Unix times
        get the epoch's date, and dates get a Unix time of 0.
        """

    def split(self, cells: Tensor, column: str, separator: str, filler: str) -> Tensor:
        """Take text [B] to its trimmed entries [B, L], gaps among them. `filler` follows them."""

    def require(self, holds: Tensor, fault: str, index: Tensor) -> Tensor:
        """Return int32 [B, L] if a condition [B] holds in every row, and otherwise fail.

        The `fault` starts with `column "`, and is no other call's.
        """

    def hash_text(
        self, tokens: Tensor, buckets: int, column: str, spelling: Sequence[Rule] = ()
    ) -> Tensor:
        """Take text [U] to the local ids of their buckets, or to MISSING for ""."""

    def hash_ids(self, ids: Sequence[Tensor], buckets: int) -> Tensor:
        """Take several ids [B] to one bucket [B], counted from 0, as `crossed_column` does."""

    def find(self, wanted: Tensor, keys: np.ndarray) -> Tensor:
        """Take int64 [U] to their places among the rising keys, or to -1."""

    def walk(self, trees: Trees, inputs: Tensor, with_leaves: int) -> tuple[Tensor, Tensor]:
        """Take float64 [B, C] to the leaves of so many first trees, and to the margin [B]."""


class Coded(NamedTuple):
    """A column as its U distinct values, so that each of them is looked up once."""

    distinct: Tensor  # [U]
    index: Tensor  # [B], or [B, L] for a list, or [C, B] for a group
    owners: Owners = 0


# By a column's name, a tensor or `Coded`. A group that comes as a whole has the tuple of its names.
Raw = Mapping[Any, Tensor | Coded]


def each_value(column: Tensor | Coded, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function of values [U] to every cell of a raw column."""
    if isinstance(column, Coded):
        return tf.gather(function(column.distinct), column.index)
    if column.shape.rank == 1:
        return function(column)
    found = tf.reshape(function(tf.reshape(column, [-1])), tf.shape(column))
    return tf.ensure_shape(found, column.shape)


def fitted(entries: Tensor, slots: int | Tensor) -> Tensor:
    """Keep the first entries of each list [B, L], and pad a short one with 0."""
    kept = entries[:, :slots]
    padded = tf.pad(kept, [[0, 0], [0, slots - tf.shape(kept)[1]]])
    return tf.ensure_shape(padded, [None, tf.get_static_value(slots)])
