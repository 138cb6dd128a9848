"""The metrics of scored rows in NumPy. They equal a `model_fn`'s `eval_metric_ops`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from scipy.special import expit

from ctr_estimator.scoring.groups import ScoredGroups
from ctr_estimator.scoring.losses import log_losses
from feature_builder.batch import EncodedBatch
from model_fn.core.scale import BINS, CURVE_POINTS, FARTHEST, FINE, HALF_RANGE, entropy, logit_of


class Meter:
    """Takes rows that have `logit`, `labels` and `weights`. With `groups`, it ranks them too."""

    def __init__(self, click_rate: float, threads: int) -> None:
        self._entropy, self._prior = entropy(click_rate), logit_of(click_rate)
        self._threads = threads
        self._by_bin = np.zeros((2, BINS))  # kept, since fresh pages cost more than a small epoch

    def over(self, batches: Iterable[EncodedBatch]) -> dict[str, Any]:
        with self.measuring() as values:
            for rows in batches:
                self.add(rows)
        return values

    @contextmanager
    def measuring(self) -> Iterator[dict[str, Any]]:
        """`add` rows within the block. What it yields is filled in at its end."""
        values, self._is_grouped = dict[str, Any](), False
        self._sums = np.zeros(5)
        self._by_bin.fill(0)
        with ScoredGroups(self._threads) as self._groups:
            yield values
            with np.errstate(invalid="ignore"):  # an undefined metric is NaN
                values |= self._means() | self._ranking()
            values |= self._groups.rank(self._entropy) if self._is_grouped else {}

    def add(self, rows: EncodedBatch) -> None:
        labels, logits, weights = (rows[n].astype(float) for n in ("labels", "logit", "weights"))
        right = np.where(logits >= 0, labels, 1 - labels)
        with np.errstate(invalid="ignore"):  # as when training has diverged
            each = np.ones_like(labels), labels, expit(logits), log_losses(logits, labels), right
            self._sums += (np.stack(each) * weights).sum(axis=1)
        distance = np.nan_to_num(logits - self._prior).clip(-FARTHEST, FARTHEST)
        bins = ((1 - np.arcsinh(distance / FINE) / HALF_RANGE) / 2 * (BINS - 1)).astype(np.int32)
        np.add.at(self._by_bin[0], bins, weights * labels)
        np.add.at(self._by_bin[1], bins, weights)
        if "groups" in rows:
            self._is_grouped = True
            self._groups.add(rows["groups"], rows["logit"], rows["labels"], rows["weights"])

    def _means(self) -> dict[str, Any]:
        rows, clicks, predicted, loss, correct = self._sums
        return {
            "rows": rows,
            "log_loss": loss / rows,
            "ne": loss / rows / self._entropy,
            "calibration": predicted / (clicks or np.nan),
            "accuracy": correct / rows,
        }

    def _ranking(self) -> dict[str, Any]:
        """`pr_counts` are the hits and false alarms at each of the evenly spaced thresholds."""
        used = np.flatnonzero(self._by_bin[1] > 0)  # the best scores come first
        clicks, rows = self._by_bin[:, used]
        misses, hits = rows - clicks, clicks.cumsum()
        centres = np.sinh((1 - 2 * (used + 0.5) / (BINS - 1)) * HALF_RANGE) * FINE + self._prior
        points = (expit(centres) * (CURVE_POINTS - 1)).astype(int)
        counts = [
            np.bincount(points, x, CURVE_POINTS)[::-1].cumsum()[::-1] for x in (clicks, misses)
        ]
        return {
            "auc": (misses * (hits - clicks / 2)).sum() / (clicks.sum() * misses.sum()),
            "pr_auc": (clicks * hits / rows.cumsum()).sum() / clicks.sum(),
            "pr_counts": counts,
        }
