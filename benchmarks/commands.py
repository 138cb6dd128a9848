"""The time of whole commands, beside another checkout of this project, or beside a plainer input.

python benchmarks/commands.py DATA_DIR [JOB ...] [--other CHECKOUT] [--rounds 3]

ffm, gbdt_ffm, deepfm  `train` with the defaults, on criteo or beauty
million                `train` for one epoch, on a million rows shaped like Criteo's
predict                1,000 rows of criteo, by a run that has an ONNX file
files                  `prepare` of criteo in 1,000 CSV files, against the same rows in one

The other checkout needs its C++ ops built. The two sides take turns.
"""

import argparse
import contextlib
import functools
import gzip
import json
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import scale
from measure import RUN_PY, Measured, logs_in, measure, print_header, print_row, spread
from quality import READING
from untuned_peer import CRITEO

Side = Callable[[], Measured]
JOBS = ("ffm", "gbdt_ffm", "deepfm", "million", "predict", "files")


def run(program: Path, *arguments: object) -> Measured:
    return measure(sys.executable, program, *arguments, "--json")


def anew(program: Path, *arguments: object) -> Measured:
    shutil.rmtree("run", ignore_errors=True)
    return run(program, *arguments, "--model-dir=run")


def criteo_lines(data: Path, part: str) -> list[bytes]:
    return gzip.decompress((data / f"criteo/{part}.tsv.gz").read_bytes()).splitlines(True)


def side(job: str, program: Path, data: Path) -> Side:
    if job == "million":
        if not Path("log.tsv").exists():
            scale.write("log.tsv", scale.criteo_shaped(1_000_000))
        flags = ["--format=criteo", "--epochs=1", "--data=log.tsv"]
        return functools.partial(anew, program, "train", *flags)
    name = "beauty" if job == "deepfm" else "criteo"
    flags = [*logs_in(data / name)[:2], *READING[name]]
    if job != "predict":
        return functools.partial(anew, program, "train", f"--model={job}", *flags)
    Path("rows.tsv").write_bytes(b"".join(criteo_lines(data, "test")[:1000]))
    folder = f"--model-dir={tempfile.mkdtemp(dir='.')}"
    run(program, "train", "--no-trials", "--epochs=1", "--onnx", folder, *flags)
    return functools.partial(run, program, "predict", folder, "--data=rows.tsv", "--output=out.csv")


def in_files(count: int, data: Path) -> Side:
    lines, header = criteo_lines(data, "train"), ",".join(CRITEO).encode() + b"\n"
    (folder := Path(str(count))).mkdir()
    size = len(lines) // count
    for number in range(count):
        rows = b"".join(lines[number * size :][:size]).replace(b"\t", b",")
        (folder / f"{number:04}.csv").write_bytes(header + rows)
    return functools.partial(anew, RUN_PY, "prepare", f"--data={folder}")


def report(job: str, sides: list[Side], rounds: int) -> None:
    runs = list(zip(*([each() for each in sides] for _ in range(rounds)), strict=True))
    cells = []
    for unit in ("seconds", "cpu"):
        own, other = ([getattr(each, unit) for each in column] for column in runs)
        ratio = statistics.median(other) / statistics.median(own)
        cells += [spread(own, ".1f"), spread(other, ".1f"), f"{ratio:.2f} ×"]
    valid = [json.loads(column[0].out).get("valid") for column in runs]
    print_row(job, *cells, " and ".join(f"{each['ne']:.4f}" for each in valid if each))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--other", type=Path, default=RUN_PY.parent)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    data, programs = arguments.data_dir.resolve(), (RUN_PY, arguments.other.resolve() / "run.py")
    compared = ("the other's", "speed-up")
    print_header("job", "seconds", *compared, "CPU seconds", *compared, "valid NE")
    for job in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            if job == "files":
                sides = [in_files(count, data) for count in (1000, 1)]
            else:
                sides = [side(job, program, data) for program in programs]
            report(job, sides, arguments.rounds)


if __name__ == "__main__":
    main()
