import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pyarrow.csv
import pytest
from hypothesis import settings

from ctr_estimator import cli, runtime, synthetic

runtime.configure()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

RUN_PY = Path(__file__).parents[1] / "run.py"


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def ctr(capfd):
    """Run a command in this process, which spares importing TensorFlow again."""

    def run(*arguments, status=0):
        capfd.readouterr()
        result = Result(cli.run([str(argument) for argument in arguments]), *capfd.readouterr())
        assert result.status == status, result.err
        return result

    return run


@pytest.fixture(scope="session")
def spawn():
    """Start a command as a real process. Whatever is still running at the end is killed."""
    started = []

    def start(*arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(
            subprocess.Popen([sys.executable, RUN_PY, *map(str, arguments)], **pipes | options)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture(scope="session")
def small_log(tmp_path_factory):
    """A folder of train.csv, valid.csv and test.csv: a small synthetic log, a fifth of it clicks."""
    folder = tmp_path_factory.mktemp("small_log")
    for seed, (part, rows) in enumerate({"train": 6000, "valid": 1500, "test": 1003}.items()):
        pyarrow.csv.write_csv(
            synthetic.generate(rows, seed, click_rate=0.2).table, folder / f"{part}.csv"
        )
    return folder


@pytest.fixture(scope="session")
def trained(small_log, tmp_path_factory):
    """Return the run directory of a model trained on `small_log`. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("trained")

    def run_of(model):
        if not (folder / model).exists():
            logs = [
                f"--{flag}={small_log / part}.csv"
                for flag, part in (("data", "train"), ("valid", "valid"))
            ]
            columns = ["--columns=ad,site"] * (model == "mf")
            assert (
                cli.run(
                    [
                        "train",
                        f"--model={model}",
                        f"--model-dir={folder / model}",
                        "--no-trials",
                        "--epochs=6",
                        *logs,
                        *columns,
                    ]
                )
                == 0
            )
        return folder / model

    return run_of
