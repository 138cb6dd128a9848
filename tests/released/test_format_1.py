"""Run directories that the first release wrote keep working. runs/README.md describes them."""

import gzip
import hashlib
import json
import re
import shutil
import time
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from ctr_estimator import CTRModel
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.migrations.prepared import load_schema
from ctr_estimator.run.state import FORMAT
from model_fn.core.scale import entropy

RUNS = Path(__file__).parent / "runs"
FINISHED = [
    "lr-calibrated",
    "poly2",
    "fm-columns",
    "ffm",
    "mlr-updated",
    "gbdt",
    "gbdt-lr",
    "gbdt-ffm",
]
NUMERIC = ["label", "hour", "position", "past_clicks", "expected"]


def read_log(path):
    """Read categories as text, so that `007` and `7.0` stay as they are written."""
    frame = pd.read_csv(path, dtype=str, keep_default_na=False)
    for name in frame.columns.intersection(NUMERIC):
        frame[name] = pd.to_numeric(frame[name])
    return frame


def export_inputs(rows):
    """An export does not split text, so it takes the tags as lists padded to one length."""
    inputs = {name: rows[name].to_list() for name in rows.columns.drop(["label", "expected"])}
    if "tags" in inputs:
        lists = [cell.split("|") for cell in inputs["tags"]]
        longest = max(map(len, lists))
        inputs["tags"] = [tags + [""] * (longest - len(tags)) for tags in lists]
    return inputs


def variables(folder):
    return dict(tf.train.list_variables(str(folder)))


def assert_same_scores(scores, expected):
    np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-6)


class OldRun:
    """A copy of a stored run, with the rows that the release scored and what else it reported."""

    def __init__(self, name, tmp_path):
        self.folder = shutil.copytree(RUNS / f"format-1-{name}", tmp_path / name)
        self.rows_file = self.folder / "rows.csv"
        self.rows = read_log(self.rows_file)
        self.released = json.loads((RUNS / f"format-1-{name}.json").read_text())
        self.new_log = RUNS / ("new_columns.csv" if name == "fm-columns" else "new_ads.csv")


@pytest.fixture
def train_again(ctr, monkeypatch):
    """Repeat the command that wrote a run, from inside its directory."""

    def train(run, *flags):
        monkeypatch.chdir(run.folder)
        as_before = ["--config=config.toml", "--data=train.csv", "--model-dir=."]
        return ctr("train", *as_before, "--json", *flags)

    return train


def test_every_stored_run_is_tested():
    stored = {path.parent.name for path in RUNS.glob("format-1-*/run.json")}
    assert stored == {f"format-1-{name}" for name in [*FINISHED, "fm-interrupted"]}


@pytest.mark.parametrize("name", FINISHED)
def test_it_predicts_evaluates_and_exports_the_same_scores(
    ctr, predict, call_export, tmp_path, name
):
    run = OldRun(name, tmp_path)
    assert_same_scores(predict(run.folder, run.rows_file), run.rows["expected"])

    metrics = ctr("eval", "--model-dir", run.folder, "--data", run.rows_file, "--json").json
    expected = run.released["metrics"]
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=1e-5)

    recorded = json.loads((run.folder / "run.json").read_text())["exported"]["export"]
    exported = ctr("export", "--model-dir", run.folder, "--json").json["export"]
    assert exported == str(run.folder / "export" / str(int(Path(recorded).name) + 1))
    assert_same_scores(call_export(run.folder, export_inputs(run.rows)), run.rows["expected"])


@pytest.mark.parametrize("name", ["fm-columns", "gbdt-lr"])
def test_it_opens_in_python(tmp_path, name):
    run = OldRun(name, tmp_path)
    scores = CTRModel.load(run.folder).predict_proba(run.rows)[:, 1]
    assert_same_scores(scores, run.rows["expected"])


# `ffm` and `gbdt-lr` go on learning below by another epoch, and `fm-columns` through the gate.
@pytest.mark.parametrize("name", ["lr-calibrated", "poly2", "mlr-updated", "gbdt-ffm"])
def test_it_updates(ctr, predict, call_export, tmp_path, name):
    run = OldRun(name, tmp_path)
    result = ctr("update", "--model-dir", run.folder, "--data", run.new_log, "--json").json
    assert_updated_as_released(predict, call_export, run, result)


