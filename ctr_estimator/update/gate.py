"""The gate: a candidate is published only if it is not plainly worse than the current version.

They are compared on rows that neither has learned. Bad labels flatter a candidate on rows of its
own log, so it is also judged on earlier rows. A difference counts only where it passes both its
threshold and what chance would explain.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ctr_estimator.config import Publishing
from ctr_estimator.data.held_out import HeldOut
from ctr_estimator.ensemble.blend import balancing_shift
from ctr_estimator.run.state import Comparison, Metrics, Verdict
from ctr_estimator.scoring.drift import Drift
from ctr_estimator.scoring.evaluate import plain_metrics
from ctr_estimator.scoring.losses import log_losses, mean_and_error
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.update.checks import STANDARD_ERRORS, of_label
from ctr_estimator.update.click_rates import outcomes
from feature_builder.batch import EncodedBatch
from feature_builder.layout import Layout
from feature_builder.parsing.numbers import Decimal
from feature_builder.schema import Schema
from input_fn.block_encoder import Encoder
from input_fn.block_parser import Notes
from input_fn.labels.arrays import label_arrays
from input_fn.stored_rows import StoredRows

ROW_NAMES = {
    "earlier": "earlier held-out rows",
    "valid": "the validation rows",
    "new": "held-out new rows",
}

_FEW_CLICKS = 30
_MOST_ROWS = 30_000
_MOST_CELLS = 4_000_000


class Rivals(NamedTuple):
    """The same rows, each time with one model's `logit`."""

    current: EncodedBatch
    candidate: EncodedBatch


def judge(
    scorers: Mapping[str, Scorer],
    held_out: Mapping[str, Mapping[str, Rivals]],
    faults: list[str],
    limits: Publishing,
) -> Verdict:
    """Each label must pass. Both mappings are by its key, and NE has its scorer's base rate.

    `faults` are those of the new log itself.
    """
    compared, reasons = dict[str, Comparison](), list(faults)
    for key, scorer in scorers.items():
        own, label = _judge_label(scorer, held_out[key], limits), scorer.schema.label
        reasons += [of_label(label, reason) for reason in own.reasons]
        for rows, both in own.compared.items():
            first = compared.setdefault(rows, both.model_copy(deep=True))
            if label and len(scorers) > 1:
                first.current.setdefault("labels", {})[label.name] = both.current
                first.candidate.setdefault("labels", {})[label.name] = both.candidate
    return Verdict(passed=not reasons, reasons=reasons, compared=compared)


def _judge_label(scorer: Scorer, held_out: Mapping[str, Rivals], limits: Publishing) -> Verdict:
    compared, reasons = {}, []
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
    """Return the rows encoded and scored. What reading them changes is told of elsewhere.

    It is empty if none has the label that the scorer's needs.
    """
    batches = scorer.batches(HeldOut("the new rows", rows.read, decimal), drift)
    parts = [without_groups(each) for each in scorer.scored(batches)]
    scorer.notes.drain()
    return EncodedBatch.joined(parts or [{}])


def encoded(schema: Schema, rows: StoredRows, decimal: Decimal | None) -> EncodedBatch:
    """Return the rows for a model that has yet to be made."""
    encoder, values = Encoder.of_rows(schema, Notes()), schema.constant_values()
    parts = []
    for batch in rows.read():
        targets = schema.labelled(label_arrays(batch, schema.labels, batch.weights))
        parts += [
            own.with_values(values) | targets.taken(run) for run, own in encoder.run(batch, decimal)
        ]
    return EncodedBatch.joined(parts).with_weight()


def without_groups(rows: EncodedBatch) -> EncodedBatch:
    """A sample cuts groups, so it cannot rank within them."""
    return EncodedBatch({name: own for name, own in rows.items() if name != "groups"})


def most_rows(layout: Layout) -> int:
    """How many rows of one kind the gate compares on."""
    return min(_MOST_ROWS, _MOST_CELLS // layout.entries)


def _metrics(scorer: Scorer, rows: EncodedBatch) -> Metrics:
    return plain_metrics(scorer.meter.over([rows]))


def _at_own_level(rows: EncodedBatch) -> EncodedBatch:
    logits = rows["logit"].astype(float)
    if not (rows.scarcer_outcome and np.isfinite(logits).all()):
        return rows
    return rows | {"logit": logits + balancing_shift(logits, rows["weights"], rows["labels"])}


def _worse_ne(scorer: Scorer, rivals: Rivals, limits: Publishing) -> Iterator[str]:
    weights = rivals.current["weights"]
    before, after = (log_losses(rows["logit"], rows["labels"]) for rows in rivals)
    rise, noise = mean_and_error(after - before, weights)
    loss = np.average(before, weights=weights)
    # A few rows may have no click by chance, and their losses then show none of that chance.
    old, new = (rows["logit"].astype(float) for rows in rivals)
    variances = weights * np.maximum(weights, 1) * expit(old) * expit(-old) * (new - old) ** 2
    if min(outcomes(rivals.current)) < _FEW_CLICKS:
        noise = max(noise, math.sqrt(variances.sum()) / weights.sum())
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
