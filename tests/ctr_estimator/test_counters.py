"""Counters from the log to the export, on ads whose appeal changes from hour to hour."""

import contextlib
import io
import json
import pickle
import shutil
import signal
import threading
import time

import distributed
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import tensorflow as tf
from scipy.special import expit
from sklearn.metrics import log_loss

from ctr_estimator import CTRModel, cli
from ctr_estimator.data import held_out, logs, synthetic
from ctr_estimator.export.columns import ONNX_FILE
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.serving.model import Model
from ctr_estimator.system.console import Console
from ctr_estimator.update.update import update_run
from feature_builder.batch import EncodedBatch
from input_fn.enrich.replay import counted as counted_in_one_pass
from input_fn.enrich.table import SERVED, Table
from input_fn.manifest import Prepared

START, HOUR = pd.Timestamp("2024-03-04"), pd.Timedelta(hours=1)
ROWS_AN_HOUR, HOURS, TEST_HOURS = 90, 240, 24


def ad_log(changing=True, hours=HOURS + TEST_HOURS):
    """Twelve ads run at a time, and one is replaced every few hours."""
    random, rows = np.random.default_rng(0), hours * ROWS_AN_HOUR
    seconds = np.sort(random.integers(hours * 3600, size=rows))
    hour = seconds // 3600
    ad = random.integers(12, size=rows) + (hour // 4 if changing else 0)
    phase, size = random.uniform(0, 7, 200)[ad], random.normal(size=200)[ad]
    position = random.integers(1, 4, size=rows)
    logit = -0.5 - 0.3 * position + 0.7 * size + changing * np.sin(phase + hour / 5)
    return pd.DataFrame(
        {
            "time": START + pd.to_timedelta(seconds, "s"),
            "ad_id": ad,
            "site": random.choice(["é", "b", "c"], rows),
            "position": position,
            "label": (random.random(rows) < expit(logit)).astype(int),
        }
    )


@pytest.fixture(scope="module")
def log():
    return ad_log()


@pytest.fixture(scope="module")
def later(log):
    return log[log["time"] >= START + HOURS * HOUR].reset_index(drop=True)


@pytest.fixture(scope="module")
def run(log, later, tmp_path_factory):
    """A model with both trees and weights, trained on a shuffled log."""
    folder = tmp_path_factory.mktemp("counters")
    log[: -len(later)].sample(frac=1, random_state=0).to_csv(folder / "train.csv", index=False)
    later.to_csv(folder / "test.csv", index=False)
    flags = [f"--data={folder / 'train.csv'}", f"--test={folder / 'test.csv'}", "--refresh=1h"]
    flags += ["--model=gbdt_lr", "--no-trials", "--epochs=3", "--onnx", "--threads=1"]
    flags += ["--counter=ad_id", "--counter=SITE+position", "--negative-rate=0.7"]
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.run(["train", f"--model-dir={folder / 'run'}", *flags]) == 0
    return folder / "run"


def request_of(rows):
    texts = {name: rows[name].astype(str).fillna("") for name in ("time", "ad_id", "site")}
    arrays = {name: cells.to_numpy(object) for name, cells in texts.items()}
    return arrays | {"position": rows["position"].to_numpy(float)}


def by_onnx(export, rows):
    session = onnxruntime.InferenceSession(export / ONNX_FILE)
    return session.run(["probability"], request_of(rows))[0]


def by_saved_model(export, rows):
    loaded = tf.saved_model.load(str(export))
    inputs = {name: tf.constant(cells) for name, cells in request_of(rows).items()}
    return loaded.signatures["serving_default"](**inputs)["probability"].numpy()


@pytest.fixture
def live(run, later, ctr, tmp_path):
    """A copy of the run, and a folder of the log in which hours arrive."""

    class Live:
        folder, logs = shutil.copytree(run, tmp_path / "live"), tmp_path / "logs"
        hours = (later["time"] - later["time"][0].floor("h")) // HOUR
        flags = ("--model-dir", folder, "--data", logs, "--json")
        logs.mkdir()

        def arrive(self, first, end, change=lambda rows: rows):
            rows = change(later[self.hours.between(first, end - 1)])
            rows.to_csv(self.logs / ".part", index=False)
            (self.logs / ".part").rename(self.logs / f"{first}.csv")

        def refresh(self, status=0):
            return ctr("refresh", *self.flags, status=status).json

    return Live()


def test_a_replay_and_a_refreshed_export_agree(run, live, later, predict):
    replayed, hours, first = predict(run, later, "--replay"), live.hours, live.folder / "export/1"
    before = (first / ONNX_FILE).read_bytes()
    for end in (2, 5, 7, 9):  # one file that grows
        live.arrive(0, end)
        result = live.refresh()
    refreshed = live.folder / "export/5"
    assert (result["export"], result["data"]["rows"]) == (str(refreshed), hours.between(7, 8).sum())
    assert not live.refresh()["published"]
    assert sorted(path.name for path in live.folder.glob("export/*")) == ["1", "4", "5"]
    assert len(list(live.folder.glob("prepared/*"))) == 3

    np.testing.assert_allclose(
        predict(live.folder, later[hours == 9]), replayed[hours == 9], atol=1e-6
    )
    assert not set(later["ad_id"][hours == 9]) <= set(later["ad_id"][hours == 0])
    for score in (by_onnx, by_saved_model):
        np.testing.assert_allclose(
            score(refreshed, later[hours == 9]), replayed[hours == 9], atol=1e-6
        )
    np.testing.assert_allclose(by_onnx(first, later[hours == 0]), replayed[hours == 0], atol=1e-6)
    assert (first / ONNX_FILE).read_bytes() == before
    weights = "variables/variables.data-00000-of-00001"
    assert (refreshed / weights).samefile(first / weights)
    (age,) = (m for m in Model(refreshed, 2, 1).fractions.collect() if "counters_age" in m.name)
    latest = later["time"][hours < 9].max().timestamp()
    assert age.samples[0].value == pytest.approx(time.time() - latest, abs=600)


def test_update_and_refresh_side_by_side_count_each_row_once(run, live, later, predict, ctr, spawn):
    replayed, hours = predict(run, later, "--replay"), live.hours
    live.arrive(0, 6)
    watcher = spawn("refresh", *live.flags, "--watch")
    assert json.loads(watcher.stdout.readline())["version"] == 2
    with RunDir.writing(live.folder, is_refresh=True):  # an update waits for it
        watcher.send_signal(signal.SIGSTOP)  # so that the update meets rows that are not counted
        live.arrive(6, 14)
        arguments = live.folder, [str(live.logs)], (), {}, Console()
        update = threading.Thread(target=update_run, args=arguments)
        update.start()
        time.sleep(0.2)
    update.join()
    watcher.send_signal(signal.SIGCONT)
    live.arrive(14, 20)
    counted = json.loads(watcher.stdout.readline())
    watcher.terminate()
    assert (counted["version"], counted["data"]["rows"]) == (4, hours.between(14, 19).sum())
    assert RunDir.open(live.folder).state.version(3).update.rows == (hours < 14).sum()

    # The table is the one that a single pass over all those rows gives.
    first, last = Version.of(RunDir.open(run), 1), Version.current(RunDir.open(live.folder))
    log = logs.open_log(first.run.state.config, [str(live.logs)], clock=first.clock)
    expected = counted_in_one_pass(first.counts, log.labelled(), live.logs.parent)
    for name, keyed in expected.keyed.items():
        found = last.counts.keyed[name]
        order, own = (np.argsort(each.keys.to_pylist()) for each in (keyed, found))
        np.testing.assert_allclose(found.rows[own], keyed.rows[order], rtol=1e-5)
    rows = later[hours == 20]
    assert np.abs(predict(live.folder, rows) - replayed[hours == 20]).mean() < 0.05

    ctr("rollback", "--model-dir", live.folder)
    assert live.refresh()["data"]["rows"] == hours.between(14, 19).sum()  # the others are set aside


def test_a_refresh_sets_bad_rows_aside(live, ctr):
    live.arrive(0, 6, lambda rows: rows.assign(label=0))
    assert "no new row is a click" in live.refresh(status=3)["likely_cause"]
    live.arrive(6, 12, lambda rows: rows.assign(ad_id=None))
    assert '"ad_id" is empty' in live.refresh(status=3)["likely_cause"]
    live.arrive(12, 18)
    assert live.refresh()["data"]["rows"] == live.hours.between(12, 17).sum()
    assert len(ctr("versions", "--model-dir", live.folder, "--json").json["set_aside"]) == 2
    live.arrive(0, 6)
    assert live.refresh()["data"]["rows"] == (live.hours < 6).sum()


def test_rows_from_the_far_future_do_not_date_the_table(live, run):
    live.arrive(0, 6, lambda rows: rows.assign(time=rows["time"] + pd.DateOffset(years=200)))
    assert "far in the future" in live.refresh(status=3)["likely_cause"]
    update_run(live.folder, [str(live.logs)], [], {}, Console(), force=True)
    schema = Version.current(RunDir.open(run)).model.schema
    before, after = (
        Table.load(folder / RunDir.open(folder).published().table_folder / SERVED, schema)
        for folder in (run, live.folder)
    )
    assert RunDir.open(live.folder).published().number == 2
    assert after.time == before.time


def test_a_row_sees_the_table_only_for_some_days_after_it(run, log, later, predict):
    """Earlier rows are in the table. They, and rows with no time, get the score of no table."""
    weeks = pd.Timedelta(weeks=4)
    rows = [later[:50].assign(time=later["time"][:50] + n * weeks) for n in (0, -1, 1)]
    rows = pd.concat([*rows, later[:50].assign(time=None)], ignore_index=True)
    rows["time"] = pd.to_datetime(rows["time"])
    scores = predict(run, rows)
    np.testing.assert_allclose(by_onnx(run / "export/1", rows), scores, atol=1e-6)
    fresh, earlier, too_late, _ = scores.reshape(4, -1)
    np.testing.assert_array_equal(earlier, too_late)
    assert np.abs(fresh - earlier).mean() > 0.02
    last_day = log[-2 * len(later) : -len(later)]  # which validated, and so sets the level
    timeless = by_onnx(run / "export/1", last_day.assign(time=None))
    assert timeless.mean() == pytest.approx(last_day["label"].mean(), rel=0.05)


@pytest.mark.parametrize("model", ["lr", "gbdt"])
def test_a_row_with_no_table_has_the_level_of_those_with_one(model, fit, predict):
    """The click rate rises, which only the table tells, since the ads stay the same."""
    log = ad_log(changing=False)
    kept = np.random.default_rng(0).random(len(log)) < np.linspace(0.1, 1.1, len(log))
    rows = log.assign(label=log["label"] * kept)[::2]
    folder, _ = fit(rows[:-500], "--counter=site", "--refresh=1h", model=model)
    later = rows[-500:]
    with_table, without = predict(folder, later), predict(folder, later.assign(time=None))
    assert without.mean() == pytest.approx(with_table.mean(), rel=0.1)


def test_the_built_in_log_has_counters_if_they_are_to_be_refreshed(ctr, tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "SIZES", {"train": 4000, "valid": 1000, "test": 1000})
    printed = ctr("prepare", "--model-dir", tmp_path, "--refresh=1h", "--counter=ad").out
    assert "Counters assume a refresh every 1h" in printed


def test_flipped_labels_change_no_score_before_the_next_refresh(run, later, predict):
    moment = START + (HOURS + 5.5) * HOUR
    flipped = later.assign(label=later["label"] ^ (later["time"] >= moment))
    before, after = (predict(run, rows, "--replay") for rows in (later, flipped))
    is_early = later["time"] < moment.ceil("h")
    np.testing.assert_array_equal(before[is_early], after[is_early])
    assert np.abs(before - after)[~is_early].mean() > 0.05


def test_fresh_counters_beat_frozen_ones(run, later, ctr, predict, snapshot):
    files, flags = snapshot(run), ["--model-dir", run, "--data", run.parent / "test.csv", "--json"]
    fresh, frozen = ctr("eval", *flags, "--replay").json, ctr("eval", *flags).json
    assert snapshot(run) == files
    assert fresh["ne"] < 0.97 * frozen["ne"]
    assert fresh["ne"] == pytest.approx(RunDir.open(run).published().test["ne"])
    scores = predict(run, later, "--replay")
    assert fresh["log_loss"] == pytest.approx(log_loss(later["label"], scores), rel=1e-4)


def test_the_held_out_rows_are_replayed_as_training_saw_them(run):
    scorer = Scorer.open(run)
    rows = held_out.of_run(scorer.version.run, Console(), use_test=False)
    assert rows.parts
    assert scorer.meter.over(scorer.scored(scorer.batches(rows)))["ne"] == pytest.approx(
        scorer.version.record.valid["ne"]
    )


def test_explain_names_the_counters(run, ctr):
    found = ctr("explain", "--model-dir", run, "--json").json
    assert found["importance"][0]["field"] == "counter ad_id"
    flags = ["--data", run.parent / "test.csv", "--row=1", "--json"]
    row = ctr("explain", "--model-dir", run, *flags).json
    assert 0 < float(row["values"]["table age"]) < 600
    assert sum(part["logit"] for part in row["contributions"]) == pytest.approx(
        row["logit"], abs=1e-4
    )


def test_compare_replays_the_test_rows_and_report_names_the_counters(run, ctr, tmp_path):
    logs = f"--data={run.parent / 'train.csv'}", f"--test={run.parent / 'test.csv'}"
    quick = "--models=lr", "--no-trials", "--epochs=1", "--refresh=1h", "--counter=ad_id"
    (model,) = ctr("compare", *logs, *quick, "--model-dir", tmp_path, "--json").json["models"]
    flags = "--model-dir", tmp_path / "lr", "--data", run.parent / "test.csv", "--json"
    assert model["test"]["ne"] == pytest.approx(
        ctr("eval", *flags, "--replay").json["ne"], rel=1e-5
    )
    ctr("report", "--model-dir", tmp_path / "lr")
    assert "counter ad_id" in (tmp_path / "lr/report.html").read_text()


def test_a_pickled_model_has_its_table(run, later):
    model = pickle.loads(pickle.dumps(CTRModel.load(run)))
    scores = model.predict_proba(later.drop(columns="label"))[:, 1]
    np.testing.assert_allclose(scores, by_onnx(run / "export/1", later), atol=1e-6)
    replayed = model.evaluate(later, replay=True)["ne"]
    assert replayed == pytest.approx(RunDir.open(run).published().test["ne"])


def prepared_counters(ctr, rows, folder, *flags, status=0):
    """Return the names of the counters that `prepare` gives a log, and what it prints."""
    rows.to_csv(folder / "log.csv", index=False)
    flags = ("--data", folder / "log.csv", "--model-dir", folder / "run", "--threads=1", *flags)
    result = ctr("prepare", *flags, "--overwrite", status=status)
    files = [] if status else list(folder.glob("run/**/schema.json"))
    counters = json.loads(files[0].read_text()).get("counters", {}) if files else {}
    return ["+".join(each["key"]) for each in counters.get("each", [])], result.out + result.err


def test_counters_are_chosen_where_they_help_and_only_there(ctr, log, tmp_path):
    names, printed = prepared_counters(ctr, log, tmp_path, "--refresh=1h")
    assert names[0] == "ad_id"
    assert "a refresh every 1h" in printed
    names, printed = prepared_counters(ctr, ad_log(changing=False), tmp_path, "--refresh=1h")
    assert names == []
    assert "none helps" in printed
    assert prepared_counters(ctr, log, tmp_path, "--refresh=1h", "--no-counters")[0] == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--counter=ad"], 'the model has no column "ad"'),
        (["--counter=time"], '"time" cannot be a key'),
        (["--counter=ad_id", "--no-time"], "has no clock"),
        (["--counter=ad_id", "--ignore=time"], "would not carry its time"),
        (["--counter=ad_id", "--refresh=30d"], "too short"),
        (["--counter=ad_id", "--no-counters"], "Pass one"),
        (["--refresh=1m"], "5m"),
    ],
)
def test_a_wrong_option_is_named(ctr, log, tmp_path, flags, message):
    assert message in prepared_counters(ctr, log[:3000], tmp_path, *flags, status=2)[1]


