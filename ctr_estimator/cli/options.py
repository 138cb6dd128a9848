"""Common to the commands: flags made from the config's fields, and the two ways to print."""

import contextlib
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ctr_estimator.config import (
    Config,
    Preparing,
    Publishing,
    Reading,
    Refreshing,
    Updating,
    flag,
    make_config,
    read_toml,
)
from ctr_estimator.run import names
from ctr_estimator.run.changes import with_inherited
from ctr_estimator.run.directory import RunDir
from ctr_estimator.system import runtime
from ctr_estimator.system.console import Console
from ctr_estimator.system.views import Result, Table
from feature_builder.errors import InputError

if TYPE_CHECKING:
    from ctr_estimator.scoring.log_scorer import LogScorer
    from ctr_estimator.scoring.scorer import Scorer

Command = Callable[..., None]
_LOGS = ("data", "valid", "test")
_PANELS: dict[str, type[BaseModel]] = {
    "Reading": Reading,
    "Data": Preparing,
    "Versions": Publishing,
    "Model": Config,
}

ModelDir = Annotated[Path, typer.Option(help="The run directory.")]
Data = Annotated[
    list[str],
    typer.Option(help="Files, folders, globs or addresses.", metavar="PATH"),
]
ModelVersion = Annotated[
    int | None, typer.Option(help="By default, the current version. See `versions`.", metavar="N")
]
Spreadsheet = Annotated[
    bool, typer.Option("--spreadsheet", help="Escape cells that would run as formulas.")
]


@dataclass(frozen=True)
class Invocation:
    """The options that a command has from `command`."""

    flags: dict[str, Any]  # only those that were given
    config_file: Path | None
    overwrite: bool
    as_json: bool
    console: Console

    def config(self, **more: Any) -> Config:
        config = with_inherited(self.flags | more, self.config_file).with_default_model()
        runtime.limit_threads(config.threads)
        return config

    def given(self, options: type[BaseModel]) -> dict[str, Any]:
        """Return the options that are set. The config file may well be that of `train`."""
        in_file = read_toml(self.config_file) if self.config_file else {}
        checked = make_config(self.flags, self.config_file)
        return checked.model_dump(include={*in_file, *self.flags} & options.model_fields.keys())

    def open_run(self, model_dir: Path, version: int | None = None) -> RunDir:
        """Refuse a wrong path or version at once, before TensorFlow is imported."""
        run = RunDir.open(model_dir)
        run.published(version)
        if version is None:
            self.console.warn_each(run.disagreements())
        return run

    def scorer(
        self, model_dir: Path, version: int | None = None, threads: int | None = None
    ) -> "Scorer":
        runtime.limit_threads(threads)
        self.open_run(model_dir, version)
        from ctr_estimator.scoring.scorer import Scorer

        return Scorer.open(model_dir, version, threads, only_scores=True)

    def log_scorer(
        self, model_dir: Path, version: int | None, threads: int | None, data: list[str]
    ) -> "LogScorer":
        """Return whichever scorer would be done with this log sooner."""
        runtime.limit_threads(threads)
        self.open_run(model_dir, version)
        from ctr_estimator.serving.onnx_scorer import OnnxScorer

        quick = OnnxScorer.if_quicker(model_dir, version, threads, data)
        return quick or self.scorer(model_dir, version, threads)

    def report(self, result: Result, show: Callable[[], None]) -> None:
        """Print the result as JSON, or let `show` print it for a person."""
        if self.as_json:
            self.console.print_json(result)
        else:
            show()

    def report_tables(self, result: Result, tables: list[Table], after: str = "") -> None:
        def show() -> None:
            for table in tables:
                table.show(self.console)
            if after:
                self.console.say()
                self.console.say(after)

        self.report(result, show)

    def check_output(self, output: Path | str | None, logs: Iterable[str], model_dir: Path) -> None:
        """Refuse to write over an input, a file of a run, or a log that the run was made from.

        An output that is a string may be an address.
        """
        if not output:
            return
        from input_fn.files import list_files
        from input_fn.files.stores import are_one_file, is_remote

        if isinstance(output, Path):
            names.check_local(output, "--output")
        names.refuse_run_file(Path(output))
        inputs = [file.address for file in list_files(logs)]
        inputs += [str(path) for path in (self.config_file, model_dir / "compare.json") if path]
        if (model_dir / "run.json").is_file():
            run = RunDir.open(model_dir)
            state = run.state
            inputs += [file for version in run.history() for file in version.files]
            for log in (*state.config.valid, *state.config.test):
                # A local output needs no call to object storage, which may be out of reach.
                if is_remote(log) == is_remote(str(output)):
                    with contextlib.suppress(InputError):
                        inputs += [file.address for file in list_files([log])]
        if any(are_one_file(str(output), each) for each in inputs):
            raise InputError(
                f"--output {output} is also --data, or another input. Name another file."
            )


