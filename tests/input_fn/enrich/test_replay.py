"""Counters against a loop that looks at one row at a time, in float64."""

import dataclasses

import numpy as np
import pyarrow as pa
import pytest

from feature_builder.counters import Counters, RequestTime
from feature_builder.kinds.categorical import Categorical, Vocabulary
from feature_builder.kinds.numeric import Bins, Numeric
from feature_builder.schema import Schema
from input_fn.counter_column import features_of
from input_fn.enrich import events
from input_fn.enrich import replay as replaying
from input_fn.enrich.replay import Events, counted, replay
from input_fn.enrich.table import Table
from input_fn.source import Places, RawBatch

START, HOUR, DAY = 1_700_006_400, 3600, 86400  # a midnight
KEYS = (("ad",), ("user", "price"))


def schema_with(refresh=HOUR, offset=0, keys=KEYS):
    counters = Counters.of_log(RequestTime(column="time", offset=offset), refresh, {"": 0.2})
    each = tuple(map(counters.with_every_statistic, keys))
    fields = [
        Vocabulary(name=name, sources=(name,), size=3, vocabulary=pa.array(["1"]))
        for name in ("ad", "user")
    ]
    columns = Categorical(name="ad"), Categorical(name="user"), Numeric(name="price")
    empty = Schema(
        columns, (), np.zeros(0), 10, 2, 1, counters=counters.model_copy(update={"each": each})
    )
    return empty.with_fields([*fields, Bins.of("price", "price", (0.5,))])


def random_log(rows, seconds, seed=0):
    """It is in no order. Rows share times, have weights, and some sum several impressions."""
    random = np.random.default_rng(seed)
    return {
        "time": START + 60.0 * random.integers(seconds // 60, size=rows),
        "ad": random.zipf(1.5, rows) % 12,
        "user": random.integers(25, size=rows),
        "price": random.random(rows),
        "label": random.choice([0, 0, 0, 1, 0.25], rows),
        "weight": random.choice([1, 1, 4, 0.5, 0], rows),
    }


def part(log, rows):
    return {name: column[rows] for name, column in log.items()}


def batches(log, size=70):
    for first in range(0, len(log["time"]), size):
        own = part(log, slice(first, first + size))
        columns = {name: pa.array(own[name]) for name in ("ad", "user", "price")}
        targets = {"labels": own["label"], "weights": own["weight"], "times": own["time"]}
        yield RawBatch(
            columns, len(own["time"]), "log", Places("row", ()), first_row=first, **targets
        )


def replayed(table, log, scratch, seed=None):
    result = replay(table, batches(log), scratch, seed)
    return np.vstack([features_of(result.added_to(b), table.counters) for b in batches(log)])


def as_it_stands(table, log):
    found = (table.added_to(batch, batch.times - table.time) for batch in batches(log))
    return np.vstack([features_of(batch, table.counters) for batch in found])


def by_loop(counters, log, row, known):
    """Return one row's features from a table of the `known` rows."""
    known = [n for n in np.flatnonzero(known) if log["weight"][n] > 0]
    now = max((log["time"][n] for n in known), default=np.nan)
    if not 0 < log["time"][row] - now <= 5 * DAY:
        return [np.nan] * len(counters.feature_names)

    def key_of(n, key):
        return [log[name][n] >= 0.5 if name == "price" else log[name][n] for name in key]

    def total(rows, half_life, amounts):
        return sum(amounts[n] * 0.5 ** ((now - log["time"][n]) / half_life) for n in rows)

    found, clicked = [log["time"][row] - now], log["weight"] * log["label"]
    for counter in counters.each:
        own = [n for n in known if key_of(n, counter.key) == key_of(row, counter.key)]
        since = [now - log["time"][n] for n in own] or [np.nan]
        values = {("first seen", None): max(since), ("last seen", None): min(since)}
        for life in counters.half_lives:
            shows, clicks = total(own, life, log["weight"]), total(own, life, clicked)
            values["shows", life], values["clicks", life] = shows, clicks
            values["share", life] = shows / total(known, life, log["weight"])
            values["rate", life] = (clicks + 3 * 0.2) / (shows + 3)
        found += [values[each.measure, each.half_life] for each in counter.statistics]
    return found


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-11)


@pytest.fixture
def in_small_steps(monkeypatch):
    monkeypatch.setattr(replaying, "_EVENTS_AT_ONCE", 97)
    monkeypatch.setattr(replaying, "_BLOCK", 64)


@pytest.mark.usefixtures("in_small_steps")
@pytest.mark.parametrize(
    ("refresh", "offset", "seconds"),
    [(300, 0, 200 * DAY), (HOUR, 0, DAY), (DAY, -5 * HOUR, 9 * DAY)],
)
def test_a_row_sees_the_rows_before_the_last_refresh(tmp_path, refresh, offset, seconds):
    schema, log = schema_with(refresh, offset), random_log(200, seconds)
    cuts = (log["time"] + offset) // refresh * refresh - offset
    expected = [by_loop(schema.counters, log, n, log["time"] < cut) for n, cut in enumerate(cuts)]
    found = replayed(Table.empty(schema), log, tmp_path)
    assert np.isfinite(found[:, 0]).mean() > 0.7
    assert_close(found, expected)


