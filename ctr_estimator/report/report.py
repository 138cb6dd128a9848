"""`report`: one page on a run, or on the runs of a comparison."""

import json
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from ctr_estimator.data import held_out
from ctr_estimator.experiments import compare
from ctr_estimator.explain import explain, sampling
from ctr_estimator.report import page
from ctr_estimator.report.page import Section
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.members import member_results, members_table
from ctr_estimator.run.state import Metrics
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.baseline import baseline_scores, compare_with_baseline, verdict
from ctr_estimator.scoring.evaluate import evaluate, plain_metrics
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import Console, metrics_table
from ctr_estimator.system.views import Chart, Lines, Result, Series, Table
from feature_builder.errors import InputError, plural
from feature_builder.inference.infer import COLUMN_HEADINGS
from input_fn.manifest import Manifest

_POINTS = 300
_CLICKS_A_BIN = 40
_MOST_BINS = 20


class Curves:
    """ROC, precision-recall and reliability curves of scored rows. Labels may be click rates."""

    def __init__(
        self, name: str, probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> None:
        # Rows of one score are one step, the highest score first.
        scores, step = np.unique(-probabilities.astype(float), return_inverse=True)
        self._name, self._scores = name, -scores
        self._rows, self._clicks = np.bincount(step, weights), np.bincount(step, weights * labels)

    @property
    def has_both_labels(self) -> bool:
        return 0 < self._clicks.sum() < self._rows.sum()

    def roc(self) -> Series:
        misses, hits = (np.append(0, x.cumsum()) for x in (self._rows - self._clicks, self._clicks))
        return self._thinned(misses / misses[-1], hits / hits[-1])

    def precision_recall(self) -> Series:
        hits = self._clicks.cumsum()
        return self._thinned(hits / hits[-1], hits / self._rows.cumsum())

    def reliability(self) -> Series:
        """Bins hold equal rows, and are few enough that each has some clicks."""
        scarcer = min(self._clicks.sum(), self._rows.sum() - self._clicks.sum())
        bins = np.clip(scarcer // _CLICKS_A_BIN, 2, _MOST_BINS)
        middles = (self._rows.cumsum() - self._rows / 2) / self._rows.sum()
        _, place = np.unique(np.floor(middles * bins), return_inverse=True)
        rows, predicted, clicks = (
            np.bincount(place, x) for x in (self._rows, self._rows * self._scores, self._clicks)
        )
        return Series(self._name, (predicted / rows).tolist(), (clicks / rows).tolist())

    def _thinned(self, x: np.ndarray, y: np.ndarray) -> Series:
        """Keep points evenly spaced along the curve."""
        length = np.append(0, np.hypot(np.diff(x), np.diff(y)).cumsum())
        kept = np.unique(np.searchsorted(length, np.linspace(0, length[-1], _POINTS)))
        return Series(self._name, x[kept].tolist(), y[kept].tolist())


def report(
    folder: Path,
    number: int | None,
    data: Sequence[str],
    reading: dict[str, Any],
    most_rows: int,
    console: Console,
    baseline: str | None = None,
) -> tuple[str, Result]:
    """Return the page and its figures. Without `data`, each run's own rows are used.

    The best run is compared with the `baseline` column.
    """
    comparison, runs = _open(folder)
    metrics, labels = dict[str, Metrics](), dict[str, str]()
    curves, versions = list[Curves](), list[Version]()
    compared: Result = {}
    of_labels = defaultdict[str, list[Curves]](list)  # after the first
    for run in runs:
        scorer, model = Scorer.open(run.path, number), run.state.config.model
        versions.append(scorer.version)
        rows = held_out.of_data(run, data, reading, console)
        if not comparison:
            metrics, labels = _recorded(scorer.version)
        # An update has no figures for the rows that the charts show.
        where, is_compared = ", ".join(data) or rows.name, baseline and run is runs[0]
        if data or is_compared or (not comparison and _is_updated(scorer.version)):
            name = f"{model} on {where}"
            metrics[name] = evaluate(scorer, rows, console)
            labels[name] = f"version {scorer.version.number} of {name}"
        sample = sampling.draw(scorer, rows, most_rows)
        scored = sample.rows | scorer.score(sample.rows)
        curves.append(Curves(model, scored["probability"], scored["labels"], scored["weights"]))
        for label in scorer.schema.labels[1:]:
            own = scored.of_label(label.key)
            scores = scored[label.output]
            of_labels[label.name].append(Curves(model, scores, own["labels"], own["weights"]))
        if baseline and is_compared:
            compared = compare_with_baseline(scorer, rows, baseline, console)
            name = f'baseline "{baseline}"'
            metrics[name], labels[name] = plain_metrics(compared), f"{name} on {where}"
            assert sample.raw
            scores = baseline_scores(sample.raw, baseline, rows.decimal)
            curves.append(Curves(name, scores, sample.rows["labels"], sample.rows["weights"]))
        if run is runs[0]:
            explained = explain.explain_model(scorer, sample, console)

    best = versions[0]
    assert best.run.state.prepared
    first_log = Manifest.load(best.run.path / best.run.state.prepared)
    whose = "Each model" if comparison else f"Version {best.number}"
    tables = [compare.table(comparison)] if comparison else []
    if metrics:
        title = "NE is 1 for a constant, and lower is better."
        labelled = {labels[name]: values for name, values in metrics.items()}
        tables.append(Table(title, *metrics_table(labelled), note=_baseline_note(compared)))
    if best.run.state.config.spec.is_blend:
        tables.append(members_table(member_results(best.run.state, best.record)))
    learning = f"Importance is that of version {best.number} of {explained['model']}, on "
    learning += f"{explained['on']}. Learning curves are those of `train`, before any update."
    sections = [
        Section("Results", tables=tables),
        Section(
            "Predictions", f"{whose}, on {sample.description}.", charts=_prediction_charts(curves)
        ),
        *(
            Section(f'Predictions of "{name}"', charts=_prediction_charts(own))
            for name, own in of_labels.items()
        ),
        Section(
            "Learning",
            learning,
            charts=[*_learning_charts(runs), *explain.charts(explained)],
            details=[(each.title, each) for each in explain.tables(explained, sys.maxsize)],
        ),
        Section("Data and config", details=[_columns(first_log), *map(_config, versions)]),
    ]
    title = ", ".join(run.state.config.model for run in runs) + f" in {folder}"
    is_synthetic = comparison["synthetic"] if comparison else not best.run.state.config.data
    text = page.html(title, _subtitle(best, first_log, is_synthetic), sections)
    result = {"comparison": comparison, "metrics": metrics, "explained": explained}
    return text, result | {"version": best.number} | ({"baseline": compared} if compared else {})


def _baseline_note(compared: Result) -> str:
    if not compared:
        return ""
    caveat = " The baseline is also a feature of the model." if compared["is_feature"] else ""
    return verdict(compared) + caveat


def _recorded(version: Version) -> tuple[dict[str, Metrics], dict[str, str]]:
    """Return the metrics that were measured when a version was made, and a label for each."""
    valid = "the --valid of its update" if _is_updated(version) else "the validation rows"
    labels = {"valid": valid, "test": "the test rows"}
    metrics = {"valid": version.record.valid, "test": version.record.test}
    return (
        {name: values for name, values in metrics.items() if values},
        {name: f"version {version.number} on {rows}" for name, rows in labels.items()},
    )


def _is_updated(version: Version) -> bool:
    return version.run.state.original(version.record).made_by == "update"


def _open(folder: Path) -> tuple[Result | None, list[RunDir]]:
    """Return the comparison, if the folder holds one, and the runs, the best first."""
    if not (file := folder / compare.FILE).is_file():
        return None, [RunDir.open(folder)]
    try:
        comparison = json.loads(file.read_bytes())
        names = [entry["model"] for entry in comparison["models"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged, or not ours. Run `compare` again.") from error
    return comparison, [RunDir.open(folder / name) for name in names]


def _subtitle(version: Version, first_log: Manifest, is_synthetic: bool) -> str:
    schema, state, totals = version.model.schema, version.run.state, first_log.totals
    log = "the built-in synthetic log" if is_synthetic else ", ".join(state.config.data)
    text = (
        f"Version {version.number}, with {len(schema.columns)} columns and {len(schema.counts):,} "
        f"ids. Trained on {log}: {totals.train_rows:,.0f} rows, "
        f"{totals.train_clicks / totals.train_rows:.2%} clicks."
    )
    if updates := version.record.updates:
        files = state.original(version.record).files
        text += (
            f" Since updated {plural(updates, 'time')}{f', last on {files[-1]}' if files else ''}."
        )
    return text


def _prediction_charts(curves: Sequence[Curves]) -> list[Chart]:
    reliability = [each.reliability() for each in curves]
    charts: list[Chart] = [
        Lines("Reliability", "predicted click rate", "observed", reliability, diagonal=True)
    ]
    if all(each.has_both_labels for each in curves):
        roc, pr = [each.roc() for each in curves], [each.precision_recall() for each in curves]
        charts.append(Lines("ROC", "false positive rate", "true positive rate", roc, diagonal=True))
        charts.append(Lines("Precision and recall", "recall", "precision", pr))
    return charts


def _learning_charts(runs: Sequence[RunDir]) -> list[Chart]:
    curves = {
        f"{name} in {run.state.config.model}" if run.state.members else name: progress
        for run in runs
        for name, progress in run.state.curves.items()
        if run.state.config.of_member(name).spec.has_weights
    }
    series, alone = [], len(runs) == len(curves) == 1
    for model, progress in curves.items():
        epochs = progress.epochs
        x, valid = [epoch.epoch for epoch in epochs], [epoch.valid["ne"] or 0 for epoch in epochs]
        series.append(Series("valid" if alone else model, x, valid))
        if alone:
            series.append(Series("train", x, [epoch.train_ne for epoch in epochs], dashed=True))
    chart = Lines("Learning curves", "epoch", "NE" if alone else "valid NE", series)
    return [chart] if any(each.x for each in series) else []


def _columns(first_log: Manifest) -> tuple[str, Table]:
    rows = [each.cells() for each in first_log.columns]
    table = Table(first_log.split, COLUMN_HEADINGS, rows, text_columns=2)
    return "Columns, in the log of `train`", table


def _config(version: Version) -> tuple[str, str]:
    config, settings = version.run.state.config, version.model.settings
    chosen = tomli_w.dumps({"settings": settings.model_dump()})
    text = f"{config.toml()}\n# What the defaults, the search and calibration came to\n{chosen}"
    return f"Resolved config of {config.model}", text
