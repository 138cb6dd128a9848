"""Delays and the weights of late labels, against the truth that made the rows."""

from dataclasses import replace

import numpy as np
import pytest

from feature_builder.labels import Delay, Label, keys_for
from input_fn.labels.arrays import label_arrays
from input_fn.labels.delays import DelayCounts
from input_fn.source import RawBatch

DAY, WINDOW = 86_400, 14 * 86_400


@pytest.mark.parametrize(("days", "error"), [(30, 0.015), (9, 0.04)])
def test_the_delay_is_learned_from_a_log_that_is_cut_off(days, error):
    random = np.random.default_rng(0)
    delays, ages = random.exponential(4 * DAY, 60_000), random.uniform(0, days * DAY, 60_000)
    seen = delays <= np.minimum(ages, WINDOW)
    counts = DelayCounts(WINDOW)
    counts.add(delays[seen], ages[seen], np.ones(seen.sum()))
    times = np.array([0.1, 1, 3, 7, 14]) * DAY
    expected = [np.mean(delays[delays <= WINDOW] <= time) for time in times]
    assert counts.delay().arrived_by(times) == pytest.approx(expected, abs=error)


def test_a_row_that_is_restated_counts_once_and_at_the_true_rate():
    random, count, rate = np.random.default_rng(0), 200_000, 0.3
    bought = random.random(count) < rate
    arrivals = np.where(bought, random.uniform(0, WINDOW, count), np.nan)[:, np.newaxis]
    rows = RawBatch({}, count, "", str, labels=1.0 * bought, times=np.zeros(count))
    rows = replace(rows, outcomes=1.0 * bought[:, np.newaxis], arrivals=arrivals)
    delay = Delay(seconds=(0, WINDOW), arrived=(0, 1))
    labels = [Label(name="buy", key="buy", delay=delay, given_rate=rate)]
    since, weight, clicks = np.nan, 0.0, 0.0
    for until in (2 * DAY, 9 * DAY, 20 * DAY):
        night = replace(rows, known_since=np.full(count, since), known_until=np.full(count, until))
        own = label_arrays(night, labels, np.ones(count)).of_label("buy")
        assert own.clicks.sum() / own["weights"].sum() == pytest.approx(rate, rel=0.02)
        since, weight, clicks = until, weight + own["weights"].sum(), clicks + own.clicks.sum()
    assert (weight, clicks) == (pytest.approx(count, rel=0.002), bought.sum())


def test_any_name_gets_a_key_of_its_own():
    assert keys_for(["is click", "購入", "a/b", "A-B"]) == [
        "is_click",
        "label_2",
        "label_3",
        "label_4",
    ]
