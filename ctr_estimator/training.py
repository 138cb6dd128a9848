"""`train`: prepare, settle the settings, run the epochs, publish, and test. Each step resumes."""

import math
from pathlib import Path
from typing import Any

import tensorflow as tf

from ctr_estimator import logs, runtime, synthetic
from ctr_estimator.config import Config
from ctr_estimator.console import Console
from ctr_estimator.defaults import default_settings, has_kernel
from ctr_estimator.engine import Engine
from ctr_estimator.epochs import is_finished, show_epoch, train_epochs
from ctr_estimator.preparing import data_summary, prepare_run, with_paths
from ctr_estimator.publishing import publish
from ctr_estimator.run_dir import RunDir
from ctr_estimator.sizes import check_memory
from ctr_estimator.state import Metrics
from ctr_estimator.trained import Trained, explain_undefined
from ctr_estimator.trials import search
from feature_builder.errors import InputError
from input_fn.dataset import input_fn
from input_fn.prepared import Prepared
from input_fn.readers import list_files
from model_fn import kernels

Summary = dict[str, Any]  # what `train --json` prints

_FAR_WORSE = 1.1  # times a constant's loss


def train(
    config: Config,
    console: Console,
    *,
    overwrite: bool = False,
    like: Path | None = None,
    export: bool = True,
) -> Summary:
    """`like` is another run, whose prepared data is shared if it fits."""
    list_files([*config.data, *config.valid, *config.test])
    fused = use_kernel(config, console)
    with RunDir.writing(config.directory, create=config) as run:
        prepared = prepare_run(run, config, console, overwrite=overwrite, like=like)
        engine = settle(run, prepared, console, fused=fused)
        if resume(run, engine, prepared, console):
            train_epochs(run, engine, prepared, console)
        return conclude(run, engine, prepared, console, export)


def resume(run: RunDir, engine: Engine, prepared: Prepared, console: Console) -> bool:
    """Show the epochs so far, and tell whether the engine has more to train."""
    progress = run.state.progress
    finished = is_finished(progress, run.state.config, prepared.train.rows)
    if run.state.updates:
        console.say(f"{run.path} has been updated since it was trained, and trains no further.")
    elif progress.latest:
        console.say(f"{run.path} has finished training." if finished else f"Resuming {run.path}.")
    for epoch in progress.epochs:
        show_epoch(console, epoch)
    if finished or run.state.updates:
        return False
    run.state.settings = engine.settings
    return True


def settle(
    run: RunDir, prepared: Prepared, console: Console, *, fused: bool, machines: int = 1
) -> Engine:
    """Return the run's engine. Its settings are chosen once, and kept for every resumption."""
    state, config, layout = run.state, run.state.config, prepared.schema.layout()
    settings = state.settings or default_settings(config, layout, prepared.train.rows)
    engine = Engine(config.model, prepared.schema, settings)
    engine = engine.with_settings(fused=fused, threads=config.threads or runtime.default_threads())
    check_memory(config.model, layout, engine.settings, machines)
    if not state.settings:
        engine, state.trials = search(engine, prepared, config, console)
        state.settings = engine.settings
        run.commit()
    return engine


def conclude(
    run: RunDir, engine: Engine, prepared: Prepared, console: Console, export: bool = True
) -> Summary:
    """Publish the best checkpoint, unless that is done, and score the test log."""
    state, config, progress = run.state, run.state.config, run.state.progress
    assert progress.best
    gone = export and state.exported and not (run.path / state.exported.export).exists()
    if not state.updates and (
        gone or not state.exported or state.exported.checkpoint != progress.best
    ):
        state.exported = publish(run, engine, prepared, progress.best, console, export)
        state.test = None
        run.commit()
    exported = run.finished_model()
    run.point_at(exported.checkpoint)
    run.sweep()
    if config.model != "gbdt":
        stopped = len(progress.epochs) < config.epochs
        console.say(
            "Stopped early: valid NE no longer fell. " * stopped
            + f"Kept epoch {progress.best_epoch}."
        )
    if exported.valid:
        explain_undefined(console, exported.valid, "the validation rows")
        if _loses_to_a_constant(exported.valid, run.path / exported.prepared):
            console.warn(
                "the model is far worse than a constant. Lower --learning-rate, or check the data."
            )

    summary: Summary = {
        "model": config.model,
        "data": data_summary(prepared),
        "valid": exported.valid,
        "test": None,
        "export": str(run.path / exported.export),
        "epochs": [epoch.model_dump() for epoch in progress.epochs],
        "best_epoch": progress.best_epoch,
        "kernel": "fused" if state.settings and state.settings.fused else "stock",
        "settings": exported.settings.model_dump(exclude={"output", "fused"}),
    }
    if test := with_paths(run, config).test:
        trained = Trained(run, config.threads)
        reading = trained.reading(
            test, {"skip_bad_rows": config.skip_bad_rows, "decimal": config.decimal}
        )
        state.test = trained.evaluate(logs.open_held_out(reading, test, console), console, "test")
        summary["test"] = state.test
        run.commit()
    if not config.data:
        best_ne = synthetic.demo_log("test").best_ne(engine.layout.click_rate)
        summary["synthetic"] = {"best_possible_test_ne": best_ne}
    return summary


def _loses_to_a_constant(valid: Metrics, prepared_folder: Path) -> bool:
    """A high NE is not enough: a constant has one too, on rows whose click rate differs."""
    if (valid["ne"] or 0) <= _FAR_WORSE:
        return False
    prepared = Prepared.load(prepared_folder)
    rate, loss, rows = prepared.schema.layout().click_rate, 0.0, 0.0
    for features, labels in input_fn(prepared.valid, shuffle=False).as_numpy_iterator():
        loss -= features["weights"] @ (labels * math.log(rate) + (1 - labels) * math.log1p(-rate))
        rows += features["weights"].sum()
    return bool((valid["log_loss"] or 0) > _FAR_WORSE * loss / rows)


def use_kernel(config: Config, console: Console) -> bool:
    if config.kernel == "stock" or (config.kernel == "auto" and not has_kernel(config)):
        return False
    if not has_kernel(config):
        raise InputError(
            "--kernel fused trains LR, FM, FFM and their kin, by adagrad with no --l1 or --l21."
        )
    if (reason := kernels.unavailable()) is None:
        return config.kernel == "fused" or not tf.config.list_logical_devices("GPU")
    remedy = "Install a C++ compiler, then reinstall ctr-estimator."
    if config.kernel == "fused":
        raise InputError(f"--kernel fused: {reason}. {remedy}")
    console.warn(f"training on stock ops, which are several times slower: {reason}. {remedy}")
    return False
