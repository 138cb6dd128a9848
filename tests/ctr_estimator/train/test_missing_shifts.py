"""A row that lacks a column which training always had is scored at the usual level."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import expit

from ctr_estimator.config import make_config
from ctr_estimator.data.logs import open_log
from ctr_estimator.ensemble.missing_shifts import with_missing_shifts
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import Console
from ctr_estimator.train import train

ROWS = 3000


@pytest.mark.parametrize(("model", "has_lists"), [("fm", False), ("gbdt_lr", True)])
def test_the_mean_score_stays_without_any_one_column(tmp_path, model, has_lists):
    random = np.random.default_rng(0)
    site, spend = random.choice(4, ROWS, p=[0.7, 0.1, 0.1, 0.1]), random.gamma(2, 2, ROWS)
    log = pd.DataFrame({"site": [f"s{each}" for each in site], "spend": spend.round(2)})
    log["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.random(ROWS) * 9, "D")
    if has_lists:
        log["tags"] = [["a", "b", "c"][: 1 + row % 3] for row in range(ROWS)]
    log["label"] = random.random(ROWS) < expit(2 * (site == 0) + spend / 2 - 5)
    log.to_parquet(data := tmp_path / "log.parquet")
    options = {"model": model, "trials": False, "epochs": 1, "threads": 1, "counters": False}
    if model == "gbdt_lr":
        options["lightgbm"] = {"num_iterations": 20}
    config = make_config(options | {"data": data, "model_dir": tmp_path / "run"})
    train(config, Console(), export=False)

    version = Scorer.open(tmp_path / "run").version
    scorer = Scorer(with_missing_shifts(version))
    (block,) = open_log(version.run.state.config, [str(data)]).batches()
    level = scorer.score_block(block, None)["probability"].mean()
    for name in log.columns.drop("label"):
        lacking = replace(block, columns=block.columns | {name: pa.nulls(ROWS)})
        scores = scorer.score_block(lacking, None)["probability"]
        assert scores.mean() == pytest.approx(level, rel=0.03), name
