"""The blend's weights against scikit-learn, and which members it keeps."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from ctr_estimator.ensemble.blend import blended, worth_serving
from feature_builder.batch import EncodedBatch


def scored(count, seed=0):
    """Two members each see a part of the truth. A third repeats the first, and one is noise."""
    random = np.random.default_rng(seed)
    first, second, noise = random.normal(size=(3, count))
    labels = 1.0 * (random.random(count) < expit(first + 0.5 * second - 1))
    logits = {"a": first - 1, "b": second - 1, "echo": first + 0.1 * noise - 1, "noise": noise - 1}
    return EncodedBatch(logits, labels=labels, weights=np.ones(count))


def test_the_weights_are_those_of_a_logistic_regression():
    rows = scored(50_000)
    expected = LogisticRegression(C=1e6).fit(np.stack([rows["a"], rows["b"]], 1), rows["labels"])
    weights = blended(rows, ["a", "b"], 0.0).weights
    assert list(weights.values()) == pytest.approx(expected.coef_[0], abs=0.005)


def test_a_member_that_adds_nothing_is_dropped():
    costs = {"a": 1, "b": 1, "echo": 5, "noise": 1}
    assert worth_serving(scored(50_000), costs) == ["a", "b"]


def test_a_few_rows_leave_the_weights_near_the_mean():
    for seed in range(10):
        weights = blended(scored(30, seed), ["a", "echo"], 0.0).weights
        assert abs(weights["a"] - weights["echo"]) < 0.1
