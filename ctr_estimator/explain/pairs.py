"""A second-order model's interaction, taken apart into one term for each pair of fields."""

import functools
import itertools
import pkgutil

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from ctr_estimator.run.version import Version
from feature_builder.batch import EncodedBatch
from model_fn.fm import FieldRows

_MOST_STEPS = 60  # of the least-squares fit


class PairTerms:
    def __init__(self, version: Version, rows: EncodedBatch) -> None:
        model, self._table = version.model, functools.cache(version.table)
        self._pair_term = pkgutil.resolve_name(model.spec.pair_term or "")
        ids, values, count = rows["ids"], rows["values"].astype(float), model.layout.field_count
        if model.shared_histories:
            ids = model.layout.embedding_rows[ids]
        vectors = model.schema.vector_fields
        self._fields = {
            name: FieldRows(place, count, ids[:, slots], values[:, slots], name in vectors)
            for place, (name, slots) in enumerate(model.slots.items())
        }

    def between(self, first: str, second: str) -> np.ndarray:
        """Return [B]: the sum over the pairs of features that have one in each field."""
        return self._pair_term(self._table, self._fields[first], self._fields[second])


def strongest_pairs(version: Version, rows: EncodedBatch, count: int) -> list[dict]:
    """Rank pairs by the standard deviation of their term, less what each field gives alone.

    Vectors often carry a main effect through a field that hardly varies; that is no interaction.
    """
    terms, weights = PairTerms(version, rows), rows["weights"] / rows["weights"].sum(dtype=float)

    def centred(pair: tuple[str, str]) -> np.ndarray:
        term = terms.between(*pair)
        return (term - weights @ term) * np.sqrt(weights)

    # Taking main effects out only lowers the spread, so most pairs need no fit.
    slots = version.model.slots
    bounds = {pair: np.linalg.norm(centred(pair)) for pair in itertools.combinations(slots, 2)}
    best: list[tuple[float, tuple[str, str]]] = []
    for pair in sorted(bounds, key=lambda pair: -bounds[pair]):
        if len(best) == count and bounds[pair] <= best[-1][0]:
            break
        design = _design(rows, np.r_[slots[pair[0]], slots[pair[1]]], weights)
        term = centred(pair)
        spread = np.linalg.norm(term - design @ lsqr(design, term, iter_lim=_MOST_STEPS)[0])
        best = sorted([*best, (float(spread), pair)], reverse=True)[:count]
    return [{"fields": list(pair), "strength": spread} for spread, pair in best]


def _design(rows: EncodedBatch, slots: np.ndarray, weights: np.ndarray) -> sparse.csr_array:
    """Return a constant and these slots' features, as weighted columns of length 1."""
    ids = np.pad(rows["ids"][:, slots], [(0, 0), (0, 1)], constant_values=-1)
    values = np.pad(rows["values"][:, slots], [(0, 0), (0, 1)], constant_values=1)
    _, columns = np.unique(ids.ravel(), return_inverse=True)
    entries = (values * np.sqrt(weights)[:, np.newaxis]).ravel()
    lengths = np.sqrt(np.bincount(columns, entries**2)) + 1e-30
    starts = np.arange(0, ids.size + 1, ids.shape[1])
    return sparse.csr_array((entries / lengths[columns], columns, starts))
