"""Read the `run.json` of an earlier format. The file changes only when a command writes the run."""

import contextlib
from collections.abc import Collection
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ctr_estimator.run.state import FORMAT
from feature_builder.errors import InputError

Saved = dict[str, Any]


def migrated(saved: Saved, folder: Path, exports: Collection[int]) -> Saved:
    """`exports` are the numbers of the exports in the run's `folder`."""
    if saved["format"] > FORMAT:
        raise InputError(
            f"{folder} has format {saved['format']}, and this release reads up to {FORMAT}. "
            "Upgrade ctr-estimator."
        )
    if saved["format"] == 1:
        saved = _from_format_1(saved, folder, exports)
    if saved["format"] <= 3:  # formats 2 and 3 differ only in their prepared folders
        saved = _from_format_3(saved)
    return saved | {"format": FORMAT}


def _from_format_3(saved: Saved) -> Saved:
    """Each version listed its own files, and needed those of its ancestors to know them all."""
    versions: dict[int, Saved] = {}
    for version in saved.get("versions", []):
        parent, files = versions.get(version.get("parent"), {}), version.get("files", [])
        versions[version["number"]] = version | {
            "settings": _with_named_weights(version["settings"]),
            "files": [file["path"] for file in files],
            "sha256s": sorted(_hashes_of(files).union(parent.get("sha256s", ()))),
            "updates": parent.get("updates", 0) + (version["made_by"] == "update"),
        }
    listed = [each if each["checkpoint"] else each | {"sha256s": []} for each in versions.values()]
    was_updated = any(each["made_by"] == "update" and not each.get("is_pending") for each in listed)
    trained_on = sorted(_hashes_of(saved.get("learned", [])))
    saved = saved | {"settings": _with_named_weights(saved.get("settings"))}
    return saved | {"versions": listed, "was_updated": was_updated, "sha256s": trained_on}


def _with_named_weights(settings: Saved | None) -> Saved | None:
    """A blend had two parts, each with a key of its own."""
    if not settings:
        return settings
    output = dict(settings["output"])
    weights = {"learned": output.pop("model_weight")}
    if margin_weight := output.pop("margin_weight"):
        weights["margin"] = margin_weight
    return settings | {"output": output | {"weights": weights}}


def _hashes_of(files: list[Saved]) -> set[str]:
    """Those of the files, and of what the compressed ones held."""
    return {file[key] for file in files for key in ("sha256", "content")}


def _from_format_1(saved: Saved, folder: Path, exports: Collection[int]) -> Saved:
    """Format 1 kept one model. Lower exports are of lost models, and higher ones are copies."""
    exported, updates = saved.get("exported"), saved.get("updates", [])
    learned = _learned(saved.get("files", {}).get("data", []))
    changed = {"learned": learned, "last_number": max(exports, default=0)}
    if not exported:
        return saved | changed
    own = int(exported["export"].removeprefix("export/"))
    gone = {"made_by": "unknown", "prepared": None, "checkpoint": None, "settings": None}
    model = exported | {"test": saved.get("test")}
    original = model | {
        "made_by": "update" if updates else "train",
        "parent": max((number for number in exports if number < own), default=None),
        "files": learned + [file for update in updates for file in _learned(update["files"])],
        "update": updates[-1] if updates else None,
    }
    versions = {number: gone for number in exports if number < own} | {own: original}
    versions |= {n: model | {"made_by": "export", "parent": own} for n in exports if n > own}
    listed = [
        versions[n] | {"number": n, "time": _export_time(folder, n)} for n in sorted(versions)
    ]
    return saved | changed | {"versions": listed, "last_number": max(versions)}


def _export_time(folder: Path, number: int) -> datetime | None:
    with contextlib.suppress(OSError):  # it has been deleted
        seconds = (folder / f"export/{number}/saved_model.pb").stat().st_mtime
        return datetime.fromtimestamp(int(seconds), UTC)
    return None


def _learned(files: list[tuple[str, str]]) -> list[Saved]:
    """Format 1 did not hash what a compressed file holds, so the file's own hash stands for it."""
    return [{"path": name, "sha256": digest, "content": digest} for digest, name in files]
