"""`eval`: a model's metrics on labelled rows, for the user and for TensorBoard."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ctr_estimator.data.held_out import VALIDATION, HeldOut
from ctr_estimator.run.state import Metrics, whole_if_near
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.drift import Drift
from ctr_estimator.scoring.meter import Meter
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import RANKING_HEADINGS, Console

METRICS = ("rows", "auc", "pr_auc", "log_loss", "ne", "calibration", "accuracy")

_FAR_OFF = 0.05  # a smaller error in calibration is not worth a warning, however certain


def evaluate(
    scorer: Scorer,
    rows: HeldOut,
    console: Console,
    curve: str | None = None,
    drift: Drift | None = None,
) -> Metrics:
    """With a `curve`, the result also goes to that run of the TensorBoard.

    With a `drift`, which takes the rows in, the model's calibration is checked too.
    """
    labels, threads = scorer.schema.labels, scorer.model.settings.threads
    meters = [scorer.meter, *(Meter(label.rate, threads) for label in labels[1:])]
    clicks, variances = np.zeros((2, len(meters)))
    with console.progress("evaluating") as advance, ExitStack() as stack:
        values = [stack.enter_context(meter.measuring()) for meter in meters]
        for scored in scorer.scored(scorer.batches(rows, drift)):
            for place, batch in enumerate([scored.of_label(x.key) for x in labels] or [scored]):
                meters[place].add(batch)
                own = batch["labels"] * batch["weights"].astype(float)
                clicks[place] += own.sum()
                variances[place] += own @ np.where(batch["labels"] == 1, batch["weights"], 1)
            advance(scored.size)
    if curve:
        folder, checkpoint = scorer.version.run.path / curve, scorer.version.checkpoint
        write_summaries(folder, values[0], checkpoint)
        for label, own in zip(labels, values, strict=True) if len(labels) > 1 else ():
            write_summaries(folder / label.key, own, checkpoint)
        tf.compat.v1.summary.FileWriterCache.clear()
    console.warn_each(scorer.notes.drain())
    names = [f'{rows.name} for "{label.name}"' for label in labels] or [rows.name]
    for name, own, total, variance in zip(names, values, clicks, variances, strict=True):
        _review(own, name, console)
        if drift and 0 < total < own["rows"]:
            rate, lines = total / own["rows"], own["rows"] * total / variance
            _check_calibration(float(own["calibration"]), rate, lines, name, console)
    metrics = plain_metrics(values[0])
    if len(labels) > 1:
        metrics["labels"] = {
            x.name: plain_metrics(own) for x, own in zip(labels, values, strict=True)
        }
    return metrics


def _review(values: dict[str, Any], rows: str, console: Console) -> None:
    """Say why some of the metrics are undefined."""
    metrics = plain_metrics(values)
    if metrics["calibration"] is None:
        console.warn(
            f"there are no clicks in {rows}, so AUC, PR AUC and calibration are undefined."
        )
    elif metrics["auc"] is None:
        console.warn(f"there are only clicks in {rows}, so AUC is undefined.")
    elif values.get("groups_with_auc") == 0:
        console.warn(f"no group of {rows} has both a click and a non-click to rank.")


def validate(version: Version, console: Console, review: bool = True) -> Metrics:
    """Return the validation metrics. A `review` warns of leaks and of miscalibration."""
    drift = Drift(version) if review else None
    metrics = evaluate(Scorer(version), VALIDATION, console, "eval_best", drift)
    if drift:
        drift.report(console)
    return metrics


def _check_calibration(
    calibration: float, rate: float, lines: float, rows: str, console: Console
) -> None:
    """The rows' click `rate` is as certain as that of so many unweighted `lines`."""
    # On this scale a rate's standard error is the same at any rate, and holds for few clicks too.
    observed, predicted = 2 * np.arcsin(np.sqrt(np.minimum([rate, calibration * rate], 1)))
    if abs(calibration - 1) > _FAR_OFF and abs(observed - predicted) * math.sqrt(lines) > 3:
        console.warn(
            f"the model is miscalibrated on {rows}: it predicts {calibration:.2f} times their "
            "clicks, which chance does not explain. Validate on the latest rows, with --valid or "
            "--time, and correct the level with --calibrate global. If the traffic has changed "
            "since training, run `update`."
        )


def plain_metrics(values: dict[str, Any]) -> Metrics:
    """Return metrics as JSON's numbers, with None for an undefined one."""
    names = (*METRICS, *RANKING_HEADINGS) if "gauc" in values else METRICS
    metrics = {name: float(values[name]) for name in names if values.get(name) is not None}
    defined = {name: value for name, value in metrics.items() if math.isfinite(value)}
    return dict.fromkeys(names) | defined | {"rows": whole_if_near(metrics["rows"])}


def write_summaries(folder: Path, values: dict[str, Any], checkpoint: Path) -> None:
    summary = tf.compat.v1.Summary.FromString(values["pr_curve"])
    summary.value[0].tag = "pr_curve"
    metrics = plain_metrics(values)
    for name, value in ({"loss": metrics["log_loss"]} | metrics).items():
        if value is not None:
            summary.value.add(tag=name, simple_value=value)
    step = tf.train.load_variable(str(checkpoint), tf.compat.v1.GraphKeys.GLOBAL_STEP)
    with tf.Graph().as_default():  # as this writer refuses to start in eager mode
        writer = tf.compat.v1.summary.FileWriterCache.get(str(folder))
    writer.add_summary(summary, step)
    writer.flush()
