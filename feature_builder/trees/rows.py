"""Labelled rows that are held in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from feature_builder.ragged import concatenated


@dataclass(frozen=True)
class Rows:
    """R rows of C cells. A label is the share of a row's weight that clicked."""

    cells: Any  # [R, C], as an array or, if they are ids, maybe `Ragged`
    labels: np.ndarray  # [R]
    weights: np.ndarray  # [R]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, which: np.ndarray) -> "Rows":
        return Rows(self.cells[which], self.labels[which], self.weights[which])

    @staticmethod
    def joined(parts: Sequence["Rows"]) -> "Rows":
        return Rows(
            concatenated([part.cells for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.weights for part in parts]),
        )

    @property
    def clicks(self) -> np.ndarray:
        return self.labels * self.weights

    @property
    def scarcer_outcome(self) -> float:
        """The clicks or the non-clicks, whichever are fewer: how much the rows can tell."""
        return min(self.clicks.sum(), self.weights.sum() - self.clicks.sum())
