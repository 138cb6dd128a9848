"""How much a model leans on each column: the rise in NE when its values are shuffled."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ctr_estimator.explain.sampling import Sample
from ctr_estimator.scoring.losses import log_losses, mean_and_error
from ctr_estimator.scoring.scorer import Scorer
from feature_builder.batch import BY_SLOT, EncodedBatch
from feature_builder.parsing.cells import VALUES_SUFFIX, is_values_column
from input_fn.counter_column import features_of, with_features
from input_fn.readers import match_names

# A small sample is shuffled again, until about this many rows have been scored for each column.
_ROWS_TO_SCORE = 10_000
_MOST_REPEATS = 3


def needs_raw_rows(scorer: Scorer) -> bool:
    """Trees and crosses read several columns, so their ids must be found again after a shuffle."""
    return bool(scorer.schema.margins or scorer.schema.crosses)


def affordable(scorer: Scorer, sample: Sample) -> Sample:
    """Every tree is walked again for each column, so a tree model gets fewer rows."""
    return sample.thinned(_ROWS_TO_SCORE) if scorer.schema.margins else sample


def permutation_importance(
    scorer: Scorer, sample: Sample, advance: Callable[[int], None]
) -> list[dict]:
    """Return the columns, the most important first, each with its rise and standard error."""
    labels, weights = sample.rows["labels"], sample.rows["weights"]
    repeats = min(max(_ROWS_TO_SCORE // sample.size, 1), _MOST_REPEATS)
    orders = [np.random.default_rng(seed).permutation(sample.size) for seed in range(repeats)]
    shuffled = _shuffled_raw if needs_raw_rows(scorer) else _shuffled_ids

    def losses(rows: EncodedBatch) -> np.ndarray:
        return log_losses(scorer.score(sample.rows | rows)["logit"], labels) / scorer.model.entropy

    before, found = losses(sample.rows), list[dict]()
    for name in (*(column.name for column in scorer.schema.columns), *_counters(scorer)):
        after = [losses(shuffled(scorer, sample, name, order)) for order in orders]
        rise, error = mean_and_error(np.mean(after, axis=0) - before, weights)
        found.append({"field": name, "ne_increase": rise, "standard_error": error})
        advance(sample.size)
    return sorted(found, key=lambda entry: -entry["ne_increase"])


def _counters(scorer: Scorer) -> dict[str, list[str]]:
    """A counter's features are shuffled together, and apart from the columns of its key."""
    counters = scorer.schema.counters.each if scorer.schema.counters else ()
    return {f"counter {counter.name}": counter.feature_names for counter in counters}


def _shuffled_ids(scorer: Scorer, sample: Sample, column: str, order: np.ndarray) -> EncodedBatch:
    features = _counters(scorer).get(column, ())
    fields = [
        place
        for place, field in enumerate(scorer.schema.fields)
        if column in field.sources or field.name in features
    ]
    slots = np.isin(scorer.model.layout.slot_fields, fields)
    rows = EncodedBatch({name: sample.rows[name].copy() for name in BY_SLOT})
    for array in rows.values():
        array[:, slots] = array[:, slots][order]
    return rows


def _shuffled_raw(scorer: Scorer, sample: Sample, column: str, order: np.ndarray) -> EncodedBatch:
    assert sample.raw
    if (counters := scorer.schema.counters) and (own := _counters(scorer).get(column)):
        values = features_of(sample.raw, counters)
        values = np.where(np.isin(counters.feature_names, own), values[order], values)
        return scorer.encode(with_features(sample.raw, counters, values), sample.decimal)
    columns = sample.raw.columns
    # Aligned histories move together, or their entries would no longer pair up.
    groups = ([each.name for each in group] for group in scorer.schema.histories)
    together = next((group for group in groups if column in group), [column])
    names = list(match_names(together, columns).values())
    names += [n + VALUES_SUFFIX for n in names if is_values_column(n + VALUES_SUFFIX, columns)]
    moved = columns | {name: columns[name].take(order) for name in names}
    return scorer.encode(dataclasses.replace(sample.raw, columns=moved), sample.decimal)
