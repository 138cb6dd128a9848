"""What a model knows of its labels, if it has several, or one that needs more than a 0 or a 1.

Each label is learned by a model of its own, from the same encoded rows. Its funnel, its delay and
the effect of a position all reach that model as weights of rows, so every model can learn them.
"""

import re
from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel


class Delay(BaseModel, frozen=True):
    """How long after its row a label arrives, as a cumulative distribution that ends at 1."""

    seconds: tuple[float, ...]  # rising, from 0 to the window
    arrived: tuple[float, ...]

    @property
    def window(self) -> float:
        return self.seconds[-1]

    def arrived_by(self, ages: np.ndarray) -> np.ndarray:
        """Return the fraction of the labels that rows of these ages have got. NaN gives 0."""
        return np.where(ages >= 0, np.interp(ages, self.seconds, self.arrived), 0)


class Label(BaseModel, frozen=True):
    name: str  # its column
    key: str  # what outputs, variables and folders call it
    given: str | None = None  # the key of the label that it needs
    delay: Delay | None = None
    # By column and value, what the logit gains over that of the value at which requests are scored.
    effects: dict[str, dict[str, float]] = {}
    rate: float = (
        0.5  # for each impression, once all labels have arrived; NE divides by its entropy
    )
    given_rate: float = 0.5  # the same, among the rows that have the label that it needs
    rows: float = 0  # the weight of the training rows, as its model learns them
    clicks: float = 0

    def array(self, name: str) -> str:
        """Return what a batch of encoded rows calls one of this label's arrays."""
        return f"{self.key}/{name}"

    @property
    def output(self) -> str:
        return f"probability_{self.key}"

    @property
    def given_output(self) -> str:
        """The name of its probability in a row that has the label that it needs."""
        return f"{self.output}_given_{self.given}"


def output_names(labels: Sequence[Label]) -> list[str]:
    """Return those that a model of several labels has beside the usual ones."""
    names = [label.output for label in labels] + [x.given_output for x in labels if x.given]
    return names if len(labels) > 1 else []


def keys_for(names: Sequence[str]) -> list[str]:
    """A label's name may be any text, but TensorFlow and a file system do not take any."""
    keys = [re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:64] for name in names]
    lower = [key.lower() for key in keys]
    return [
        key if key and lower.count(key.lower()) == 1 else f"label_{place + 1}"
        for place, key in enumerate(keys)
    ]
