"""The memory that a model needs, known before any of it is allocated."""

from pathlib import Path

import psutil

from feature_builder.errors import InputError
from feature_builder.schema import Layout
from model_fn import MODELS
from model_fn.settings import Settings

_OPTIMIZER_TABLES = {"adagrad": 1, "per-coordinate": 1, "ftrl": 2, "adam": 2}
_BATCH_COPIES = 8  # of its widest tensor, through the forward and backward passes
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def vector_width(model: str, layout: Layout, settings: Settings) -> int:
    widths = {
        "fm": settings.factor_dim,
        "ffm": settings.factor_dim * layout.field_count,
        "mlr": 2 * settings.regions,
    }
    return widths.get(MODELS[model].module, 0)


def cells_per_row(model: str, layout: Layout, settings: Settings) -> int:
    """The width of the widest tensor that a batch makes."""
    slots = len(layout.slot_fields)
    if model == "poly2":
        return slots * slots
    return slots if settings.fused else slots * max(vector_width(model, layout, settings), 1)


def memory_needed(model: str, layout: Layout, settings: Settings) -> int:
    weights = layout.size * (1 + vector_width(model, layout, settings))
    weights += settings.pair_buckets if model == "poly2" else 0
    # The first epoch peaks at two passing copies more, as `benchmarks/scale.py table` shows.
    copies = 3 + settings.averaged + _OPTIMIZER_TABLES.get(settings.optimizer, 0)
    batch = _BATCH_COPIES * settings.batch_size * cells_per_row(model, layout, settings)
    return 4 * (weights * copies + batch)


def memory_at_hand() -> int:
    limit = _CGROUP_LIMIT.read_text().strip() if _CGROUP_LIMIT.exists() else ""
    available = psutil.virtual_memory().available
    return min(available, int(limit)) if limit.isdecimal() else available


def check_memory(model: str, layout: Layout, settings: Settings, machines: int = 1) -> None:
    needed, at_hand = memory_needed(model, layout, settings) / machines, memory_at_hand()
    if needed > at_hand:
        raise InputError(
            f"{model} with {layout.size:,} ids, {layout.field_count} fields and k = "
            f"{settings.factor_dim} needs {needed / 1e9:,.1f} GB of memory, and "
            f"{at_hand / 1e9:,.1f} GB is free. Lower --factor-dim or --batch-size, raise "
            "--min-count, or --ignore columns."
        )
