"""The search takes a sample of a log that is too large, and prunes poor settings."""

import math
import operator
import re

import pytest

from ctr_estimator.config import make_config
from ctr_estimator.estimator import Model
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.state import Epoch, Progress
from ctr_estimator.system.console import Console
from ctr_estimator.train import search
from ctr_estimator.train.defaults import default_settings
from ctr_estimator.train.trials import Pruner, starts_slower
from feature_builder.search import Search
from input_fn import records
from input_fn.manifest import Prepared
from model_fn.settings import Settings


@pytest.fixture
def prepared(trained):
    return Prepared.load(next(trained("lr").glob("prepared/*")))


def test_a_sample_chooses_the_settings_for_the_whole_log(ctr, small_log, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "SHARD_BYTES", 12_000)
    monkeypatch.setattr(search, "_WORK", 2e7)
    logs = ["--data", small_log / "train.csv", "--valid", small_log / "valid.csv"]
    out = ctr(
        "train", "--model=lr", "--epochs=1", "--linear-l2=1", "--model-dir", tmp_path, *logs
    ).out
    sampled = re.search(r"short trials on a sample of ([\d,]+) rows", out)[1]
    assert 500 < int(sampled.replace(",", "")) < 3000

    state = RunDir.open(tmp_path).state
    best = min(state.trials, key=lambda trial: trial.valid_ne)
    assert best.changes
    assert best.changes.items() <= state.settings.model_dump().items()
    assert state.progress.epochs[0].rows == 6000
    assert state.progress.epochs[0].valid["rows"] == 1500


@pytest.mark.parametrize(("options", "averaged"), [({}, True), ({"l1": 0.1}, False)])
def test_a_large_log_is_averaged(prepared, options, averaged):
    layout = prepared.schema.layout()
    given = make_config(options).given_settings()
    assert default_settings("ffm", given, layout, rows=10_000_000).averaged is averaged


def curve(*nes):
    epochs = enumerate(nes, start=1)
    return Progress(
        epochs=[Epoch(epoch=n, rows=1, seconds=1, train_ne=1, valid={"ne": ne}) for n, ne in epochs]
    )


def first_epoch_at_which(is_lost, nes):
    return next((n for n in range(1, len(nes) + 1) if is_lost(curve(*nes[:n]))), None)


def test_a_trial_is_pruned_once_its_pace_cannot_reach_the_target():
    def is_lost(so_far):
        return Pruner("ne", epochs=40).cannot_reach(so_far, 0.80)

    # Both start far behind. The slow one ends at 0.79, and the other levels off at 0.85.
    slow = [0.95 - 0.16 * math.log(n, 40) for n in range(1, 41)]
    assert first_epoch_at_which(is_lost, slow) is None
    assert first_epoch_at_which(is_lost, [0.85 + 0.1 / 3**n for n in range(40)]) == 5


def test_a_trial_is_pruned_if_it_trails_without_catching_up():
    leader = [0.9 - 0.01 * n for n in range(10)]

    def is_lost(so_far):
        return Pruner("ne", epochs=40).stays_behind(so_far, curve(*leader))

    assert first_epoch_at_which(is_lost, [ne + 0.005 for ne in leader]) == 3
    assert first_epoch_at_which(is_lost, [ne + 0.0001 for ne in leader]) is None
    assert first_epoch_at_which(is_lost, [0.93 - 0.016 * n for n in range(10)]) is None


@pytest.mark.parametrize(
    ("changes", "is_slower"),
    [
        ({"learning_rate": 0.1}, True),
        ({"l2": 6.25}, True),
        ({"linear_l2": 2}, True),
        ({"learning_rate": 0.4}, False),
        ({"l2": 1}, False),
        ({"factor_dim": 8}, False),
    ],
)
def test_a_lower_rate_or_a_heavier_penalty_may_trail_at_first(changes, is_slower):
    leader = {"learning_rate": 0.2, "l2": 2.5, "linear_l2": 0.5}
    assert starts_slower(Settings(**leader | changes), Settings(**leader)) is is_slower


def searched(model, prepared):
    given = make_config({}).given_settings()
    settings = default_settings(model, given, prepared.schema.layout(), prepared.train.rows)
    return search.search_settings(
        Model(model, prepared.schema, settings),
        prepared,
        Console(),
        fixed=set(given),
        metric="ne",
        epochs=40,
        has_kernel=model == "fm",
    )


@pytest.mark.parametrize(("model", "prunes"), [("fm", True), ("fwfm", False)])
def test_only_a_model_without_a_network_prunes_trials(prepared, monkeypatch, model, prunes):
    verdicts = []

    def learning_curve(self, candidate, prune, recorder):
        verdicts.append(prune(curve(0.9, 0.9, 0.9)))
        return curve(0.8)

    monkeypatch.setattr(search.Trials, "learning_curve", learning_curve)
    searched(model, prepared)
    assert set(verdicts[1:]) == {prunes}


@pytest.mark.parametrize(("gain", "l2"), [(0.002, 20), (0.01, 125)])
def test_a_network_goes_on_to_slower_trials_only_for_a_large_gain(prepared, monkeypatch, gain, l2):
    def learning_curve(self, candidate, prune, recorder):
        steps = round(math.log(candidate.settings.l2 / 8, 2.5))  # each doubles the epochs
        return curve(*[0.8 * (1 - gain) ** steps] * 2 ** max(steps, 0))

    monkeypatch.setattr(search.Trials, "learning_curve", learning_curve)
    assert searched("deepfm", prepared).model.settings.l2 == pytest.approx(l2)


def test_a_climb_keeps_its_last_step_and_goes_no_further():
    climb = Search(
        lambda changes: changes.get("x", 0), operator.gt, is_last=lambda new, _: new == 2
    )
    climb.attempt({})
    climb.climb("x", [1, 2, 3], [-1])
    assert (climb.results, climb.changes) == ([0, 1, 2], {"x": 2})
