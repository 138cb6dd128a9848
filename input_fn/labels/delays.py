"""Learn from a log up to when its labels are known, and how late they arrive."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from feature_builder.labels import Delay
from feature_builder.parsing.zones import DAY
from input_fn.log import Log
from input_fn.source import RawBatch

_KNOTS = 400
_SHORTEST = 1e-5  # of the window: the first knot after 0
_FEWEST_AT_RISK = 30  # labels that were old enough to have had a delay, for it to count as seen


def with_known_until(log: Log, latest: float | None = None) -> Log:
    """A log knows the labels that had arrived by its last event, or else by the `latest` time."""
    if not log.has_late_labels:
        return log
    return replace(log, known_until=last_event(log.labelled()) if latest is None else latest)


def last_event(batches: Iterable[RawBatch]) -> float:
    """Return the time of the latest row or label. A few rows from a wrong clock do not count."""
    rows, latest = dict[int, int](), dict[int, float]()
    for batch in batches:
        if batch.rows and batch.times is not None and batch.arrivals is not None:
            used = batch.weights > 0
            events = np.fmax(batch.times, np.fmax.reduce(batch.arrivals, axis=1))[used]
            days = batch.times[used] // DAY
            for day in np.unique(days).astype(int).tolist():
                rows[day] = rows.get(day, 0) + int(np.count_nonzero(days == day))
                latest[day] = max(latest.get(day, -np.inf), float(events[days == day].max()))
    least = max(rows.values(), default=0) / 1000
    usual = max((day for day in rows if rows[day] >= least), default=0)
    return max((time for day, time in latest.items() if day <= usual + 1), default=0.0)


class DelayCounts:
    """Counts one label's delays, each with the longest that its row was old enough to show.

    A young row can show only a short delay, so a plain histogram would be too short. Lynden-Bell's
    estimator (1971) is free of that: of the labels that came within a delay, and whose rows could
    have shown it, it takes the fraction that came at just that delay.
    """

    def __init__(self, window: float) -> None:
        steps = window * np.geomspace(_SHORTEST, 1, _KNOTS)
        # Times are often whole days, so the distribution must be able to jump at each.
        days = np.arange(1, min(window // DAY, _KNOTS) + 1) * DAY
        self._seconds = np.unique(np.concatenate([[0], steps, days - 1, days, [window]]))
        self._came, self._too_young = np.zeros((2, len(self._seconds) + 1))

    def add(self, delays: np.ndarray, ages: np.ndarray, weights: np.ndarray) -> None:
        came = np.searchsorted(self._seconds, delays)
        first_unseen = np.searchsorted(self._seconds, ages, "right")
        is_told = came < first_unseen
        self._came += np.bincount(came[is_told], weights[is_told], len(self._came))
        self._too_young += np.bincount(first_unseen[is_told], weights[is_told], len(self._came))

    @property
    def longest_seen(self) -> float:
        """The longest delay that enough rows were old enough to show."""
        old_enough = self._too_young.sum() - np.cumsum(self._too_young)[:-1]
        least = min(_FEWEST_AT_RISK, self._too_young.sum() / 2)
        return float(self._seconds[old_enough >= least].max(initial=0))

    def delay(self) -> Delay:
        came, seen = self._came[:-1], self._seconds <= self.longest_seen
        at_risk = np.cumsum(came) - np.cumsum(self._too_young)[:-1]
        # The first label to arrive would otherwise leave no chance of an earlier one.
        earlier = np.where(seen, 1 - came / np.maximum(at_risk, came + 0.5), 1)
        arrived = np.append(np.cumprod(earlier[:0:-1])[::-1], 1)
        arrived[~seen] += self._tail(arrived, self._seconds[~seen])
        arrived /= arrived[-1]
        return Delay(seconds=tuple(self._seconds.tolist()), arrived=tuple(arrived.tolist()))

    def _tail(self, arrived: np.ndarray, later: np.ndarray) -> np.ndarray:
        """Past what the log can show, labels come ever more slowly, as they did up to there."""
        if not (third := self.longest_seen / 3):
            return np.zeros(len(later))
        before, last = np.diff(np.interp(third * np.arange(1, 4), self._seconds, arrived))
        decay = min(last / before, 0.9) if before else 0
        thirds = (later - self.longest_seen) / third
        return (
            last * decay * -np.expm1(thirds * math.log(decay)) / (1 - decay) if decay else 0 * later
        )
