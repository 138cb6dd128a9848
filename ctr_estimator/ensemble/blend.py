"""Weigh several logits on held-out rows. Nothing here knows how they were learned."""

from collections.abc import Mapping, Sequence

import numpy as np
import scipy  # which loads `optimize` only if it is used
from scipy.special import expit

from feature_builder.batch import EncodedBatch
from model_fn.output import Output

_PRIOR = 8.0  # in units of summed log loss: a few clicks must not decide the weights
_PRICE = 0.001  # of the loss: what a member must gain, if it takes as long as all the others
_BENEFIT_OF_DOUBT = 0.5  # standard errors. Where the rows cannot tell, an average is the safer


def blended(
    rows: EncodedBatch, names: Sequence[str], sampling_shift: float, earlier: Output | None = None
) -> Output:
    """Weigh the rows' logits of these names. Few rows stay near an `earlier` blend, or the mean."""
    if len(names) == 1:
        return Output(weights={names[0]: 1.0})
    parts = np.stack([rows[name] for name in names], axis=1).astype(float) + sampling_shift
    prior = [earlier.weights.get(name, 0.0) if earlier else 1 / len(names) for name in names]
    weights = _fitted_weights(parts, rows, np.array(prior))
    # The shift keeps the members' mean prediction, and does not fit that of the labels.
    expected = expit(parts) @ (weights + 1e-9) / (weights + 1e-9).sum()
    shift = balancing_shift(parts @ weights, rows["weights"], expected)
    # The head undoes the down-sampling once, after the blend.
    shift += (weights.sum() - 1) * sampling_shift
    return Output(weights=dict(zip(names, weights.tolist(), strict=True)), shift=shift)


def worth_serving(rows: EncodedBatch, costs: Mapping[str, float]) -> list[str]:
    """Drop one member after another, while the gain of one does not pay for its cost in time."""

    def losses(names: Sequence[str]) -> np.ndarray:
        weights = blended(rows, names, 0.0).weights
        logits = np.array([rows[name] for name in names], float).T @ list(weights.values())
        level = balancing_shift(logits, rows["weights"], rows["labels"])
        return rows.weighted_losses(logits + level)

    def surplus(name: str, whole: np.ndarray) -> float:
        others = [other for other in kept if other != name]
        gain, error = rows.gain(losses(others), whole)
        price = _PRICE * whole.sum() * costs[name] / sum(costs[other] for other in others)
        return gain + _BENEFIT_OF_DOUBT * error - min(price, 2 * _PRICE * whole.sum())

    kept = list(costs)
    while len(kept) > 1 and rows.scarcer_outcome:
        whole = losses(kept)
        surpluses = {name: surplus(name, whole) for name in kept}
        weakest = min(kept, key=lambda name: surpluses[name])
        if surpluses[weakest] > 0:
            break
        kept.remove(weakest)
    return kept


def balancing_shift(logits: np.ndarray, weights: np.ndarray, labels: np.ndarray | float) -> float:
    """The shift that makes the predicted clicks sum to the labels."""
    reach = 50 + np.abs(logits).max()
    return scipy.optimize.brentq(
        lambda shift: weights @ (expit(logits + shift) - labels), -reach, reach
    )


def evidence(rows: EncodedBatch) -> np.ndarray:
    """Return the weights, scaled down to a mean of 1 at most: heavy rows are no more evidence."""
    return rows["weights"] * min(1, rows.size / rows["weights"].sum())


def _fitted_weights(parts: np.ndarray, rows: EncodedBatch, prior: np.ndarray) -> np.ndarray:
    """Take logits [R, M] to weights [M], none of them negative."""
    weights = evidence(rows)
    centred = parts - np.average(parts, axis=0, weights=weights)

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        z, off = centred @ x[:-1] + x[-1], x[:-1] - prior
        errors = weights * (expit(z) - rows["labels"])
        value = weights @ (np.logaddexp(0, z) - rows["labels"] * z) + _PRIOR * off @ off / 2
        return value, np.append(centred.T @ errors + _PRIOR * off, errors.sum())

    bounds = [*[(0, None)] * len(prior), (None, None)]
    return scipy.optimize.minimize(loss, [*prior, parts.mean()], jac=True, bounds=bounds).x[:-1]
