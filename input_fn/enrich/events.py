"""A log's rows as counters need them, and one counter's sweep through them in order of time.

A row is two events. It *asks* what its key held at the last refresh, and it is *counted* for the
refreshes that follow. B rows, F features.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from feature_builder.counters import Counter, Counters
from feature_builder.labels import Label
from feature_builder.sampling import uniform
from input_fn.enrich.sums import KeyedSums, Sums
from input_fn.enrich.table import features
from input_fn.labels.arrays import arrivals_since, label_arrays
from input_fn.readers import match_names
from input_fn.source import RawBatch

MOST_KEYS = 1_000_000  # of each counter

# The fractions of training rows that see an old table, and none. A model that had met only fresh
# tables would be far from calibrated once the refreshes stopped.
_STALE, _BLIND = 0.2, 0.05


def events_of(
    batch: RawBatch, counters: Counters, seed: int | None, labels: Sequence[Label] = ()
) -> pa.Table:
    """Return each row's number, time and amounts, its period, and the period that it asks.

    The amounts are its weight in `rows`, and `shows` and `clicks` for each label. A late label is
    an event of its own, which is only counted. `place` is that of an event's row in the batch.

    With a seed, the rows are to be learned from, and some of them ask an earlier period, or none.
    """
    assert batch.times is not None
    times = moments = np.floor(batch.times)
    is_blind = np.zeros(batch.rows, bool) if batch.borrows_time is None else batch.borrows_time
    if seed is not None:
        keys = uniform(batch.row_numbers, seed + 3)
        if len(batch.valid):
            keys[batch.valid > 0] = 0.5
        # Short delays are the more common, in service too.
        delays = np.where(keys < _STALE, (keys / _STALE) ** 2, 0)
        moments = times - delays * (counters.oldest_age - counters.refresh)
        is_blind = is_blind | (keys > 1 - _BLIND)
    weights = batch.weights.astype(float) * batch.is_new
    columns = {
        "place": np.arange(batch.rows),
        "row": batch.row_numbers,
        "time": times,
        "rows": weights,
        "counted": pa.array(counters.periods(times), mask=weights <= 0),
        "asks": pa.array(counters.periods(moments), mask=is_blind),
    }
    events = pa.table(columns | _amounts(batch, weights, labels))
    late = [_arrivals(events, batch, counters, labels, n) for n, x in enumerate(labels) if x.delay]
    return pa.concat_tables([events, *late])


def amount_names(label: str | None) -> tuple[str, str]:
    """Return what the events call the shows and the clicks of the label with this key."""
    return (f"shows_{label}", f"clicks_{label}") if label else ("shows", "clicks")


def _amounts(batch: RawBatch, weights: np.ndarray, labels: Sequence[Label]) -> dict:
    """A show counts as far as it could bring the label: after a click, and by its position."""
    if not labels:
        return {"shows": weights, "clicks": weights * batch.labels}
    amounts, arrays = {}, label_arrays(batch, labels, weights)
    is_late = {label.key: bool(label.delay) for label in labels}
    for label in labels:
        rows, (shows, clicks) = arrays.of_label(label.key), amount_names(label.key)
        given = rows["given"] if label.given and not is_late[label.given] else 1
        amounts[shows] = weights * given * np.exp(rows.get("offset", 0))
        amounts[clicks] = weights * (0 if label.delay else rows["labels"])
    return amounts


def _arrivals(
    events: pa.Table, batch: RawBatch, counters: Counters, labels: Sequence[Label], place: int
) -> pa.Table:
    arrivals = np.floor(arrivals_since(batch, place))
    came = np.flatnonzero(np.isfinite(arrivals) & (batch.weights > 0))
    columns = {name: np.zeros(len(came)) for name in events.column_names} | {
        "place": came,
        "row": batch.row_numbers[came],
        "time": arrivals[came],
        "counted": counters.periods(arrivals[came]),
        "asks": pa.nulls(len(came), pa.int64()),
        amount_names(labels[place].key)[1]: batch.weights[came].astype(float),
    }
    return pa.table(columns, schema=events.schema)


def at_scale(batch: RawBatch, weight: str | None, scale: float) -> RawBatch:
    """Scale the weights that a file gave these rows as those of the training log were scaled."""
    has_weights = batch.importance is not None or (weight and match_names([weight], batch.columns))
    return replace(batch, weights=batch.weights * scale) if has_weights else batch


@dataclass
class Sweep:
    counters: Counters
    counter: Counter
    own: KeyedSums
    total: KeyedSums

    def advance(self, counted: pa.Table, asking: pa.Table) -> np.ndarray:
        """Return the age and the features [B, 1 + F] of the rows that ask.

        Both tables have a `key` and a `period`. No row that an earlier call counted may be of a
        period that is asked here, or of a later one.
        """
        names = ("time", "rows", *amount_names(self.counter.label))
        times, weights, shows, clicks = (counted[name].to_numpy() for name in names)
        rows = Sums.of_rows(self.counters.half_lives, times, shows, clicks)
        all_rows = Sums.of_rows(self.counters.half_lives, times, weights, 0 * weights)
        both = pa.concat_tables(each.select(["key", "period"]) for each in (counted, asking))
        keys, periods = both["key"].combine_chunks(), both["period"].to_numpy()
        self.total, total = self.total.swept(all_rows, pa.repeat("", len(keys)), periods)
        after, own = self.own.swept(rows, keys, periods)
        self.own = after.limited(MOST_KEYS)
        ages = asking["time"].to_numpy() - total.last
        found = np.column_stack(
            [ages.astype(np.float32), features(self.counters, self.counter, own, total)]
        )
        found[~self.counters.may_see(ages)] = np.nan
        return found
