"""Run a command, and measure its wall clock, CPU time and peak memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

RUN_PY = Path(__file__).resolve().parents[1] / "run.py"


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu: float  # seconds, over all of its threads and children
    gigabytes: float
    out: str

    @property
    def times(self) -> tuple[str, str]:
        return f"{self.seconds:.0f}", f"{self.cpu:.0f}"


def measure(*command: object, statuses: tuple[int, ...] = (0,), **options: object) -> Measured:
    # A child's peak starts from its parent's, so a small go-between starts it.
    launcher = (
        "import resource, subprocess, sys; status = subprocess.call(sys.argv[2:]);"
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); file = open(sys.argv[1], 'w');"
        "print(used.ru_utime + used.ru_stime, used.ru_maxrss, file=file, flush=True);"
        "sys.exit(status)"
    )
    with tempfile.NamedTemporaryFile("r") as usage:
        os.sync()  # or this command would pay for the last one's writes
        started = time.perf_counter()
        arguments = [sys.executable, "-S", "-c", launcher, usage.name, *map(str, command)]
        done = subprocess.run(arguments, capture_output=True, text=True, check=False, **options)
        seconds = time.perf_counter() - started
        if done.returncode not in statuses:
            sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
        cpu, kilobytes = map(float, usage.read().split())
        return Measured(seconds, cpu, kilobytes * 1024 / 1e9, done.stdout)


def ours(*arguments: object, **options: object) -> Measured:
    return measure(sys.executable, RUN_PY, *arguments, "--json", **options)


def logs_in(folder: Path) -> list[str]:
    """Return the options that name a set's training, validation and test logs."""
    parts = {"data": "train", "valid": "valid", "test": "test"}
    return [f"--{flag}={folder / part}*" for flag, part in parts.items()]


def print_header(*names: str) -> None:
    """Start a Markdown table."""
    print()
    print_row(*names)
    print("|---" * len(names) + "|")


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def spread(values: list[float], layout: str) -> str:
    """Format the median, with the least and the greatest in brackets."""
    return (
        f"{statistics.median(values):{layout}} ({min(values):{layout}} to {max(values):{layout}})"
    )
