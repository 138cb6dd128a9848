"""Make a model the run's current version, under a number that was never used."""

import functools
from pathlib import Path
from typing import Any, Literal

from ctr_estimator.export.embeddings import has_vectors, write_projector
from ctr_estimator.export.publishing import publish
from ctr_estimator.export.saved_model import export_version, write_saved_model
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.state import Published
from ctr_estimator.run.version import Version
from feature_builder.errors import InputError


def release(version: Version, export: bool = True, **history: Any) -> Published:
    """`history` holds the fields of `Published` that say how the model came about."""
    run = version.run
    record = Published(
        prepared=run.relative(version.prepared),
        checkpoint=run.relative(version.checkpoint),
        settings=version.model.settings,
        **history,
    )
    return _released(version, record, export)


def _released(version: Version, record: Published, export: bool = True) -> Published:
    write = functools.partial(write_saved_model, version, with_onnx=version.run.state.onnx)
    publish(version.run, record, write if export else None)
    if has_vectors(version):
        write_projector(version)
    return record


def release_again(
    run: RunDir, number: int | None, made_by: Literal["rollback", "export"]
) -> Published:
    """Servers take the highest number, so an earlier model returns under a new one."""
    version = Version.of(run, number)
    earlier = version.record
    if not earlier.number:  # a study's trial, whose first export this is
        return _released(version, earlier.again("train", parent=None, files=earlier.files))
    return _released(version, earlier.again(made_by))


def roll_back(run: RunDir, number: int | None) -> Published:
    """By default, go to the version from which the current model was made."""
    current = run.published()
    if number is None and (number := run.state.original(current).parent) is None:
        raise InputError(
            f"version {current.number} is the first model of {run.path}. None came before it."
        )
    return release_again(run, number, "rollback")


def export_to(folder: Path, number: int | None, output: Path | None, onnx: bool | None) -> Path:
    """Export a run's version to `output`, or else to the run's own folder, as the current one.

    There, `onnx` holds for later versions too.
    """
    if output and output.resolve() != (folder / "export").resolve():
        run = RunDir.open(folder)
        with_onnx = run.state.onnx if onnx is None else onnx
        return export_version(Version.of(run, number), output, with_onnx)
    with RunDir.writing(folder) as run:
        if onnx is not None:
            run.state.onnx = onnx
        return folder / release_again(run, number, "export").export
