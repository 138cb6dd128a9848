"""Time and peak memory as a log grows, beside Arrow merely reading the same file.

python benchmarks/scale.py [rows] [distinct] [table] [sampling]

rows      train FFM for an epoch, then predict, on 1M and 10M Criteo-shaped rows
distinct  prepare a column of 100M distinct values
table     train, restore, export and update a table above 2 GB
sampling  an epoch with --negative-rate 0.1 against one without, at a click rate of 2%
"""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from measure import Measured, measure, ours, print_header, print_row
from scipy.special import expit

from ctr_estimator.data import synthetic

CHUNK = 500_000
# Long-tailed ids, from a handful of values to millions, as in Criteo's 26 categorical columns.
LEVELS = np.geomspace(4, 10_000_000, 26).astype(int)
ARROW_READ = """
import sys, pyarrow as pa, pyarrow.csv as csv
names = [str(n) for n in range(int(sys.argv[2]))]
text = csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
options = csv.ReadOptions(column_names=names), csv.ParseOptions(delimiter="\\t"), text
for _ in csv.open_csv(sys.argv[1], *options):
    pass
"""


def hexadecimal(numbers: np.ndarray) -> pa.Array:
    """Scramble numbers below 2^32, one to one, into eight hex digits."""
    text = (numbers * 2_654_435_761 % 2**32).astype(">u4").tobytes().hex().encode()
    return pa.array(np.frombuffer(text, "S8")).cast(pa.string())


def criteo_shaped(rows: int) -> Iterator[pa.Table]:
    random = np.random.default_rng(0)
    for _ in range(rows // CHUNK):
        counts = [(random.pareto(1.2, CHUNK) * 2**n).astype(int) for n in range(13)]
        ids = [(levels ** (random.random(CHUNK) ** 1.5)).astype(int) for levels in LEVELS]
        logits = sum(np.sin(column * (n + 1.0)) for n, column in enumerate(ids)) / 4 - 1
        columns = [1 * (random.random(CHUNK) < expit(logits - logits.mean() - 1))]
        columns += [pa.array(column, mask=random.random(CHUNK) < 0.2) for column in counts]
        yield pa.table([*columns, *map(hexadecimal, ids)], names=[str(n) for n in range(40)])


def write(path: str, tables: Iterable[pa.Table]) -> None:
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with Path(path).open("wb") as file:
        for table in tables:
            pyarrow.csv.write_csv(table, file, options)


def report(job: str, run: Measured, read: Measured | None = None) -> None:
    ratio = f"{run.seconds / read.seconds:.1f} ×" if read else ""
    print_row(job, f"{run.seconds:.1f}", ratio, f"{run.gigabytes:.2f}")


def rows() -> None:
    for count in (1_000_000, 10_000_000):
        write("log.tsv", criteo_shaped(count))
        read = measure(sys.executable, "-c", ARROW_READ, "log.tsv", 40)
        log = ["--data=log.tsv", f"--model-dir={count}"]
        train = ours("train", "--model=ffm", "--format=criteo", "--epochs=1", *log)
        ids = len(np.load(f"{count}/prepared/1/counts.npy"))
        report(f"train, {count:,} rows, {ids:,} ids", train, read)
        report(f"predict, {count:,} rows", ours("predict", *log, "--output=scores.csv"), read)


def distinct() -> None:
    chunks = np.arange(100_000_000).reshape(-1, CHUNK)
    write("log.tsv", (pa.table({"label": row % 7 // 6, "id": hexadecimal(row)}) for row in chunks))
    read = measure(sys.executable, "-c", ARROW_READ, "log.tsv", 2)
    run = ours("prepare", "--data=log.tsv", "--names=label,id", "--model-dir=run")
    report(
        f"prepare, {json.loads(run.out)['columns'][0]['distinct']:,} distinct training values",
        run,
        read,
    )


def table() -> None:
    pyarrow.csv.write_csv(synthetic.generate(600_000).table, "log.csv")
    Path("wide.toml").write_text("[features.user]\nhash_buckets = 9_000_000")
    log = ["--data=log.csv", "--model-dir=run"]
    train = ["train", "--model=fm", "--factor-dim=64", "--config=wide.toml", "--no-trials", *log]
    report("train and export a 2.3 GB table", ours(*train, "--epochs=1"))
    report("restore it and train on", ours(*train, "--epochs=2"))
    report("evaluate it", ours("eval", *log))
    pyarrow.csv.write_csv(synthetic.generate(50_000, seed=1).table, "day.csv")
    report("update it", ours("update", "--data=day.csv", "--model-dir=run", "--force"))


def sampling() -> None:
    for seed, part in enumerate(("train", "test")):
        pyarrow.csv.write_csv(
            synthetic.generate(1_000_000, seed, click_rate=0.02).table, f"{part}.csv"
        )
    for rate in (1, 0.1):
        run = ours(
            "train",
            "--data=train.csv",
            "--test=test.csv",
            f"--negative-rate={rate}",
            f"--model-dir={rate}",
            "--factor-dim=4",
        )
        result = json.loads(run.out)
        epoch, test = np.median([epoch["seconds"] for epoch in result["epochs"]]), result["test"]
        found = f"test NE {test['ne']:.4f}, calibration {test['calibration']:.3f}"
        report(f"--negative-rate {rate}: {epoch:.3f} s an epoch, {found}", run)


def main() -> None:
    jobs = {job.__name__: job for job in (rows, distinct, table, sampling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["rows"])
    chosen = [jobs[name] for name in parser.parse_args().jobs]
    print_header("job", "seconds", "against Arrow's read", "peak GB")
    for job in chosen:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            job()


if __name__ == "__main__":
    main()
