import re
import runpy
import sys
from pathlib import Path


def test_a_model_fn_works_in_a_plain_estimator(small_log, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(small_log / "train.csv"), str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/plain_estimator.py"))
    ne, auc = map(float, re.search(r"NE (\S+), AUC (\S+)", capsys.readouterr().out).groups())
    assert ne < 0.97
    assert auc > 0.65
    assert list(tmp_path.glob("export/*/saved_model.pb"))
