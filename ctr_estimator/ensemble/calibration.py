"""Fit the last steps of the logit on held-out rows: the blend, and calibration.

Each step takes scored rows, whose `learned` logit is on the scale of the training rows.
"""

import dataclasses
import math

import numpy as np
import scipy  # which loads `optimize` only if it is used
from scipy.special import expit, logit

from ctr_estimator.config import Config
from ctr_estimator.ensemble.blend import balancing_shift, blended, evidence
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import Console
from feature_builder.batch import RARE, EncodedBatch
from input_fn.manifest import Prepared
from input_fn.records import Records
from model_fn.output import Output

_ROWS_TO_FIT_ON = 5_000_000
_IDS_TO_FIT_ON = 20_000_000
FEWEST_FOR_ISOTONIC = 200
_CLICKS_A_BIN = 50
_MOST_BINS = 200
_FEWEST_TO_LEVEL_ON = 30  # clicks, and non-clicks a hundred times over
# Standard deviations, in logits: of a lasting change in the click rate, and of one day's own.
_LASTING, _PASSING = 0.1, 0.04
_LARGEST_MOVE = 0.2  # a wider gap is no drift, and earns a warning instead
_NOVELTY = 0.3  # a standard deviation, in logits, of the gap between new values and known ones
_LUCK = 0.25  # a smaller gap comes and goes with a day's few popular values


def with_fitted_output(version: Version, prepared: Prepared, console: Console) -> Version:
    model = version.model.with_settings(output=_fit_output(version, prepared, console))
    return dataclasses.replace(version, model=model)


def _fit_output(version: Version, prepared: Prepared, console: Console) -> Output:
    config, totals = version.run.state.config, prepared.manifest.totals
    names = blended_logits(version)
    # Either way, the validation rows are later than the training rows.
    has_counters = bool(version.model.schema.counters)
    is_later = has_counters or any(field.turnover for field in version.profile.values())
    needs_rows = is_later or config.calibrate or config.forest or prepared.spare.rows
    if len(names) == 1 and not needs_rows:
        return Output(weights={names[0]: 1.0})
    scorer, shift = Scorer(version), version.model.settings.sampling_shift
    unseen_ids = unseen_ids_of(version)
    rows = scored_sample(scorer, prepared.valid, with_ids=bool(unseen_ids))
    output = blended(rows, names, shift)
    if prepared.spare.rows and totals.train_clicks:
        spare = scored_sample(scorer, prepared.spare)
        output = _levelled(output, rows, spare, shift, totals.train_clicks / totals.train_rows)
    if not (scarcer := rows.scarcer_outcome):
        if config.calibrate:
            console.warn("not calibrated: that takes validation rows both with and without clicks.")
        return output
    output = with_unseen_shifts(output, rows, shift, unseen_ids)
    if config.calibrate == "isotonic" and scarcer < FEWEST_FOR_ISOTONIC:
        outcome = "clicks" if 2 * rows.clicks.sum() < rows["weights"].sum() else "non-clicks"
        console.warn(
            f"the validation rows have only {scarcer:,.0f} {outcome}, too few for an isotonic "
            "curve, which will fit their noise. Use --calibrate global, or validate on "
            f"{FEWEST_FOR_ISOTONIC} or more."
        )
    if method := calibration_method(config, rows):
        return calibrated(output, rows, shift, method)
    if is_later:
        move = level_shift(output, rows, shift)
        output, odds = output.moved_by(move), math.expm1(move)
        label = version.model.schema.label
        what = f'"{label.name}"' if label else "a click"
        console.say(f"Moved the odds of {what} by {odds:+.1%}, toward the validation rows' level.")
    return output


def blended_logits(version: Version) -> list[str]:
    """Return the names of the logits that make up the served one."""
    is_stacked = version.model.spec.leaf_trees and not version.run.state.config.leaves_only
    return list(version.model.members) or (["learned", "margin"] if is_stacked else ["learned"])


def calibration_method(config: Config, rows: EncodedBatch) -> str | None:
    """A random forest needs one, as LightGBM takes only one Newton step in each of its leaves."""
    if config.calibrate or not config.forest:
        return config.calibrate
    return "isotonic" if rows.scarcer_outcome >= FEWEST_FOR_ISOTONIC else "global"


def unseen_ids_of(version: Version) -> dict[int, int]:
    """Return, by slot, the unseen id of each field whose values turn over."""
    schema = version.model.schema
    return {
        schema.slots[field.name].start: int(field.ids[RARE])
        for field in schema.fields
        if field.vocabulary is not None
        and field.slots == 1
        and version.profile[field.name].turnover
    }