@pytest.mark.parametrize("layout", ["day={n}", "year=2024/month=3/day={n}"])
def test_folders_of_days_give_a_request_its_time(log, fit, predict, call_export, tmp_path, layout):
    days = log["time"].dt.day
    for n, rows in log[days < 14].drop(columns="time").groupby(days):
        (folder := tmp_path / "log" / layout.format(n=n)).mkdir(parents=True)
        rows[::3].to_csv(folder / "part.csv", index=False)
    run, _ = fit(tmp_path / "log", "--counter=ad_id", "--threads=1")
    rows = log[days == 14][:40].drop(columns="time").assign(year=2024, month=3, day=[13, 14] * 20)
    scores = predict(run, rows)
    np.testing.assert_allclose(call_export(run, rows), scores, atol=1e-6)
    is_seen = scores != predict(run, rows.assign(day=None))
    np.testing.assert_array_equal(is_seen, rows["day"] == 14)


def test_a_warm_start_goes_on_from_the_table(run, later, ctr, tmp_path):
    later.to_csv(tmp_path / "later.csv", index=False)
    flags = f"--data={tmp_path / 'later.csv'}", f"--model-dir={tmp_path / 'new'}"
    ctr("prepare", f"--warm-start={run}", *flags)
    source, (file,) = Version.current(RunDir.open(run)), tmp_path.glob(f"new/**/{SERVED}")
    table = Table.load(file, source.model.schema)
    assert table.time == later["time"].max().timestamp()
    assert {*table.each[0].keys.to_pylist()} == {str(ad) for ad in ad_log()["ad_id"]}


def test_dask_counts_as_one_machine_does(ctr, log, tmp_path):
    for n in range(3):
        log[:9000][n::3].to_csv(tmp_path / f"log{n}.csv", index=False)
    log[9000:10_000].to_csv(tmp_path / "valid.csv", index=False)

    def prepare(name, *flags):
        logs = f"--data={tmp_path}/log*.csv", f"--valid={tmp_path / 'valid.csv'}"
        flags += "--counter=ad_id,ad_id+site", "--refresh=1h", "--threads=1"
        assert "not used" not in ctr("prepare", *logs, f"--model-dir={tmp_path / name}", *flags).err
        prepared = Prepared.load(next(tmp_path.glob(f"{name}/**/{SERVED}")).parent)
        return prepared.schema, EncodedBatch.joined(prepared.valid.batches())["ids"]

    settings = {"processes": False, "protocol": "tcp", "dashboard_address": None}
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", **settings
    ) as cluster:
        divided, ids = prepare("dask", f"--dask={cluster.scheduler_address}")
    alone, expected = prepare("alone")
    assert divided.counters == alone.counters and divided.fields == alone.fields
    np.testing.assert_array_equal(divided.counts, alone.counts)
    np.testing.assert_array_equal(ids, expected)
