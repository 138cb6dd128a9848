"""The commands that take a log to a served model. Each imports TensorFlow only once it runs."""

import contextlib
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ctr_estimator import cluster, files
from ctr_estimator.cli.options import Data, Invocation, ModelDir, Overwrite, command
from ctr_estimator.config import Config, Reading
from ctr_estimator.console import Console, number
from ctr_estimator.run_dir import RunDir
from ctr_estimator.state import Metrics
from feature_builder.errors import InputError

Spreadsheet = Annotated[
    bool, typer.Option("--spreadsheet", help="Escape cells that would run as formulas.")
]

_SLICES_SHOWN = 30


@command(Config)
def train(call: Invocation, overwrite: Overwrite = False) -> None:
    """Prepare, train with early stopping, evaluate and export. Run it again to resume."""
    config = call.config()
    if tasks := cluster.Cluster.from_environment():
        summary = cluster.train(tasks, config, call.console, overwrite=overwrite)
    else:
        from ctr_estimator import training

        summary = training.train(config, call.console, overwrite=overwrite)
    if summary:
        call.report(summary, lambda: _show_run(call.console, config, summary))


@command(Config)
def prepare(call: Invocation, overwrite: Overwrite = False) -> None:
    """Infer the features and write the TFRecords. `train` goes on from there."""
    config = call.config()
    from ctr_estimator.preparing import data_summary, prepare_run

    with RunDir.writing(config.directory, create=config) as run:
        prepared = prepare_run(run, config, call.console, overwrite=overwrite)
    result = {
        "data": data_summary(prepared),
        "columns": prepared.manifest.model_dump()["columns"],
        "prepared": str(prepared.folder),
    }
    rows = f"{prepared.train.rows:,} training and {prepared.valid.rows:,} validation rows"
    call.report(result, lambda: call.console.say(f"Prepared {rows} in {prepared.folder}."))


@command(Reading)
def evaluate(
    call: Invocation,
    model_dir: ModelDir,
    data: Data,
    by: Annotated[
        str | None,
        typer.Option(help="Also give each value of this column its metrics.", metavar="COL"),
    ] = None,
) -> None:
    """Print the metrics of the exported model on a labelled log."""
    run = RunDir.open(model_dir)
    from ctr_estimator import logs
    from ctr_estimator.trained import Trained

    trained = Trained(run)
    log = logs.open_held_out(trained.reading(data, call.flags), data, call.console)
    if by is None:
        metrics = trained.evaluate(log, call.console)
        return call.report(metrics, lambda: show_metrics(call.console, {"all": metrics}))
    from ctr_estimator.slices import evaluate_slices

    sliced = evaluate_slices(trained, log, by, call.console)
    metrics = trained.evaluate(log, call.console)
    return call.report(metrics | sliced, lambda: _show_slices(call.console, metrics, sliced))


@command(Reading)
def update(
    call: Invocation,
    model_dir: ModelDir,
    data: Data,
    valid: Annotated[
        list[str] | None, typer.Option(help="A log to validate and calibrate on.", metavar="PATH")
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Learn a file even if it was learned before.")
    ] = False,
) -> None:
    """Go on learning from a new log, and export a new version."""
    RunDir.open(model_dir)
    from ctr_estimator import updating

    result = updating.update(model_dir, data, valid or (), call.flags, call.console, again=again)

    def show() -> None:
        call.console.say(
            f"Learned {result['data']['rows']:,.0f} rows and {result['new_ids']:,} new ids. "
            f"Progressive NE, each batch scored first: {result['progressive_ne']:.4f}."
        )
        if result["valid"]:
            show_metrics(call.console, {"valid": result["valid"]})
        call.console.say(f"Exported {result['export']}")

    call.report(result, show)


@command()
def embeddings(
    call: Invocation,
    model_dir: ModelDir,
    output: Annotated[
        Path | None, typer.Option(help="A .parquet or .csv file.", dir_okay=False)
    ] = None,
    near: Annotated[
        str | None, typer.Option(help="List this feature's neighbours.", metavar="FIELD=VALUE")
    ] = None,
    top: Annotated[int, typer.Option(help="How many neighbours.", min=1)] = 10,
    spreadsheet: Spreadsheet = False,
) -> None:
    """Write each feature's latent vector, or list the values whose vectors are nearest."""
    run = RunDir.open(model_dir)
    if not output and not near:
        raise InputError("embeddings needs --output FILE or --near FIELD=VALUE.")
    from ctr_estimator.embeddings import Embeddings
    from ctr_estimator.trained import Trained

    trained = Trained(run)
    vectors = Embeddings.of(trained.engine, trained.checkpoint)
    neighbours = vectors.near(near, top) if near else None
    if output:
        vectors.write(output, call.console, spreadsheet)
        call.console.say(f"Wrote {len(vectors.vectors):,} vectors to {output}.")

    def show() -> None:
        if neighbours is not None:
            rows = [
                (n["field"], n["value"], number(n["similarity"]), f"{n['count']:,.0f}")
                for n in neighbours
            ]
            call.console.table(("field", "value", "cosine", "rows"), rows, text_columns=2)

    call.report({"vectors": len(vectors.vectors), "neighbours": neighbours}, show)


