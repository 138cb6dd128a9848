"""Training and prediction speed beside xLearn and Vowpal Wabbit, on the same features and cores.

uv run --group peers python benchmarks/speed.py DATA_DIR

The log is DATA_DIR/criteo's rows, repeated and shuffled to a million. The validation rows are among
them, so their NE shows how much an epoch learns, not how well a model generalises.
"""

import argparse
import contextlib
import gzip
import json
import os
import random
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from measure import Measured, measure, ours, print_header, print_row, spread

from ctr_estimator.system import runtime

ROWS, EPOCHS = 1_000_000, 3
FACTORS = {"ffm": 4, "fm": 16, "lr": 0}
CORES = runtime.default_threads()

XLEARN_TRAIN = """
import sys, xlearn
kind, k, threads, epochs, train, valid = sys.argv[1:]
model = {"ffm": xlearn.create_ffm, "fm": xlearn.create_fm, "lr": xlearn.create_linear}[kind]()
model.setTrain(train), model.setValidate(valid), model.disableEarlyStop()
options = {"task": "binary", "epoch": int(epochs), "nthread": int(threads), "k": max(int(k), 1)}
model.fit(options, kind + ".xlearn")
"""
XLEARN_PREDICT = """
import xlearn
model = xlearn.create_ffm()
model.setTest("train.libffm"), model.setSigmoid()
model.predict("ffm.xlearn", "xlearn.txt")
"""


@dataclass(frozen=True)
class Trained:
    rate: float  # rows a second in an epoch
    log_loss: float
    process: Measured


Runs = dict[tuple[str, str], list[Trained]]  # by model and tool


