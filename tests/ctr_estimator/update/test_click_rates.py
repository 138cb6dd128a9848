import numpy as np
import pytest
from scipy.stats import binom, norm

from ctr_estimator.update.click_rates import Tolerance, is_off
from feature_builder.batch import EncodedBatch


@pytest.mark.parametrize(("rows", "rate"), [(20, 0.15), (1000, 0.003), (1000, 0.02), (200, 0.9)])
def test_a_rate_is_off_only_where_the_binomial_tail_says_so(rows, rate):
    for clicks in range(rows + 1):
        period = EncodedBatch(labels=np.arange(rows) < clicks, weights=np.ones(rows))
        tail = min(binom.cdf(clicks, rows, rate), binom.sf(clicks - 1, rows, rate))
        assert is_off(period, rate, Tolerance(factor=1, errors=3)) == (tail < norm.sf(3))
