"""`eval`: a model's metrics on labelled rows. Nothing here imports TensorFlow."""

import math
from contextlib import ExitStack
from typing import Any

import numpy as np

from ctr_estimator.data.held_out import HeldOut
from ctr_estimator.run.state import Metrics, whole_if_near
from ctr_estimator.scoring.drift import Drift
from ctr_estimator.scoring.log_scorer import LogScorer
from ctr_estimator.scoring.meter import Meter
from ctr_estimator.system.console import RANKING_HEADINGS, Console

METRICS = ("rows", "auc", "pr_auc", "log_loss", "ne", "calibration", "accuracy")

_FAR_OFF = 0.05  # a smaller error in calibration is not worth a warning, however certain


def evaluate(
    scorer: LogScorer, rows: HeldOut, console: Console, drift: Drift | None = None
) -> Metrics:
    """With a `drift`, which takes the rows in, the model's calibration is checked too."""
    return by_label(scorer, measured(scorer, rows, console, drift))


def measured(
    scorer: LogScorer, rows: HeldOut, console: Console, drift: Drift | None
) -> list[dict[str, Any]]:
    """Return what the `Meter` of each label has found."""
    labels, threads = scorer.schema.labels, scorer.model.settings.threads
    meters = [scorer.meter, *(Meter(label.rate, threads) for label in labels[1:])]
    clicks, variances = np.zeros((2, len(meters)))
    with console.progress("evaluating") as advance, ExitStack() as stack:
        values = [stack.enter_context(meter.measuring()) for meter in meters]
        for encoded in scorer.batches(rows, drift):
            scored = encoded | scorer.score(encoded)
            for place, batch in enumerate([scored.of_label(x.key) for x in labels] or [scored]):
                meters[place].add(batch)
                own = batch["labels"] * batch["weights"].astype(float)
                clicks[place] += own.sum()
                variances[place] += own @ np.where(batch["labels"] == 1, batch["weights"], 1)
            advance(scored.size)
    console.warn_each(scorer.notes.drain())
    names = [f'{rows.name} for "{label.name}"' for label in labels] or [rows.name]
    for name, own, total, variance in zip(names, values, clicks, variances, strict=True):
        _review(own, name, console)
        if drift and 0 < total < own["rows"]:
            rate, lines = total / own["rows"], own["rows"] * total / variance
            _check_calibration(float(own["calibration"]), rate, lines, name, console)
    return values


def by_label(scorer: LogScorer, values: list[dict[str, Any]]) -> Metrics:
    """Return the first label's metrics. If there are more, those of all are under `labels`."""
    metrics, labels = plain_metrics(values[0]), scorer.schema.labels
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
