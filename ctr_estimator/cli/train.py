"""The commands that write a run. Each imports TensorFlow only once it runs."""

import os
import shlex
import sys
import time
from typing import Any

import psutil

from ctr_estimator import cluster
from ctr_estimator.cli.options import Invocation, command
from ctr_estimator.config import Config
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.members import members_table
from ctr_estimator.system import runtime
from ctr_estimator.system.console import Console
from model_fn.registry import spec_of


@command(Config)
def train(call: Invocation) -> None:
    """Prepare, train with early stopping, evaluate and export. Run it again to resume."""
    config = call.config()
    if tasks := cluster.Cluster.from_environment():
        summary = cluster.train(tasks, config, call.console, overwrite=call.overwrite)
    else:
        from ctr_estimator.train import train as train_alone
        from ctr_estimator.train.defaults import has_kernel

        if has_kernel(config) and config.kernel != "stock":
            runtime.leave_out_onednn()
        spent = time.time() - psutil.Process().create_time()
        summary = train_alone(config, call.console, overwrite=call.overwrite, seconds_spent=spent)
    if summary:
        log = (*config.test, *config.data, str(config.directory / "synthetic/test.csv"))[0]
        call.report(summary, lambda: _show_run(call.console, summary, str(config.directory), log))


@command(Config)
def prepare(call: Invocation) -> None:
    """Infer the features and write the TFRecords. `train` goes on from there."""
    config = call.config()
    from ctr_estimator.data.prepare_run import data_summary, prepare_run
    from ctr_estimator.run.placement import check_outside

    check_outside(config.directory, [*config.data, *config.valid, *config.test])
    with RunDir.writing(config.directory, create=config) as run:
        prepared = prepare_run(run, config, call.console, overwrite=call.overwrite)
    result = {
        "data": data_summary(prepared),
        "columns": prepared.manifest.model_dump()["columns"],
        "prepared": str(prepared.folder),
    }
    rows = f"{prepared.train.rows:,} training and {prepared.valid.rows:,} validation rows"
    call.report(result, lambda: call.console.say(f"Prepared {rows} in {prepared.folder}."))


def _show_run(console: Console, summary: dict[str, Any], folder: str, log: str) -> None:
    if spec_of(summary["model"]).is_blend:
        members_table(summary["members"]).show(console)
    console.say()
    label = "synthetic " if "synthetic" in summary else ""
    console.metrics({label + part: summary[part] for part in ("valid", "test") if summary[part]})
    if "synthetic" in summary:
        best = summary["synthetic"]["best_possible_test_ne"]
        console.say(f"The best possible NE on this synthetic test log is {best:.4f}.")
    console.say()
    console.say(f"Exported {summary['export']}. Next:")
    runner = "uv run " if "UV_RUN_RECURSION_DEPTH" in os.environ else ""
    program = (
        f"python {shlex.quote(sys.argv[0])}" if sys.argv[0].endswith(".py") else "ctr-estimator"
    )
    folder = shlex.quote(folder)
    console.say(f"  {runner}tensorboard --logdir {folder}")
    scoring = f"--data {shlex.quote(log)} --output predictions.csv"
    console.say(f"  {runner}{program} predict --model-dir {folder} {scoring}")
    console.say(f"  {runner}{program} serve --model-dir {folder} --port 8501")