def test_later_labels_change_nothing_before_the_next_refresh(tmp_path):
    table, log, moment = Table.empty(schema_with()), random_log(600, DAY), START + 9.4 * HOUR
    flipped = log | {"label": np.where(log["time"] >= moment, 1 - log["label"], log["label"])}
    before, after = (replayed(table, each, tmp_path, seed=0) for each in (log, flipped))
    is_early = log["time"] < START + 10 * HOUR
    np.testing.assert_array_equal(before[is_early], after[is_early])
    assert not np.allclose(before[~is_early], after[~is_early], equal_nan=True)


def test_refreshes_give_what_a_replay_does(tmp_path):
    schema, log = schema_with(), random_log(300, 6 * HOUR)
    table, hours = Table.empty(schema), (log["time"] - START) // HOUR
    whole = replayed(table, log, tmp_path)
    for hour in range(6):
        assert_close(as_it_stands(table, part(log, hours == hour)), whole[hours == hour])
        counted(table, batches(part(log, hours == hour)), tmp_path).save(tmp_path / "table")
        table = Table.load(tmp_path / "table", schema)


def test_late_rows_see_nothing_and_count_from_the_next_refresh(tmp_path):
    schema, log = schema_with(), random_log(200, 4 * HOUR)
    is_old = (log["time"] < START + 1.5 * HOUR) & (np.arange(200) % 3 > 0)
    table = counted(Table.empty(schema), batches(part(log, is_old)), tmp_path)
    cuts = log["time"] // HOUR * HOUR
    expected = [
        by_loop(schema.counters, log, n, is_old | (log["time"] < cuts[n]) & (cuts[n] > table.time))
        for n in np.flatnonzero(~is_old)
    ]
    found = replayed(table, part(log, ~is_old), tmp_path)
    assert_close(found, expected)
    assert np.isnan(found[log["time"][~is_old] <= table.time]).all()


def test_partitions_give_what_the_whole_log_does(tmp_path):
    schema, log = schema_with(), random_log(300, DAY)
    parts = [lambda n=n: list(batches(log))[n::3] for n in range(3)]
    result = Events.of(schema, parts, tmp_path, seed=1).replayed(Table.empty(schema))
    found = np.vstack([features_of(result.added_to(b), schema.counters) for b in batches(log)])
    np.testing.assert_array_equal(found, replayed(Table.empty(schema), log, tmp_path, seed=1))


def test_training_meets_old_tables_and_none(tmp_path):
    log = random_log(8000, 40 * DAY) | {"weight": np.ones(8000)}
    ages = replayed(Table.empty(schema_with(keys=KEYS[:1])), log, tmp_path, seed=0)[:, 0]
    ages = ages[log["time"] > START + 6 * DAY]
    assert np.isnan(ages).mean() == pytest.approx(0.05, abs=0.01)
    assert np.mean(ages > 3 * HOUR) == pytest.approx(0.17, abs=0.02)
    assert 4.8 * DAY < np.nanmax(ages) <= 5 * DAY


def test_a_full_table_keeps_the_frequent_and_the_recent(tmp_path, monkeypatch):
    monkeypatch.setattr(events, "MOST_KEYS", 2)
    ads, hours = np.array([1] * 20 + [2, 2, 3, 4]), np.array([0] * 22 + [30, 200])
    log = random_log(24, DAY) | {"ad": ads, "time": START + hours * HOUR, "weight": np.ones(24)}
    table = counted(Table.empty(schema_with()), batches(log), tmp_path)
    assert sorted(table.each[0].keys.to_pylist()) == ["1", "4"]


def test_a_stray_time_does_not_date_the_table_in_the_future(tmp_path):
    log = random_log(300, DAY) | {"weight": np.ones(300)}
    log["time"][7] = 4e9
    table = counted(Table.empty(schema_with()), batches(log), tmp_path)
    assert table.time == np.sort(log["time"])[-2]


def test_a_row_with_no_time_is_counted_but_sees_nothing(tmp_path):
    schema, log = schema_with(), random_log(60, DAY) | {"weight": np.ones(60)}
    (batch,) = batches(log)
    batch = dataclasses.replace(batch, borrows_time=np.arange(60) % 2 == 0)
    result = replay(Table.empty(schema), [batch], tmp_path)
    found = features_of(result.added_to(batch), schema.counters)
    assert np.isnan(found[::2]).all()
    np.testing.assert_array_equal(found[1::2], replayed(Table.empty(schema), log, tmp_path)[1::2])
