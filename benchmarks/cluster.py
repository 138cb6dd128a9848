"""What each task of a cluster spends on preparing a log and on training FFM.

python benchmarks/cluster.py DATA_DIR [OTHER_CHECKOUT]

A chief, a worker and two parameter servers run on this machine's loopback interface, at default
settings. They share its cores, so the figures are CPU time and bytes, not wall time. The log is
that of speed.py. OTHER_CHECKOUT is a built checkout of another commit, to compare with.
"""

import argparse
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
from measure import RUN_PY, ours, print_header, print_row
from speed import ROWS, make_log

EPOCHS = 2  # the first builds the graphs, and is not measured
TASKS = {"chief": ("chief", 0), "worker": ("worker", 0), "ps 0": ("ps", 0), "ps 1": ("ps", 1)}
TRAINERS, SERVERS = ("chief", "worker"), ("ps 0", "ps 1")


@dataclass(frozen=True)
class Spent:
    seconds: dict[str, float]  # of CPU, by task
    traffic: int  # bytes

    def __sub__(self, earlier: "Spent") -> "Spent":
        seconds = {task: own - earlier.seconds[task] for task, own in self.seconds.items()}
        return Spent(seconds, self.traffic - earlier.traffic)

    def of(self, *tasks: str) -> float:
        return sum(self.seconds[task] for task in tasks)


class Cluster:
    """Within `with`, the four tasks run `train` in the folder."""

    def __init__(self, run_py: Path, folder: Path, options: list[str]) -> None:
        self._command = [sys.executable, run_py, "train", f"--model-dir={folder}/run", *options]
        self.folder, self._ports = folder, dict(zip(TASKS, free_ports(len(TASKS)), strict=True))

    def __enter__(self) -> "Cluster":
        self.folder.mkdir()
        self._processes = {task: self._start(task) for task in TASKS}
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
            process.wait()

    def when(self, condition: Callable[[], object]) -> Spent:
        """Wait for the condition, and return what has been spent by then."""
        while not condition():
            for task, process in self._processes.items():
                if process.status() == psutil.STATUS_ZOMBIE and not condition():
                    sys.exit(f"{task} has ended:\n{self.output(task)}")
            time.sleep(0.02)
        seconds = {task: sum(own.cpu_times()[:2]) for task, own in self._processes.items()}
        return Spent(seconds, psutil.net_io_counters(pernic=True)["lo"].bytes_sent)

    def output(self, task: str) -> str:
        return (self.folder / task).read_text()

    def state(self) -> dict:
        return json.loads((self.folder / "run/run.json").read_bytes())

    def _start(self, task: str) -> psutil.Popen:
        jobs: dict[str, list[str]] = {}
        for name, (role, _) in TASKS.items():
            jobs.setdefault(role, []).append(f"127.0.0.1:{self._ports[name]}")
        role, index = TASKS[task]
        described = json.dumps({"cluster": jobs, "task": {"type": role, "index": index}})
        with (self.folder / task).open("w") as output:
            environment = os.environ | {"TF_CONFIG": described}
            return psutil.Popen(
                self._command, env=environment, stdout=output, stderr=subprocess.STDOUT
            )


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = (socket.create_server(("127.0.0.1", 0)) for _ in range(count))
        return [stack.enter_context(server).getsockname()[1] for server in servers]


def measure_cluster(run_py: Path, folder: Path, options: list[str]) -> dict[str, str]:
    # One more epoch is asked for than is measured, so that no task has begun to end.
    with Cluster(run_py, folder, [*options, f"--epochs={EPOCHS + 1}"]) as cluster:
        formed = cluster.when(lambda: all("listens" in cluster.output(task) for task in TASKS))
        hashed = cluster.when((folder / "run/prepared").exists)
        counted = cluster.when(lambda: "% clicks" in cluster.output("chief"))
        encoded = cluster.when(lambda: cluster.state()["prepared"])
        first = cluster.when(lambda: cluster.state()["progress"]["epochs"])
        last = cluster.when(lambda: len(cluster.state()["progress"]["epochs"]) >= EPOCHS)
        valid = cluster.state()["progress"]["epochs"][EPOCHS - 1]["valid"]
        (share,) = re.findall(r"trains on ([\d,]+) rows", cluster.output("worker"))
    epochs, rows = last - first, ROWS * (EPOCHS - 1)
    worker_rows = int(share.replace(",", "")) * (EPOCHS - 1)
    return {
        "hashing the files, rows a CPU second": f"{ROWS / (hashed - formed).of('chief'):,.0f}",
        **preparation("counting", counted - hashed),
        **preparation("encoding", encoded - counted),
        "a worker's rows a CPU second": f"{worker_rows / epochs.of('worker'):,.0f}",
        "the servers' rows a CPU second": f"{rows / epochs.of(*SERVERS):,.0f}",
        "traffic, bytes a row": f"{epochs.traffic / rows:,.0f}",
        f"valid NE after epoch {EPOCHS}": f"{valid['ne']:.4f}",
    }


def preparation(step: str, spent: Spent) -> dict[str, str]:
    total = spent.of(*TRAINERS)
    return {
        f"{step}, rows a CPU second": f"{ROWS / total:,.0f}",
        f"{step}, the worker's part of that CPU time": f"{spent.of('worker') / total:.0%}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("other", type=Path, nargs="?")
    arguments = parser.parse_args()
    checkouts = {"this checkout": RUN_PY}
    if arguments.other:
        checkouts["the other"] = arguments.other.resolve() / "run.py"
    with tempfile.TemporaryDirectory() as name:
        folder, criteo = Path(name), arguments.data.resolve() / "criteo"
        make_log(criteo, folder / "raw.tsv")
        options = [f"--data={folder}/raw.tsv", f"--valid={criteo}/valid.tsv.gz", "--format=criteo"]
        options += ["--model=ffm", "--no-trials", "--no-early-stop"]
        columns = [
            measure_cluster(run_py, folder / title, options) for title, run_py in checkouts.items()
        ]
        print_header("", *checkouts)
        for figure in columns[0]:
            print_row(figure, *(column[figure] for column in columns))
        alone = ours("train", f"--model-dir={folder}/alone", f"--epochs={EPOCHS}", *options)
    ne = json.loads(alone.out)["epochs"][-1]["valid"]["ne"]
    print(f"\nOne machine's valid NE after epoch {EPOCHS} is {ne:.4f}.")


if __name__ == "__main__":
    main()
