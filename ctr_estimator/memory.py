"""The memory that a model needs, known before any of it is allocated."""

import psutil

from ctr_estimator import container
from feature_builder.errors import InputError
from feature_builder.schema import Layout
from model_fn.registry import ModelSpec, spec_of
from model_fn.settings import Settings

_OPTIMIZER_TABLES = {"adagrad": 1, "per-coordinate": 1, "ftrl": 2, "adam": 2}
_BATCH_COPIES = 8  # of its widest tensor, through the forward and backward passes


def cells_per_row(spec: ModelSpec, layout: Layout, settings: Settings) -> int:
    """The width of the widest tensor that a batch makes."""
    if spec.cells_per_row:
        return spec.cells_per_row(layout, settings)
    entries = layout.entries
    return entries if settings.fused else entries * max(spec.embedding_width(layout, settings), 1)


def memory_needed(model: str, layout: Layout, settings: Settings) -> int:
    spec = spec_of(model)
    weights = layout.size * (1 + spec.embedding_width(layout, settings))
    weights += spec.other_weights(layout, settings) + spec.dense_weights(layout, settings)
    # The first epoch peaks at two passing copies more, as `benchmarks/scale.py table` shows.
    copies = 3 + settings.averaged + _OPTIMIZER_TABLES.get(settings.optimizer, 0)
    batch = _BATCH_COPIES * settings.batch_size * cells_per_row(spec, layout, settings)
    return 4 * (weights * copies + batch)


def memory_at_hand() -> int:
    return min([psutil.virtual_memory().available, *container.free_memory()])


def fits_in_memory(model: str, layout: Layout, settings: Settings) -> bool:
    return memory_needed(model, layout, settings) <= memory_at_hand()


def check_memory(model: str, layout: Layout, settings: Settings, machines: int = 1) -> None:
    needed, at_hand = memory_needed(model, layout, settings) / machines, memory_at_hand()
    if needed > at_hand:
        raise InputError(
            f"{model} with {layout.size:,} ids, {layout.field_count} fields and k = "
            f"{settings.factor_dim} needs {needed / 1e9:,.1f} GB of memory, and "
            f"{at_hand / 1e9:,.1f} GB is free. Lower --factor-dim or --batch-size, raise "
            "--min-count, or --ignore columns."
        )
