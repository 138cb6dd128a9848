"""Which models a run trains as its members, and what each of them costs to serve."""

from ctr_estimator.config import Config
from ctr_estimator.estimator import Model
from ctr_estimator.system.memory import cells_per_row
from feature_builder.schema import Schema

_MOST_FFM_FIELDS = 64  # its work grows as their square
_FEWEST_FOR_A_NETWORK = 500  # training clicks, and non-clicks
# Rough times for a row, in units of one cell of an embedding.
_DENSE_COST, _SPLIT_COST, _INPUT_COST, _FIXED_COST = 0.03, 6, 30, 1000


def members_for(config: Config, schema: Schema) -> list[str]:
    """Return the models that suit a log, the quickest first. A single model has no members."""
    if not config.spec.is_blend:
        return []
    fields = len(schema.fields)
    members = ["gbdt", "ffm" if 2 <= fields <= _MOST_FFM_FIELDS else "fm"]
    if schema.histories:
        return [*members, "din"]
    has_rows_enough = min(schema.clicks, schema.rows - schema.clicks) >= _FEWEST_FOR_A_NETWORK
    return [*members, "deepfm"] if has_rows_enough and fields >= 2 else members


def served_bytes(member: Model) -> int:
    """Return the size of its weights, or of its trees and their tables."""
    if (forest := member.schema.forest) and not member.spec.has_weights:
        return forest.nbytes
    spec, layout, settings = member.spec, member.layout, member.settings
    others = spec.other_weights(layout, settings) + spec.dense_weights(layout, settings)
    return 4 * (layout.size * (1 + spec.embedding_width(layout, settings)) + others)


def serving_cost(member: Model) -> float:
    """Count the work for a row, because measured seconds would not repeat."""
    layout, settings = member.layout, member.with_settings(fused=False).settings
    if (forest := member.schema.forest) and not member.spec.has_weights:
        splits = len(forest.trees.roots) * int(forest.trees.depth)
        return _FIXED_COST + _SPLIT_COST * splits + _INPUT_COST * len(forest.inputs)
    dense = _DENSE_COST * member.spec.dense_weights(layout, settings)
    return _FIXED_COST + cells_per_row(member.spec, layout, settings) + dense