@command(Reading, without=("positive", "weight", "impressions"))
def predict(
    call: Invocation,
    model_dir: ModelDir,
    data: Data,
    keep: Annotated[
        list[str] | None,
        typer.Option(help="A column to copy to the output. May be repeated.", metavar="COL"),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="The CSV file. By default, standard output.", dir_okay=False)
    ] = None,
    threshold: Annotated[
        float, typer.Option(help="Class is 1 from this probability up.", min=0, max=1)
    ] = 0.5,
    spreadsheet: Spreadsheet = False,
) -> None:
    """Write each row's click probability and class as CSV, in order. Needs no label."""
    run = RunDir.open(model_dir)
    if call.as_json and not output:
        raise InputError("predict --json needs --output, as the CSV would share standard output.")
    from ctr_estimator import logs
    from ctr_estimator.predicting import write_predictions
    from ctr_estimator.trained import Trained
    from input_fn.readers import list_files

    if output and output.resolve() in (path.resolve() for path in list_files(data)):
        raise InputError(f"--output {output} is also --data. Name another file.")
    trained, console = Trained(run), call.console if output else Console()
    log = logs.open_unlabelled(trained.reading(data, call.flags), data, keep or ())
    with contextlib.ExitStack() as stack:
        out = sys.stdout.buffer
        if output:
            out = stack.enter_context(stack.enter_context(files.replacing(output)).open("wb"))
        rows = write_predictions(
            trained, log, out, console, threshold=threshold, spreadsheet=spreadsheet
        )
    call.report(
        {"rows": rows, "output": str(output)},
        lambda: console.say(f"Wrote {rows:,} rows to {output}."),
    )


@command()
def export(
    call: Invocation,
    model_dir: ModelDir,
    output: Annotated[
        Path | None,
        typer.Option(help="The folder of versions. By default, the run's own.", file_okay=False),
    ] = None,
) -> None:
    """Write the model as the next numbered SavedModel version."""
    with (
        contextlib.nullcontext(RunDir.open(model_dir))
        if output
        else RunDir.writing(model_dir) as run
    ):
        from ctr_estimator.trained import Trained

        version = Trained(run).export(output)
    call.report({"export": str(version)}, lambda: call.console.say(f"Exported {version}"))


@command()
def serve(
    call: Invocation,
    model_dir: Annotated[
        Path, typer.Option(help="A run directory, a folder of versions, or one SavedModel.")
    ],
    port: Annotated[int, typer.Option(help="0 picks a free one.")] = 8501,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    name: Annotated[str, typer.Option(help="The model's name in URLs.")] = "ctr",
    token: Annotated[
        str | None, typer.Option(help="Require this bearer token.", envvar="CTR_ESTIMATOR_TOKEN")
    ] = None,
    threads: Annotated[int | None, typer.Option(help="TensorFlow's threads.", min=1)] = None,
) -> None:
    """Answer TF Serving's REST protocol, and pick up new versions."""
    from ctr_estimator.serving import server

    server.serve(model_dir, host=host, port=port, name=name, token=token, threads=threads)


def show_metrics(console: Console, named: dict[str, Metrics], title: str = "") -> None:
    headings = {"ne": "NE", "log_loss": "log loss", "auc": "AUC", "pr_auc": "PR AUC"}
    keys = [*headings, "calibration", "accuracy"]
    rows = [
        (name, f"{m['rows']:,.0f}", *(number(m[key]) for key in keys)) for name, m in named.items()
    ]
    console.table((title, "rows", *(headings.get(key, key) for key in keys)), rows)


def _show_slices(console: Console, metrics: Metrics, sliced: dict[str, Any]) -> None:
    largest = list(sliced["slices"].items())[:_SLICES_SHOWN]
    named = {"<all>": metrics} | {value or "<missing>": own for value, own in largest}
    show_metrics(console, named, sliced["by"])
    if more := sliced["groups"] - len(largest):
        console.say(f"... and {more:,} smaller slices; see --json.")
    console.say(
        f"GAUC {number(sliced['gauc'])}, over the {sliced['groups_with_auc']:,} of "
        f"{sliced['groups']:,} groups that have both clicks and non-clicks."
    )


def _show_run(console: Console, config: Config, summary: dict[str, Any]) -> None:
    console.say()
    label = "synthetic " * ("synthetic" in summary)
    show_metrics(
        console, {label + part: summary[part] for part in ("valid", "test") if summary[part]}
    )
    if "synthetic" in summary:
        best = summary["synthetic"]["best_possible_test_ne"]
        console.say(f"The best possible NE on this synthetic test log is {best:.4f}.")
    console.say()
    console.say(f"Exported {summary['export']}. Next:")
    runner = "uv run " * ("UV_RUN_RECURSION_DEPTH" in os.environ)
    program = runner + (
        f"python {shlex.quote(sys.argv[0])}" if sys.argv[0].endswith(".py") else "ctr-estimator"
    )
    folder = shlex.quote(str(config.directory))
    log = (config.test or config.data or (str(config.directory / "synthetic/test.csv"),))[0]
    console.say(f"  {runner}tensorboard --logdir {folder}")
    scoring = f"--data {shlex.quote(log)} --output predictions.csv"
    console.say(f"  {program} predict --model-dir {folder} {scoring}")
    console.say(f"  {program} serve --model-dir {folder} --port 8501")
