"""Look at each new period through the current version, and put it to the gate's checks."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ctr_estimator.config import Config
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.drift import Drift
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.update.checks import LabelChecks, period_of
from ctr_estimator.update.counts import with_counters
from ctr_estimator.update.gate import scored
from ctr_estimator.update.new_rows import NewPeriod
from ctr_estimator.update.reading import Reader
from ctr_estimator.update.swapped_columns import swapped_columns
from feature_builder.batch import RARE, EncodedBatch
from feature_builder.ragged import Ragged
from input_fn.ledger import Period
from input_fn.stored_rows import StoredRows

_MOST_CELLS, _FEWEST_ROWS = 4_000_000, 5000  # to look at in all, and in each period
_ROWS_TO_SWAP, _BLOCKS_TO_SWAP = 4000, 8


@dataclass(frozen=True)
class Inspection:
    sample: StoredRows
    scored: EncodedBatch  # the sample, with the current version's scores
    by_label: dict[str, EncodedBatch]  # the same, as each of `Scorer.by_label` learns and scores it
    period: Period
    faults: list[str]
    weight: float  # of all the period's rows, as the log has them

    def add_to(self, drift: Drift) -> None:
        """The first raw rows go with them, to take examples from."""
        first = next(self.sample.read())
        drift.add(self.scored.taken(slice(first.rows)), (first, slice(0, first.rows)))
        if self.scored.size > first.rows:
            drift.add(self.scored.taken(slice(first.rows, None)))


class Inspector:
    def __init__(
        self, current: Scorer, accepted: Sequence[Period], config: Config, periods: int
    ) -> None:
        """It will be shown so many `periods`."""
        self._current, self._decimal, self.version = current, config.decimal, current.version
        self._most_rows = max(
            _MOST_CELLS // current.model.layout.entries // max(periods, 1), _FEWEST_ROWS
        )
        aucs = {key: _own_auc(own.version) for key, own in current.by_label.items()}
        self.checks = LabelChecks(current.schema.labels, accepted, config, max(periods, 1), aucs)

    def inspect(self, rows: StoredRows, day: int | None) -> Inspection:
        sample, drift = rows.sample(self._most_rows), Drift(self._current.version)
        own = scored(self._current, sample, self._decimal, drift)
        missing, in_training = (
            {column: figures[key] for column, figures in drift.figures().items()}
            for key in ("missing", "expected_missing")
        )
        by_label = self.scored_by_label(sample) if self._current.schema.labels else {"": own}
        known = self._rows_with_known_values
        swapped = self._swapped_columns(sample) if drift.changes() else []
        faults = [
            *self.checks.label_faults(by_label, known),
            *(swapped or self.checks.empty_columns(missing, in_training, own.size)),
        ]
        faults = faults or [*self.checks.rate_faults(by_label, day, known)]
        is_late = any(label.delay for label in self._current.schema.labels)
        period = period_of(own, by_label, own.size / len(rows), day, missing)
        weight = sum(batch.weights.sum() for batch in rows.read()) if is_late else period.weight
        return Inspection(sample, own, by_label, period, faults, weight)

    def scored_by_label(self, rows: StoredRows) -> dict[str, EncodedBatch]:
        return {k: scored(own, rows, self._decimal) for k, own in self._current.by_label.items()}

    def _rows_with_known_values(self, rows: EncodedBatch) -> Iterator[EncodedBatch]:
        schema, ids = self._current.schema, Ragged.of(rows["ids"])
        is_new = (schema.local_ids[ids.entries] == RARE) | (schema.counts[ids.entries] <= 0)
        owners = ids.each_entry(np.arange(len(ids)))[is_new]
        new_fields = np.array(self._current.model.layout.slot_fields)[ids.slots[is_new]]
        for place, field in enumerate(schema.fields):
            if field.is_categorical:
                known = np.bincount(owners[new_fields == place], minlength=len(ids)) == 0
                if known.any() and not known.all():
                    yield rows.taken(known)

    def _swapped_columns(self, sample: StoredRows) -> list[str]:
        blocks = list(itertools.islice(sample.sample(_ROWS_TO_SWAP).read(), _BLOCKS_TO_SWAP))
        pair = swapped_columns(self._current, blocks, self._decimal)
        return ['columns "{}" and "{}" look swapped in the new rows.'.format(*pair)] if pair else []


def inspect_periods(
    inspector: Inspector, periods: Sequence[NewPeriod], reader: Reader
) -> list[Inspection]:
    """Each is held against those before it that pass, and sees the counters as they leave them."""
    inspections, table = [], inspector.version.learned_counts
    for period in periods:
        rows, after = with_counters(table, period.rows, reader)
        found = inspector.inspect(rows, period.day)
        if found.faults and period.rows_set_aside:  # the new rows may be what those lacked
            rows, after = with_counters(table, period.rows + period.rows_set_aside, reader)
            if not (whole := inspector.inspect(rows, period.day)).faults:
                period.take_back()
                found = whole
        if not found.faults:
            inspector.checks.accept(found.period)
            table = after
        inspections.append(found)
    # A log may be divided into files by label or by platform, and each alone then looks odd.
    odd = [n for n, found in enumerate(inspections) if found.faults and periods[n].day is None]
    together = StoredRows.joined(periods[n].rows for n in odd)
    if len(odd) > 1 and not inspector.inspect(together, None).faults:
        for n in odd:
            inspections[n] = replace(inspections[n], faults=[])
    return inspections


def _own_auc(version: Version) -> float:
    """Return the least that it may well be, as it was measured on few rows."""
    record, rate = version.record, version.model.layout.click_rate
    compared = record.gate.compared.values() if record.gate else ()
    known = [own for own in (record.valid, *(both.candidate for both in compared)) if own]
    if label := version.model.schema.label:
        # Its model is judged on other rows than the recorded ones, unless it is of a plain kind.
        is_plain = not (label.given or label.effects)
        known = [own.get("labels", {}).get(label.name, own) for own in known if is_plain]
    if not (known := [own for own in known if own["auc"]]):
        return 0.5
    most = max(known, key=lambda own: own["rows"] or 0)
    noise = (12 * (most["rows"] or 1) * rate * (1 - rate)) ** -0.5
    return max((most["auc"] or 0) - 2 * noise, 0.5)
