"""The commands that add, list, export and bring back a run's versions."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ctr_estimator.cli.options import Data, Invocation, ModelDir, ModelVersion, command
from ctr_estimator.config import Publishing, Updating
from ctr_estimator.run import files
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.ledgers import set_aside_in
from ctr_estimator.run.state import Published
from ctr_estimator.system import runtime
from ctr_estimator.system.console import Console, number
from ctr_estimator.system.views import Result
from feature_builder.errors import InputError, plural

REFUSED = 3  # the exit status of an update that the gate has stopped

Force = Annotated[bool, typer.Option("--force", help="Publish whatever the gate says.")]


@command(Updating)
def update(
    call: Invocation,
    model_dir: ModelDir,
    data: Data,
    valid: Annotated[
        list[str] | None, typer.Option(help="A log to validate and calibrate on.", metavar="PATH")
    ] = None,
    new_only: Annotated[
        bool, typer.Option("--new-only", help="Skip the rows that are learned or set aside.")
    ] = False,
    again: Annotated[
        bool, typer.Option("--again", help="Learn rows even if they were learned before.")
    ] = False,
    force: Force = False,
) -> None:
    """Go on learning from a new log, and publish a new version unless it is worse."""
    if new_only and again:
        raise InputError("--new-only skips learned rows, and --again learns them. Pass one.")
    RunDir.open(model_dir).published()
    options = call.given(Updating)
    runtime.limit_threads(options.get("threads"))
    from ctr_estimator.update.update import update_run

    result = update_run(
        model_dir,
        data,
        valid or (),
        options,
        call.console,
        if_learned="skip" if new_only else "again" if again else "refuse",
        force=force,
    )
    report(call, result, lambda: _show_update(call.console, result), refusal_of_rows)


@command(Publishing)
def promote(
    call: Invocation,
    model_dir: ModelDir,
    source: Annotated[Path, typer.Option("--from", help="The run whose model is to be published.")],
    valid: Annotated[
        list[str] | None,
        typer.Option(
            help="A log that neither model has learned, to judge them on.", metavar="PATH"
        ),
    ] = None,
    force: Force = False,
) -> None:
    """Publish another run's model as the next version of this one, unless it is worse."""
    call.open_run(model_dir)
    call.open_run(source)
    options = call.given(Publishing)
    from ctr_estimator.update.promotion import promote_run

    result = promote_run(model_dir, source, valid or (), options, call.console, force=force)
    report(call, result, lambda: _show_gate(call.console, result), _refusal_of_promotion)


@command()
def versions(call: Invocation, model_dir: ModelDir) -> None:
    """List the run's versions, and mark the current one."""
    run = call.open_run(model_dir)
    listed = [_described(run, version) for version in run.history()]
    aside = set_aside_in(run)

    def show() -> None:
        header = ["version", "time (UTC)", "made by", "parent", "files learned", "gate"]
        header += ["NE before", "NE after", "calibration", "weights MB", "export MB"]
        call.console.table(header, map(_row, listed), text_columns=6)
        call.console.say("* is current. Each NE is beside its parent's, on the same held-out rows.")
        if aside:
            call.console.say()
            header = ["set aside", "files", "cause", "rows"]
            call.console.table(header, map(_row_set_aside, aside), text_columns=3)

    call.report({"current": run.published().number, "versions": listed, "set_aside": aside}, show)


@command()
def rollback(
    call: Invocation,
    model_dir: ModelDir,
    to: Annotated[
        int | None,
        typer.Option(help="By default, the version that the current one came from.", metavar="N"),
    ] = None,
) -> None:
    """Make an earlier model current again, for every command and for a running server."""
    call.open_run(model_dir, to)
    from ctr_estimator.export.release import roll_back

    with RunDir.writing(model_dir) as run:
        record = roll_back(run, to)
    export = model_dir / record.export
    said = f"Rolled back to the model of version {record.parent}. Exported {export}"
    result = {"version": record.number, "to": record.parent, "export": str(export)}
    call.report(result, lambda: call.console.say(said))


@command()
def export(
    call: Invocation,
    model_dir: ModelDir,
    output: Annotated[
        Path | None,
        typer.Option(help="The folder of versions. By default, the run's own.", file_okay=False),
    ] = None,
    model_version: ModelVersion = None,
    onnx: Annotated[
        bool | None,
        typer.Option(help="Put an ONNX model in it. By default, as before.", show_default=False),
    ] = None,
) -> None:
    """Write the model as the next numbered SavedModel. In the run's own folder, it is current."""
    call.open_run(model_dir, model_version)
    from ctr_estimator.export.release import export_to

    version = export_to(model_dir, model_version, output, onnx)
    call.report({"export": str(version)}, lambda: call.console.say(f"Exported {version}"))


def report(
    call: Invocation, result: Result, show: Callable[[], None], refusal: Callable[[Result], str]
) -> None:
    if "likely_cause" not in result:
        call.report(result, show)
        return
    show()
    call.report(result | {"error": refusal(result), "status": REFUSED}, lambda: None)
    Console(sys.stderr).say(f"error: {refusal(result)}")
    raise typer.Exit(REFUSED)


