"""Write metrics to a run's TensorBoard."""

from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorboard.plugins.pr_curve import summary as pr_curve

from ctr_estimator.data.held_out import VALIDATION, HeldOut
from ctr_estimator.run.state import Metrics
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.drift import Drift
from ctr_estimator.scoring.evaluate import by_label, measured, plain_metrics
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import Console


def validate(version: Version, console: Console, review: bool = True) -> Metrics:
    """Return the validation metrics. A `review` warns of leaks and of miscalibration."""
    drift = Drift(version) if review else None
    metrics = evaluate_to("eval_best", version, VALIDATION, console, drift)
    if drift:
        drift.report(console)
    return metrics


def evaluate_to(
    curve: str, version: Version, rows: HeldOut, console: Console, drift: Drift | None
) -> Metrics:
    """As `evaluate`. The result also goes to the TensorBoard run named `curve`."""
    scorer, folder = Scorer(version), version.run.path / curve
    values, labels = measured(scorer, rows, console, drift), scorer.schema.labels
    step = tf.train.load_variable(str(version.checkpoint), tf.compat.v1.GraphKeys.GLOBAL_STEP)
    write_summaries(folder, values[0], step)
    for label, own in zip(labels, values, strict=True) if len(labels) > 1 else ():
        write_summaries(folder / label.key, own, step)
    tf.compat.v1.summary.FileWriterCache.clear()
    return by_label(scorer, values)


def write_summaries(folder: Path, values: dict[str, Any], step: int) -> None:
    """The `values` are those of a `Meter`."""
    summary, metrics = _pr_curve(*values["pr_counts"]), plain_metrics(values)
    for name, value in ({"loss": metrics["log_loss"]} | metrics).items():
        if value is not None:
            summary.value.add(tag=name, simple_value=value)
    with tf.Graph().as_default():  # as this writer refuses to start in eager mode
        writer = tf.compat.v1.summary.FileWriterCache.get(str(folder))
    writer.add_summary(summary, step)
    writer.flush()


def _pr_curve(hits: np.ndarray, false_alarms: np.ndarray) -> tf.compat.v1.Summary:
    chosen = hits + false_alarms
    summary = pr_curve.raw_data_pb(
        "pr_curve",
        true_positive_counts=hits,
        false_positive_counts=false_alarms,
        true_negative_counts=false_alarms[0] - false_alarms,
        false_negative_counts=hits[0] - hits,
        precision=hits / np.where(chosen > 0, chosen, 1),
        recall=hits / (hits[0] or 1),
        num_thresholds=len(hits),
    )
    summary.value[0].tag = "pr_curve"
    return summary
