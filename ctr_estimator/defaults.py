"""Settings for whatever the user left unset: from the log's size, never from its name."""

import math
from typing import Any, NamedTuple

from ctr_estimator.config import Config
from ctr_estimator.stopping import LARGE_LOG
from feature_builder.schema import Layout
from model_fn import MODELS
from model_fn.settings import Settings

_STARTS: dict[str, dict[str, Any]] = {
    "lr": {"linear_rate": 0.4},
    "poly2": {"linear_rate": 0.3, "learning_rate": 0.3, "l2": 0.01},
    "fm": {"factor_dim": 16, "l2": 3.0},
    "mf": {"factor_dim": 16, "l2": 3.0},
    "ffm": {"factor_dim": 4, "l2": 1.5, "learning_rate": 0.2},
    "gbdt": {},
    "gbdt_lr": {"linear_rate": 0.4, "leaf_l2_ratio": 10.0},
    "gbdt_ffm": {"factor_dim": 4, "l2": 1.5, "leaf_l2_ratio": 10.0},
    "mlr": {"linear_rate": 0.4, "learning_rate": 0.3, "l2": 0.3, "init_scale": 0.3},
}
# The schemes' rates are those of He et al. (2014), for one row a step.
RATES = {
    "adam": 0.01,
    "per-coordinate": 0.1,
    "per-weight-sqrt": 0.01,
    "per-weight": 0.01,
    "global": 0.01,
    "constant": 0.0005,
}
_STEPS_AN_EPOCH = 200


class Ladder(NamedTuple):
    """A setting that trials multiply by the first of `factors` that helps, up to `steps` times."""

    key: str
    factors: tuple[float, ...]
    steps: int = 4


def has_kernel(config: Config) -> bool:
    plain_adagrad = config.optimizer == "adagrad" and not config.l1 and not config.l21
    return plain_adagrad and MODELS[config.model].module in ("lr", "fm", "ffm")


def default_settings(config: Config, layout: Layout, rows: int) -> Settings:
    """`rows` are the training rows as stored: a summed row is one."""
    batch_size = 2 ** round(math.log2(min(max(rows / _STEPS_AN_EPOCH, 32), 4096)))
    chosen = _STARTS[config.model] | {"batch_size": batch_size}
    # An average would undo L1's zeros, and a large log's few epochs do not repay its memory.
    if config.optimizer == "adagrad" and not config.l1 and not config.l21 and rows <= LARGE_LOG:
        chosen["averaged"] = True
    if config.optimizer in RATES:
        chosen |= dict.fromkeys(("learning_rate", "linear_rate"), RATES[config.optimizer])
    if config.model == "poly2":
        pairs = rows * len(layout.slot_fields) ** 2 // 2
        chosen["pair_buckets"] = min(pairs, layout.size**2 * 4, 1 << 24) + 1
    copied = config.model_dump(
        include={"optimizer", "regions", "l1", "l21", "negative_rate", "seed"}
    )
    return Settings(**chosen | _given(config) | copied)


def search_space(config: Config) -> tuple[list[dict[str, float]], list[Ladder]]:
    """Return what trials may change: some whole alternatives, then one setting at a time."""
    module, given = MODELS[config.model].module, _given(config)
    if not config.trials or module == "gbdt":
        return [], []
    shapes: list[dict[str, float]] = []
    if module in ("fm", "ffm") and not given.keys() & {"l2", "l2_power"}:
        # The same L2 on every vector, or L2 in step with the id's count, or between the two.
        shapes = [{"l2_power": 0.5, "l2": 0.4}, {"l2_power": 1.0, "l2": 0.15}]
    ladders = [
        *[Ladder("leaf_l2_ratio", (8, 1 / 8))]
        * (MODELS[config.model].trees and not config.leaves_only),
        *[Ladder("l2", (1 / 2.5, 2.5) if module in ("fm", "ffm") else (1 / 5, 5))]
        * (module != "lr"),
        Ladder("linear_l2", (3, 1 / 3)),
        *[Ladder("linear_rate", (2, 1 / 2), 1)] * (module == "lr"),
        *[Ladder("factor_dim", (2,), 2)] * (module == "ffm"),
        *[Ladder("learning_rate", (2, 1 / 2), 2)] * (module != "lr"),
    ]
    return shapes, [ladder for ladder in ladders if ladder.key not in given]


def _given(config: Config) -> dict[str, Any]:
    given = {
        "factor_dim": config.factor_dim,
        "batch_size": config.batch_size,
        "learning_rate": config.learning_rate,
        "linear_rate": config.linear_rate or config.learning_rate,
        "l2": config.l2,
        "l2_power": config.l2_power,
        "linear_l2": config.l2 if config.linear_l2 is None else config.linear_l2,
        "leaf_l2_ratio": config.leaf_l2,
    }
    return {key: value for key, value in given.items() if value is not None}
