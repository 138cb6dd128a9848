"""What commands share: options made from the config's fields, and the two ways to print."""

import functools
import inspect
import json
import sys
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ctr_estimator import runtime
from ctr_estimator.config import Config, Preparing, Reading, flag, make_config
from ctr_estimator.console import Console

Command = Callable[..., None]

ModelDir = Annotated[Path, typer.Option(help="The run directory.")]
Data = Annotated[
    list[str], typer.Option(help="A file, folder or glob. May be repeated.", metavar="PATH")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Start again, whatever the directory holds.")
]


@dataclass(frozen=True)
class Invocation:
    """The options that a command has from `command`."""

    flags: dict[str, Any]  # only those that were given
    config_file: Path | None
    as_json: bool

    @functools.cached_property
    def console(self) -> Console:
        return Console(sys.stderr if self.as_json else sys.stdout)

    def config(self, **more: Any) -> Config:
        config = make_config(self.flags | more, self.config_file)
        if config.format == "libsvm" and "model" not in config.model_fields_set:
            config = config.replace(model="fm")  # FFM needs fields, and libsvm has none
        runtime.limit_threads(config.threads)
        return config

    def report(self, result: Any, show: Callable[[], None]) -> None:
        """Print the result as JSON, or let `show` print it for a person."""
        if self.as_json:
            print(json.dumps(result, allow_nan=False))
        else:
            show()


def command(
    options: type[BaseModel] | None = None, *, without: tuple[str, ...] = ()
) -> Callable[[Command], Command]:
    """Give a command --json, --verbose and a flag for each field, as one Invocation."""
    fields = {
        key: field
        for key, field in (options.model_fields if options else {}).items()
        if field.description and key not in without
    }
    extra = [_parameter(key, field, remembered=options is Reading) for key, field in fields.items()]
    if options is not None and issubclass(options, Preparing):
        extra.append(
            _keyword("config", Path | None, "--config", help="A TOML file of options. Flags win.")
        )
    extra.append(
        _keyword("as_json", bool | None, "--json", help="Print one JSON object and nothing else.")
    )
    extra.append(_keyword("verbose", bool | None, "--verbose", help="Show TensorFlow's own log."))

    def decorate(function: Command) -> Command:
        @functools.wraps(function)
        def run(**given: Any) -> None:
            runtime.configure(bool(given.pop("verbose")))
            flags = {key: value for key in fields if (value := given.pop(key)) not in (None, [])}
            function(
                Invocation(flags, given.pop("config", None), bool(given.pop("as_json"))), **given
            )

        own = list(inspect.signature(function).parameters.values())[1:]
        parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in own] + extra
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate


def _parameter(key: str, field: FieldInfo, remembered: bool) -> inspect.Parameter:
    type_, help_, name, metavar = _bare(field.annotation), field.description, flag(key), None
    if typing.get_origin(type_) is Literal:
        help_ = f"{help_} One of: {' '.join(typing.get_args(type_))}"
    if key in ("data", "valid", "test"):
        type_, metavar = list[str], "PATH"
    elif type_ is bool:
        name += f"/--no-{name[2:]}" * (field.default is True)
    elif type_ not in (int, float):
        type_, metavar = str, "A,B" if typing.get_origin(type_) is tuple else "TEXT"
    shown = str(field.default) if field.default and type_ is not bool and not remembered else False
    panel = (
        "Reading"
        if key in Reading.model_fields
        else "Data"
        if key in Preparing.model_fields
        else "Model"
    )
    return _keyword(
        key,
        type_ | None,
        name,
        help=help_,
        metavar=metavar,
        show_default=shown,
        rich_help_panel=panel,
    )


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
