"""The peer on logs with a clock: LightGBM on counters that an engineer would write by hand.

python benchmarks/counter_peer.py FOLDER LABEL REFRESH_SECONDS [--side-tables]

It prints the test NE. A row sees what happened before the last refresh, test rows included.
"""

import sys
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd

PARTS = ("train", "valid", "test")
KEYS = {
    "news": [["user_id"], ["article_id"], ["user_id", "article_id"]],
    "kuairand": [["user_id"], ["video_id"], ["user_id", "tab"]],
}
PLAIN = {
    "news": ["device_type", "subscriber", "shown", "article_age"],
    "kuairand": ["tab", "duration_ms"],
}
SIDE_TABLES = {"user_id": "users.parquet", "video_id": "videos.parquet"}
HORIZONS = (3600, 6 * 3600, 2 * 86400, 10**9)
PRIOR_ROWS = 3
PARAMETERS = {
    "objective": "binary",
    "num_leaves": 15,
    "learning_rate": 0.08,
    "feature_fraction": 0.7,
    "min_data_in_leaf": 100,
    "num_iterations": 2000,
    "early_stopping_round": 30,
    "verbosity": -1,
}


def read(folder: Path) -> pd.DataFrame:
    parts = [pd.read_parquet(next(folder.glob(f"{part}*"))).assign(part=part) for part in PARTS]
    return pd.concat(parts, ignore_index=True)


def features(log: pd.DataFrame, folder: Path, label: str, refresh: int) -> pd.DataFrame:
    columns = {name: log[name].astype(float) for name in PLAIN[folder.name]}
    columns["hour"] = log["time"].dt.hour
    periods = log["time"].to_numpy("datetime64[s]").astype(int) // refresh
    periods -= periods.min()
    prior = log[label][log["part"] == "train"].mean()
    for key in KEYS[folder.name]:
        cells = log.groupby(key, dropna=False).ngroup().to_numpy() * (periods.max() + 1) + periods
        order = np.argsort(cells)
        clicks = np.append(0, log[label].to_numpy(float)[order].cumsum())
        end = np.searchsorted(cells[order], cells)
        for horizon in HORIZONS:
            start = np.searchsorted(cells[order], cells - periods.clip(max=-(-horizon // refresh)))
            name = f"{'_'.join(key)}_{horizon}"
            columns[f"{name}_shows"] = shows = end - start
            smoothed = clicks[end] - clicks[start] + PRIOR_ROWS * prior
            columns[f"{name}_rate"] = smoothed / (shows + PRIOR_ROWS)
    return pd.DataFrame(columns)


def side_columns(log: pd.DataFrame, folder: Path) -> pd.DataFrame:
    tables = [
        pd.read_parquet(folder / file).set_index(key).reindex(log[key]).reset_index(drop=True)
        for key, file in SIDE_TABLES.items()
    ]
    joined = pd.concat(tables, axis=1)
    return joined.astype(dict.fromkeys(joined.select_dtypes(exclude="number"), "category"))


def predicted(x: pd.DataFrame, y: pd.Series, part: pd.Series) -> np.ndarray:
    """Learn from the rows of the part `train`, stop by those of `valid`, and score all rows."""
    train, valid = (lgb.Dataset(x[part == name], y[part == name]) for name in PARTS[:2])
    return lgb.train(PARAMETERS, train, valid_sets=[valid]).predict(x)


def ne(p: np.ndarray, y: np.ndarray, rate: float) -> float:
    loss = -np.mean(np.log(np.where(y, p, 1 - p)))
    return float(loss / -(rate * np.log(rate) + (1 - rate) * np.log1p(-rate)))


def main() -> None:
    folder, label, refresh = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    log = read(folder)
    x, y, part = features(log, folder, label, refresh), log[label], log["part"]
    if "--side-tables" in sys.argv:
        x = x.join(side_columns(log, folder))
    print(ne(predicted(x, y, part)[part == "test"], y[part == "test"], y[part == "train"].mean()))


if __name__ == "__main__":
    main()
