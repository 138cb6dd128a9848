"""Learn what a position does to a label, apart from what the other columns do.

Good ads are shown first, so a position's own click rate overstates it. A logistic regression with
a weight for each position and each id tells the two apart, by the ads that were shown in several.
"""

from collections.abc import Mapping

import numpy as np
import scipy  # which loads `optimize` and `sparse` only if they are used
from scipy.special import expit, logit

from feature_builder.batch import EncodedBatch
from feature_builder.ragged import Ragged

# An id with few clicks is held near 0. One with many is left free, or the position would be
# credited with a part of its weight.
_CLICKS_TO_BE_FREE, _WEAKEST, _STRONGEST = 5, 0.01, 2.0
_POSITION_PENALTY = 0.25
_MOST_STEPS = 300


def fit_effects(rows: EncodedBatch, positions: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Take, by column, the number [B] of each row's value to the effect of each number."""
    ids = Ragged.of(rows["ids"])
    blocks = [_one_hot(np.arange(rows.size), own) for own in positions.values()]
    _, columns = np.unique(ids.entries, return_inverse=True)
    by_id = _one_hot(ids.each_entry(np.arange(rows.size)), columns)
    by_id.data = np.minimum(by_id.data, 1)
    design = scipy.sparse.hstack([np.ones((rows.size, 1)), *blocks, by_id], format="csr")

    weights = rows["weights"].astype(float) / min(rows["weights"].mean(), 1)
    labels, rate = rows["labels"], np.average(rows["labels"], weights=weights)
    information = design.T @ weights * rate * (1 - rate)
    penalties = np.clip(_CLICKS_TO_BE_FREE / (information + 1e-9), _WEAKEST, _STRONGEST)
    ends = np.cumsum([1, *(block.shape[1] for block in blocks)])
    penalties[: ends[-1]], penalties[0] = _POSITION_PENALTY, 0
    scales = (information + penalties) ** -0.5  # so that all directions are about as steep

    def loss(x: np.ndarray) -> tuple[float, np.ndarray]:
        w = scales * x
        z = logit(rate) + design @ w
        value = weights @ (np.logaddexp(0, z) - labels * z) + penalties @ w**2 / 2
        return value, scales * (design.T @ (weights * (expit(z) - labels)) + penalties * w)

    options = {"maxiter": _MOST_STEPS, "ftol": 1e-10}
    start = np.zeros(len(scales))
    found = scipy.optimize.minimize(loss, start, jac=True, method="L-BFGS-B", options=options)
    return dict(zip(positions, np.split(scales * found.x, ends)[1:-1], strict=True))


def _one_hot(rows: np.ndarray, columns: np.ndarray) -> "scipy.sparse.csr_array":
    return scipy.sparse.csr_array((np.ones(len(rows)), (rows, columns)))
