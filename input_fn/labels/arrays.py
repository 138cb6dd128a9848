"""Give raw rows the arrays of each label. B rows, L labels.

A row whose label may still arrive is only partly a negative. If the fraction F of the labels has
arrived at its age, it has the label with probability F q, and not q. So a row that has it weighs 1,
and one that does not weighs F (1 - q) / (1 - F q): together they count as F rows at the true rate.
A row that is restated later counts for the growth of F since, so in the end it has counted once.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.batch import EncodedBatch
from feature_builder.labels import Label
from feature_builder.parsing.cells import cells_of
from feature_builder.parsing.numbers import spells_missing
from input_fn.readers import match_names
from input_fn.source import RawBatch

_TRACE = 1e-6  # the weight of a row that says nothing yet. A weight of 0 marks a bad row


def label_arrays(batch: RawBatch, labels: Sequence[Label], weights: np.ndarray) -> EncodedBatch:
    """Return `labels` and `weights` as the log has them, and the arrays of each of the labels.

    Those are `labels` and `weights`, corrected for any delay, the `given` label that it needs, and
    the `offset` of its logit at the logged position.
    """
    arrays = EncodedBatch(labels=batch.labels, weights=weights * np.maximum(batch.is_new, _TRACE))
    if batch.outcomes is None or batch.outcomes.shape[1] != len(labels):
        return arrays  # such as the rows of a model with other labels
    outcomes = {label.key: _arrived(batch, place) for place, label in enumerate(labels)}
    for place, label in enumerate(labels):
        own = {"labels": outcomes[label.key], "weights": weights * batch.is_new}
        if label.given:
            own["given"] = outcomes[label.given]
        if label.delay:
            own["weights"] = weights * _exposure(batch, place, label, own)
        if label.effects:
            own["offset"] = offsets(batch, label)
        arrays |= {label.array(name): array for name, array in own.items()}
    return arrays


def offsets(batch: RawBatch, label: Label) -> np.ndarray:
    """Rows that lack a column, or hold a value that training never met, are scored as requests."""
    sums = np.zeros(batch.rows)
    for column, effects in label.effects.items():
        values, index = values_of(batch, column)
        sums += np.array([effects.get(value, 0.0) for value in values])[index]
    return sums


def values_of(batch: RawBatch, column: str) -> tuple[list[str], np.ndarray]:
    """Return the distinct values of a column of positions, and each row's place [B] among them."""
    if not (found := match_names([column], batch.columns)):
        return [""], np.zeros(batch.rows, int)
    cells = cells_of(found[column], batch.columns)
    return plain_values(cells.tokens), cells.first_entries


def plain_values(tokens: pa.StringArray) -> list[str]:
    """Top and top are one position, and so are 1 and 1.0."""
    words = pc.utf8_lower(pc.utf8_trim_whitespace(tokens))
    words = pc.replace_substring_regex(words, r"^(-?\d+)[.,]0+$", r"\1")
    return pc.if_else(spells_missing(words), "", words).to_pylist()


def arrivals_since(batch: RawBatch, place: int) -> np.ndarray:
    """Return the times [B] at which a late label has newly arrived, and NaN in the other rows."""
    assert batch.arrivals is not None
    arrivals = batch.arrivals[:, place]
    is_new = (_arrived(batch, place) > 0) & ~(arrivals <= _known_since(batch))
    return np.where(is_new, arrivals, np.nan)


def _arrived(batch: RawBatch, place: int) -> np.ndarray:
    """A log that is replayed may hold labels that are not to be known yet."""
    assert batch.outcomes is not None
    if batch.arrivals is None or batch.known_until is None:
        return batch.outcomes[:, place]
    return np.where(batch.arrivals[:, place] > batch.known_until, 0, batch.outcomes[:, place])


def _known_since(batch: RawBatch) -> np.ndarray:
    return np.full(batch.rows, np.nan) if batch.known_since is None else batch.known_since


def _exposure(batch: RawBatch, place: int, label: Label, own: dict[str, np.ndarray]) -> np.ndarray:
    assert label.delay and batch.times is not None
    until = np.inf if batch.known_until is None else batch.known_until
    now = label.delay.arrived_by(until - batch.times)
    gained = np.maximum(now - label.delay.arrived_by(_known_since(batch) - batch.times), 0)
    rate = label.given_rate * own.get("given", 1)
    of_negatives = np.maximum(gained * (1 - rate) / (1 - now * rate), _TRACE * batch.is_new)
    return np.where(own["labels"] > 0, np.isfinite(arrivals_since(batch, place)), of_negatives)
