"""`predict` and `eval` by the ONNX file. The oracle is the same command by the checkpoint."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from ctr_estimator import cli
from ctr_estimator.export.columns import ONNX_FILE

ROWS, LATER = 4000, 400
COMMAND = """
import sys
from ctr_estimator import cli
status = cli.run(sys.argv[1:])
sys.exit(status or 7 * ("tensorflow" in sys.modules))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It holds a run with a column of every form, and later rows that it has doubts about."""
    folder, random = tmp_path_factory.mktemp("onnx_scorer"), np.random.default_rng(0)
    ad, price = random.integers(20, size=ROWS), random.normal(size=ROWS)
    tags = [list(random.choice(list("abcde"), n, replace=False)) for n in ad % 4]
    log = pd.DataFrame(
        {
            "time": pd.date_range("2024-03-04", periods=ROWS, freq="2min"),
            "ad": [f"a{number}" for number in ad],
            "price": np.where(random.random(ROWS) < 0.1, np.nan, price),
            "tags": tags,
            "tags_values": [list(random.random(len(own))) for own in tags],
            "seen": [[f"a{n}" for n in random.integers(20, size=own % 5)] for own in ad],
            "look": list(random.normal(size=(ROWS, 3))),
            "label": random.random(ROWS) < expit(np.sin(ad) + price),
        }
    )
    log[:-LATER].to_parquet(folder / "train.parquet")
    later = log[-LATER - 20 :].copy()  # the first of which the counters have met
    later["ad"] = later["ad"].where(random.random(len(later)) < 0.2, "new")
    later["seen"] = [own * 3 for own in later["seen"]]
    later.to_parquet(folder / "later.parquet")
    flags = ["--model=gbdt_lr", "--no-trials", "--epochs=2", "--history=seen=ad", "--counter=ad"]
    places = [f"--data={folder / 'train.parquet'}", f"--model-dir={folder / 'run'}"]
    assert cli.run(["train", "--onnx", "--refresh=1h", *flags, *places]) == 0
    return folder


def in_a_new_process(*arguments, imports_tensorflow=False):
    command = [sys.executable, "-c", COMMAND, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 7 * imports_tensorflow, done.stderr
    return done


def test_predict_gives_the_same_scores_and_warnings_without_tensorflow(folder, ctr, tmp_path):
    flags = ["predict", f"--model-dir={folder / 'run'}", f"--data={folder / 'later.parquet'}"]
    flags += ["--keep=ad", "--json"]
    usual = ctr(*flags, f"--output={tmp_path / 'usual.csv'}")
    quick = in_a_new_process(*flags, f"--output={tmp_path / 'quick.csv'}")
    pd.testing.assert_frame_equal(
        *(pd.read_csv(tmp_path / name) for name in ("quick.csv", "usual.csv")), atol=1e-5
    )
    assert json.loads(quick.stdout)["drift"] == usual.json["drift"]
    assert "unseen" in usual.err and "without counters" in usual.err
    assert quick.stderr == usual.err


def test_eval_gives_the_same_metrics_without_tensorflow(folder, ctr):
    flags = ["eval", f"--model-dir={folder / 'run'}", f"--data={folder / 'later.parquet'}"]
    flags += ["--by=ad", "--json"]
    usual, quick = ctr(*flags).json, json.loads(in_a_new_process(*flags).stdout)
    for name in ("rows", "ne", "auc", "pr_auc", "calibration", "gauc"):
        assert quick[name] == pytest.approx(usual[name], abs=1e-4)


def test_the_checkpoint_stands_in_for_a_damaged_file(folder, tmp_path):
    run = shutil.copytree(folder / "run", tmp_path / "run")
    (run / "export/1" / ONNX_FILE).write_text("cut short")
    flags = ["predict", f"--model-dir={run}", f"--data={folder / 'later.parquet'}"]
    assert in_a_new_process(*flags, imports_tensorflow=True).stdout.count("\n") == LATER + 21
