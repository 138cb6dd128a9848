"""Settings for whatever the user left unset: from the log's size, never from its name."""

import math
from typing import Any

from ctr_estimator.config import Config
from ctr_estimator.system.memory import fits_in_memory
from feature_builder.layout import Layout
from model_fn.registry import spec_of
from model_fn.settings import Settings

LARGE_LOG = 500_000  # rows, past which validation NE is steady and an epoch is costly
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


def has_kernel(config: Config) -> bool:
    """Tell from the options alone, before TensorFlow loads, whether a C++ op can train it."""
    if config.history and config.spec.shares_embeddings:
        return False
    return bool(config.spec.kernel) and Settings(**config.given_settings()).is_plain_adagrad


def has_ops(config: Config) -> bool:
    """Tell whether C++ ops can do any of its work."""
    return has_kernel(config) or config.spec.fused_lookups


def default_settings(model: str, given: dict[str, Any], layout: Layout, rows: int) -> Settings:
    """Complete the `given` settings. Among the training `rows`, a summed row counts as one."""
    spec = spec_of(model)
    chosen = {
        "batch_size": 2 ** round(math.log2(min(max(rows / _STEPS_AN_EPOCH, 32), 4096))),
        **spec.defaults,
        **spec.sized_defaults(layout, rows),
    }
    if rate := RATES.get(given["optimizer"]):
        chosen |= dict.fromkeys(("learning_rate", "linear_rate"), rate)
    settings = Settings(**chosen | given)
    # An average would undo L1's zeros, and it takes one more copy of the weights.
    averaged = settings.model_copy(update={"averaged": chosen.get("averaged", True)})
    if settings.is_plain_adagrad and fits_in_memory(model, layout, averaged):
        return averaged
    return settings
