"""`train`, once the data is prepared: choose settings, run the epochs, publish, and test."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from ctr_estimator.data import held_out, synthetic
from ctr_estimator.data.prepare_run import data_summary, with_paths
from ctr_estimator.ensemble.missing_shifts import with_all_fitted
from ctr_estimator.estimator import Model
from ctr_estimator.export.columns import ONNX_FILE
from ctr_estimator.export.publishing import delete_old_exports
from ctr_estimator.export.release import release, release_again
from ctr_estimator.run.checkpoint import check_checkpoint
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.members import NOT_SHOWN, member_results
from ctr_estimator.run.state import Metrics
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.drift import Drift
from ctr_estimator.scoring.summaries import evaluate_to, validate
from ctr_estimator.system.console import Console
from ctr_estimator.train.members import Trainer
from ctr_estimator.train.one_model import train_model, use_kernel
from feature_builder.counters import duration_name
from feature_builder.deadline import Deadline
from input_fn.manifest import Prepared

Summary = dict[str, Any]  # what `train --json` prints

_FAR_WORSE = 1.1  # times a constant's loss


def train_prepared(
    run: RunDir, prepared: Prepared, console: Console, export: bool, deadline: Deadline
) -> Summary:
    config, fused = run.state.config, use_kernel(run.state.config, console)
    if config.spec.is_blend or prepared.schema.labels:
        best = Trainer(run, console, fused).train(prepared, deadline)
        return _finish(run, lambda: best, prepared, console, export)
    model = train_model(run, prepared, console, fused=fused, deadline=deadline)
    return finish(run, model, prepared, console, export)


def finish(
    run: RunDir, model: Model, prepared: Prepared, console: Console, export: bool = True
) -> Summary:
    """Publish the best checkpoint of a run's only model, unless that is done, and test it."""

    def best() -> Version:
        check_checkpoint(checkpoint := run.path / str(run.state.progress.best))
        return with_all_fitted(Version(run, model, checkpoint, prepared.folder), console)

    return _finish(run, best, prepared, console, export)


def _finish(
    run: RunDir, best: Callable[[], Version], prepared: Prepared, console: Console, export: bool
) -> Summary:
    state, config, progress = run.state, run.state.config, run.state.progress
    current = run.current
    is_published = (
        current
        and current.checkpoint == progress.best
        and (current.number in run.exports or not export)
    )
    if not (is_published or state.was_updated):
        version = _publish(best(), console, export)
    else:
        if export and state.onnx and not (run.path / run.published().export / ONNX_FILE).exists():
            release_again(run, None, "export")
        version = Version.current(run, config.threads)
    exported = version.record
    run.point_at(exported.checkpoint)
    run.sweep()
    delete_old_exports(run, config.keep_exports)
    if exported.valid and _loses_to_a_constant(exported.valid, version.data):
        console.warn(
            "the model is far worse than a constant. Lower --learning-rate, or check the data."
        )

    summary: Summary = {
        "model": config.model,
        "data": data_summary(prepared),
        "valid": exported.valid,
        "test": None,
        "export": str(run.path / exported.export),
        "version": exported.number,
        "epochs": [epoch.model_dump() for epoch in progress.epochs],
        "best_epoch": progress.best_epoch,
        "kernel": "fused"
        if any(own.settings and own.settings.fused for own in (state, *state.members.values()))
        else "stock",
        "settings": version.model.settings.model_dump(exclude=NOT_SHOWN),
    }
    if state.members:
        summary["members"] = member_results(state, exported)
    if counters := version.model.schema.counters:
        summary["counters"] = {each.name: each.feature_names for each in counters.each}
    if test := with_paths(run, config).test:
        rows = held_out.of_own_log(run, held_out.TEST_ROWS, test, console)
        drift = Drift(version)
        if counters:
            every = duration_name(counters.refresh)
            console.say(
                f"The test rows are replayed, with a refresh of the counters every {every}."
            )
        exported.test = evaluate_to("eval_test", version, rows, console, drift if export else None)
        summary |= {"test": exported.test, "drift": drift.report(console)}
        run.commit()
    if not config.data:
        best_ne = synthetic.demo_log("test", config.needs_clock).best_ne(prepared.schema.click_rate)
        summary["synthetic"] = {"best_possible_test_ne": best_ne}
    return summary


def _publish(best: Version, console: Console, export: bool) -> Version:
    """A study's trial skips the SavedModel and the warnings. `train` would add them later."""
    run, parent = best.run, best.run.current
    files = [file.path for file in run.state.learned]
    history = {"parent": parent.number} if parent and parent.number else {"files": files}
    valid = validate(best, console, export)
    record = release(
        best, export, made_by="train", valid=valid, sha256s=run.state.sha256s, **history
    )
    return dataclasses.replace(best, number=record.number)


def _loses_to_a_constant(valid: Metrics, prepared: Prepared) -> bool:
    """A high NE is not enough: a constant has one too, on rows whose click rate differs."""
    if (valid["ne"] or 0) <= _FAR_WORSE:
        return False
    rate = prepared.schema.layout().click_rate
    clicks = sum(prepared.schema.labelled(rows).clicks.sum() for rows in prepared.valid.batches())
    valid_rate = clicks / (valid["rows"] or 1)
    constants_loss = -valid_rate * math.log(rate) - (1 - valid_rate) * math.log1p(-rate)
    return bool((valid["log_loss"] or 0) > _FAR_WORSE * constants_loss)
