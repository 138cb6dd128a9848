"""Copies in memory stand in for checkpoints. The oracle is a run that writes every one."""

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ctr_estimator.config import make_config
from ctr_estimator.run.directory import RunDir
from ctr_estimator.system.console import Console
from ctr_estimator.train import checkpoints, recorders, search
from ctr_estimator.train import train as train_run
from ctr_estimator.train.epochs import Diverged, EpochHook


@pytest.fixture
def train(small_log, tmp_path):
    usual = {"data": small_log / "train.csv", "valid": small_log / "valid.csv", "model": "fm"}
    usual |= {"epochs": 8}

    def run(name, **options):
        config = make_config(usual | {"threads": 1, "model_dir": tmp_path / name} | options)
        train_run(config, Console(), export=False)
        return tmp_path / name

    return run


def stored(folder):
    """Return what a run has of its training, its timings aside."""
    progress = RunDir.open(folder).state.progress
    found = {"epochs": [(e.epoch, e.train_ne, e.valid) for e in progress.epochs]}
    for name in (progress.best, progress.latest):
        reader = tf.train.load_checkpoint(str(folder / name))
        found[name] = {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}
    for curve, tag in ((".", "loss"), ("eval_valid", "auc")):
        events = EventAccumulator(str(folder / curve)).Reload()
        found[curve] = [(each.step, each.value) for each in events.Scalars(tag)]
    return found


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


def test_the_best_trial_is_what_training_again_would_give(train, monkeypatch):
    trainings = count_calls(monkeypatch, EpochHook, "train_beside_others")
    kept = train("kept")
    trials = len(RunDir.open(kept).state.trials)
    assert len(trainings) == trials > 2
    monkeypatch.setattr(checkpoints, "_LARGEST_COPY", 0)
    again = train("again")
    assert len(trainings) == 2 * trials + 1
    np.testing.assert_equal(stored(kept), stored(again))


def test_trials_side_by_side_end_as_those_in_turn(train, monkeypatch):
    monkeypatch.setattr(search, "_trials_at_once", lambda *_: 3)
    started = count_calls(monkeypatch, EpochHook, "train_beside_others")
    together = train("together", model="lr")
    assert len(started) > len(RunDir.open(together).state.trials)
    monkeypatch.undo()
    in_turn = train("in turn", model="lr")
    assert RunDir.open(together).state.trials == RunDir.open(in_turn).state.trials
    np.testing.assert_equal(stored(together), stored(in_turn))


def test_checkpoints_that_wait_end_as_those_that_do_not(train, monkeypatch):
    monkeypatch.setattr(recorders, "_BYTES_A_SECOND", np.inf)
    eager = train("eager", trials=False, l2=0.1)
    monkeypatch.setattr(recorders, "_BYTES_A_SECOND", 1)
    commits = count_calls(monkeypatch, recorders.Recorder, "commit")
    waiting = train("waiting", trials=False, l2=0.1)
    progress = RunDir.open(waiting).state.progress
    assert len(commits) == 1
    assert progress.best != progress.latest
    np.testing.assert_equal(stored(waiting), stored(eager))


def test_a_model_that_diverges_keeps_the_epochs_that_waited(train, monkeypatch, tmp_path):
    def diverge_in_epoch_3(hook, validate=EpochHook._validate):
        return validate(hook) | ({"ne": np.nan} if hook._progress.done == 2 else {})

    monkeypatch.setattr(recorders, "_BYTES_A_SECOND", 1)
    with monkeypatch.context() as patch, pytest.raises(Diverged):
        patch.setattr(EpochHook, "_validate", diverge_in_epoch_3)
        train("broken", trials=False)
    assert RunDir.open(tmp_path / "broken").state.progress.done == 2
    resumed, whole = (stored(train(name, trials=False)) for name in ("broken", "whole"))
    assert resumed["epochs"] == whole["epochs"]