def assert_updated_as_released(predict, call_export, run, result):
    expected = run.released["update"]
    assert result["new_ids"] == expected["new_ids"]
    # The release moved NE's base rate to include the new rows. It now stays, so versions compare.
    schema, labels = (
        load_schema(run.folder / RunDir.open(run.folder).current.prepared),
        read_log(run.new_log).label,
    )
    rates = (
        schema.clicks / schema.rows,
        (schema.clicks + labels.sum()) / (schema.rows + len(labels)),
    )
    as_released = result["progressive_ne"] * entropy(rates[0]) / entropy(rates[1])
    assert as_released == pytest.approx(expected["progressive_ne"], abs=0.02)
    assert variables(run.folder).items() >= expected["variables"].items()

    scores = predict(run.folder, run.rows_file)
    assert 1e-3 < np.abs(scores - run.rows["expected"]).mean() < 0.1
    assert_same_scores(call_export(run.folder, export_inputs(run.rows)), scores)


def assert_categories_keep_their_spelling(predict, run):
    # The log held only the size "1.0", so "1" is as unknown as any other value.
    cases = [
        ("code", ["7", "7.0", "007", "unseen"], 4),
        ("flag", ["True", "true", "unseen"], 3),
        ("size", ["1.0", "unseen"], 2),
        ("size", ["1", "unseen"], 1),
    ]
    rows = [run.rows.iloc[[-1] * len(own)].assign(**{column: own}) for column, own, _ in cases]
    scores = iter(predict(run.folder, pd.concat(rows)).round(6))
    for column, spellings, distinct in cases:
        assert len({next(scores) for _ in spellings}) == distinct, column


def test_it_gains_the_gate_versions_and_rollback(ctr, predict, call_export, snapshot, tmp_path):
    run, poison = OldRun("fm-columns", tmp_path), tmp_path / "poison.csv"
    folder, new = ("--model-dir", run.folder), read_log(run.new_log)
    shutil.copytree(run.folder / "export/1", run.folder / "export/2")  # as its `export` did
    (run.folder / "prepared/9").mkdir()
    (run.folder / "prepared/9/mine.txt").write_text("mine")
    before = snapshot(run.folder)
    listed = ctr("versions", *folder, "--json").json
    assert [each["made_by"] for each in listed["versions"]] == ["train", "export"]
    assert (listed["current"], listed["versions"][0]["files"]) == (2, ["train.csv"])
    assert snapshot(run.folder) == before

    new.assign(label=0).to_csv(poison, index=False)
    ctr("update", *folder, "--data", poison, status=3)
    before.pop(run.folder / "run.json")  # which now points to the rows that are set aside
    assert snapshot(run.folder).items() >= before.items()
    result = ctr("update", *folder, "--data", run.new_log, "--json").json
    assert result["version"] == 3
    assert_updated_as_released(predict, call_export, run, result)
    assert_categories_keep_their_spelling(predict, run)
    assert json.loads((run.folder / "run.json").read_text())["format"] == FORMAT
    assert_same_scores(
        predict(run.folder, run.rows_file, "--model-version=1"), run.rows["expected"]
    )
    ctr("rollback", *folder)
    assert_same_scores(predict(run.folder, run.rows_file), run.rows["expected"])
    assert (run.folder / "prepared/9/mine.txt").exists()


def test_a_new_run_starts_from_it(ctr, predict, tmp_path):
    run, still = OldRun("fm-columns", tmp_path), ("--learning-rate=1e-12", "--epochs=1")
    logs = ("--data", run.new_log, "--valid", run.folder / "train.csv")
    ctr("train", "--warm-start", run.folder, *logs, *still, "--model-dir", tmp_path / "new")
    scores = predict(tmp_path / "new", run.rows_file)
    assert np.corrcoef(scores, run.rows["expected"])[0, 1] > 0.999


