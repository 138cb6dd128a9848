"""What a `model_fn` is told besides the id layout. Nothing here imports TensorFlow."""

import math
from typing import Literal

from pydantic import BaseModel

from model_fn.output import Output

Optimizer = Literal[
    "adagrad",
    "ftrl",
    "adam",
    "per-coordinate",
    "per-weight-sqrt",
    "per-weight",
    "global",
    "constant",
]


class Settings(BaseModel, frozen=True, extra="forbid"):
    """See docs/training.md for the objective that these enter."""

    factor_dim: int = 4
    init_scale: float = 0.1  # the standard deviation of the vectors' start
    regions: int = 12
    pair_buckets: int = 1 << 20
    hidden: tuple[int, ...] = (200, 80)
    dropout: float = 0.0
    cross_layers: int = 2

    optimizer: Optimizer = "adagrad"
    learning_rate: float = 0.15  # of vectors and pair weights
    linear_rate: float = 0.2  # of the bias and the linear weights
    dense_rate: float = 0.001  # Adam's, for dense weights
    accumulator: float = 0.01  # AdaGrad's start
    batch_size: int = 1024  # rows in one update; only the fused kernel divides a larger batch

    validations_per_epoch: int = 1
    averaged: bool = False  # see core/averaging.py

    l2: float = 1.0  # on vectors and pair weights
    l2_power: float = 0.0  # a vector's L2 grows as its id's count to this power
    linear_l2: float = 0.5
    leaf_l2_ratio: float = 1.0  # multiplies both on tree leaves
    l1: float = 0.0
    l21: float = 0.0

    negative_rate: float = 1.0  # the fraction of non-clicks in the training input
    output: Output = Output()
    members: dict[str, "Settings"] = {}  # by model, if this one is their blend
    labels: dict[str, "Settings"] = {}  # by key, if each label has a model of its own

    seed: int = 0
    threads: int = 1
    fused: bool = False  # use the C++ ops, where the model and optimizer have them

    def part(self, name: str) -> "Settings":
        """Return a member's or a label's settings, for the machine that these are for."""
        own = (self.members or self.labels)[name]
        return own.model_copy(update={"threads": self.threads, "fused": self.fused and own.fused})

    @property
    def sampling_shift(self) -> float:
        """What takes a logit from the down-sampled rows' scale to the log's own."""
        return math.log(self.negative_rate)

    @property
    def is_plain_adagrad(self) -> bool:
        """The one update rule that the C++ ops have."""
        return self.optimizer == "adagrad" and not self.l1 and not self.l21
