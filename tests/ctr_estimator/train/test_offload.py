"""A large table's average waits on disk. The oracle is a run that keeps it in memory."""

import numpy as np
import pytest
import tensorflow as tf

from ctr_estimator.config import make_config
from ctr_estimator.run.directory import RunDir
from ctr_estimator.system import memory
from ctr_estimator.system.console import Console
from ctr_estimator.train import recorders
from ctr_estimator.train import train as train_run
from model_fn.core import averaging, tables


def tensors(folder):
    reader = tf.train.load_checkpoint(str(folder / RunDir.open(folder).state.progress.latest))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


@pytest.fixture(scope="module")
def train(small_log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("offload")
    usual = {"data": small_log / "train.csv", "valid": small_log / "valid.csv", "trials": False}
    usual |= {"model": "fm", "columns": "ad,site", "epochs": 3, "batch_size": 2000}

    def run(name, **options):
        config = make_config(usual | options | {"kernel": "stock", "model_dir": folder / name})
        train_run(config, Console(), export=False)
        return folder / name

    return run


@pytest.fixture(scope="module")
def whole(train):
    return train("whole")


def make_vectors_large(monkeypatch, folder):
    monkeypatch.setattr(memory, "_LARGE_TABLE", tensors(folder)["v"].size)
    for module in (tables, averaging):
        monkeypatch.setattr(module, "PIECE_WEIGHTS", 5000)


def test_a_broken_run_that_offloads_ends_with_the_very_same_checkpoint(train, whole, monkeypatch):
    make_vectors_large(monkeypatch, whole)
    monkeypatch.setattr(recorders, "CHECKPOINT_SECONDS", -1)  # so, after every step

    def fail_within_epoch_2(run, sweep=RunDir.sweep):
        sweep(run)
        if run.state.progress.done == 1 and run.state.progress.partial[0]:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RunDir, "sweep", fail_within_epoch_2)
        train("offloaded")
    offloaded = train("offloaded")
    assert list(offloaded.glob("checkpoints/*.data-00001-of-00002"))
    assert not list(offloaded.glob(".*.draft"))
    np.testing.assert_equal(tensors(offloaded), tensors(whole))
    assert RunDir.open(offloaded).current.valid == RunDir.open(whole).current.valid


def test_a_warm_start_that_offloads_learns_the_same(train, whole, monkeypatch):
    in_memory = train("warm", warm_start=whole, epochs=1)
    make_vectors_large(monkeypatch, in_memory)
    offloaded = tensors(train("warm, offloaded", warm_start=whole, epochs=1))
    for name, expected in tensors(in_memory).items():
        np.testing.assert_allclose(offloaded[name], expected, atol=1e-6, err_msg=name)