def test_an_updated_run_remembers_what_it_has_learned(ctr, tmp_path):
    run = OldRun("mlr-updated", tmp_path)
    for log in ("train.csv", "update.csv"):
        refusal = ctr("update", "--model-dir", run.folder, "--data", run.folder / log, status=2)
        assert "--again" in refusal.err


def test_a_compressed_file_that_it_has_learned_is_not_new(ctr, tmp_path):
    run, log = OldRun("poly2", tmp_path), tmp_path / "train.csv.gz"
    log.write_bytes(gzip.compress((run.folder / "train.csv").read_bytes()))
    saved = json.loads((run.folder / "run.json").read_text())
    saved["files"]["data"] = [[hashlib.sha256(log.read_bytes()).hexdigest(), log.name]]
    (run.folder / "run.json").write_text(json.dumps(saved))  # as if it had trained on that file
    update = ("update", "--model-dir", run.folder, "--data", log, "--new-only", "--json")
    assert ctr(*update).json["files"] == []


@pytest.mark.parametrize("name", ["fm-columns", "ffm", "gbdt-lr"])
def test_a_finished_run_takes_another_epoch(train_again, tmp_path, name):
    run = OldRun(name, tmp_path)
    earlier = json.loads((run.folder / "run.json").read_text())["progress"]["epochs"]
    *kept, new = train_again(run, "--epochs=3").json["epochs"]
    assert [epoch["seconds"] for epoch in kept] == [epoch["seconds"] for epoch in earlier]
    assert new["train_ne"] < earlier[-1]["train_ne"]
    assert variables(run.folder).items() >= run.released["variables"].items()


def test_an_interrupted_run_resumes_to_the_model_of_an_unbroken_one(
    ctr, train_again, predict, tmp_path
):
    run = OldRun("fm-interrupted", tmp_path)
    progress = json.loads((run.folder / "run.json").read_text())["progress"]
    assert len(progress["epochs"]) == 1 and progress["partial"][0] > 0

    result, unbroken = train_again(run).json, run.released
    epochs = result["epochs"]
    assert epochs[0]["seconds"] == progress["epochs"][0]["seconds"], "it started again"
    assert result["best_epoch"] == unbroken["best_epoch"] == 3
    assert [e["train_ne"] for e in epochs] == pytest.approx(unbroken["train_ne"], abs=1e-6)
    assert [e["valid"]["ne"] for e in epochs] == pytest.approx(unbroken["valid_ne"], abs=1e-6)
    assert_same_scores(predict(run.folder, run.rows_file), run.rows["expected"])
    assert variables(run.folder).items() >= unbroken["variables"].items()


def test_stored_exports_are_served_and_rolled_back(spawn, tmp_path):
    first, second = OldRun("fm-columns", tmp_path), OldRun("gbdt-lr", tmp_path)
    server = spawn("serve", "--model-dir", first.folder, "--port=0", "--threads=1")
    urls = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
    url = next(filter(None, urls))[0]

    with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:

        def assert_serves(run, version):
            deadline = time.monotonic() + 60
            while http.get(f"/v1/models/ctr/versions/{version}").status_code != 200:
                assert time.monotonic() < deadline, f"version {version} was never served"
                time.sleep(0.05)
            body = json.dumps({"inputs": export_inputs(run.rows)})  # httpx would refuse NaN
            outputs = http.post("/v1/models/ctr:predict", content=body).json()["outputs"]
            assert_same_scores(outputs["probability"], run.rows["expected"])

        assert_serves(first, 1)
        newest = (second.folder / "export/1").rename(first.folder / "export/2")
        assert_serves(second, 2)
        shutil.rmtree(newest)
        assert_serves(first, 1)
        metrics = http.get("/metrics").text

    # The names of the metrics are pinned here, since another server would take seconds to start.
    assert {line.rpartition(" ")[0] for line in metrics.splitlines()} >= {
        'ctr_requests_total{code="200"}',
        'ctr_request_seconds_bucket{le="+Inf"}',
        'ctr_batch_rows_bucket{le="+Inf"}',
        "ctr_queued_requests",
        "ctr_model_version",
        'ctr_model_loads_total{result="ok"}',
    }
    server.terminate()
    assert server.wait(60) == 0
