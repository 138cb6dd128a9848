"""`report`: one page on a run, or on the runs of a comparison."""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from ctr_estimator.console import Console, number
from ctr_estimator.loop import comparing, explaining, held_out, page, sampling
from ctr_estimator.loop.bench import Result
from ctr_estimator.loop.curves import Curves
from ctr_estimator.loop.page import Section
from ctr_estimator.loop.probe import Probe
from ctr_estimator.loop.toml_text import toml_text
from ctr_estimator.loop.views import Chart, Lines, Series, Table
from ctr_estimator.run_dir import RunDir
from ctr_estimator.state import Metrics
from ctr_estimator.trained import Trained
from feature_builder.errors import InputError
from input_fn.log import Log
from input_fn.prepared import Prepared

_HEADINGS = {"ne": "NE", "log_loss": "log loss", "auc": "AUC", "pr_auc": "PR AUC"}


def report(
    folder: Path, open_log: Callable[[Trained], Log] | None, most_rows: int, console: Console
) -> tuple[str, Result]:
    """Return the page and its figures. Without `open_log`, each run's own rows are used."""
    comparison, runs = _open(folder)
    best, curves = runs[0], list[Curves]()
    recorded = {"valid": best.finished_model().valid, "test": best.state.test}
    metrics = {} if comparison else {name: values for name, values in recorded.items() if values}
    for run in runs:
        trained, model = Trained(run), run.state.config.model
        if open_log:
            log = open_log(trained)
            rows = held_out.of_data(log)
            metrics[f"{model} on {', '.join(log.source.paths)}"] = trained.evaluate(log, console)
        else:
            rows = held_out.of_run(trained, console)
        with Probe(trained) as probe:
            sample = sampling.draw(probe, rows, most_rows)
            scores = probe.score(sample.rows)["probability"]
            curves.append(Curves(model, scores, sample.rows["labels"], sample.rows["weights"]))
            if run is best:
                explained = explaining.explain_model(probe, sample, console)
                prepared = Prepared.load(probe.prepared_folder)

    tables = [comparing.table(comparison)] if comparison else []
    tables += [_metrics_table(metrics)] if metrics else []
    sections = [
        Section("Results", tables=tables),
        Section("Predictions", f"On {sample.description}.", charts=_prediction_charts(curves)),
        Section(
            "Learning",
            f"Importance is that of {explained['model']}, on {explained['on']}.",
            charts=[*_learning_charts(runs), *explaining.charts(explained)],
            details=[(each.title, each) for each in explaining.tables(explained, sys.maxsize)],
        ),
        Section("Data and config", details=[_columns(prepared), *map(_config, runs)]),
    ]
    title = ", ".join(run.state.config.model for run in runs) + f" in {folder}"
    is_synthetic = comparison["synthetic"] if comparison else not best.state.config.data
    text = page.html(title, _subtitle(best, prepared, is_synthetic), sections)
    return text, {"comparison": comparison, "metrics": metrics, "explained": explained}


def _open(folder: Path) -> tuple[Result | None, list[RunDir]]:
    """Return the comparison, if the folder holds one, and the runs, the best first."""
    if not (file := folder / comparing.FILE).is_file():
        return None, [RunDir.open(folder)]
    try:
        comparison = json.loads(file.read_bytes())
        names = [entry["model"] for entry in comparison["models"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{file} is damaged, or not ours. Run `compare` again.") from error
    return comparison, [RunDir.open(folder / name) for name in names]


def _subtitle(run: RunDir, prepared: Prepared, is_synthetic: bool) -> str:
    schema, state = prepared.schema, run.state
    log = "the built-in synthetic log" if is_synthetic else ", ".join(state.config.data)
    updates = f" Updates since training: {len(state.updates)}." * bool(state.updates)
    return (
        f"Trained on {log}: {schema.rows:,.0f} rows, {schema.clicks / schema.rows:.2%} clicks, "
        f"{len(schema.columns)} columns, {len(schema.counts):,} ids.{updates}"
    )


def _metrics_table(metrics: dict[str, Metrics]) -> Table:
    keys = [*_HEADINGS, "calibration", "accuracy"]
    rows = [
        (name, f"{values['rows']:,.0f}", *(number(values[key]) for key in keys))
        for name, values in metrics.items()
    ]
    header = ("", "rows", *(_HEADINGS.get(key, key) for key in keys))
    return Table("NE is 1 for a constant, and lower is better.", header, rows)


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
    series, alone = [], len(runs) == 1
    for run in runs:
        model = run.state.config.model
        epochs = [] if model == "gbdt" else run.state.progress.epochs  # its one epoch is idle
        x, valid = [epoch.epoch for epoch in epochs], [epoch.valid["ne"] or 0 for epoch in epochs]
        series.append(Series("valid" if alone else model, x, valid))
        if alone:
            series.append(Series("train", x, [epoch.train_ne for epoch in epochs], dashed=True))
    chart = Lines("Learning curves", "epoch", "NE" if alone else "valid NE", series)
    return [chart] if any(each.x for each in series) else []


def _columns(prepared: Prepared) -> tuple[str, Table]:
    rows = [
        (each.name, each.kind, f"{each.distinct:,}", f"{each.missing_share:.1%}", f"{each.ids:,}")
        for each in prepared.manifest.columns
    ]
    header = ("column", "kind", "distinct", "missing", "ids")
    return "Columns", Table(prepared.manifest.split, header, rows, text_columns=2)


def _config(run: RunDir) -> tuple[str, str]:
    config, settings = run.state.config, run.finished_model().settings
    text = (
        f"{toml_text(config.model_dump())}\n# What the defaults, trials and calibration came to\n"
        f"[settings]\n{toml_text(settings.model_dump())}"
    )
    return f"Resolved config of {config.model}", text
