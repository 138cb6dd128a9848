"""`--model auto` beside the tools that a user would pick who does not want to tune.

uv run --group peers python benchmarks/auto.py DATA_DIR PEER_PYTHON [--sets A,B] [--plot FILE]

PEER_PYTHON is the Python of an environment that has catboost and autogluon.tabular, with its
extras lightgbm, catboost and xgboost. `--plot` also draws NE against time on the first set.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from counters import seconds_to_score
from measure import Measured, logs_in, measure, ours, print_header, print_row
from untuned_peer import CRITEO

from ctr_estimator.serving.model import Model
from ctr_estimator.system.runtime import configure, default_threads
from model_fn.registry import BUILT_IN

HERE = Path(__file__).parent
READING = {
    "criteo": ["--format=criteo"],
    "census": [],
    "amazon": [],
    "beauty": ["--history=item_history=item_id", "--history=category_history=category_id"],
    "news": ["--ignore=impression_id", "--refresh=1h"],
    "kuairand": ["--label=click", "--ignore=long_view,like,profile_enter", "--refresh=1h"],
}
CLOCKED = {"news": "label", "kuairand": "click"}
FLAT = ("criteo", "census", "amazon")
QUICKER = [["lr"], ["gbdt"], *(["auto", f"--time-limit={n}s"] for n in (30, 60))]


class Result(NamedTuple):
    tool: str
    ne: float
    process: Measured


def train(folder: Path, run: Path, model: str, *flags: str) -> Result:
    given = [f"--model={model}", f"--model-dir={run}", *READING[folder.name], *flags]
    process = ours("train", *logs_in(folder), *given)
    return Result(" ".join([model, *flags]), json.loads(process.out)["test"]["ne"], process)


def results(folder: Path, runs: Path, arguments: argparse.Namespace, plots: bool) -> Iterator:
    def peer(tool: str, python: object, script: str, *given: object) -> Result:
        with tempfile.TemporaryDirectory() as scratch:
            environment = os.environ | {"USER": "benchmark"}  # which xLearn insists on
            process = measure(python, HERE / script, *given, cwd=scratch, env=environment)
        return Result(tool, float(process.out.split()[-1]), process)

    yield train(folder, runs / "auto", "auto")
    if label := CLOCKED.get(folder.name):
        yield train(folder, runs / "gbdt", "gbdt")
        yield peer("LightGBM with counters", sys.executable, "counter_peer.py", folder, label, 3600)
    if folder.name not in FLAT:
        return
    yield train(folder, runs / "ffm", "ffm")
    for number, flags in enumerate(QUICKER if plots else [["gbdt"]]):
        yield train(folder, runs / str(number), *flags)
    for tool in ["CatBoost", *["AutoGluon"] * arguments.autogluon, *["LightGBM", "xLearn"] * plots]:
        python = arguments.peer_python if tool in ("CatBoost", "AutoGluon") else sys.executable
        yield peer(tool, python, "untuned_peer.py", tool.lower(), folder, default_threads())


def latencies(folder: Path, runs: Path) -> Iterator[list[str]]:
    """Time 100 candidates from their parsed rows to their scores, in turns."""

    options = {"sep": "\t", "names": CRITEO} if folder.name == "criteo" else {}
    frame = pd.read_csv(next(folder.glob("test*")), nrows=100, **options).drop(columns="label")
    rows = json.loads(frame.to_json(orient="records"))

    def usual_seconds(model: Model) -> float:
        """Several calls in a row, so that it has the cache to itself as it would in a server."""
        return statistics.median(seconds_to_score(model, rows) for _ in range(20))

    exports = [
        Path(json.loads(ours("export", f"--model-dir={runs / model}", "--onnx").out)["export"])
        for model in ("ffm", "auto")
    ]
    for runtime in ("onnx", "tensorflow"):
        served = [Model(export, 1, 1, runtime) for export in exports]
        rounds = [[usual_seconds(each) for each in served] for _ in range(10)]
        ffm, auto = (1000 * statistics.median(own) for own in zip(*rounds, strict=True))
        yield [folder.name, runtime, f"{ffm:.2f}", f"{auto:.2f}", f"{auto / ffm:.1f} ×"]


def plot(found: list[Result], title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for is_ours, name, colour in ((True, "ctr-estimator", "#1f6fb2"), (False, "peers", "#c8553d")):
        own = [each for each in found if (each.tool.split()[0] in BUILT_IN) == is_ours]
        axes.scatter([x.process.seconds for x in own], [x.ne for x in own], c=colour, label=name)
    for each in found:
        place = each.process.seconds, each.ne
        offset, side = ((-6, -3), "right") if " " in each.tool else ((6, -3), "left")
        axes.annotate(each.tool, place, offset, textcoords="offset points", ha=side, fontsize=8)
    axes.set(xscale="log", xlabel="seconds for the whole command", ylabel="test NE", title=title)
    axes.margins(x=0.15)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("peer_python", type=Path)
    parser.add_argument("--sets", default=",".join(READING))
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--autogluon", action=argparse.BooleanOptionalAction, default=True)
    configure()
    arguments, timings = parser.parse_args(), []
    print_header("set", "tool", "test NE", "seconds", "CPU seconds")
    for place, name in enumerate(arguments.sets.split(",")):
        folder, plots = (arguments.data_dir / name).resolve(), bool(arguments.plot) and not place
        with tempfile.TemporaryDirectory() as runs:
            found = []
            for tool, ne, process in results(folder, Path(runs), arguments, plots):
                print_row(name, tool, f"{ne:.4f}", *process.times)
                found.append(Result(tool, ne, process))
            timings += latencies(folder, Path(runs)) if name in FLAT else []
        if plots:
            plot(found, f"{name}, with no tuning", arguments.plot)
    print_header("set", "runtime", "100 candidates by `ffm`, ms", "by `auto`, ms", "ratio")
    for row in timings:
        print_row(*row)


if __name__ == "__main__":
    main()
