"""The arithmetic behind the commands, against slow or outside oracles."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit
from sklearn import metrics

from ctr_estimator.report.report import Curves
from ctr_estimator.scoring.losses import Losses, paired_intervals
from feature_builder.batch import EncodedBatch
from input_fn import stacking


def scored(rows):
    random = np.random.default_rng(0)
    logits = random.normal(-1, 1, rows)
    labels = (random.random(rows) < expit(logits)).astype(float)
    return logits, labels, random.integers(1, 4, rows).astype(float)


@pytest.mark.parametrize("rows", [2000, 40_000])
def test_paired_interval_matches_the_normal_one(rows):
    logits, labels, weights = scored(rows)
    worse = logits + np.random.default_rng(1).normal(0, 0.3, rows)
    scored_rows = EncodedBatch(logit=logits, labels=labels, weights=weights)
    first = Losses(scored_rows.taken(part) for part in np.array_split(np.arange(rows), 7))
    second = Losses([scored_rows | {"logit": worse}])
    assert first.mean == pytest.approx(
        metrics.log_loss(labels, expit(logits), sample_weight=weights)
    )

    gaps = np.logaddexp(0, worse) - np.logaddexp(0, logits) - labels * (worse - logits)
    gap = np.average(gaps, weights=weights)
    reach = 1.96 * np.linalg.norm(weights * (gaps - gap)) / weights.sum()
    same, other = paired_intervals([first, second], first)
    assert same.tolist() == [0, 0]
    np.testing.assert_allclose(other, [gap - reach, gap + reach], atol=0.1 * reach)


def test_curves_enclose_scikit_learns_areas():
    logits, labels, weights = scored(20_000)
    probabilities = expit(logits).round(3)  # with ties
    curves = Curves("", probabilities, labels, weights)
    roc, pr, reliability = curves.roc(), curves.precision_recall(), curves.reliability()
    auc = metrics.roc_auc_score(labels, probabilities, sample_weight=weights)
    precision = metrics.average_precision_score(labels, probabilities, sample_weight=weights)
    assert np.trapz(roc.y, roc.x) == pytest.approx(auc, abs=1e-3)
    assert np.trapz(pr.y, pr.x) == pytest.approx(precision, abs=3e-3)
    np.testing.assert_allclose(reliability.y, reliability.x, atol=0.05)


def test_blocks_stack_though_their_columns_differ():
    first, second = pa.table({"tags": ["a"]}), pa.table({"tags": [["b", "c"]], "new": [1]})
    assert stacking._stacked(first, second).to_pydict() == {
        "tags": [["a"], ["b", "c"]],
        "new": [None, 1],
    }
