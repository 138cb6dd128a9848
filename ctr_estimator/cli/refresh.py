"""`refresh`: once, or again and again."""

import contextlib
import sys
import time
from typing import Annotated

import typer

from ctr_estimator.cli.options import Invocation, ModelDir, command
from ctr_estimator.cli.update import Force, refusal_of_rows, report, show_refusals
from ctr_estimator.config import Refreshing
from ctr_estimator.system.console import Console
from ctr_estimator.system.views import Result
from feature_builder.errors import InputError, plural
from input_fn.files import copies

_IDLE_FRACTION = 10  # it waits so many times as long as it has worked
_LEAST_WAIT, _LEAST_WAIT_AFTER_PUBLISHING, _MOST_WAIT = 1, 5, 60  # seconds


@command(Refreshing)
def refresh(
    call: Invocation,
    model_dir: ModelDir,
    data: Annotated[
        list[str] | None,
        typer.Option(help="Files, folders, globs or addresses. --join needs none.", metavar="PATH"),
    ] = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Keep doing so, whenever new rows arrive.")
    ] = False,
    force: Force = False,
) -> None:
    """Count a log's new rows, and publish the same weights with the new tables."""
    if watch and force:
        raise InputError("--force with --watch would count every bad row to come. Pass one.")
    call.open_run(model_dir)
    options = call.given(Refreshing)
    if not (data or options.get("join")):
        raise InputError("refresh needs --data with new rows, or --join with a newer side table.")
    from ctr_estimator.update.refresh import refresh_run

    def once() -> Result:
        return refresh_run(model_dir, data or (), options, call.console, force=force)

    if not watch:
        result = once()
        report(call, result, lambda: _show(call.console, result), refusal_of_rows)
        return
    result = once()  # a wrong path or run ends it at once
    started = time.monotonic()  # the first look catches up, and so is no guide to the later ones
    while True:
        if result["published"] or result["refused"]:
            _report_and_go_on(call, result)
        copies.delete_all()
        least = _LEAST_WAIT_AFTER_PUBLISHING if result["published"] else _LEAST_WAIT
        time.sleep(min(max(_IDLE_FRACTION * (time.monotonic() - started), least), _MOST_WAIT))
        started = time.monotonic()
        try:
            result = once()
        except (InputError, OSError) as error:  # the log's storage may be away for a while
            call.console.warn(f"trying again, after this: {error}")
            result, started = {"published": False, "refused": []}, started - _LEAST_WAIT


def _report_and_go_on(call: Invocation, result: Result) -> None:
    with contextlib.suppress(typer.Exit):
        report(call, result, lambda: _show(call.console, result), refusal_of_rows)
    call.console.warnings.clear()
    sys.stdout.flush()


def _show(console: Console, result: Result) -> None:
    if result["published"] and not result["files"]:
        console.say(f"Exported {result['export']} with the newer tables.")
    elif result["published"]:
        rows, files = f"{result['data']['rows']:,.0f}", plural(len(result["files"]), "file")
        console.say(f"Counted {rows} new rows of {files}. Exported {result['export']}")
    show_refusals(console, result)
