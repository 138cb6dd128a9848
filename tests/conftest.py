import gc
import io
import itertools
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest
from hypothesis import settings

from ctr_estimator import cli
from ctr_estimator.data import synthetic
from ctr_estimator.system import runtime

# Tests run side by side, and OpenMP's spinning would slow them tenfold.
os.environ["OMP_WAIT_POLICY"] = "passive"
runtime.configure()
gc.set_threshold(100_000)  # as the command line does
USUAL_ENVIRONMENT = dict(os.environ)
# These suit many small graphs. `spawn` runs commands without them, as users do.
runtime.leave_out_onednn()
os.environ["TF_NUM_INTEROP_THREADS"] = "1"
os.environ["TF2ONNX_CATCH_ERRORS"] = "FALSE"  # or tf2onnx copies the graph before each optimizer
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

RUN_PY = Path(__file__).parents[1] / "run.py"


def pytest_collection_finish():
    """TensorFlow notes the Python stack of every op, which under pytest is a tenth of the work."""
    if tf_stack := sys.modules.get("tensorflow.python.util.tf_stack"):
        stack = tf_stack.extract_stack()
        tf_stack.extract_stack = lambda stacklevel=1: stack
        sys.modules["tensorflow"].debugging.disable_traceback_filtering()
    gc.freeze()  # or each full collection would spend half a second on the modules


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
        options.setdefault("env", USUAL_ENVIRONMENT)
        started.append(
            subprocess.Popen([sys.executable, RUN_PY, *map(str, arguments)], **pipes | options)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture(scope="session")
def small_log(tmp_path_factory):
    """A folder of train.csv, valid.csv and test.csv: synthetic rows, a fifth of them clicks."""
    folder = tmp_path_factory.mktemp("small_log")
    for seed, (part, rows) in enumerate({"train": 6000, "valid": 1500, "test": 1003}.items()):
        pyarrow.csv.write_csv(
            synthetic.generate(rows, seed, click_rate=0.2).table, folder / f"{part}.csv"
        )
    return folder


@pytest.fixture(scope="session")
def log_flags(small_log):
    parts = {"data": "train", "valid": "valid", "test": "test"}
    return [*(f"--{flag}={small_log / part}.csv" for flag, part in parts.items()), "--threads=1"]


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
            columns = ["--columns=ad,site"] if model == "mf" else []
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


@pytest.fixture(scope="session")
def write_day(tmp_path_factory):
    """Write a later day of `small_log`'s world as a CSV, after a change to its frame."""
    folder, numbers = tmp_path_factory.mktemp("days"), itertools.count()

    def write(seed, change=lambda day: day, rows=4000):
        day = synthetic.generate(rows, 100 + seed, click_rate=0.2).table.to_pandas()
        path = folder / f"day{next(numbers)}.csv"
        change(day).to_csv(path, index=False)
        return path

    return write


@pytest.fixture(scope="session")
def snapshot():
    """Return every file of a folder with its content."""

    def take(folder):
        paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
        return {path: path.read_bytes() for path in paths}

    return take


@pytest.fixture(scope="session")
def unpack_example(tmp_path_factory):
    """Return a folder in which an example's wheel is unpacked, as an installer would leave it."""

    def unpack(name):
        folder = tmp_path_factory.mktemp("example")
        source = shutil.copytree(RUN_PY.parent / "examples" / name, folder / "source")
        build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
        subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
        shutil.unpack_archive(next(source.glob("dist/*.whl")), folder / "site", "zip")
        return folder / "site"

    return unpack


@pytest.fixture(scope="session")
def example_package(unpack_example):
    return unpack_example("nfm")


@pytest.fixture
def fit(ctr, tmp_path):
    """Train a quick model on a frame, a file's text or a path. Return its directory and result."""
    numbers = itertools.count()

    def run(data, *flags, model="lr", status=0):
        folder = tmp_path / f"run{next(numbers)}"
        if not isinstance(data, Path):
            text = data if isinstance(data, str) else data.to_csv(index=False)
            data = folder.with_suffix(".csv")
            data.write_bytes(text.encode())
        quick = ["--no-trials", "--epochs=3", "--json", f"--model={model}"]
        return folder, ctr(
            "train", *quick, "--data", data, "--model-dir", folder, *flags, status=status
        )

    return run


@pytest.fixture
def predict(ctr, tmp_path):
    """Return the probabilities that `predict` gives a frame, a file's text or a path."""

    def run(folder, data, *flags):
        if not isinstance(data, Path):
            text = data if isinstance(data, str) else data.to_csv(index=False)
            data = tmp_path / "to_predict.csv"
            data.write_bytes(text.encode())
        out = ctr("predict", "--model-dir", folder, "--data", data, *flags).out
        return pd.read_csv(io.StringIO(out))["probability"].to_numpy()

    return run


@pytest.fixture(scope="session")
def call_export():
    """Call a signature of a run's newest export, through TensorFlow's own session loader."""
    import tensorflow as tf

    def call(folder, inputs, signature="serving_default", output="probability"):
        version = max(folder.glob("export/[0-9]*"), key=lambda path: int(path.name))
        with tf.compat.v1.Session(graph=tf.Graph()) as session:
            graph = tf.compat.v1.saved_model.load(session, ["serve"], str(version))
            wanted, feed = graph.signature_def[signature], {}
            for name, tensor in wanted.inputs.items():
                cells = inputs[name]
                if isinstance(cells, pd.Series):
                    cells = cells.fillna("").astype(str) if tensor.dtype == tf.string else cells
                    cells = cells.to_list()
                feed[tensor.name] = cells
            return session.run(wanted.outputs[output].name, feed)

    return call


@pytest.fixture(scope="session")
def history_rows():
    """Make rows whose click is likely if the item is of a kind with one of the history's."""

    def make(count, seed=0, items=60, longest=8):
        random = np.random.default_rng(seed)
        lengths = random.integers(longest + 1, size=count)
        histories = [random.integers(items, size=length) for length in lengths]
        item = random.integers(items, size=count)
        matches = [own // 2 in history // 2 for own, history in zip(item, histories, strict=True)]
        return pd.DataFrame(
            {
                "item": [f"i{n}" for n in item],
                "kind": [f"k{n // 2}" for n in item],
                "items": [[f"i{n}" for n in history] for history in histories],
                "kinds": [[f"k{n // 2}" for n in history] for history in histories],
                "label": (random.random(count) < np.where(matches, 0.9, 0.1)).astype(int),
            }
        )

    return make