def scored_sample(scorer: Scorer, records: Records, with_ids: bool = False) -> EncodedBatch:
    """Return as many rows as are worth fitting on, with their logits."""
    most = min(_ROWS_TO_FIT_ON, _IDS_TO_FIT_ON // (scorer.model.layout.entries if with_ids else 1))
    sample = records.partition(0, math.ceil(records.rows / most))
    names = ["learned", "labels", "weights", *blended_logits(scorer.version)]
    return EncodedBatch.joined(
        {name: rows[name].astype(float) for name in names}
        | ({"ids": rows["ids"]} if with_ids else {})
        for rows in scorer.scored(sample.batches())
    )


def _levelled(
    output: Output,
    rows: EncodedBatch,
    spare: EncodedBatch,
    sampling_shift: float,
    click_rate: float,
) -> Output:
    """Shift a down-sampled model so that it predicts the training log's click rate.

    Adding ln W is exact for a model that fits its rows perfectly; one learned from few non-clicks
    is a few percent off. Spare non-clicks and validation clicks, neither of them learned from,
    stand for that log far more exactly than the validation rows' own click rate would.
    """
    clicks = rows.clicks
    if clicks.sum() < _FEWEST_TO_LEVEL_ON or spare.size < 100 * _FEWEST_TO_LEVEL_ON:
        return output
    misses = spare["weights"]
    weights = np.append(
        clicks / clicks.sum() * click_rate, misses / misses.sum() * (1 - click_rate)
    )
    logits = np.hstack([served_logits(each, output, sampling_shift) for each in (rows, spare)])
    shift = balancing_shift(logits, weights, click_rate)
    return output.model_copy(update={"shift": output.shift + shift})


def calibrated(output: Output, rows: EncodedBatch, sampling_shift: float, calibrate: str) -> Output:
    logits = served_logits(rows, output.with_knots(()), sampling_shift)
    knots = _isotonic_knots(logits, rows) if calibrate == "isotonic" else np.zeros((1, 2))
    logits = served_logits(rows, output.with_knots(knots), sampling_shift)
    knots[:, 1] += balancing_shift(logits, rows["weights"], rows["labels"])
    return output.with_knots(knots)


def with_unseen_shifts(
    output: Output, rows: EncodedBatch, sampling_shift: float, unseen_ids: dict[int, int]
) -> Output:
    """Fit how much more new values are clicked than known ones.

    Id dropout teaches the unseen id, which `unseen_ids` gives by slot, from rows of known values.
    A new article is often more attractive than those, and only later rows can show that.
    """
    if not unseen_ids:
        return output
    logits = served_logits(rows, output, sampling_shift)
    is_unseen = rows["ids"][:, list(unseen_ids)] == list(unseen_ids.values())
    inputs = np.column_stack([is_unseen, np.ones(len(logits))])
    prior = np.append(np.full(len(unseen_ids), _NOVELTY**-2), 0)
    weights = evidence(rows)

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        z = logits + inputs @ x
        value = weights @ (np.logaddexp(0, z) - rows["labels"] * z) + prior @ x**2 / 2
        return value, inputs.T @ (weights * (expit(z) - rows["labels"])) + prior * x

    gaps = scipy.optimize.minimize(loss, np.zeros(len(prior)), jac=True).x[:-1]
    shifts = gaps * (1 - _LUCK**2 / np.maximum(gaps**2, _LUCK**2))
    if not shifts.any():
        return output
    # The error may be the new values' or the known ones'. The rows' level tells which.
    shifted = logits + is_unseen @ shifts
    undoing = balancing_shift(shifted, rows["weights"], expit(logits))
    low, high = sorted((0, undoing))
    level = np.clip(balancing_shift(shifted, rows["weights"], rows["labels"]), low, high)
    fitted = zip(unseen_ids, unseen_ids.values(), shifts.tolist(), strict=True)
    kept = tuple((slot, id_, shift) for slot, id_, shift in fitted if shift)
    return output.model_copy(update={"unseen_shifts": kept}).moved_by(level)


def level_shift(output: Output, rows: EncodedBatch, sampling_shift: float) -> float:
    """How far to move toward the latest rows' level: as far as their clicks are evidence of it."""
    logits = served_logits(rows, output, sampling_shift)
    gap = balancing_shift(logits, rows["weights"], rows["labels"])
    return float(np.clip(trust_in(gap, rows) * gap, -_LARGEST_MOVE, _LARGEST_MOVE))


def trust_in(gap: float, rows: EncodedBatch, may_jump: bool = False) -> float:
    """Return the fraction of a gap in the rows' level that will last.

    Where the level `may_jump`, a gap far beyond the noise is taken for real nearly whole.
    """
    noise = _PASSING**2 + 1 / rows.scarcer_outcome
    lasting = max(_LASTING**2, may_jump * (gap**2 - 9 * noise))
    return lasting / (lasting + noise)


def served_logits(rows: EncodedBatch, output: Output, sampling_shift: float) -> np.ndarray:
    parts = output.parts(
        rows,
        lambda slot, wanted: rows["ids"][:, slot] == wanted,
        sampling_shift,
    )
    return np.asarray(sum(parts.values()))


def _isotonic_knots(logits: np.ndarray, rows: EncodedBatch) -> np.ndarray:
    """Pool bins of rising logit until their click rates rise, and join the pools' centres."""
    clicks = rows.clicks
    order = np.argsort(logits)
    bins = int(np.clip(rows.scarcer_outcome // _CLICKS_A_BIN, 2, _MOST_BINS))
    # Bins of equal information, not of equal rows: most rows of a click log say little.
    information = np.cumsum((rows["weights"] * (expit(logits) * expit(-logits) + 1e-12))[order])
    edges = np.unique(
        logits[order][np.searchsorted(information, information[-1] * np.arange(1, bins) / bins)]
    )
    _, place = np.unique(np.searchsorted(edges, logits), return_inverse=True)
    sums = np.array(
        [np.bincount(place, x) for x in (rows["weights"], clicks, rows["weights"] * expit(logits))]
    )
    pools = scipy.optimize.isotonic_regression(sums[1] / sums[0], weights=sums[0]).blocks[:-1]
    weight, observed, predicted = np.add.reduceat(sums, pools, axis=1)
    # One more row at the model's own rate keeps a pool with no clicks off 0.
    own_rate = np.clip(predicted / weight, 1e-9, 1 - 1e-9)
    x, first = np.unique(logit(own_rate).astype(np.float32), return_index=True)
    y = np.maximum.accumulate(logit((observed + own_rate) / (weight + 1))[first])
    return np.stack([x, y], axis=1)
