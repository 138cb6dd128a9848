import json

import pandas as pd
import pytest
from sklearn.metrics import log_loss

from ctr_estimator.data import synthetic
from ctr_estimator.experiments.study import SCHEMES
from ctr_estimator.run.directory import RunDir
from ctr_estimator.train.defaults import RATES
from model_fn.core.scale import entropy


@pytest.fixture
def log_flags(log_flags):
    """A study trains many runs, and each column adds to the graphs of each."""
    return [*log_flags, "--columns=ad,device,hour"]


@pytest.fixture
def study(ctr, tmp_path):
    def run(name, *arguments):
        folder = tmp_path / name
        result = ctr("study", name, *arguments, "--model-dir", folder, "--json").json
        saved = json.loads((folder / "study.json").read_text())
        assert saved | {"warnings": result["warnings"]} == result
        assert (folder / "study.png").read_bytes().startswith(b"\x89PNG")
        return result, {entry["trial"]: entry for entry in result["results"]}

    return run


def test_an_older_model_does_worse_on_a_log_that_drifts(study, predict, tmp_path):
    days = [
        synthetic.generate(3000, day, click_rate=0.3, drift=0.7 * day)
        .table.to_pandas()
        .assign(day=day)
        for day in range(3)
    ]
    log, last = tmp_path / "log.csv", tmp_path / "last.csv"
    pd.concat(days).sample(frac=1, random_state=0).to_csv(log, index=False)
    days[-1].to_csv(last, index=False)
    _, trials = study("freshness", "--data", log, "--time=day", "--no-trials", "--epochs=2")
    assert list(trials) == ["age-1", "age-2"]
    assert trials["age-2"]["interval"][0] > 0
    assert trials["age-1"]["training_rows"] == pytest.approx(2700, rel=0.03)
    loss = log_loss(days[-1]["label"], predict(tmp_path / "freshness/age-1", last))
    assert trials["age-1"]["ne"] == pytest.approx(loss / entropy(days[1]["label"].mean()), rel=0.01)


def test_sampling_thins_training_alone_and_survives_an_empty_sample(study, log_flags, tmp_path):
    grids = ["--uniform=0.00001,0.25", "--negative=0.25"]
    result, trials = study("sampling", *log_flags, *grids, "--no-trials", "--epochs=2")
    assert list(result["failed"]) == ["uniform-1e-05"]
    assert trials["uniform-0.25"]["training_rows"] == pytest.approx(1500, rel=0.1)
    assert trials["negative-0.25"]["training_rows"] == pytest.approx(2400, rel=0.1)
    assert trials["negative-0.25"]["calibration"] == pytest.approx(1, abs=0.15)
    assert trials["uniform-0.25"]["change"] > 0 == trials["all"]["change"]
    whole, thinned = (
        RunDir.open(tmp_path / "sampling" / name).published().valid
        for name in ("all", "uniform-0.25")
    )
    on_one_scale = whole["ne"] * thinned["log_loss"] / whole["log_loss"]
    assert trials["uniform-0.25"]["valid_ne"] == pytest.approx(on_one_scale, rel=1e-5)


def test_features_keeps_the_top_columns(study, log_flags, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text('trials = false\nepochs = 2\n[features.both]\ncross = ["device", "hour"]\n')
    result, trials = study("features", *log_flags, "--counts=1,50", "--config", config)
    assert list(trials) == ["top-1", "all"]
    kept = RunDir.open(tmp_path / "features/top-1").state.config.columns
    assert kept == (result["importance"][0]["field"],)


def test_each_scheme_climbs_until_its_rate_is_far_too_high(study, log_flags, tmp_path, monkeypatch):
    assert len(set(SCHEMES) & RATES.keys()) == 5
    monkeypatch.setattr("ctr_estimator.experiments.study.SCHEMES", ("per-weight", "constant"))
    result, trials = study("learning-rate", *log_flags, "--scales=1,10000,100000")
    assert {trial["series"] for trial in trials.values()} == {"per-weight", "constant"}
    assert result["reference"] == min(trials, key=lambda name: trials[name]["valid_ne"])
    assert "constant-10000" in trials
    assert "constant-100000" not in trials
    assert any("per-weight does best at 1, the end of" in each for each in result["warnings"])
    state = RunDir.open(tmp_path / "learning-rate/constant-10000").state
    assert (state.settings.optimizer, state.settings.linear_rate) == ("constant", pytest.approx(5))
    assert len(state.progress.epochs) == 1


def test_trees_grow_as_asked(study, log_flags, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text("trials = false\nepochs = 1\n[lightgbm]\nn_estimators = 6\n")
    _, trials = study("trees", *log_flags, "--counts=3", "--leaves=2", "--config", config)
    assert list(trials) == ["gbdt", "lr", "gbdt_lr", "boosting-3", "forest-3", "leaves-2"]

    def model(trial):
        return (tmp_path / "trees" / trial / "prepared/1/lightgbm.txt").read_text()

    assert model("boosting-3").count("Tree=") == model("forest-3").count("Tree=") == 3
    assert "average_output" in model("forest-3")
    assert "[num_leaves: 2]" in model("leaves-2")
