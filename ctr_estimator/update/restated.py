"""The learned rows that a later log restates, with what has become of their late labels since."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ctr_estimator.update.reading import FileRows, Reader
from feature_builder.sampling import uniform
from input_fn.labels.arrays import arrivals_since, label_arrays
from input_fn.readers import match_names
from input_fn.source import RawBatch
from input_fn.stacking import stacked
from input_fn.stored_rows import StoredRows

_TOO_FEW = 0.25  # of the rows without the label that the late labels stand against
_MOST_STAND_INS = 50_000


def restated_rows(
    files: Sequence[FileRows], known_until: float | None, reader: Reader
) -> StoredRows:
    """Return those whose labels could still arrive when they were last read."""
    if known_until is None:
        return StoredRows()
    window = max(label.delay.window for label in reader.schema.labels if label.delay)

    def batches(own: FileRows) -> Iterator[RawBatch]:
        is_restated = own.is_learned & ((own.known_until < known_until) | own.is_corrected)
        known, is_corrected = own.known_until[is_restated], own.is_corrected[is_restated]
        for batch in own.rows.where(is_restated).read():
            assert batch.times is not None and batch.arrivals is not None
            since, latest = known[batch.row_numbers], np.fmax.reduce(batch.arrivals, axis=1)
            # A label may reach the log some time after it has arrived. The row's hash tells.
            is_new = is_corrected[batch.row_numbers] & (latest <= since)
            since = np.where(is_new, latest - 1, since)
            if (young := np.flatnonzero(since < batch.times + window)).size:
                yield replace(batch, known_since=since).taken(young)

    return reader.store(batch for own in files for batch in batches(own))


def count_late_labels(restated: StoredRows) -> int:
    return sum(
        np.count_nonzero(np.isfinite(arrivals_since(batch, place)))
        for batch in restated.read()
        if batch.arrivals is not None
        for place in range(batch.arrivals.shape[1])
    )


def stand_ins(restated: StoredRows, others: StoredRows, reader: Reader) -> StoredRows:
    """Return rows that stand for those whose label has not come, if the log restates too few.

    Some logs restate only the rows that have converted. Alone, those would teach that all do. A
    stand-in takes the time of one of them, and like them sees no counters, or those would tell
    the two apart.
    """
    if not (restated and others):
        return StoredRows()
    labels = reader.schema.labels
    label, late = next(x for x in labels if x.delay), np.array([bool(x.delay) for x in labels])
    arrays = (label_arrays(b, labels, b.weights).of_label(label.key) for b in restated.read())
    rows, clicks = np.sum([(own["weights"].sum(), own.clicks.sum()) for own in arrays], axis=0)
    all_rows = clicks / label.rate
    if rows - clicks >= _TOO_FEW * (all_rows - clicks):
        return StoredRows()
    others, lacking = others.sample(_MOST_STAND_INS), 1 - (rows - clicks) / (all_rows - clicks)
    scale = lacking * all_rows / sum(batch.weights.sum() for batch in others.read())

    converted = stacked(list(restated.sample(_MOST_STAND_INS).read()), "the restated rows")
    times = match_names(reader.clock.columns if reader.clock else (), converted).values()
    counters = reader.schema.counters.column if reader.schema.counters else None

    def without_labels(batch: RawBatch) -> RawBatch:
        assert batch.outcomes is not None and batch.times is not None
        given = label_arrays(batch, labels, batch.weights).of_label(label.key).get("given", 1)
        columns = {name: cells for name, cells in batch.columns.items() if name != counters}
        for name in times:
            places = (uniform(batch.row_numbers, seed=0) * len(converted[name])).astype(int)
            columns[name] = converted[name].take(places)
        return replace(
            batch,
            columns=columns,
            weights=scale * batch.weights * (1 - label.given_rate * given),
            outcomes=batch.outcomes * ~late,
            arrivals=np.full(batch.outcomes.shape, np.nan),
            known_since=batch.times - 1,
            known_until=np.full(batch.rows, np.inf),
        )

    return reader.store(map(without_labels, others.read()))
