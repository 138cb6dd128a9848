"""The command line: `ctr-estimator ...`, or `python run.py ...`."""

import errno
import functools
import gc
import importlib.metadata
import os
import pkgutil
import signal
import sys
from typing import Any, NoReturn

import typer

from ctr_estimator.system import runtime
from ctr_estimator.system.console import Console
from ctr_estimator.system.signals import Interrupted, interrupt, resend_lost_signal
from feature_builder.errors import InputError

COMMANDS = {
    "train": "train:train",
    "eval": "scoring:evaluate",
    "predict": "scoring:predict",
    "export": "update:export",
    "serve": "serve:serve",
    "prepare": "train:prepare",
    "update": "update:update",
    "refresh": "refresh:refresh",
    "promote": "update:promote",
    "backtest": "backtest:backtest",
    "versions": "update:versions",
    "rollback": "update:rollback",
    "embeddings": "explain:embeddings",
    "compare": "experiments:compare",
    "tune": "experiments:tune",
    "explain": "explain:explain",
    "report": "explain:report",
}
_HELP = """Click-through models, from a raw log to a calibrated SavedModel.

Options with no command mean `train`: `--model ffm` alone trains on a built-in synthetic log.
`--version` prints the version."""
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def main() -> NoReturn:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    sys.unraisablehook = resend_lost_signal
    runtime.follow_cpu_quota()
    gc.set_threshold(100_000)  # imports and graphs make millions of objects that all stay alive
    status = run(sys.argv[1:])
    gc.freeze()  # or Python spends a second collecting TensorFlow's modules on its way out
    sys.exit(status)


def run(arguments: list[str]) -> int:
    """Run one command, and return the exit status: 2 for the user's input. A bug of ours raises."""
    arguments = arguments or ["--help"]
    if arguments[0] == "--version":
        print(f"ctr-estimator {importlib.metadata.version('ctr-estimator')}")
        return 0
    if arguments[0].startswith("-") and arguments[0] not in ("-h", "--help"):
        arguments = ["train", *arguments]
    as_json = "--json" in arguments
    console = Console(sys.stderr if as_json else sys.stdout)

    def fail(message: str, status: int) -> int:
        if as_json:
            console.print_json({"error": message, "status": status})
        return status

    try:
        parser = _parser(only=arguments[0] if arguments[0] in COMMANDS else None)
        status = parser.main(arguments, standalone_mode=False, obj=console)
        sys.stdout.flush()
    except Interrupted as stop:
        print("Interrupted. Run the same command to go on.", file=sys.stderr)
        return fail("interrupted.", stop.status)
    except BrokenPipeError:
        # Python flushes again at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:
        if (problem := _users_problem(error)) is None:
            fail(repr(error), 1)
            raise
        message = " ".join(problem.splitlines())
        print(f"error: {message}", file=sys.stderr)
        return fail(message, 2)
    finally:
        if copies := sys.modules.get("input_fn.files.copies"):  # a server does without Arrow
            copies.delete_all()
    return status or 0


@functools.cache
def _parser(only: str | None) -> Any:
    """Other commands take time to import, and a server would hold their libraries for good."""
    app = typer.Typer(
        help=_HELP, add_completion=False, context_settings={"help_option_names": ["-h", "--help"]}
    )
    for name in [only] if only else COMMANDS:
        app.command(name)(pkgutil.resolve_name(f"{__name__}.{COMMANDS[name]}"))
    if not only:
        app.add_typer(pkgutil.resolve_name(f"{__name__}.experiments:studies"), name="study")
    return typer.main.get_group(app)


def _users_problem(error: Exception) -> str | None:
    if isinstance(error, InputError):
        return error.with_flags
    if isinstance(error, typer.TyperException):
        return error.format_message()
    # The errors of TensorFlow and DuckDB carry no errno, only the system's words for it.
    for number in _FULL_DISK:
        if (reason := os.strerror(number)) in str(error):
            return f"cannot write: {reason.lower()}. Free some space, then run the same command."
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    return None
