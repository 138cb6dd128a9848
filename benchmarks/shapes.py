"""Logs of awkward shapes, and the default command, beside another checkout of this project.

python benchmarks/shapes.py DATA_DIR OTHER_CHECKOUT [long_list] [wide] [defaults]

long_list  30,000 rows with short lists, with and without one list of 3,000 entries
wide       1,000 columns of 500 rows
defaults   `train` with no tuning flags, on the Criteo sample

The other checkout must have its C++ ops built.
"""

import argparse
import contextlib
import json
import statistics
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from measure import HERE, Measured, ours, print_header, print_row
from scipy.special import expit

from ctr_estimator.data import synthetic

ROWS, TAGS, LONG = 30_000, 3000, 3000


def train(checkout: Path, *flags: str) -> tuple[Measured, dict, Path]:
    run = Path(tempfile.mkdtemp(dir="."))
    process = ours("train", f"--model-dir={run}", *flags, checkout=checkout)
    return process, json.loads(process.out), run


def write_lists() -> None:
    random = np.random.default_rng(0)
    for seed, (name, rows) in enumerate({"valid": ROWS // 10, "short": ROWS}.items()):
        table, lengths = synthetic.generate(rows, seed).table, random.integers(1, 6, size=rows)
        tags = [[f"t{n}" for n in random.integers(TAGS, size=length)] for length in lengths]
        pq.write_table(table.append_column("tags", pa.array(tags)), f"{name}.parquet")
    tags[0] = [f"t{n}" for n in random.integers(TAGS, size=LONG)]
    pq.write_table(table.append_column("tags", pa.array(tags)), "long.parquet")


def list_costs(checkout: Path, model: str, log: str) -> list[float]:
    """Return an epoch's milliseconds, the prepared megabytes, and the seconds of `predict`."""
    data, epochs = f"--data={log}.parquet", 9 if checkout == HERE else 3
    flags = ["--valid=valid.parquet", "--no-trials", "--no-early-stop", f"--epochs={epochs}"]
    _, result, run = train(checkout, f"--model={model}", data, *flags)
    scoring = ours("predict", f"--model-dir={run}", data, "--output=scores.csv", checkout=checkout)
    return [
        1000 * statistics.median(epoch["seconds"] for epoch in result["epochs"]),
        sum(file.stat().st_size for file in run.glob("prepared/*/*")) / 1e6,
        scoring.seconds,
    ]


def long_list(criteo: Path, other: Path) -> None:
    write_lists()
    print_header("without and with the list", "an epoch, ms", "prepared, MB", "predict, s")
    for checkout, model in ((other, "fm"), (HERE, "fm"), (HERE, "ffm"), (HERE, "deepfm")):
        costs = zip(*(list_costs(checkout, model, log) for log in ("short", "long")), strict=True)
        cells = [f"{short:,.1f} and {long:,.1f} ({long / short:.2f} ×)" for short, long in costs]
        print_row(f"{model}, {'this' if checkout == HERE else 'other'} checkout", *cells)


def compare(other: Path, jobs: dict[str, list[str]]) -> None:
    print_header("job", "this checkout, s", "the other, s", "speed-up", "valid NE of each")
    for job, flags in jobs.items():
        (own, result, _), (others, others_result, _) = (train(at, *flags) for at in (HERE, other))
        seconds = f"{own.seconds:.1f}", f"{others.seconds:.1f}"
        ne = f"{result['valid']['ne']:.4f} and {others_result['valid']['ne']:.4f}"
        print_row(job, *seconds, f"{others.seconds / own.seconds:.1f} ×", ne)


def write_wide() -> None:
    random = np.random.default_rng(0)
    numbers, codes = random.normal(size=(500, 500)).round(3), random.integers(10, size=(500, 500))
    columns = {f"x{n}": column for n, column in enumerate(numbers)}
    columns |= {f"c{n}": np.char.add("v", column.astype(str)) for n, column in enumerate(codes)}
    clicked = random.random(500) < expit(numbers[0] + codes[0] % 2 - 1)
    pyarrow.csv.write_csv(pa.table(columns | {"label": 1 * clicked}), "wide.csv")


def wide(criteo: Path, other: Path) -> None:
    write_wide()
    jobs = {f"{model}, 1,000 columns": [f"--model={model}"] for model in ("fm", "ffm")}
    compare(other, {job: [*flags, "--data=wide.csv"] for job, flags in jobs.items()})


def defaults(criteo: Path, other: Path) -> None:
    logs = ["--format=criteo", f"--data={criteo}/train.tsv.gz", f"--valid={criteo}/valid.tsv.gz"]
    compare(other, {model: [f"--model={model}", *logs] for model in ("ffm", "poly2", "mlr")})


def main() -> None:
    jobs = {job.__name__: job for job in (long_list, wide, defaults)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("other_checkout", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    arguments = parser.parse_args()
    folders = (arguments.data_dir / "criteo").resolve(), arguments.other_checkout.resolve()
    for name in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            jobs[name](*folders)


if __name__ == "__main__":
    main()
