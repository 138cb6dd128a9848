"""The names that a run takes in its directory, and the paths that must therefore be refused."""

import re
from pathlib import Path

from feature_builder.errors import InputError

OWNED, LOCK, REFRESH_LOCK = ".owned.json", ".lock", ".refresh.lock"
HISTORY, MEMBERS = "history.jsonl", "members"
CURVES = ("eval_valid", "eval_best", "eval_test", "eval_evaluator")
_WRITTEN = (
    *("prepared", "checkpoints", "checkpoint", "export", "synthetic", HISTORY),
    *("projector", "projector_config.pbtxt", MEMBERS, *CURVES),
)
_RECORDS = ("run.json", LOCK, REFRESH_LOCK, OWNED)
_WILDCARDS = "*?[\\"


def check_local(path: Path, option: str = "--model-dir") -> None:
    """Refuse an address, of whose two slashes `Path` has left one."""
    if found := re.match(r"([a-zA-Z][a-zA-Z0-9]+):/(.*)", str(path)):
        raise InputError(
            f"{option} {found[1]}://{found[2]} is an address, but must be a path on this machine. "
            "Copy the files to or from object storage in a step of their own."
        )


def check_folder_name(path: Path, option: str = "--model-dir") -> None:
    check_local(path, option)
    if found := [character for character in _WILDCARDS if character in str(path)]:
        raise InputError(
            f'{option} "{path}" has "{found[0]}" in its name, which TensorFlow takes for a '
            f"pattern. Use a name with none of {' '.join(_WILDCARDS)}"
        )


def check_new_folder(path: Path) -> None:
    check_folder_name(path)
    if path.exists() and not path.is_dir():
        raise InputError(f"--model-dir {path} is a file. Name a folder.")
    if taken := [name for name in _WRITTEN if (path / name).exists()]:
        raise InputError(
            f"{path} is no run of ours, but holds {taken[0]}. Use another --model-dir."
        )


def replaced_by_training(folder: Path) -> list[Path]:
    """Return what `--overwrite` may delete or change, apart from `run.json`."""
    kept = ("export", "synthetic", "run.json", ".lock")
    own = [folder / name for name in (*_WRITTEN, *_RECORDS) if name not in kept]
    return [*own, *folder.glob("events.out.tfevents.*")]


def refuse_run_file(output: Path) -> None:
    """Refuse an output that belongs to a run, whichever run that is."""
    for path in (output.absolute(), output.resolve()):
        for folder in path.parents:
            if (folder / "run.json").is_file() and _is_ours(path.relative_to(folder).parts):
                raise InputError(
                    f"--output {output} belongs to the run in {folder}. Name another path."
                )


def _is_ours(parts: tuple[str, ...]) -> bool:
    if ".." in parts:  # the resolved path tells
        return False
    if parts[0] == "export" and len(parts) > 1:
        return parts[1].isdecimal()
    return parts[0] in (*_WRITTEN, *_RECORDS) or parts[0].startswith("events.out.tfevents.")
