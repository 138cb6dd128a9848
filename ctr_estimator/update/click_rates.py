"""What click rate a new period should have, and how far from that it may be."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import betainc, ndtr

from feature_builder.batch import EncodedBatch
from input_fn.ledger import Period

_ENOUGH_CLICKS = 400  # to know a rate within a twentieth
_DRIFT_A_DAY = 1.02
_WIDEST = 1.7  # so that no gap in the log lets in a day that has lost half of its clicks
_WEEK = 7


@dataclass(frozen=True)
class Tolerance:
    factor: float
    errors: float  # standard errors

    @classmethod
    def after(
        cls, recent: Sequence[Period], day: int | None, calibration: float, errors: float
    ) -> Self:
        """Days differ more than two models do, and the more so the longer the gap between them."""
        latest = recent[-1].day if recent else None
        gap = 0 if day is None or latest is None else min(max(day - latest - 1, 0), 100)
        factor = calibration**1.5
        return cls(max(min(factor * _DRIFT_A_DAY**gap, _WIDEST), factor), errors)


def outcomes(rows: EncodedBatch) -> tuple[float, float]:
    """Return how many independent clicks and non-clicks the rows are worth."""
    labels, weights = rows["labels"].astype(float), rows["weights"].astype(float)
    per_event = _weight_of_an_event(labels, weights)
    clicks, misses = (
        own.sum() ** 2 / (own @ per_event or 1)
        for own in (weights * labels, weights * (1 - labels))
    )
    return float(clicks), float(misses)


def is_off(rows: EncodedBatch, rate: float, tolerance: Tolerance) -> bool:
    """Tell whether the rows' click rate is far from `rate`, and further than chance explains."""
    labels, weights = rows["labels"].astype(float), rows["weights"].astype(float)
    observed = weights @ labels / weights.sum()
    events = weights.sum() ** 2 / (weights @ _weight_of_an_event(labels, weights))
    events = min(events, weights.sum()) if weights.max() == 1 else events  # as with late labels
    is_far = not rate / tolerance.factor <= observed <= rate * tolerance.factor
    return is_far and _chance_of(observed, min(rate, 1), events) < ndtr(-tolerance.errors)


def _chance_of(observed: float, rate: float, events: float) -> float:
    """Return the binomial tail from the observed rate outward. A normal one fails a rare label."""
    if observed < rate:
        observed, rate = 1 - observed, 1 - rate
    clicks = observed * events
    return float(betainc(clicks, events - clicks + 1, rate))


def _weight_of_an_event(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A row of one outcome is one event, whatever its weight. A summed row is many."""
    return np.where(np.isin(labels, (0, 1)), weights, 1)


def expected_rates(
    accepted: Sequence[Period], recent: Sequence[Period], day: int | None
) -> Iterator[float]:
    """Yield the rate of the `recent` periods, and what the same step made of it a week ago.

    The model's own prediction is a third. It knows the traffic, but maybe not the weekday.
    """
    if not recent:
        return
    clicks = weight = 0.0
    usual_weight = np.median([period.weight for period in recent])
    for period in reversed(recent):  # the latest may be only the first hour of its day
        clicks, weight = clicks + period.clicks, weight + period.weight
        if clicks >= _ENOUGH_CLICKS and weight >= usual_weight / 2:
            break
    yield clicks / weight
    rates = {each.day: each.clicks / each.weight for each in accepted if each.clicks}
    if day is not None and (latest := recent[-1].day) in rates.keys() - {None}:
        then, before = rates.get(day - _WEEK), rates.get(latest - _WEEK)  # type: ignore[operator]
        if then and before:
            yield rates[latest] * then / before
