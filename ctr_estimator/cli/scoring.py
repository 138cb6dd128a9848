"""The commands that score rows. Each imports TensorFlow only if it needs it."""

import dataclasses
import functools
from typing import Annotated, Any

import typer

from ctr_estimator.cli.options import Data, Invocation, ModelDir, ModelVersion, Spreadsheet, command
from ctr_estimator.config import Config, Reading
from ctr_estimator.run.state import Metrics
from ctr_estimator.system.console import RANKING_HEADINGS, Console, number
from feature_builder.errors import InputError

_SLICES_SHOWN = 30

Threads = Annotated[
    int | None, typer.Option(help=Config.model_fields["threads"].description, min=1, max=256)
]
Replay = Annotated[
    bool,
    typer.Option(
        "--replay", help="Refresh the counters as the labelled log's time passes. Stores nothing."
    ),
]
Baseline = Annotated[
    str | None,
    typer.Option(
        help="Compare with this column of probabilities, such as production's.", metavar="COLUMN"
    ),
]


@command(Reading)
def evaluate(
    call: Invocation,
    model_dir: ModelDir,
    data: Data,
    by: Annotated[
        list[str] | None,
        typer.Option(help="Also give each value of these columns its metrics.", metavar="A,B"),
    ] = None,
    baseline: Baseline = None,
    group: Annotated[
        str | None,
        typer.Option(
            help="Rank within this column's groups, and resample by them. By default, the run's.",
            metavar="COLUMN",
        ),
    ] = None,
    replay: Replay = False,
    model_version: ModelVersion = None,
    threads: Threads = None,
) -> None:
    """Print the metrics of the exported model on a labelled log."""
    _check_replay(replay, data)
    scorer, console = (
        call.log_scorer(model_dir, model_version, threads, [] if replay else data),
        call.console,
    )
    from ctr_estimator.data import held_out
    from ctr_estimator.scoring.baseline import compare_with_baseline, verdict
    from ctr_estimator.scoring.drift import Drift
    from ctr_estimator.scoring.evaluate import evaluate
    from ctr_estimator.scoring.slices import evaluate_slices

    run, compared, breakdowns = scorer.version.run, {}, []
    group = group or run.state.config.group

    @functools.cache
    def rows_in(groups: str | None) -> held_out.HeldOut:
        rows = held_out.of_data(run, data, call.flags | {"group": groups, "metric": "ne"}, console)
        return dataclasses.replace(rows, is_replayed=replay)

    # The ranking metrics are those of --by, and otherwise those of --group.
    rows, drift = rows_in(None if by else group), Drift(scorer.version)
    if baseline:
        compared = compare_with_baseline(scorer, rows_in(group), baseline, console)
    if by:
        breakdowns = evaluate_slices(scorer, rows, by, group, console)
        scorer.notes.drain()  # which the last pass will find again
        compared = {key: value for key, value in compared.items() if key not in RANKING_HEADINGS}
    metrics = evaluate(scorer, rows, console, drift=drift)

    def show() -> None:
        for sliced in breakdowns:
            _show_slices(console, metrics, sliced)
        if compared:
            console.metrics({"model": metrics, f'baseline "{baseline}"': compared})
            console.say(verdict(compared))
        elif not breakdowns:
            console.metrics({"all": metrics})

    result: dict[str, Any] = metrics | (breakdowns[-1] if breakdowns else {})
    if compared:
        result["baseline"] = compared
    if len(breakdowns) > 1:
        result["breakdowns"] = breakdowns
    result |= {"version": scorer.version.number, "drift": drift.report(console)}
    call.report(result, show)


@command(Reading)
def predict(
    call: Invocation,
    model_dir: ModelDir,
    data: Data,
    keep: Annotated[
        list[str] | None, typer.Option(help="Columns to copy to the output.", metavar="A,B")
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            help="A .csv, .tsv, .jsonl, .parquet or .orc file. By default, CSV on standard output.",
            metavar="PATH",
        ),
    ] = None,
    threshold: Annotated[
        float, typer.Option(help="Class is 1 from this probability up.", min=0, max=1)
    ] = 0.5,
    spreadsheet: Spreadsheet = False,
    replay: Replay = False,
    model_version: ModelVersion = None,
    threads: Threads = None,
) -> None:
    """Write each row's click probability and class, in order. Needs no label."""
    _check_replay(replay, data)
    output = None if output == "-" else output
    if call.as_json and not output:
        raise InputError("predict --json needs --output, as the CSV would share standard output.")
    call.check_output(output, data, model_dir)
    from ctr_estimator.scoring.outputs import Output

    target = Output.named(output)
    scorer = call.log_scorer(model_dir, model_version, threads, [] if replay else data)
    console = call.console if output else Console()
    from ctr_estimator.data import held_out, logs
    from ctr_estimator.scoring.drift import Drift
    from ctr_estimator.scoring.predict import write_predictions

    reading = logs.reading(scorer.version.run.state, data, call.flags)
    log, drift = logs.open_unlabelled(reading, data, keep or ()), Drift(scorer.version)
    if replay:
        ungrouped = reading.replace(group=None, metric="ne")
        labelled = held_out.open_for(scorer.version.run, ungrouped, data, console)
        source = dataclasses.replace(labelled.source, keep=log.source.keep)
        log = dataclasses.replace(labelled, source=source)
    rows = write_predictions(
        scorer,
        log,
        target,
        console,
        drift,
        threshold=threshold,
        spreadsheet=spreadsheet,
        replay=replay,
    )
    result = {
        "rows": rows,
        "output": str(output),
        "version": scorer.version.number,
        "drift": drift.report(console),
    }
    call.report(result, lambda: console.say(f"Wrote {rows:,} rows to {output}."))


def _check_replay(replay: bool, data: list[str]) -> None:
    if replay and "-" in data:
        raise InputError("--replay reads the log twice, so not standard input. Save it to a file.")


def _show_slices(console: Console, metrics: Metrics, sliced: dict[str, Any]) -> None:
    largest = list(sliced["slices"].items())[:_SLICES_SHOWN]
    named = {"<all>": metrics | {"own_ne": sliced["own_ne"]}}
    console.metrics(named | {value or "<missing>": own for value, own in largest}, sliced["by"])
    if sliced["binned"]:
        console.say(f'Cut into ranges. If its numbers are ids, pass --group "{sliced["by"]}" too.')
    if more := sliced["groups"] - len(largest):
        console.say(f"... and {more:,} smaller slices; see --json.")
    console.say(
        f"GAUC {number(sliced['gauc'])}, over the {sliced['groups_with_auc']:,} of "
        f"{sliced['groups']:,} groups that have both clicks and non-clicks."
    )
    means = (
        f"{name} {number(sliced[key])}" for key, name in RANKING_HEADINGS.items() if key != "gauc"
    )
    console.say(
        f"{', '.join(means)}, over all groups, of which {sliced['groups_with_click']:,} have a "
        "click. A group with none counts as 0."
    )
