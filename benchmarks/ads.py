"""Ad logs: several labels, side tables, funnels, late labels and positions.

python benchmarks/ads.py DATA_DIR [labels] [joins] [funnels] [delays] [positions]

DATA_DIR holds the folders `kuairand` and `tmall`. The synthetic log is that of docs/ads.md.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path

import counter_peer
import lightgbm as lgb
import numpy as np
import pandas as pd
import pyarrow.csv
from counter_peer import PARTS, SIDE_TABLES
from measure import RUN_PY, logs_in, measure, ours, print_header, print_row
from scipy.special import expit, logit
from scipy.stats import spearmanr

sys.path.append(str(RUN_PY.parent))
from examples.ad_log import Tables, make_tables

LABELS = ("click", "long_view", "like", "profile_enter")
DAYS, ROWS_A_DAY = 21, 10_000


def train(*flags: str) -> dict:
    """Return the test metrics. The run is in the folder `run`, until the next call."""
    return json.loads(ours("train", "--model-dir=run", "--overwrite", *flags).out)["test"]


def joining(folder: Path) -> list[str]:
    return [f"--join={key}={folder / file}" for key, file in SIDE_TABLES.items()]


def only(label: str) -> list[str]:
    return [f"--label={label}", *(f"--ignore={other}" for other in LABELS if other != label)]


def labels(data: Path) -> None:
    folder = data / "kuairand"
    flags = ["train", "--model=auto", "--refresh=1h", *logs_in(folder), *joining(folder)]
    print_header("label", "run", "test NE", "calibration", "seconds", "CPU seconds")
    whole = ours(*flags, f"--label={','.join(LABELS)}", "--model-dir=all")
    for label in LABELS:
        own, times = json.loads(whole.out)["test"]["labels"][label], whole.times
        print_row(label, "all four", f"{own['ne']:.4f}", f"{own['calibration']:.3f}", *times)
    for label in LABELS:
        peer = measure(sys.executable, counter_peer.__file__, folder, label, 3600, "--side-tables")
        print_row(label, "LightGBM", f"{float(peer.out):.4f}", "", *peer.times)
        alone = ours(*flags, *only(label), f"--model-dir={label}")
        own = json.loads(alone.out)["test"]
        print_row(label, "alone", f"{own['ne']:.4f}", f"{own['calibration']:.3f}", *alone.times)


def joins(data: Path) -> None:
    folder = data / "kuairand"
    for part in PARTS:
        rows = pd.read_parquet(folder / f"{part}.parquet")
        for key, file in SIDE_TABLES.items():
            rows = rows.merge(pd.read_parquet(folder / file), "left", key)
        rows.to_parquet(f"{part}.parquet")
    cases = {
        "none": logs_in(folder),
        "`--join`": [*logs_in(folder), *joining(folder)],
        "joined by hand": logs_in(Path()),
    }
    print_header("side tables", "test NE")
    for name, flags in cases.items():
        print_row(name, f"{train('--model=fm', '--no-counters', *only('click'), *flags)['ne']:.4f}")


def funnels(data: Path) -> None:
    """Both ways have the same learner, LightGBM, and the same model of the click."""
    log = counter_peer.read(folder := data / "kuairand")
    part, clicked = log["part"], log["click"] == 1
    of_clicks = counter_peer.features(log, folder, "click", 3600)
    click = counter_peer.predicted(of_clicks, log["click"], part)
    print_header("label, given a click", "learned from", "valid NE", "test NE")
    for label in LABELS[1:]:
        log[label] = y = log[label] * log["click"]
        x = of_clicks.join(counter_peer.features(log, folder, label, 3600), rsuffix="_own")
        ways = {
            "the clicked rows": counter_peer.predicted(x, y, part.where(clicked)),
            "the product over all rows": learned_as_a_product(x, y.to_numpy(), part, click),
        }
        for way, given in ways.items():
            p, rate = click * given, y[part == "train"].mean()
            found = [counter_peer.ne(p[part == own], y[part == own], rate) for own in PARTS[1:]]
            print_row(label, way, *(f"{ne:.4f}" for ne in found))


def learned_as_a_product(
    x: pd.DataFrame, y: np.ndarray, part: pd.Series, click: np.ndarray
) -> np.ndarray:
    """Return the chance given a click, under which the product has the least log loss (ESMM)."""
    train, valid = (part == name for name in PARTS[:2])
    start = logit(y[train].sum() / click[train].sum())

    def gradients(z: np.ndarray, _: lgb.Dataset) -> tuple[np.ndarray, np.ndarray]:
        given = expit(start + z)
        p = click[train] * given
        return (1 - given) * (p - y[train]) / (1 - p), (1 - given) ** 2 * p / (1 - p)

    def loss(z: np.ndarray, _: lgb.Dataset) -> tuple[str, float, bool]:
        return "ne", counter_peer.ne(click[valid] * expit(start + z), y[valid], 0.5), False

    parameters = counter_peer.PARAMETERS | {"objective": gradients, "metric": "none"}
    rows = [lgb.Dataset(x[own], y[own]) for own in (train, valid)]
    return expit(start + lgb.train(parameters, rows[0], valid_sets=rows[1:], feval=loss).predict(x))


def write_synthetic(seed: int) -> Tables:
    tables = make_tables(DAYS + 1, ROWS_A_DAY, seed)
    pyarrow.csv.write_csv(tables.rows(0, DAYS, known_on=DAYS), "cut.csv")
    pyarrow.csv.write_csv(tables.rows(0, DAYS), "whole.csv")
    pyarrow.csv.write_csv(tables.rows(DAYS, DAYS + 1), "later.csv")
    return tables


def delays(data: Path) -> None:
    """There are no counters, which without the correction would see each purchase too early."""

    def compare(name: str, arrival: str, window: str, *flags: str) -> None:
        Path("late.toml").write_text(f'[labels.buy]\ntime = "{arrival}"\nwindow = "{window}"')
        cases = {
            "cut off, as it is": ["--data=cut.csv", f"--ignore={arrival}"],
            "cut off, corrected": ["--data=cut.csv", "--config=late.toml"],
            "with every purchase": ["--data=whole.csv", f"--ignore={arrival}"],
        }
        for case, own in cases.items():
            test = train("--label=buy", "--no-counters", "--test=later.csv", *own, *flags)
            print_row(name, case, f"{test['log_loss']:.5f}", f"{test['calibration']:.3f}")

    print_header("log", "training rows", "later log loss", "calibration")
    for seed in (0, 1):
        write_synthetic(seed)
        compare(f"synthetic, seed {seed}", "bought_at", "7d", "--ignore=click")
    log = counter_peer.read(data / "tmall")
    is_later = log.pop("part") == "test"
    log[is_later].to_csv("later.csv", index=False)
    (whole := log[~is_later]).to_csv("whole.csv", index=False)
    known = whole["buy_time"].where(whole["buy_time"] <= whole["time"].max())
    whole.assign(buy_time=known, buy=known.notna() * 1).to_csv("cut.csv", index=False)
    compare("tmall", "buy_time", "14d")


def positions(data: Path) -> None:
    """Requests for the top position, against each ad's true chance of a click there."""
    true = write_synthetic(seed=0).click_at_top[-len(rows := pd.read_csv("later.csv")) :]
    rows.assign(position=1).to_csv("requests.csv", index=False)
    cases = ["--ignore=position", "--categorical=position", "--train-only=position=1"]
    print_header("option", "rank correlation of the ads", "level", "an ad's mean error")
    for flag in cases:
        train("--data=whole.csv", "--label=click", "--ignore=buy,bought_at", flag)
        ours("predict", "--model-dir=run", "--data=requests.csv", "--output=scores.csv")
        by_ad = pd.read_csv("scores.csv").assign(true=true).groupby(rows["ad_id"]).mean()
        found, expected = by_ad["probability"], by_ad["true"]
        order, level = spearmanr(found, expected).statistic, found.mean() / expected.mean()
        error = (found / expected - 1).abs().mean()
        print_row(f"`{flag}`", f"{order:.3f}", f"{level:.3f}", f"{error:.1%}")


def main() -> None:
    jobs = {job.__name__: job for job in (labels, joins, funnels, delays, positions)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    arguments = parser.parse_args()
    data = arguments.data_dir.resolve()
    for name in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            jobs[name](data)


if __name__ == "__main__":
    main()