def refusal_of_rows(result: Result) -> str:
    first, *others = (each["period"] for each in result["refused"])
    which = f"{first} and {len(others):,} more are" if others else f"{first} is"
    current = "has the other rows" if result["published"] else "stays current"
    return (
        f"{which} set aside, and version {result['version']} {current}. Likely cause: "
        f"{result['likely_cause']} Mend the log, or pass --force if the change is real."
    )


def _refusal_of_promotion(result: Result) -> str:
    return (
        f"the model is not published, and version {result['version']} stays current. Likely cause: "
        f"{result['likely_cause']} Pass --force to publish it all the same."
    )


def _show_update(console: Console, result: Result) -> None:
    if "gate" in result:
        rows, files = f"{result['data']['rows']:,.0f}", plural(len(result["files"]), "file")
        read = f"{rows} new rows of {files}" if result["files"] else f"{rows} held-out rows"
        if "late_labels" in result:
            late = f"{plural(result['late_labels'], 'late label')} of earlier rows"
            read = f"{read}, and {late}" if result["files"] else late
        expired = f", and {result['expired_ids']:,} expired" if result["expired_ids"] else ""
        console.say(
            f"Read {read}: {result['new_ids']:,} new ids{expired}. "
            f"Progressive NE, each batch scored first: {result['progressive_ne']:.4f}."
        )
        _show_gate(console, result)
    elif result["published"]:
        console.say(
            f"There are no new rows. Exported {result['export']} with the newer side table."
        )
    show_refusals(console, result)


def show_refusals(console: Console, result: Result) -> None:
    if not (result["published"] or result["refused"]):
        console.say(f"There are no new rows. Version {result['version']} stays current.")
    for each in result["refused"]:
        is_in_files = each["files"] and each["files"] != [each["period"]]
        where = f" of {_files(each['files'])}" if is_in_files else ""
        console.say(f"Set aside {each['period']}{where}: {each['cause']}")


def _show_gate(console: Console, result: Result) -> None:
    from ctr_estimator.update.gate import ROW_NAMES

    models = {"current": f"version {result['parent']}", "candidate": "candidate"}
    named = {
        f"{model} on {ROW_NAMES[rows]}": both[key]
        for rows, both in result["gate"]["compared"].items()
        for key, model in models.items()
    }
    if named := named | ({"valid": result["valid"]} if result.get("valid") else {}):
        console.metrics(named)
    if result["published"]:
        console.say(f"Exported {result['export']}")
        return
    causes = [each["cause"] for each in result.get("refused", ())]
    for reason in result["gate"]["reasons"]:
        if reason not in causes:
            console.say(f"Refused: {reason}")


def _described(run: RunDir, version: Published) -> dict[str, Any]:
    weights: list[Path] = []
    if version.checkpoint and version.prepared:
        weights += run.path.glob(f"{version.checkpoint}.*")
        weights += (p for p in (run.path / version.prepared).glob("*") if "train-" not in p.name)
    export = run.path / version.export
    shown = {"number", "time", "made_by", "parent", "update", "gate", "valid", "test"}
    return version.model_dump(mode="json", include=shown) | {
        "current": version is run.current,
        "files": version.files,
        "weights_kept": version.checkpoint is not None,
        "weights_bytes": files.size_on_disk(weights),
        "export": str(export) if version.number in run.exports else None,
        "export_bytes": files.size_on_disk(export.rglob("*")),
    }


def _files(paths: list[str]) -> str:
    latest = "/".join(Path(paths[-1]).parts[-2:]) if paths else ""
    return f"{latest} and {len(paths) - 1:,} more" if len(paths) > 1 else latest


def _row_set_aside(period: Result) -> tuple[str, ...]:
    is_a_file = [period["period"]] == period["files"]
    name, files = ("a file" if is_a_file else period["period"]), _files(period["files"])
    return name, files, period["cause"], f"{period['rows']:,}"


def _row(version: dict[str, Any]) -> tuple[str, ...]:
    gate, metrics = version["gate"], ("", "", "")
    if gate and gate["compared"]:
        # The latest rows say the most, unless their labels are in doubt.
        both = list(gate["compared"].values())[-1 if gate["passed"] else 0]
        before, after = both["current"], both["candidate"]
        metrics = number(before["ne"]), number(after["ne"]), number(after["calibration"], 3)
    return (
        f"{version['number']}{' *' if version['current'] else ''}",
        (version["time"] or "").replace("T", " ").removesuffix("Z"),
        version["made_by"],
        str(version["parent"] or ""),
        _files(version["files"]),
        "" if not gate else "passed" if gate["passed"] else "forced",
        *metrics,
        f"{version['weights_bytes'] / 1e6:.1f}" if version["weights_kept"] else "deleted",
        f"{version['export_bytes'] / 1e6:.1f}" if version["export"] else "deleted",
    )
