import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit, logit
from sklearn import metrics as oracle

from ctr_estimator.scoring.meter import Meter
from feature_builder.batch import EncodedBatch
from model_fn.core.metrics import metric_ops
from model_fn.core.scale import entropy


def by_meter(labels, logits, weights=None, click_rate=0.1, batch=4096, repeats=1):
    weights = np.ones(len(labels)) if weights is None else weights
    rows = EncodedBatch(labels=labels, logit=logits, weights=weights)
    starts = [*range(0, len(labels), batch)] * repeats
    return Meter(click_rate, 1).over(rows.taken(slice(start, start + batch)) for start in starts)


def by_ops(labels, logits, weights=None, click_rate=0.1, batch=4096, repeats=1):
    weights = np.ones(len(labels)) if weights is None else weights
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = [tf.compat.v1.placeholder(tf.float32, [None]) for _ in range(3)]
        ops = metric_ops(*inputs, click_rate)
        session.run(tf.compat.v1.local_variables_initializer())
        for start in [*range(0, len(labels), batch)] * repeats:
            feed = {
                x: array[start : start + batch]
                for x, array in zip(inputs, (labels, logits, weights), strict=True)
            }
            session.run([update for _, update in ops.values()], feed)
        return session.run({name: value for name, (value, _) in ops.items()})


@pytest.fixture(params=[by_ops, by_meter])
def streamed(request):
    return request.param


def test_the_meter_has_the_pr_curve_of_the_ops():
    random = np.random.default_rng(0)
    logits = random.normal(-2, 2, 500).astype(np.float32)
    labels = random.random(500) < expit(logits)
    summary = tf.compat.v1.Summary.FromString(by_ops(labels, logits)["pr_curve"])
    expected = tf.make_ndarray(summary.value[0].tensor)[:2]
    np.testing.assert_array_equal(by_meter(labels, logits)["pr_counts"], expected)


@pytest.mark.parametrize(
    ("rows", "rate", "spread", "batch"),
    [
        (200_000, 0.002, 0.3, 4096),
        (1003, 0.25, 1.5, 64),
        (300, 0.94, 3, 64),
        (5000, 0.1, 1e-3, 999),
    ],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_metrics_match_scikit_learn(streamed, rows, rate, spread, batch, weighted):
    random = np.random.default_rng(rows)
    logits = random.normal(logit(rate), spread, rows).astype(np.float32)
    p = expit(logits.astype(float))
    labels = random.random(rows) < p
    weights = random.integers(1, 5, rows) if weighted else np.ones(rows)
    got = streamed(labels, logits, weights, rate, batch)
    assert got["rows"] == weights.sum()
    assert got["auc"] == pytest.approx(
        oracle.roc_auc_score(labels, p, sample_weight=weights), abs=1e-4
    )
    assert got["pr_auc"] == pytest.approx(
        oracle.average_precision_score(labels, p, sample_weight=weights), abs=1e-4
    )
    assert got["log_loss"] == pytest.approx(oracle.log_loss(labels, p, sample_weight=weights))
    assert got["ne"] == pytest.approx(
        got["log_loss"] / oracle.log_loss([1, 0], [rate] * 2, sample_weight=[rate, 1 - rate])
    )
    assert got["calibration"] == pytest.approx(weights @ p / (weights @ labels))
    assert got["accuracy"] == pytest.approx(
        oracle.accuracy_score(labels, p >= 0.5, sample_weight=weights)
    )


def test_a_constant_score_ranks_nothing(streamed):
    got = streamed(np.arange(1000) < 10, np.full(1000, logit(0.01)), click_rate=0.01)
    assert (got["auc"], got["pr_auc"], got["ne"]) == pytest.approx((0.5, 0.01, 1))


def test_rows_past_float32_precision_all_count(streamed):
    rows = 2**20 + 1
    got = streamed(np.arange(rows) % 2, np.zeros(rows), batch=2**20, repeats=17)
    assert got["rows"] == 17 * rows > 2**24
    assert got["log_loss"] == pytest.approx(entropy(0.5), rel=1e-9)


def test_with_no_clicks_only_the_losses_are_defined(streamed):
    got = streamed(np.zeros(5), np.arange(5.0))
    assert np.isnan([got["auc"], got["pr_auc"], got["calibration"]]).all()
    assert np.isfinite(got["ne"])
