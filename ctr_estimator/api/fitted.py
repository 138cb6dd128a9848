"""One version of a run, as a fitted model holds it and as a pickle carries it."""

import os
import shutil
import tempfile
import weakref
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from ctr_estimator.api import forks
from ctr_estimator.api.frames import Inputs
from ctr_estimator.api.targets import Classes
from ctr_estimator.run import description
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.files import write_text
from ctr_estimator.run.migrations.prepared import load_schema
from ctr_estimator.run.state import Published
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.drift import Figures
from ctr_estimator.scoring.scorer import Scorer
from feature_builder.errors import InputError, stored
from input_fn.enrich.tables import table_files

Files = dict[str, bytes]  # by their paths in a run directory

_OF_ONE_MODEL = {"prepared", "checkpoint", "settings", "valid"}


class Description(BaseModel, frozen=True):
    """What `fit` was given that a run does not record. It lies beside `run.json`, for `load`."""

    inputs: Inputs
    classes: Classes = Classes()
    has_sample_weight: bool = False  # if so, the run's `weight` is no column of the caller's
    data: list[tuple[str, str]] = []  # the run's fingerprint, as `train` may overwrite the run

    def save(self, run: RunDir) -> None:
        own = self.model_copy(update={"data": run.state.files["data"]})
        write_text(run.path / description.FILE, own.model_dump_json(indent=1))

    @classmethod
    def load(cls, version: Version) -> Self:
        """A run of `train` has the columns of its schema, and the classes 0 and 1."""
        if saved := description.saved_description(version.run):
            with stored(version.run.path / description.FILE):
                return cls.model_validate(saved)
        names = tuple(column.name for column in version.model.schema.input_columns)
        return cls(inputs=Inputs(kind="named", names=names, width=len(names)))


class Scratch:
    """A folder that goes with this object. Unlike with `tempfile`'s, not with a fork's copy."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="ctr-estimator-"))
        weakref.finalize(self, _delete, self.path, os.getpid())


@dataclass(eq=False)
class Fitted:
    run: RunDir
    _record: Published
    description: Description
    _manifest: bytes
    threads: int | None
    _scratch: Scratch | None
    drift: Figures | None = None

    @classmethod
    def open(cls, folder: Path, threads: int | None, scratch: Scratch | None = None) -> Self:
        forks.check_tensorflow_can_run()
        scorer = Scorer.open(folder, threads=threads)
        version, described = scorer.version, Description.load(scorer.version)
        # The drift warnings need the profile, even once the run's rows are gone.
        manifest = version.data.manifest.model_copy(update={"profile": version.profile})
        fitted = cls(version.run, version.record, described, _json(manifest), threads, scratch)
        fitted._scorer = scorer
        return fitted

    @classmethod
    def unpacked(cls, files: Files, threads: int | None) -> Self:
        """This runs no TensorFlow: a pool hangs if its forked worker fails to unpickle a task."""
        scratch = Scratch()
        for name, content in files.items():
            (scratch.path / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch.path / name).write_bytes(content)
        run = RunDir.open(scratch.path)
        record, described = (
            run.published(),
            Description.model_validate_json(files[description.FILE]),
        )
        manifest = files[f"{record.prepared}/manifest.json"]
        return cls(run, record, described, manifest, threads, scratch)

    def packed(self) -> Files:
        """Return the files of a run that has this version alone, without its rows or export."""
        run, record = self.stored()
        prepared = run.path / str(record.prepared)
        with tempfile.TemporaryDirectory() as folder:
            load_schema(prepared).save(Path(folder))  # apart from the rows that lie beside it
            files = {f"{record.prepared}/{f.name}": f.read_bytes() for f in Path(folder).iterdir()}
        for file in (
            *run.path.glob(f"{record.checkpoint}.*"),
            *table_files(run.path / record.table_folder),
        ):
            files[run.relative(file)] = file.read_bytes()
        return files | {
            "run.json": _json(run.state.model_copy(update={"versions": [record]})),
            f"{record.prepared}/manifest.json": self._manifest,
            description.FILE: _json(self.description),
        }

    def scorer(self) -> Scorer:
        forks.check_tensorflow_can_run()
        return self._scorer

    def stored(self) -> tuple[RunDir, Published]:
        """Return the run as it is now, and this model's version in it."""
        if found := self._find():
            return found
        raise InputError(
            f"{self.run.path} no longer holds this model: it was moved, deleted or overwritten. "
            "Fit it again, or open the folder with CTRModel.load()."
        )

    def check_is_current(self) -> None:
        """Refuse to undo an update or a rollback by exporting into the run."""
        run, record = self.stored()
        if not self._is_own(current := run.published()):
            raise InputError(
                f"this model is version {record.number} of {run.path}, which has since moved on to "
                f"version {current.number}. Open that one with CTRModel.load(). To put this model "
                f"back in service, run `rollback --to {record.number}`."
            )

    def is_all_that_is_in(self, folder: Path) -> bool:
        """Tell whether the run in a folder is this model's, and has learned nothing since."""
        if folder.resolve() != self.run.path.resolve() or not (found := self._find()):
            return False
        state = found[0].state
        return state.curves == self.run.state.curves and not state.was_updated

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer.open(self.run.path, threads=self.threads)

    def _find(self) -> tuple[RunDir, Published] | None:
        if not (self.run.path / "run.json").is_file():
            return None
        run = RunDir.open(self.run.path)
        own = [each for each in run.state.versions if self._is_own(each)]
        own.sort(key=lambda each: each.number != self._record.number)  # a refresh has another table
        return (run, own[0]) if own else None

    def _is_own(self, record: Published) -> bool:
        own = self._record.model_dump(include=_OF_ONE_MODEL)
        return record.model_dump(include=_OF_ONE_MODEL) == own


def _json(record: BaseModel) -> bytes:
    return record.model_dump_json().encode()


def _delete(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
