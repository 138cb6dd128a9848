"""`--model auto` as a model like any other, and `--time-limit`."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ctr_estimator.run.directory import RunDir
from ctr_estimator.scoring.scorer import Scorer

QUICK = ["--model=auto", "--no-trials", "--hidden=8", "--json"]


def test_it_blends_its_members_and_resumes_updates_and_rolls_back(
    ctr, log_flags, write_day, predict, small_log, tmp_path
):
    run = tmp_path / "run"
    train = ["train", *QUICK, *log_flags, "--model-dir", run]
    first = ctr(*train, "--epochs=1").json
    assert [member["model"] for member in first["members"]] == ["gbdt", "ffm", "deepfm"]
    assert ctr(*train, "--epochs=1").json["version"] == 1
    result = ctr(*train, "--epochs=2").json
    assert result["version"] == 2
    assert result["members"][1]["epochs"][0] == first["members"][1]["epochs"][0]
    assert result["valid"]["ne"] < min(member["valid_ne"] for member in result["members"]) + 0.002
    assert any((run / "members/ffm/eval_valid").glob("events.*"))

    scorer = Scorer.open(run)
    rows, output = next(scorer.version.data.valid.batches()), scorer.model.settings.output
    alone = {
        name: Scorer(own).score(rows)["learned"] for name, own in scorer.version.members.items()
    }
    expected = expit(sum(output.weights[name] * own for name, own in alone.items()) + output.shift)
    assert len(alone) > 1
    assert scorer.score(rows)["probability"] == pytest.approx(expected, abs=1e-5)

    row = ctr("explain", "--model-dir", run, "--row=7", "--json").json
    assert sum(x["logit"] for x in row["contributions"]) == pytest.approx(row["logit"], abs=1e-4)
    ctr("report", "--model-dir", run, "--sample=200")
    assert "weights in the blend" in (run / "report.html").read_text()

    before = predict(run, small_log / "test.csv")
    live = shutil.copytree(run, tmp_path / "live")
    assert ctr("update", "--model-dir", run, "--data", write_day(0), "--json").json["published"]
    after = predict(run, small_log / "test.csv")
    assert 0 < np.abs(after - before).mean() < 0.05
    ctr("promote", "--model-dir", live, "--from", run)
    assert (predict(live, small_log / "test.csv") == after).all()
    ctr("rollback", "--model-dir", run)
    assert (predict(run, small_log / "test.csv") == before).all()


def test_a_limit_that_has_passed_gives_a_model_and_training_goes_on_later(ctr, log_flags, tmp_path):
    train = ["train", "--model=fm", "--kernel=stock", *log_flags, "--model-dir", tmp_path, "--json"]
    hurried = ctr(*train, "--time-limit=0.01s").json
    assert 0 < hurried["best_epoch"] < 1
    assert not RunDir.open(tmp_path).state.trials
    assert any("longer than --time-limit" in warning for warning in hurried["warnings"])
    resumed = ctr(*train, "--epochs=1").json
    assert sum(epoch["rows"] for epoch in resumed["epochs"]) == 6000
    assert resumed["valid"]["ne"] < hurried["valid"]["ne"]


def test_no_combination_helps_on_labels_that_are_noise(ctr, tmp_path):
    random = np.random.default_rng(0)
    for part, count in {"data": 6000, "test": 20_000}.items():
        rows = pd.DataFrame(random.integers(60, size=(count, 4)), columns=list("abcd")).map(
            "c{}".format
        )
        rows.assign(label=random.random(count) < 0.3).to_csv(tmp_path / f"{part}.csv", index=False)
    logs = [f"--{part}={tmp_path / part}.csv" for part in ("data", "test")]
    result = ctr("train", "--model=gbdt", *logs, "--model-dir", tmp_path / "run", "--json").json
    assert result["test"]["log_loss"] < 1.005 * -(0.3 * np.log(0.3) + 0.7 * np.log(0.7))
