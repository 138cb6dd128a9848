"""Divide an update's rows, so that the gate has some that neither model has learned.

A version keeps its held-out rows raw. They judge the next candidate, which then learns them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctr_estimator.run.version import Version
from ctr_estimator.update.counts import with_counters
from ctr_estimator.update.gate import most_rows
from ctr_estimator.update.new_rows import NewPeriod
from ctr_estimator.update.reading import Reader
from ctr_estimator.update.restated import stand_ins
from feature_builder.sampling import uniform
from input_fn.enrich.table import Table
from input_fn.ledger.hashes import OUTCOME_BITS, identities_of
from input_fn.ledger.matching import shared_rows
from input_fn.ledger.recording import held_out_rows
from input_fn.stored_rows import StoredRows

_FRACTION, _MOST, _FEWEST_TO_SPARE_ANY = 0.05, 10_000, 1000
_FEWEST_EARLIER = 2000
_NONE = StoredRows()


@dataclass(frozen=True)
class Validation:
    """The rows of --valid."""

    rows: StoredRows
    unlearned: StoredRows  # a sample, on which alone the gate judges


@dataclass(frozen=True)
class Division:
    first: StoredRows  # to learn
    fresh: StoredRows  # new rows to judge on, which the next update learns
    uncounted: StoredRows  # whose values no vocabulary has counted yet
    valid: Validation | None
    table: Table | None  # of any counters, with the new rows in it
    earlier: StoredRows = _NONE  # to judge on, once the first are learned
    last: StoredRows = _NONE  # those of `earlier` that are to be learned after that
    spare: StoredRows = _NONE  # those of `earlier` that stay unlearned

    @property
    def to_judge_on(self) -> StoredRows:
        return self.fresh or (self.valid.unlearned if self.valid else _NONE)


def seed_of(current: Version) -> int:
    """The same weights and log give the same update, whatever was rolled back in between."""
    return current.run.state.config.seed + current.record.updates + 1


def divide(
    current: Version,
    reader: Reader,
    periods: Sequence[NewPeriod],
    valid: Validation | None,
    owes: bool,
    restated: StoredRows,
) -> Division:
    """The version `owes` its held-out rows if they are of the log, and not of a --valid."""
    new = StoredRows.joined(period.rows for period in periods)
    both, table = with_counters(current.learned_counts, new + restated, reader, seed_of(current))
    is_new = np.arange(len(both)) < len(new)
    new, restated = both.where(is_new), both.where(~is_new)
    if valid:
        given = valid.rows, valid.unlearned
        valid = Validation(*(with_counters(table, rows, reader)[0] for rows in given))
    held, most = held_out_rows(current.prepared), most_rows(current.model.layout)
    first = restated + stand_ins(restated, new or held, reader)
    if not new:  # so the held-out rows stay such, and judge the next candidate too
        return Division(first, _NONE, _NONE, valid, table, held.sample(most), spare=held)
    if owes:  # they are older, so not many may come last
        most = min(most, max(len(new) // 10, _FEWEST_EARLIER))
    is_earlier = held.is_in_sample(most)
    earlier, uncounted, backlog, spare = held.where(is_earlier), new, _NONE, _NONE
    if owes:
        backlog, last = held.where(~is_earlier), earlier
        uncounted += _NONE if current.record.updates else held
    else:  # a day that validated may now arrive as new rows
        own = identities_of(earlier.read(), reader.schema, reader.config.decimal)
        others = np.concatenate([period.hashes for period in periods]) >> OUTCOME_BITS
        is_last, spare = shared_rows(others, own), earlier.where(~shared_rows(own, others))
        last, new = new.where(is_last), new.where(~is_last)
        if not new:  # nothing would be learned before they are judged on
            new, last, earlier = last, _NONE, spare
    is_fresh = _is_held_out(new, valid, seed_of(current))
    first, fresh = backlog + new.where(~is_fresh) + first, new.where(is_fresh)
    return Division(first, fresh, uncounted, valid, table, earlier, last, spare)


def divide_held_out(current: Version, rows: StoredRows, valid: Validation | None) -> Division:
    """Divide a version's own held-out rows, where there are no others to learn."""
    is_fresh = _is_held_out(rows, valid, seed_of(current))
    return Division(
        rows.where(~is_fresh), rows.where(is_fresh), rows, valid, current.learned_counts
    )


def _is_held_out(rows: StoredRows, valid: Validation | None, seed: int) -> np.ndarray:
    """Groups are held out whole. With one seed, those that recur would be held out every night."""
    if len(rows) < _FEWEST_TO_SPARE_ANY or (valid and valid.unlearned):
        return np.zeros(len(rows), bool)
    count = min(round(_FRACTION * len(rows)), _MOST)
    if rows.batches[0]().groups is None:
        return rows.is_in_sample(count, seed)
    units = (batch.row_numbers if batch.groups is None else batch.groups for batch in rows.read())
    is_held = np.concatenate([uniform(each, seed) for each in units]) < count / len(rows)
    return is_held & (is_held.mean() < 0.5)  # the few groups of a log may all fall on one side
