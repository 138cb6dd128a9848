"""The gate's checks of a new period, for the faults of a broken pipeline.

A small bad log hardly moves the model, and would pass a comparison of the two versions. It is
refused all the same, or a broken pipeline would wear the model down day by day. A period is held
against the latest accepted ones, so what is usual follows a real change.

The rows have `labels` and `weights`, and the `probability` that they were given before any of them
was learned.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ctr_estimator.config import Checking
from ctr_estimator.update.click_rates import Tolerance, expected_rates, is_off, outcomes
from feature_builder.batch import EncodedBatch
from feature_builder.labels import Label
from input_fn.ledger import Period, with_period

STANDARD_ERRORS = 3

_SURE_OF_ONE = 10  # expected clicks or values, at which none at all is no accident
_FALSE_ALARMS = 0.005  # the chance of one among all the periods of an update, from noise alone

# Yields, for each column, the rows whose values in it are known. A new ad may draw most of the
# clicks, and leave those rows as they always were.
KnownRows = Callable[[EncodedBatch], Iterable[EncodedBatch]]


def no_known_rows(rows: EncodedBatch) -> Iterable[EncodedBatch]:
    return ()


class Checks:
    def __init__(
        self, accepted: Sequence[Period], limits: Checking, periods: int, first_auc: float
    ) -> None:
        """It will be shown so many `periods`. Until one has an AUC, `first_auc` is the usual."""
        self._accepted, self._limits, self._first_auc = list(accepted), limits, first_auc
        by_chance = -statistics.NormalDist().inv_cdf(_FALSE_ALARMS / periods)
        self._errors = max(STANDARD_ERRORS, by_chance)

    def accept(self, period: Period) -> None:
        self._accepted = with_period(self._accepted, period)

    def label_faults(self, rows: EncodedBatch, known: KnownRows) -> Iterator[str]:
        clicks, misses = outcomes(rows)
        if not (clicks and misses):
            probability = rows["probability"]
            if rows["weights"] @ (1 - probability if clicks else probability) >= _SURE_OF_ONE:
                yield f"{'every' if clicks else 'no'} new row is a click, so the labels look lost."
            return
        aucs = [each.auc for each in _since_forced(self._accepted) if each.auc is not None]
        (auc, noise), usual = auc_of(rows), statistics.median(aucs[-5:] or [self._first_auc])
        least = 0.5 + self._limits.gate_signal * (usual - 0.5)
        is_flipped = auc < 0.5 - self._errors * noise and usual >= 0.5
        is_random = auc < min(least, usual - self._errors * noise)
        if not (self._limits.gate_signal and (is_flipped or is_random)):
            return
        if not any(
            own > max(least, 0.5 + STANDARD_ERRORS * error)
            for own, error in map(auc_of, known(rows))
        ):
            yield (
                f"the current version has an AUC of {auc:.2f} on the new rows, against {usual:.2f} "
                f"on earlier ones, so the labels look "
                f"{'flipped' if is_flipped else 'shuffled or misjoined'}."
            )

    def empty_columns(
        self, missing: Mapping[str, float], in_training: Mapping[str, float], rows: int
    ) -> Iterator[str]:
        for column, now in missing.items():
            recent = (period.missing.get(column, 0) for period in self._accepted)
            usual = max([in_training[column], *recent])
            is_lost = now - usual > 0.5 or (now > 0.99 and usual < 0.9)
            if is_lost and (now - usual) * rows >= 3 * _SURE_OF_ONE:
                how = f"{now:.0%} of the new rows, against {usual:.0%} of earlier ones"
                yield f'column "{column}" is empty in {how}.'

    def rate_faults(self, rows: EncodedBatch, day: int | None, known: KnownRows) -> Iterator[str]:
        before = [each for each in self._accepted if day is None or (each.day or 0) <= day]
        recent = _since_forced(before or self._accepted)
        tolerance = Tolerance.after(recent, day, self._limits.gate_calibration, self._errors)
        predicted = _mean(rows, "probability")
        expected = predicted, *expected_rates(before, recent, day)
        if not all(is_off(rows, rate, tolerance) for rate in expected):
            return
        ratio = _mean(rows, "labels") / predicted
        for own in known(rows):
            rate = _mean(own, "probability")
            differs = is_off(own, ratio * rate, replace(tolerance, factor=1))
            if differs and not is_off(own, rate, replace(tolerance, errors=0)):
                return
        cause = "clicks look lost" if ratio < 1 else "clicks look doubled, or non-clicks lost"
        yield f"the new rows have {ratio:.2g} times the clicks expected, so {cause}."


class LabelChecks:
    """The checks of a period, for each label. Mappings are by its key, or by "" for a plain one."""

    def __init__(
        self,
        labels: Sequence[Label],
        accepted: Sequence[Period],
        limits: Checking,
        periods: int,
        first_aucs: Mapping[str, float],
    ) -> None:
        self._labels: dict[str, Label | None] = {label.key: label for label in labels} or {"": None}
        self._whole, self._each = Checks(accepted, limits, periods, 0.5), {}
        for key in self._labels:
            own = [period for each in accepted if (period := each.of_label(key))]
            times = periods * len(self._labels)
            self._each[key] = Checks(own, limits, times, first_aucs.get(key, 0.5))
        self.empty_columns = self._whole.empty_columns

    def accept(self, period: Period) -> None:
        self._whole.accept(period)
        for key, checks in self._each.items():
            if own := period.of_label(key):
                checks.accept(own)

    def label_faults(self, scored: Mapping[str, EncodedBatch], known: KnownRows) -> Iterator[str]:
        for key, rows in scored.items():
            for fault in self._each[key].label_faults(rows, known) if rows else ():
                yield of_label(self._labels[key], fault)

    def rate_faults(
        self, scored: Mapping[str, EncodedBatch], day: int | None, known: KnownRows
    ) -> Iterator[str]:
        for key, rows in scored.items():
            for fault in self._each[key].rate_faults(rows, day, known) if rows else ():
                yield of_label(self._labels[key], fault)


def of_label(label: Label | None, fault: str) -> str:
    return f'for the label "{label.name}", {fault}' if label else fault


def period_of(
    whole: EncodedBatch,
    by_label: Mapping[str, EncodedBatch],
    fraction: float,
    day: int | None,
    missing: dict[str, float],
) -> Period:
    """Describe a period by a sample, which is this `fraction` of its rows."""
    weights = whole["weights"] / fraction
    auc = auc_of(whole)[0] if min(outcomes(whole)) >= 10 * _SURE_OF_ONE else None
    clicks = weights @ whole["labels"]
    labels = {k: period_of(own, {}, fraction, day, {}) for k, own in by_label.items() if k and own}
    return Period(
        day=day, weight=weights.sum(), clicks=clicks, auc=auc, missing=missing, labels=labels
    )


def auc_of(rows: EncodedBatch) -> tuple[float, float]:
    """Return AUC, and its standard error where the scores say nothing (Mann and Whitney, 1947)."""
    if not all(counts := outcomes(rows)):
        return 0.5, math.inf
    _, ranks = np.unique(rows["probability"], return_inverse=True)
    clicks = np.bincount(ranks, rows.clicks)
    misses = np.bincount(ranks, rows["weights"]) - clicks
    in_order = clicks @ (np.cumsum(misses) - misses / 2) / (clicks.sum() * misses.sum())
    return float(in_order), math.sqrt(sum(1 / count for count in counts) / 12)


def _mean(rows: EncodedBatch, name: str) -> float:
    return float(np.average(rows[name], weights=rows["weights"]))


def _since_forced(periods: Sequence[Period]) -> Sequence[Period]:
    """A forced period says that things have changed, so earlier ones are no longer usual."""
    start = max((place for place, each in enumerate(periods) if each.was_forced), default=0)
    return periods[start:]
