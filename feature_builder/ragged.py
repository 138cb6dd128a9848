"""Encoded rows without the padding of their lists. B rows, S slots, E entries in all."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Ragged:
    """An array [B, S] that holds only its real entries, row after row, as in a CSR matrix.

    It is indexed as the padded array would be, and `np.asarray` gives that array.
    """

    entries: np.ndarray  # [E]
    slots: np.ndarray  # [E] the slot of each entry, rising within a row
    lengths: np.ndarray  # [B]
    padding: np.ndarray  # [S] what a slot with no entry holds

    @classmethod
    def of(cls, cells: np.ndarray | Self) -> Self:
        """Take every cell of a padded array for an entry."""
        if not isinstance(cells, np.ndarray):
            return cells
        rows, width = cells.shape
        slots = np.tile(np.arange(width, dtype=np.int32), rows)
        return cls(cells.ravel(), slots, np.full(rows, width), np.zeros(width, cells.dtype))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lengths), len(self.padding)

    @cached_property
    def starts(self) -> np.ndarray:
        """[B + 1]: where each row begins among the entries, and where the last one ends."""
        return np.append(0, np.cumsum(self.lengths, dtype=np.int64))

    def holding(self, entries: np.ndarray) -> Self:
        return replace(self, entries=entries)

    def each_entry(self, per_row: np.ndarray) -> np.ndarray:
        return np.repeat(per_row, self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, which: Any) -> Any:
        """Rows stay ragged. A choice of slots too, as in `ids[:, 3:5]`, gives a padded array."""
        if isinstance(which, tuple):
            rows, slots = which
            return self[rows]._padded(np.arange(len(self.padding))[slots])
        lengths, starts = self.lengths[which], self.starts[:-1][which]
        places: slice | np.ndarray
        if isinstance(which, slice) and which.step is None and len(starts):
            places = slice(starts[0], starts[-1] + lengths[-1])
        else:
            places = spans(starts, lengths)
        return Ragged(self.entries[places], self.slots[places], lengths, self.padding)

    def __array__(self, dtype: Any = None) -> np.ndarray:
        return np.asarray(self[:, :], dtype)

    def _padded(self, slots: np.ndarray) -> np.ndarray:
        columns = np.full(len(self.padding), -1)
        columns[slots.ravel()] = np.arange(slots.size)
        wanted = np.flatnonzero(columns[self.slots] >= 0)
        rows = np.searchsorted(self.starts, wanted, "right") - 1
        cells = np.tile(self.padding[slots], (len(self), 1)).astype(self.entries.dtype)
        cells[rows, columns[self.slots[wanted]]] = self.entries[wanted]
        return cells.reshape(len(self), *slots.shape)


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the positions of the rows that begin at `starts`, one row after another."""
    places = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    places += np.arange(len(places))
    return places


def concatenated(parts: Sequence[Any]) -> Any:
    """As `np.concatenate`. The result is ragged if any part is."""
    ragged = [part for part in parts if isinstance(part, Ragged)]
    if not ragged:
        return np.concatenate(parts)
    arrays = [(each.entries, each.slots, each.lengths) for each in map(Ragged.of, parts)]
    entries, slots, lengths = map(np.concatenate, zip(*arrays, strict=True))
    return Ragged(entries, slots, lengths, ragged[0].padding)


def looked_up(table: np.ndarray, ids: Any) -> Any:
    """As `table[ids]`, for ids [B, S] that may be ragged."""
    if isinstance(ids, Ragged):
        return Ragged(table[ids.entries], ids.slots, ids.lengths, table[ids.padding])
    return table[ids]
