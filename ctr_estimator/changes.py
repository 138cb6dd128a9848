"""Notice when a command does not fit the run that is already in its directory."""

from typing import Any

from ctr_estimator.config import Config, Preparing, flag
from ctr_estimator.state import State
from model_fn import MODELS

Files = dict[str, list[tuple[str, str]]]

# Logs are compared by content, not by path.
_MAY_DIFFER = {"data", "valid", "test", "model_dir", "epochs", "threads", "kernel"}
_MAY_DIFFER |= {"cluster_timeout"}


def preparation_changes(state: State, config: Config, files: Files) -> list[str]:
    """Describe whatever would make the prepared data different."""
    changes = [
        f"the content of {flag(part)} has changed"
        for part in ("data", "valid")
        if [digest for digest, _ in state.files[part]] != [digest for digest, _ in files[part]]
    ]
    models = (state.config.model, config.model)
    own_data = any(MODELS[model].trees or model == "mf" for model in models)
    return changes + _changed(state, config, [*Preparing.model_fields, *["model"] * own_data])


def run_changes(state: State, config: Config, files: Files) -> list[str]:
    """Describe whatever would make a resumed run another run."""
    changes = preparation_changes(state, config, files)
    if state.progress.latest or state.exported:
        changes += _changed(state, config, list(Config.model_fields))
    return list(dict.fromkeys(changes))


def _changed(state: State, config: Config, keys: list[str]) -> list[str]:
    chosen = {"format": state.data_format} | (state.settings.model_dump() if state.settings else {})
    changes = []
    for key in keys:
        before, now = getattr(state.config, key), getattr(config, key)
        in_use = chosen.get(key) if before is None else before
        if key not in _MAY_DIFFER and now not in (before, in_use):
            changes.append(f"{flag(key)} was {_shown(in_use)} and is now {_shown(now)}")
    return changes


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, dict):
        options = {
            k: v.model_dump(exclude_none=True) if hasattr(v, "model_dump") else v
            for k, v in value.items()
        }
        return str(options) if options else "unset"
    return (
        ",".join(map(str, value)) or "unset"
        if isinstance(value, tuple)
        else "unset"
        if value is None
        else str(value)
    )
