"""A batch of encoded rows in NumPy. B rows, S slots, N ids."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from feature_builder.ragged import Ragged, concatenated

# A field numbers its values from 0, and these two local ids come first.
MISSING, RARE, FIRST_VALUE = 0, 1, 2
BY_SLOT = ("ids", "values")


class EncodedBatch(dict[str, Any]):
    """Arrays of B rows by name, as a `model_fn` takes its features and gives its predictions.

    The encoder gives `ids` and `values` [B, S], which are `Ragged` in a log with lists, and with
    trees a `margin` [B]. Labelled rows also have `labels` and `weights` [B], and held-out ones may
    have `groups` [B]. A label is the fraction of its row's weight that clicked.

    With `Schema.labels`, each label has such arrays of its own, named `<key>/labels` and so on.
    """

    @staticmethod
    def joined(batches: Iterable[Mapping[str, Any]]) -> "EncodedBatch":
        parts = list(batches)
        return EncodedBatch({n: concatenated([part[n] for part in parts]) for n in parts[0]})

    @staticmethod
    def from_arrays(arrays: Mapping[str, np.ndarray], padding: np.ndarray) -> "EncodedBatch":
        """Undo `as_arrays`, given the ids [S] of padding."""
        batch = EncodedBatch(arrays)
        if "lengths" in batch:
            shape = batch.pop("slots"), batch.pop("lengths")
            batch["ids"] = Ragged(batch["ids"], *shape, padding)
            batch["values"] = Ragged(batch["values"], *shape, np.zeros(len(padding), np.float32))
        return batch

    def as_arrays(self) -> dict[str, np.ndarray]:
        """Ragged rows become flat `ids` and `values` [E], with `slots` [E] and `lengths` [B]."""
        if not isinstance(ids := self["ids"], Ragged):
            return self
        flat = {name: self[name].entries for name in BY_SLOT}
        return self | flat | {"slots": ids.slots, "lengths": ids.lengths}

    def __or__(self, more: Mapping[str, Any]) -> "EncodedBatch":  # type: ignore[override]
        return EncodedBatch({**self, **more})

    def __ior__(self, more: Mapping[str, Any]) -> "EncodedBatch":  # type: ignore[override]
        self.update(more)
        return self

    def of_label(self, key: str) -> "EncodedBatch":
        """Give one label's own arrays the plain names."""
        own = {n.removeprefix(f"{key}/"): x for n, x in self.items() if n.startswith(f"{key}/")}
        return self | own

    def as_learned(self) -> "EncodedBatch":
        """Take a label's rows as they were logged to those from which its model learns.

        Only rows with the `given` label count. An `offset` of the logit is undone by weighing the
        non-clicks by its exponential, which divides the odds by as much.
        """
        rows = EncodedBatch({name: x for name, x in self.items() if "/" not in name})
        if "given" in rows or "offset" in rows:
            given, odds = rows.pop("given", 1), np.exp(rows.pop("offset", 0))
            weights = self.clicks + self["weights"] * np.maximum(given - self["labels"], 0) * odds
            rows["labels"], rows["weights"] = self.clicks / np.where(weights, weights, 1), weights
        return rows

    def with_weight(self) -> "EncodedBatch":
        """Leave out the rows that weigh nothing."""
        return self if (used := self["weights"] > 0).all() else self.taken(used)

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(next(iter(self.values())))

    @property
    def clicks(self) -> np.ndarray:
        return self["labels"] * self["weights"]

    def weighted_losses(self, logits: np.ndarray) -> np.ndarray:
        """Return each row's log loss, times its weight."""
        return self["weights"] * np.logaddexp(0, logits) - self.clicks * logits

    def gain(self, before: np.ndarray, after: np.ndarray) -> tuple[float, float]:
        """Take two models' `weighted_losses` to the fall in their sum, and its standard error."""
        gains, rows_a_line = before - after, max(self["weights"].mean(), 1)
        return float(gains.sum()), float(np.sqrt(gains @ gains / rows_a_line))

    @property
    def scarcer_outcome(self) -> float:
        """The clicks or the non-clicks, whichever are fewer: how much the rows can tell."""
        clicks = self.clicks.sum()
        return min(clicks, self["weights"].sum() - clicks)

    def taken(self, rows: np.ndarray | slice) -> "EncodedBatch":
        return EncodedBatch({name: array[rows] for name, array in self.items()})

    def padded(self) -> "EncodedBatch":
        return EncodedBatch({name: np.asarray(array) for name, array in self.items()})

    def with_values(self, values: Sequence[float] | np.ndarray | None) -> "EncodedBatch":
        """Add the values [S] that every row has, if there are such."""
        if values is None:
            return self
        return self | {"values": np.broadcast_to(np.array(values, np.float32), self["ids"].shape)}

    def add_id_counts(self, counts: np.ndarray) -> None:
        """Add to `counts` [N] the weight of the rows that hold each id."""
        ids, weights = self["ids"], self["weights"][:, np.newaxis]
        if isinstance(ids, Ragged):
            held = ids.each_entry(self["weights"]) * (self["values"].entries != 0)
            ids = ids.entries
        elif "values" not in self and (weights == 1).all():
            held = None
        else:
            held = np.broadcast_to(weights * (self.get("values", 1) != 0), ids.shape).ravel()
        if len(counts) <= ids.size:
            counts += np.bincount(ids.ravel(), held, len(counts))
        else:  # slower for each entry, but it makes no pass over all the ids
            np.add.at(counts, ids.ravel(), 1.0 if held is None else held.astype(float))
