"""Counters: their quality beside LightGBM with counters, their cost in serving, and their scale.

python benchmarks/counters.py quality DATA_DIR
python benchmarks/counters.py serving DATA_DIR
python benchmarks/counters.py refresh DATA_DIR
python benchmarks/counters.py scale

DATA_DIR holds the folders `news` and `kuairand`, each with its train, valid and test.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset
import pyarrow.parquet as pq
from measure import logs_in, measure, ours, print_header, print_row

READING = {
    "news": ["--ignore=impression_id"],
    "kuairand": ["--label=click", "--ignore=long_view,like,profile_enter"],
}
# Test NE, recorded once: LightGBM on the shows and click rates of a user, an item and one pair.
CASES = [
    ("news", "gbdt", "1d", 0.8229),
    ("news", "gbdt", "1h", 0.8099),
    ("news", "ffm", "1h", 0.8099),
    ("news", "gbdt", "5m", 0.7951),
    ("kuairand", "gbdt_ffm", "1h", 0.8611),
]
USERS, ADS, DAYS = 50_000, 2_000, 90


def train(folder: Path, run: Path, *flags: str) -> tuple[dict, float]:
    process = ours("train", f"--model-dir={run}", *logs_in(folder), *READING[folder.name], *flags)
    return json.loads(process.out), process.seconds


def quality(data: Path, scratch: Path) -> None:
    figures = ("replayed NE", "calibration", "the peer", "frozen NE", "calibration", "seconds")
    print_header("set", "model", "refresh", *figures, "counters")
    for number, (name, model, every, peer) in enumerate(CASES):
        run = scratch / str(number)
        found, seconds = train(data / name, run, f"--model={model}", f"--refresh={every}")
        frozen = json.loads(ours("eval", f"--model-dir={run}", f"--data={data / name}/test*").out)
        fresh, stale = (
            [f"{m['ne']:.4f}", f"{m['calibration']:.3f}"] for m in (found["test"], frozen)
        )
        keys = ", ".join(found.get("counters", ()))
        print_row(name, f"`{model}`", every, *fresh, f"{peer:.4f}", *stale, f"{seconds:.0f}", keys)


def serving(data: Path, scratch: Path) -> None:
    """Time the server's own steps, from a request's parsed rows to its scores."""
    from ctr_estimator.serving.model import Model

    rows = pyarrow.dataset.dataset(data / "news/test").head(100).to_pylist()
    rows = [row | {"time": row["time"].isoformat()} for row in rows]
    print_header("model", "runtime", "rows", "without counters, ms", "with, ms", "ratio")
    for model in ("ffm", "gbdt"):
        runs = {"--no-counters": scratch / f"{model}-plain", "--refresh=1h": scratch / model}
        for flag, run in runs.items():
            if not run.exists():
                train(data / "news", run, f"--model={model}", "--onnx", flag)
        for runtime in ("onnx", "tensorflow"):
            served = [Model(run / "export/1", 1, 1, runtime) for run in runs.values()]
            for count in (1, 100):
                rounds = [
                    [seconds_to_score(each, rows[:count]) for each in served] for _ in range(300)
                ]
                plain, counted = (
                    1000 * statistics.median(own) for own in zip(*rounds, strict=True)
                )
                cells = f"{plain:.2f}", f"{counted:.2f}", f"{counted / plain:.2f}"
                print_row(f"`{model}`", runtime, str(count), *cells)


def seconds_to_score(model, rows: list[dict]) -> float:  # type: ignore[no-untyped-def]
    signature, started = model.signature("serving_default"), time.process_time()
    signature.run([signature.columns.read(rows)])
    return time.process_time() - started


def refresh(data: Path, scratch: Path) -> None:
    """Publish one busy hour by each command, as a process of its own."""
    if not (trained := scratch / "ffm").exists():
        train(data / "news", trained, "--model=ffm", "--onnx", "--refresh=1h")
    rows = pyarrow.dataset.dataset(data / "news/test").to_table()
    hours = pc.floor_temporal(rows["time"], unit="hour")
    hour = rows.filter(pc.equal(hours, hours.unique().sort()[6]))
    print_header("command", "rows", "seconds")
    for command in ("refresh", "update"):
        with tempfile.TemporaryDirectory() as folder:
            pq.write_table(hour, log := Path(folder, "hour.parquet"))
            run = shutil.copytree(trained, Path(folder, "run"))
            process = ours(command, f"--model-dir={run}", f"--data={log}")
        print_row(f"`{command}`", f"{len(hour):,}", f"{process.seconds:.1f}")


def scale() -> None:
    print_header("rows", "keys", "CPU seconds", "peak GB")
    for rows in (500_000, 5_000_000):
        process = measure(sys.executable, __file__, "count", rows)
        keys, seconds = process.out.split()
        print_row(
            f"{rows:,}", f"{int(keys):,}", f"{float(seconds):.1f}", f"{process.gigabytes:.2f}"
        )


def count(rows: int, scratch: Path) -> None:
    """Count an unsorted log of three months, with a refresh every five minutes."""
    from feature_builder.counters import Counters, RequestTime
    from feature_builder.kinds.categorical import Categorical, Hashed
    from feature_builder.schema import Schema
    from input_fn.enrich.replay import replay
    from input_fn.enrich.table import Table
    from input_fn.source import Places, RawBatch

    sizes = {"user": USERS, "ad": ADS, "slot": 4}
    counters = Counters.of_log(RequestTime(column="time"), 300, {"": 0.05})
    each = map(counters.with_every_statistic, [("user",), ("ad",), ("user", "slot")])
    counters = counters.model_copy(update={"each": tuple(each)})
    columns = tuple(Categorical(name=name) for name in sizes)
    schema = Schema(columns, (), np.zeros(0), rows, 0.05 * rows, 1, counters=counters)
    schema = schema.with_fields([Hashed(name=name, sources=(name,), size=3) for name in sizes])

    def batches(size: int = 50_000) -> Iterator[RawBatch]:
        random = np.random.default_rng(0)
        for first in range(0, rows, size):
            yield RawBatch(
                {name: pa.array(random.integers(most, size=size)) for name, most in sizes.items()},
                size,
                "log",
                Places("row", ()),
                first_row=first,
                labels=(random.random(size) < 0.05).astype(float),
                weights=np.ones(size),
                times=1.7e9 + random.random(size) * DAYS * 86400,
            )

    started = time.process_time()
    replayed = replay(Table.empty(schema), batches(), scratch, seed=0)
    for batch in batches():
        replayed.added_to(batch)
    print(sum(len(own.keys) for own in replayed.table.each), time.process_time() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["quality", "serving", "refresh", "scale", "count"])
    parser.add_argument("data_dir", nargs="?", default="")
    parser.add_argument("--runs", type=Path, help="a folder that keeps the runs for another time")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = arguments.runs or Path(folder)
        if arguments.part == "count":
            count(int(arguments.data_dir), scratch)
        elif arguments.part == "scale":
            scale()
        else:
            {"quality": quality, "serving": serving, "refresh": refresh}[arguments.part](
                Path(arguments.data_dir), scratch
            )


if __name__ == "__main__":
    main()
