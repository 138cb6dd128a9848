"""Side tables: against a file that was joined by hand, and in both exports."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.special import expit

RANDOM = np.random.default_rng(0)
ITEMS = pd.DataFrame(
    {
        "item": range(30),
        "brand": RANDOM.choice(["ä", "b", None], 30),
        "price": RANDOM.uniform(1, 90, 30).round(2),
        "tags": [list(RANDOM.choice(["x", "y", "z"], n % 3, replace=False)) for n in range(30)],
        "look": list(RANDOM.normal(size=(30, 2))),
    }
)


def log_of(count, chance):
    """Items 30 and 31 are in no table."""
    times = pd.Timestamp("2024-05-01") + pd.to_timedelta(
        np.sort(RANDOM.integers(96, size=count)), "h"
    )
    rows = pd.DataFrame({"time": times.astype(str), "item": RANDOM.integers(32, size=count)})
    return rows.assign(label=RANDOM.random(count) < chance(rows))


def onnx_scores(folder, rows):
    session = onnxruntime.InferenceSession(folder / "export/1/assets.extra/model.onnx")
    feed = {
        each.name: rows[each.name].astype(str).to_numpy(object) for each in session.get_inputs()
    }
    return session.run(["probability"], feed)[0]


def test_a_joined_run_equals_one_that_was_joined_by_hand(fit, predict, call_export, tmp_path):
    rows = log_of(
        3000,
        lambda rows: expit(ITEMS["price"].reindex(rows["item"]).fillna(45).to_numpy() / 30 - 2),
    )
    rows = rows.drop(columns="time")
    ITEMS.to_parquet(table := tmp_path / "items.parquet")
    rows.merge(ITEMS, how="left").to_parquet(by_hand := tmp_path / "by_hand.parquet")
    theirs, _ = fit(by_hand, "--categorical=item", model="fm")
    ours, result = fit(rows, f"--join=item={table}", "--onnx", model="fm")
    table.unlink()

    expected = predict(theirs, by_hand)
    assert predict(ours, rows[["item"]]) == pytest.approx(expected, abs=1e-6)
    assert call_export(ours, rows) == pytest.approx(expected, abs=1e-6)
    assert onnx_scores(ours, rows) == pytest.approx(expected, abs=1e-5)
    lacking = f'column "item", {(rows["item"] >= 30).sum()} rows: not in its side table'
    assert any(warning.startswith(lacking) for warning in result.json["warnings"])


def test_a_row_gets_the_entry_that_held_at_its_time(fit, predict, call_export, tmp_path):
    days = pd.date_range("2024-05-02", periods=3)
    entries = pd.DataFrame(
        [(item, day) for item in range(30) for day in days], columns=["Item", "since"]
    )
    entries["until"] = entries["since"] + pd.Timedelta("1D")
    entries["on_sale"] = RANDOM.choice(["yes", "no"], len(entries))
    entries.sample(frac=1, random_state=0).to_csv(
        table := tmp_path / "entries.csv", index=False, sep=";"
    )

    def on_sale(rows):
        timed = rows.assign(
            since=pd.to_datetime(rows["time"]).astype(entries["since"].dtype), Item=rows["item"]
        )
        return pd.merge_asof(timed, entries.sort_values("since"), on="since", by="Item")[
            "on_sale"
        ].fillna("")

    rows = log_of(3000, lambda rows: on_sale(rows).map({"yes": 0.9, "no": 0.1, "": 0.5}))
    folder, _ = fit(rows, f"--join=item={table}", "--ignore=item", "--no-counters", "--onnx")
    scores = predict(folder, rows)
    assert (np.digitize(scores, [0.3, 0.7]) == on_sale(rows).map({"no": 0, "": 1, "yes": 2})).all()
    assert call_export(folder, rows) == pytest.approx(scores, abs=1e-6)
    assert onnx_scores(folder, rows) == pytest.approx(scores, abs=1e-5)


def test_a_repeated_key_is_named(fit, tmp_path):
    (table := tmp_path / "items.csv").write_text("item,brand\n1,a\n7,b\n7.0,c\n")
    _, result = fit(log_of(100, lambda rows: 0.5), f"--join=item={table}", status=2)
    assert 'the key "7" is repeated' in result.err