def command(
    options: type[BaseModel] | None = None, *, without: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    """Give a command --json, --verbose and a flag for each field, as one Invocation."""
    fields = {
        key: field
        for key, field in (options.model_fields if options else {}).items()
        if field.description and key not in without
    }
    extra = [
        _parameter(key, field, remembered=options is not Config) for key, field in fields.items()
    ]
    if "time" in fields:
        help_ = "Use no clock, and hold out random rows."
        no_time = _keyword("no_time", bool | None, "--no-time", help=help_, rich_help_panel="Data")
        extra.insert(list(fields).index("time") + 1, no_time)
    if options is Config:
        help_ = "Start again, whatever the directory holds."
        extra.insert(0, _keyword("overwrite", bool | None, "--overwrite", help=help_))
    if options in (Config, Updating, Refreshing):
        extra += [_keyword("config", Path | None, "--config", help="Options in TOML. Flags win.")]
    extra += [
        _keyword("as_json", bool | None, "--json", help="Print one JSON object and nothing else."),
        _keyword("verbose", bool | None, "--verbose", help="Show TensorFlow's own log."),
    ]

    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def run(context: typer.Context, **given: Any) -> None:
            runtime.configure(bool(given.pop("verbose")))
            flags = {key: value for key in fields if (value := given.pop(key)) not in (None, [])}
            for key, value in flags.items():
                if isinstance(value, list) and key not in (
                    *_LOGS,
                    "join",
                ):  # a repeated list of columns
                    flags[key] = ",".join(value)
            if given.pop("no_time", None) and flags.setdefault("time", False):
                raise InputError("--time names a clock, and --no-time asks for none. Pass one.")
            file, as_json = given.pop("config", None), bool(given.pop("as_json"))
            overwrite = bool(given.pop("overwrite", False))
            function(Invocation(flags, file, overwrite, as_json, context.obj), **given)

        own = list(inspect.signature(function).parameters.values())[1:]
        context = inspect.Parameter(
            "context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context
        )
        parameters = [context, *(p.replace(kind=p.KEYWORD_ONLY) for p in own), *extra]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def _parameter(key: str, field: FieldInfo, remembered: bool) -> inspect.Parameter:
    type_, help_, name, metavar = _bare(field.annotation), field.description, flag(key), None
    if typing.get_origin(type_) is Literal:
        help_ = f"{help_} One of: {' '.join(typing.get_args(type_))}"
    if key in _LOGS:
        type_, metavar = list[str], "PATH"
    elif key == "join":
        type_, metavar = list[str], "KEY=PATH"
    elif type_ is bool:
        name = f"{name}/--no-{name[2:]}" if field.default is not False else name
    elif typing.get_origin(type_) is tuple:
        type_, metavar = list[str], "A,B"
    elif type_ not in (int, float):
        type_, metavar = str, "TEXT"
    remembered = remembered and key in Reading.model_fields
    shown = str(field.default) if field.default and type_ is not bool and not remembered else False
    panel = next(title for title, group in _PANELS.items() if key in group.model_fields)
    looks = {"metavar": metavar, "show_default": shown, "rich_help_panel": panel}
    return _keyword(key, type_ | None, name, help=help_, **looks)


def _bare(annotation: Any) -> Any:
    """Strip `| None` and `Annotated`."""
    while typing.get_origin(annotation) in (Annotated, typing.Union, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    return annotation


def _keyword(key: str, type_: Any, name: str, **more: Any) -> inspect.Parameter:
    annotation = Annotated[type_, typer.Option(name, **{"show_default": False, **more})]
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
