"""The last steps from the learned logit to the served one. Nothing here imports TensorFlow."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

Logits = Any  # [B], as a NumPy array or a tensor


class Output(BaseModel, frozen=True, extra="forbid"):
    """Fitted on validation rows."""

    # Of the logits that are blended: the model's own, its trees' "margin", or its members'.
    weights: dict[str, float] = {"learned": 1.0}
    shift: float = 0.0
    unseen_shifts: tuple[tuple[int, int, float], ...] = ()  # (slot, its unseen id, the shift)
    # Calibration: a rising line through these (logit, calibrated logit), of slope 1 beyond them.
    knots: tuple[tuple[float, float], ...] = ()

    def with_knots(self, knots: Iterable[Sequence[float]]) -> Self:
        return self.model_copy(update={"knots": tuple((float(x), float(y)) for x, y in knots)})

    def moved_by(self, shift: float) -> Self:
        return self.with_knots((x, y + shift) for x, y in self.knots or [(0, 0)])

    def uncalibrated(self) -> Self:
        """Drop what was fitted to the errors of one set of weights."""
        return self.model_copy(update={"knots": (), "unseen_shifts": ()})

    def parts(
        self,
        logits: Mapping[str, Logits],
        holds: Callable[[int, int], Logits],
        sampling_shift: float,
        interpolate: Callable[..., Logits] = np.interp,
    ) -> dict[str, Logits]:
        """Return the named parts whose sum is the served logit.

        `holds(slot, id)` is 1 for the rows that have the id in that slot, and 0 for the others.
        """
        parts = {name: weight * logits[name] for name, weight in self.weights.items()}
        if self.shift:
            parts["shift"] = self.shift
        if sampling_shift:
            parts["down-sampling"] = sampling_shift
        if self.unseen_shifts:
            shifts = (by * holds(slot, id_) for slot, id_, by in self.unseen_shifts)
            parts["unseen ids"] = sum(shifts)
        if self.knots:
            x, y = np.transpose(self.knots)
            parts["calibration"] = interpolate(sum(parts.values()), x, y - x)
        return parts
