"""The gate: a candidate is published only if it is not plainly worse than the current version.

They are compared on rows that neither has learned. Bad labels flatter a candidate on rows of its
own log, so it is also judged on earlier rows. A difference counts only where it passes both its
threshold and what chance would explain.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ctr_estimator.config import Publishing
from ctr_estimator.data.held_out import HeldOut
from ctr_estimator.ensemble.blend import balancing_shift
from ctr_estimator.run.state import Comparison, Metrics, Verdict
from ctr_estimator.scoring.drift import Drift
from ctr_estimator.scoring.evaluate import plain_metrics
from ctr_estimator.scoring.losses import log_losses, mean_and_error
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.update.checks import STANDARD_ERRORS
from ctr_estimator.update.click_rates import outcomes
from feature_builder.batch import EncodedBatch
from feature_builder.layout import Layout
from feature_builder.parsing.numbers import Decimal
from feature_builder.schema import Schema
from input_fn.block_encoder import Encoder
from input_fn.block_parser import Notes
from input_fn.stored_rows import StoredRows

ROW_NAMES = {
    "earlier": "earlier held-out rows",
    "valid": "the validation rows",
    "new": "held-out new rows",
}

_MOST_ROWS = 30_000
_MOST_CELLS = 4_000_000


class Rivals(NamedTuple):
    """The same rows, each time with one model's `logit`."""

    current: EncodedBatch
    candidate: EncodedBatch


def judge(
    scorer: Scorer, held_out: Mapping[str, Rivals], faults: list[str], limits: Publishing
) -> Verdict:
    """`faults` are those of the new log itself. NE has the base rate of the `scorer`."""
    compared, reasons = {}, list(faults)
    for name, rivals in held_out.items():
        current, candidate = (_metrics(scorer, rows) for rows in rivals)
        compared[name] = both = Comparison(current=current, candidate=candidate)
        if name == "earlier":
            # The candidate rightly has the level of later rows, which their inspection has passed.
            found = [*_worse_ne(scorer, Rivals(*map(_at_own_level, rivals)), limits)]
        else:
            found = [*_worse_ne(scorer, rivals, limits)]
            found += _worse_calibration(both, rivals.current, limits)
        reasons += [f"on {ROW_NAMES[name]}, {reason}." for reason in found]
    return Verdict(passed=not reasons, reasons=reasons, compared=compared)


def scored(
    scorer: Scorer, rows: StoredRows, decimal: Decimal | None, drift: Drift | None = None
) -> EncodedBatch:
    """Return the rows encoded and scored. What reading them changes is told of elsewhere."""
    batches = scorer.batches(HeldOut("the new rows", rows.read, decimal), drift)
    found = EncodedBatch.joined(without_groups(each) for each in scorer.scored(batches))
    scorer.notes.drain()
    return found


def encoded(schema: Schema, rows: StoredRows, decimal: Decimal | None) -> EncodedBatch:
    """Return the rows for a model that has yet to be made."""
    encoder, values = Encoder.of_rows(schema, Notes()), schema.constant_values()
    return EncodedBatch.joined(
        own.with_values(values) | {"labels": batch.labels[run], "weights": batch.weights[run]}
        for batch in rows.read()
        for run, own in encoder.run(batch, decimal)
    )


def without_groups(rows: EncodedBatch) -> EncodedBatch:
    """A sample cuts groups, so it cannot rank within them."""
    return EncodedBatch({name: own for name, own in rows.items() if name != "groups"})


def most_rows(layout: Layout) -> int:
    """How many rows of one kind the gate compares on."""
    return min(_MOST_ROWS, _MOST_CELLS // layout.entries)


def _metrics(scorer: Scorer, rows: EncodedBatch) -> Metrics:
    return plain_metrics(scorer.metrics_of_logits([rows]))


def _at_own_level(rows: EncodedBatch) -> EncodedBatch:
    logits = rows["logit"].astype(float)
    if not (rows.scarcer_outcome and np.isfinite(logits).all()):
        return rows
    return rows | {"logit": logits + balancing_shift(logits, rows["weights"], rows["labels"])}


def _worse_ne(scorer: Scorer, rivals: Rivals, limits: Publishing) -> Iterator[str]:
    weights = rivals.current["weights"]
    before, after = (log_losses(rows["logit"], rows["labels"]) for rows in rivals)
    (rise, noise), loss = (
        mean_and_error(after - before, weights),
        np.average(before, weights=weights),
    )
    if not math.isfinite(rise):
        yield "the scores are not finite"
    elif rise > max(limits.gate_ne_rise * loss, STANDARD_ERRORS * noise):
        entropy = scorer.model.entropy
        yield (
            f"NE rose from {loss / entropy:.4f} to {(loss + rise) / entropy:.4f}, by more than the "
            f"{limits.gate_ne_rise:.1%} of --gate-ne-rise"
        )


def _worse_calibration(both: Comparison, rows: EncodedBatch, limits: Publishing) -> Iterator[str]:
    """Where the current version is as far off, the rows are unusual and the update is not."""
    before, after = both.current["calibration"], both.candidate["calibration"]
    if before is None or after is None:
        return
    was_off, is_off = (abs(math.log(value or 1e-30)) for value in (before, after))
    limit, noise = math.log(limits.gate_calibration), 1 / math.sqrt(outcomes(rows)[0])
    if is_off > max(limit, STANDARD_ERRORS * noise, was_off + limit / 2):
        yield (
            f"calibration went from {before:.2f} to {after:.2f}, beyond the factor of "
            f"{limits.gate_calibration:g} of --gate-calibration"
        )
