"""What the trees see of a category whose values turn over."""

import numpy as np
import pytest

from feature_builder.batch import FIRST_VALUE, RARE, EncodedBatch
from feature_builder.forest import TreeInput
from feature_builder.trees.inputs import Sample

ROWS, VALUES = 3000, 50


def views(unseen_share, in_time=False, flipped_from=ROWS, has_clock=False):
    """Return the count and the rate. The labels may be flipped from one training row on."""
    random = np.random.default_rng(0)
    train, valid = FIRST_VALUE + random.integers(VALUES, size=(2, ROWS, 1))
    valid[: int(unseen_share * ROWS)] = RARE
    labels = 1.0 * ((random.random(ROWS) < 0.3) ^ (np.arange(ROWS) >= flipped_from))
    inputs = [TreeInput("ad", "category", np.arange(FIRST_VALUE + VALUES, dtype=float))]
    parts = (
        EncodedBatch(inputs=cells, labels=labels, weights=np.ones(ROWS)) for cells in (train, valid)
    )
    return Sample(inputs, *parts, seed=0, has_clock=has_clock).all_views(False, (), in_time)


@pytest.mark.parametrize("in_time", [False, True])
@pytest.mark.parametrize("share", [0, 0.6])
def test_as_many_training_rows_are_unseen_as_validation_rows(share, in_time):
    count, rate = views(share, in_time)
    for counts, rates in ((count.train, rate.train), (count.valid, rate.valid)):
        assert ((counts == 0) == np.isnan(rates)).all()
        assert np.mean(counts == 0) == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize(
    ("share", "in_time", "has_clock"), [(0.6, False, False), (0.6, True, False), (0, True, True)]
)
def test_in_time_order_a_rate_knows_no_later_label(share, in_time, has_clock):
    """Later labels may move the prior, which all rates share, and nothing else."""
    plain, flipped = (
        views(share, in_time, start, has_clock)[1].train[1400:1500] for start in (ROWS, 1500)
    )
    known = ~np.isnan(plain)
    assert (np.corrcoef(plain[known], flipped[known])[0, 1] > 0.9) == in_time
