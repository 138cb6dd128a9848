"""A second-order model's interaction, taken apart into one term for each pair of fields."""

import itertools

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from ctr_estimator.loop.probe import Probe
from input_fn.records import Rows
from model_fn import MODELS, poly2

_MOST_STEPS = 60  # of the least-squares fit


def has_pairs(probe: Probe) -> bool:
    return MODELS[probe.engine.model].module in ("poly2", "fm", "ffm")


class PairTerms:
    def __init__(self, probe: Probe, rows: Rows) -> None:
        self._ids, self._values, self._slots = rows["ids"], rows["values"], probe.slots
        self._place = {field.name: place for place, field in enumerate(probe.schema.fields)}
        self._kind, self._factors = (
            MODELS[probe.engine.model].module,
            probe.engine.settings.factor_dim,
        )
        self._table = probe.table("pairs" if self._kind == "poly2" else "v")

    def between(self, first: str, second: str) -> np.ndarray:
        """Return [B]: the sum over the pairs of features that have one in each field."""
        own, other = self._slots[first], self._slots[second]
        if self._kind == "poly2":
            if first == second:
                return self._hashed(own)
            return self._hashed(np.append(own, other)) - self._hashed(own) - self._hashed(other)
        left, right = self._vectors(first, towards=second), self._vectors(second, towards=first)
        term = np.sum(left.sum(axis=1) * right.sum(axis=1), axis=1)
        return term if first != second else (term - np.sum(left**2, axis=(1, 2))) / 2

    def _vectors(self, field: str, towards: str) -> np.ndarray:
        """Return v x [B, slots, K]."""
        slots, start = (
            self._slots[field],
            self._place[towards] * self._factors * (self._kind == "ffm"),
        )
        vectors = self._table[self._ids[:, slots], start : start + self._factors]
        return vectors * self._values[:, slots, np.newaxis].astype(float)

    def _hashed(self, slots: np.ndarray) -> np.ndarray:
        if len(slots) < 2:
            return np.zeros(len(self._ids))
        buckets, products = poly2.pairs(
            self._ids[:, slots], self._values[:, slots], len(self._table)
        )
        return np.sum(self._table[buckets.numpy()] * products.numpy(), axis=1, dtype=float)


def strongest_pairs(probe: Probe, rows: Rows, count: int) -> list[dict]:
    """Rank pairs by the standard deviation of their term, less what each field gives alone.

    Vectors often carry a main effect through a field that hardly varies; that is no interaction.
    """
    terms, share = PairTerms(probe, rows), rows["weights"] / rows["weights"].sum(dtype=float)

    def centred(pair: tuple[str, str]) -> np.ndarray:
        term = terms.between(*pair)
        return (term - share @ term) * np.sqrt(share)

    # Taking main effects out only lowers the spread, so most pairs need no fit.
    bounds = {
        pair: np.linalg.norm(centred(pair)) for pair in itertools.combinations(probe.slots, 2)
    }
    best: list[tuple[float, tuple[str, str]]] = []
    for pair in sorted(bounds, key=lambda pair: -bounds[pair]):
        if len(best) == count and bounds[pair] <= best[-1][0]:
            break
        design = _design(rows, np.concatenate([probe.slots[name] for name in pair]), share)
        term = centred(pair)
        spread = np.linalg.norm(term - design @ lsqr(design, term, iter_lim=_MOST_STEPS)[0])
        best = sorted([*best, (float(spread), pair)], reverse=True)[:count]
    return [{"fields": list(pair), "strength": spread} for spread, pair in best]


def _design(rows: Rows, slots: np.ndarray, share: np.ndarray) -> sparse.csr_array:
    """Return a constant and these slots' features, as weighted columns of length 1."""
    ids = np.pad(rows["ids"][:, slots], [(0, 0), (0, 1)], constant_values=-1)
    values = np.pad(rows["values"][:, slots], [(0, 0), (0, 1)], constant_values=1)
    _, columns = np.unique(ids.ravel(), return_inverse=True)
    entries = (values * np.sqrt(share)[:, np.newaxis]).ravel()
    lengths = np.sqrt(np.bincount(columns, entries**2)) + 1e-30
    starts = np.arange(0, ids.size + 1, ids.shape[1])
    return sparse.csr_array((entries / lengths[columns], columns, starts))