def make_log(criteo: Path, raw: Path) -> None:
    lines = [
        line
        for file in sorted(criteo.glob("*.tsv.gz"))
        for line in gzip.decompress(file.read_bytes()).splitlines(True)
    ]
    repeated = (lines * (ROWS // len(lines) + 1))[:ROWS]
    random.Random(0).shuffle(repeated)
    raw.write_bytes(b"".join(repeated))


def write_for_peers(folder: Path) -> tuple[float, np.ndarray]:
    """Write our own ids in each peer's format. Return NE's denominator, and the training ids."""
    runtime.configure()
    from input_fn.dataset import input_fn
    from input_fn.manifest import Prepared
    from model_fn.core.scale import entropy

    prepared = Prepared.load(folder)
    for part, records in {"valid": prepared.valid, "train": prepared.train}.items():
        ((features, labels),) = input_fn(records, batch_size=ROWS).as_numpy_iterator()
        ids, clicked = features["ids"], labels > 0
        for suffix, entry, heads in (
            ("libffm", "{field}:{id}:1", ("1", "0")),
            ("libsvm", "{id}:1", ("1", "0")),
            ("vw", "{id}", ("1 |", "-1 |")),
        ):
            columns = [pc.if_else(clicked, *heads)]
            for field, column in enumerate(ids.T):
                distinct, index = np.unique(column, return_inverse=True)
                columns.append(
                    pa.array([entry.format(field=field, id=i) for i in distinct]).take(index)
                )
            lines = pc.binary_join_element_wise(*columns, " ").to_pylist()
            Path(f"{part}.{suffix}").write_text("\n".join(lines) + "\n")
    print(
        f"{ROWS:,} rows, {ids.shape[1]} fields, {len(prepared.schema.counts):,} ids, {CORES} cores"
    )
    return entropy(prepared.schema.layout().click_rate), ids


def train_ours(model: str, data: list[str], *flags: str) -> tuple[Trained, int]:
    shutil.rmtree(model, ignore_errors=True)
    fixed = ["--no-early-stop", "--no-trials", f"--epochs={EPOCHS}", f"--model-dir={model}"]
    process = ours("train", f"--model={model}", *data, *fixed, *flags)
    result = json.loads(process.out)
    epochs = result["epochs"]
    rate = sum(e["rows"] for e in epochs) / sum(e["seconds"] for e in epochs)
    return Trained(rate, epochs[-1]["valid"]["log_loss"], process), result["settings"]["batch_size"]


def run_xlearn(*arguments: object) -> Measured:
    for cache in Path().glob("*.bin"):  # its reading of the text is part of its time, as ours is
        cache.unlink()
    return measure(sys.executable, "-c", *arguments, env=os.environ | {"USER": "benchmark"})


def train_xlearn(model: str, threads: int) -> Trained:
    suffix = "libffm" if model == "ffm" else "libsvm"
    process = run_xlearn(
        XLEARN_TRAIN, model, FACTORS[model], threads, EPOCHS, f"train.{suffix}", f"valid.{suffix}"
    )
    epochs = np.array(
        re.findall(r"\d+ +[\d.]+ +([\d.]+) +([\d.]+)$", process.out, re.MULTILINE), float
    )
    return Trained(ROWS / epochs[:, 1].mean(), epochs[-1, 0], process)


def train_vw() -> Trained:
    """An epoch is the time that more passes over its own cache add. It learns on one thread."""
    vw = [sys.executable, "-m", "vowpalwabbit", "--quiet", "--loss_function=logistic"]
    learn = [*vw, "-d", "train.vw", "--cache_file=vw.cache", "--holdout_off", "-f", "vw.model"]
    if not Path("vw.cache").exists():
        measure(*learn)
    one, many = measure(*learn, "--passes=1"), measure(*learn, f"--passes={EPOCHS}")
    measure(*vw, "-t", "-i", "vw.model", "-d", "valid.vw", "-p", "vw.txt")
    signs = np.array([float(line.split()[0]) for line in Path("valid.vw").read_text().splitlines()])
    log_loss = np.logaddexp(0, -signs * np.loadtxt("vw.txt")).mean()
    return Trained(ROWS * (EPOCHS - 1) / (many.seconds - one.seconds), log_loss, many)


def memory_bandwidth() -> float:
    """Bytes a second that all cores together read from arrays far larger than the cache."""
    arrays, times = [np.ones(50_000_000) for _ in range(CORES)], []
    with ThreadPoolExecutor(CORES) as pool:
        for _ in range(5):
            started = time.perf_counter()
            list(pool.map(np.max, arrays))
            times.append(time.perf_counter() - started)
    return sum(array.nbytes for array in arrays) / min(times)


def bytes_a_row(model: str, ids: np.ndarray, batch_size: int) -> float:
    """A row reads its ids' weights. A step rewrites each distinct id's, and their accumulators."""
    fields = ids.shape[1]
    id_bytes = 4 * (1 + FACTORS[model] * (fields if model == "ffm" else 1))
    return 8 * fields + id_bytes * (fields + 4 * len(np.unique(ids[:batch_size])) / batch_size)


def median_rate(runs: list[Trained]) -> float:
    return statistics.median(run.rate for run in runs)


def print_epochs(runs: Runs, entropy: float) -> None:
    print_header("model", "tool", "rows/s an epoch", "ours is", "peak GB", "valid NE")
    for (model, tool), trained in sorted(runs.items(), key=lambda item: item[0][0]):
        rates = spread([round(run.rate, -3) for run in trained], ",.0f")
        ratio = median_rate(runs[model, "ours"]) / median_rate(trained)
        peak, ne = max(run.process.gigabytes for run in trained), trained[-1].log_loss / entropy
        print_row(model, tool, rates, f"{ratio:.1f} ×", f"{peak:.2f}", f"{ne:.4f}")


def print_processes(jobs: dict[str, tuple[list[Measured], list[Measured]]]) -> None:
    print_header("whole process", "ours, s", "xLearn, s", "ours is", "peak GB, ours and xLearn")
    for job, pair in jobs.items():
        own, peer = ([run.seconds for run in runs] for runs in pair)
        peaks = " and ".join(f"{max(run.gigabytes for run in runs):.2f}" for runs in pair)
        ratio = statistics.median(peer) / statistics.median(own)
        print_row(job, spread(own, ".1f"), spread(peer, ".1f"), f"{ratio:.2f} × as fast", peaks)


def print_limits(runs: Runs, ids: np.ndarray, batch_size: int) -> None:
    bandwidth = memory_bandwidth()
    print_header("model", "bytes a row", f"rows/s at {bandwidth / 1e9:.0f} GB/s", "we reach")
    for model in FACTORS:
        touched = bytes_a_row(model, ids, batch_size)
        limit = bandwidth / touched
        reached = median_rate(runs[model, "ours"]) / limit
        print_row(model, f"{touched:,.0f}", f"{round(limit, -3):,.0f}", f"{reached:.0%}")


def benchmark(criteo: Path, rounds: int) -> None:
    make_log(criteo, Path("raw.tsv"))
    data = ["--format=criteo", "--data=raw.tsv", f"--valid={criteo / 'valid.tsv.gz'}"]
    entropy, ids = write_for_peers(
        Path(json.loads(ours("prepare", *data, "--model-dir=ids").out)["prepared"])
    )
    runs, predictions, best_threads = defaultdict(list), ([], []), {}
    for _ in range(rounds):
        for model in FACTORS:
            trained, batch_size = train_ours(model, data)
            runs[model, "ours"].append(trained)
            tried = {n: train_xlearn(model, n) for n in best_threads.get(model, {1, CORES})}
            best_threads[model] = [best := max(tried, key=lambda n: tried[n].rate)]
            runs[model, f"xLearn, {best} thread{'s' * (best > 1)}"].append(tried[best])
        runs["lr", "Vowpal Wabbit"].append(train_vw())
        predictions[0].append(
            ours("predict", "--model-dir=ffm", "--data=raw.tsv", "--output=ours.csv")
        )
        predictions[1].append(run_xlearn(XLEARN_PREDICT))
    own, peer = ([run.process for run in runs[key]] for key in runs if key[0] == "ffm")
    runs["ffm", "ours, stock ops"].append(train_ours("ffm", data, "--kernel=stock")[0])

    print_epochs(runs, entropy)
    print_processes({f"file to FFM, {EPOCHS} epochs": (own, peer), "FFM predict": predictions})
    print_limits(runs, ids, batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    criteo = (arguments.data_dir / "criteo").resolve()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        benchmark(criteo, arguments.rounds)


if __name__ == "__main__":
    main()
