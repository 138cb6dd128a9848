"""`train`, from a raw log to an export. Each step resumes.

Nothing here imports TensorFlow before it is needed, so that it loads while the log is counted.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from ctr_estimator.config import Config, seconds_in
from ctr_estimator.data.prepare_run import prepare_run
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.placement import check_outside
from ctr_estimator.system.console import Console
from ctr_estimator.train.overwrite import restoring_on
from feature_builder.deadline import Deadline
from feature_builder.errors import InputError
from input_fn.files import list_files

_SECONDS_TO_EXPORT, _TIME_TO_FINISH = 8, 0.1


def train(
    config: Config,
    console: Console,
    *,
    overwrite: bool = False,
    export: bool = True,
    on_prepared: Callable[[RunDir], None] = lambda run: None,
    undo_on: type[BaseException] = InputError,
    seconds_spent: float = 0,
) -> dict[str, Any]:
    """Return what `train --json` prints.

    After a failure of the type `undo_on`, an overwritten model is back. After others, the new one
    can be resumed. The `seconds_spent` so far count toward any time limit.
    """
    limit = seconds_in(config.time_limit or "never")
    end = Deadline.after(limit - seconds_spent)
    deadline = Deadline.after(limit - seconds_spent - _seconds_to_finish(config, limit))
    logs = [*config.data, *config.valid, *config.test]
    check_outside(config.directory, logs)
    list_files(logs)
    _refuse_early(config, console)
    with (
        RunDir.writing(config.directory, create=config) as run,
        restoring_on(undo_on, run) if overwrite and run.current else nullcontext(),
    ):
        prepared = prepare_run(run, config, console, overwrite=overwrite, deadline=deadline)
        on_prepared(run)
        from ctr_estimator.train.pipeline import train_prepared

        summary = train_prepared(run, prepared, console, export, deadline)
    if end.has_passed:
        console.warn(
            f"this took {math.ceil(-end.seconds_left)} s longer than --time-limit "
            f"{config.time_limit}, as reading the logs and exporting cannot be cut short. Allow "
            "more time, or train on fewer rows with --sample-rate."
        )
    return summary


def _seconds_to_finish(config: Config, limit: float) -> float:
    """Set time aside for the calibration, the export and the test."""
    least = _SECONDS_TO_EXPORT * (2 if config.onnx else 1)
    return least + _TIME_TO_FINISH * limit if math.isfinite(limit) else 0


def _refuse_early(config: Config, console: Console) -> None:
    """Check the options that may be impossible, before the log is read."""
    if config.kernel == "fused":
        from ctr_estimator.train.one_model import use_kernel

        use_kernel(config, console)
    if config.onnx:
        from ctr_estimator.export.onnx import check_options

        check_options(config)
