"""A command's options against a stored run's: what has changed, and what a warm start inherits."""

from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from ctr_estimator.config import OPTIONS, Config, flag, make_config, options_affecting, read_toml
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.names import check_local
from ctr_estimator.run.state import State
from feature_builder.errors import InputError
from model_fn.settings import Settings

Files = dict[str, list[tuple[str, str]]]


def with_inherited(options: dict[str, object], file: Path | None = None) -> Config:
    """Validate options, as `make_config` does. Those left out are the source run's, if any."""
    given = (read_toml(file) if file else {}) | options
    if not (start := given.get("warm_start")):
        return make_config(options, file)
    source, own = Path(str(start)), Path(str(given.get("model_dir")))
    check_local(source, "--warm-start")
    if not (source / "run.json").is_file():
        if not (own / "run.json").is_file():
            raise InputError(f"--warm-start {source} holds no run. Name a finished run's folder.")
        source = own  # which has inherited already, and may resume without its source
    state = RunDir.open(source).state
    keys = {key for key, option in OPTIONS.items() if option.inherit != "no"}
    inherited = state.config.model_dump(include=keys, exclude_defaults=True)
    inherited |= {"model": state.config.model}
    config = make_config({k: v for k, v in inherited.items() if k not in given} | options, file)
    if config.directory.resolve() == Path(str(start)).resolve():
        raise InputError("--warm-start begins a new run. Name another --model-dir.")
    for key in (key for key in given if OPTIONS[key].inherit == "fixed"):
        in_use = state.settings if key in Settings.model_fields else state.config
        in_use = state.config if state.members else in_use
        if in_use and getattr(config, key) != getattr(in_use, key):
            raise InputError(
                f"{flag(key)} differs from that of {source}, whose columns and weights "
                "--warm-start keeps. Leave it out."
            )
    return config


def preparation_changes(state: State, config: Config, files: Files) -> list[str]:
    """Describe whatever would make the prepared data different."""
    changes = [
        f"the content of {flag(part)} has changed"
        for part in ("data", "valid", "join")
        if [x for x, _ in state.files.get(part, ())] != [x for x, _ in files.get(part, ())]
    ]
    keys = options_affecting("data")
    if state.config.joins.keys() == config.joins.keys():  # a table, too, is known by its content
        keys.remove("join")
    if any(spec.trees or spec.id_columns for spec in (state.config.spec, config.spec)):
        keys.add("model")
    return changes + _changed(state, config, keys)


def run_changes(state: State, config: Config, files: Files) -> list[str]:
    """Describe whatever would make a resumed run another run."""
    changes = preparation_changes(state, config, files)
    if state.has_checkpoint or state.versions:
        changes += _changed(state, config, options_affecting("model"))
    return list(dict.fromkeys(changes))


def _changed(state: State, config: Config, keys: set[str]) -> list[str]:
    chosen = {"format": state.data_format} | (state.settings.model_dump() if state.settings else {})
    changes = []
    for key in OPTIONS:
        before, now = getattr(state.config, key), getattr(config, key)
        in_use = chosen.get(key) if before is None else before
        if key in keys and now not in (before, in_use):
            changes.append(f"{flag(key)} was {_shown(in_use)} and is now {_shown(now)}")
    return changes


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if value in (None, (), {}):
        return "unset"
    if isinstance(value, dict):
        return str(to_jsonable_python(value, exclude_none=True))
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
