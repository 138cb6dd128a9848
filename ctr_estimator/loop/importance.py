"""How much a model leans on each column: the rise in NE when its values are shuffled."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ctr_estimator.loop.probe import Probe, log_losses
from ctr_estimator.loop.sampling import Sample
from feature_builder.cells import VALUES_SUFFIX, is_values_column
from input_fn.readers import match_names
from input_fn.records import Rows

# A small sample is shuffled again, until about this many rows have been scored for each column.
_ROWS_TO_SCORE = 10_000
_MOST_REPEATS = 3


def needs_raw_rows(probe: Probe) -> bool:
    """Trees and crosses read several columns, so their ids must be found again after a shuffle."""
    return bool(probe.schema.forest) or any(f.encoding == "cross" for f in probe.schema.fields)


def affordable(probe: Probe, sample: Sample) -> Sample:
    """Every tree is walked again for each column, so a tree model gets fewer rows."""
    return sample.thinned(_ROWS_TO_SCORE) if probe.schema.forest else sample


def permutation_importance(
    probe: Probe, sample: Sample, advance: Callable[[int], None]
) -> list[dict]:
    """Return the columns, the most important first, each with its rise and standard error."""
    labels, share = sample.rows["labels"], sample.rows["weights"] / sample.rows["weights"].sum()
    repeats = min(max(_ROWS_TO_SCORE // sample.size, 1), _MOST_REPEATS)
    orders = [np.random.default_rng(seed).permutation(sample.size) for seed in range(repeats)]
    shuffled = _shuffled_raw if needs_raw_rows(probe) else _shuffled_ids

    def losses(rows: Rows) -> np.ndarray:
        return log_losses(probe.score(rows)["logit"], labels) / probe.entropy

    before, found = losses(sample.rows), list[dict]()
    for column in probe.schema.columns:
        after = [losses(shuffled(probe, sample, column.name, order)) for order in orders]
        rises = np.mean(after, axis=0) - before
        rise = float(share @ rises)
        error = float(np.linalg.norm(share * (rises - rise)))
        found.append({"field": column.name, "ne_increase": rise, "standard_error": error})
        advance(sample.size)
    return sorted(found, key=lambda entry: -entry["ne_increase"])


def _shuffled_ids(probe: Probe, sample: Sample, column: str, order: np.ndarray) -> Rows:
    fields = [place for place, field in enumerate(probe.schema.fields) if column in field.sources]
    slots = np.isin(probe.slot_fields, fields)
    rows = {name: sample.rows[name].copy() for name in ("ids", "values")}
    for array in rows.values():
        array[:, slots] = array[:, slots][order]
    return rows


def _shuffled_raw(probe: Probe, sample: Sample, column: str, order: np.ndarray) -> Rows:
    assert sample.raw
    columns = sample.raw.columns
    names = list(match_names([column], columns).values())
    names += [n + VALUES_SUFFIX for n in names if is_values_column(n + VALUES_SUFFIX, columns)]
    moved = columns | {name: columns[name].take(order) for name in names}
    return probe.encode(dataclasses.replace(sample.raw, columns=moved), sample.decimal)
