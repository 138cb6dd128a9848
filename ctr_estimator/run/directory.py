"""A run directory. A change counts once `run.json` is renamed into place.

A version also needs its export, so a server and the commands always agree on the current one.
"""

import contextlib
import glob
import json
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from ctr_estimator.config import Config
from ctr_estimator.run import files, names
from ctr_estimator.run.locks import locked
from ctr_estimator.run.migrations.state import migrated
from ctr_estimator.run.state import Published, State
from feature_builder.errors import InputError, stored
from feature_builder.registry import kind_for_option
from model_fn.registry import spec_of

_CURVES = "events.out.tfevents"  # the claim on the run's own event files


class RunDir:
    def __init__(self, path: Path, state: State, exports: set[int]) -> None:
        self.path, self.state, self.exports = path, state, exports
        self._other_curves, self._scratches = set[Path](), set[str]()

    @classmethod
    def open(cls, path: Path) -> Self:
        names.check_local(path)
        file = path / "run.json"
        if not file.is_file():
            raise InputError(f"{path} holds no run. Check --model-dir, or run `train` first.")
        names.check_folder_name(path)
        exports = _exports(path)  # first, so that run.json knows every one of them
        try:
            saved = migrated(json.loads(file.read_bytes()), path, exports)
            _check_installed(saved["config"])
            state = State.model_validate(saved)
        except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, ValidationError) as error:
            raise InputError(
                f"{file} is damaged, or not ours. Restore it, or use another --model-dir."
            ) from error
        state.versions = [v for v in state.versions if v.number in exports or not v.is_pending]
        for version in state.versions:
            version.is_pending = False
        run = cls(path, state, exports)
        if run.current:
            state.follow(run.current)
            state.take_note_of(run.current)  # its writer may have been killed before it could
        return run

    @classmethod
    @contextmanager
    def writing(
        cls, path: Path, create: Config | None = None, is_refresh: bool = False
    ) -> Iterator[Self]:
        """Hold the directory against other writers. With `create`, start a run if there is none."""
        if create is None or (path / "run.json").exists():
            cls.open(path)
        else:
            names.check_new_folder(path)
        path.mkdir(parents=True, exist_ok=True)
        with locked(path, is_refresh):
            if create and not (path / "run.json").exists():
                cls(path, State(config=create), set()).commit()
            run = cls.open(path)
            run._take_over()
            try:
                yield run
            finally:
                with contextlib.suppress(OSError):  # a full disk has been reported already
                    run._claim_curves()

    @cached_property
    def owned(self) -> "Owned":
        return Owned(self.path)

    @property
    def current(self) -> Published | None:
        """The newest version that has its export, or if none has, the newest."""
        kept = [version for version in self.state.versions if version.checkpoint]
        exported = [version for version in kept if version.number in self.exports]
        return (exported or kept)[-1] if kept else None

    def published(self, number: int | None = None) -> Published:
        """Return a version that has its weights: by default, the current one."""
        if not self.current:
            raise InputError(
                f"{self.path} holds no finished model. Run its `train` command to the end."
            )
        version = self.current if number is None else self.state.version(number)
        if not version or not version.checkpoint:
            kept = ", ".join(str(each.number) for each in self.state.versions if each.checkpoint)
            is_known = version or number in [each.number for each in self.history()]
            lacks = "no longer keeps the weights of" if is_known else "has no"
            raise InputError(f"{self.path} {lacks} version {number}. Choose from: {kept}.")
        return version

    def history(self) -> list[Published]:
        """Return every version, the oldest first, also those whose weights are long gone."""
        lines = []
        with contextlib.suppress(FileNotFoundError):  # a pickle does without it
            lines = (
                (self.path / names.HISTORY).read_bytes()[: self.state.history_bytes].splitlines()
            )
        with stored(self.path / names.HISTORY):
            earlier = [Published.model_validate_json(line) for line in lines]
        return sorted([*earlier, *self.state.versions], key=lambda version: version.number)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Afterwards the directory holds only what has been committed, even after a failure."""
        try:
            yield
        except BaseException:
            self.state = RunDir.open(self.path).state
            raise
        finally:
            self.sweep()

    def move_to_history(self) -> None:
        """Keep `run.json` from growing. What is appended counts only once that is committed."""
        if not (gone := [each for each in self.state.versions if not each.checkpoint]):
            return
        with (self.path / names.HISTORY).open("ab") as file:
            file.truncate(min(self.state.history_bytes, file.tell()))
            for version in gone:
                file.write(version.model_dump_json().encode() + b"\n")
        files.flush([self.path / names.HISTORY])
        self.state.history_bytes = (self.path / names.HISTORY).stat().st_size
        self.state.versions = [each for each in self.state.versions if each.checkpoint]

    def disagreements(self) -> list[str]:
        """Tell if a server would not serve the current version."""
        served = max(self.exports, default=None)
        if not self.current or served in (None, self.current.number):
            return []
        return [
            f"a server would serve export/{served}, but the run has no weights for it, so its "
            f"commands use version {self.current.number}. Run `export` to serve that one."
        ]

    def commit(self) -> None:
        files.write_text(self.path / "run.json", self.state.model_dump_json(indent=1))

    def relative(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def folder_of(self, member: str) -> Path:
        """Return Estimator's directory for a member, or with no name for the run's only model."""
        return self.path / names.MEMBERS / member if member else self.path

    def point_at(self, checkpoint: str | None, member: str = "") -> None:
        """Write the file through which Estimator finds the checkpoint to start from."""
        file = self.folder_of(member) / "checkpoint"
        if checkpoint:
            path = os.path.relpath(self.path / checkpoint, file.parent)
            files.write_text(file, f'model_checkpoint_path: "{path}"\n')
        else:
            file.unlink(missing_ok=True)

    def new_prepared_folder(self) -> Path:
        folder = files.next_number(self.path / "prepared")
        self.owned.claim_folder(self.relative(folder))
        return folder

    def close_prepared_folder(self, folder: Path) -> None:
        files.flush([*folder.iterdir(), folder, folder.parent])
        self.owned.claim_content(self.relative(folder))

    @contextmanager
    def scratch(self, parent: str = ".") -> Iterator[Path]:
        """Yield an empty folder, which goes with the block or, after a crash, the next writer."""
        folder = self.path / parent / f".{uuid.uuid4().hex[:8]}.draft"
        self.owned.claim_folder(self.relative(folder))
        folder.mkdir(parents=True)
        self._scratches.add(self.relative(folder))
        try:
            yield folder
        finally:
            self._scratches.remove(self.relative(folder))
            self.owned.delete(self.relative(folder))

    def sweep(self) -> None:
        """Delete those of the run's own files that `run.json` does not refer to."""
        self._claim_curves()
        wanted = {_CURVES, *self._prepared_folders(), *self._checkpoints()}
        self.owned.keep_only(wanted | self._scratches)

    def forget_curves(self) -> None:
        self._claim_curves()
        self.owned.delete(_CURVES)
        (self.path / "projector_config.pbtxt").unlink(missing_ok=True)

    def _prepared_folders(self) -> set[str]:
        state = self.state
        wanted = {each.prepared for each in (state, *state.trainings.values())}
        wanted |= {name for each in state.versions for name in (each.prepared, each.table)}
        wanted.add(state.latest_ledger.folder if state.latest_ledger else None)
        return set(filter(None, wanted))

    def _checkpoints(self) -> set[str]:
        wanted = {version.checkpoint for version in self.state.versions}
        if not self.state.was_updated:
            for progress in (self.state.progress, *self.state.curves.values()):
                wanted |= {progress.latest, progress.best}
        return set(filter(None, wanted))

    def _take_over(self) -> None:
        """Clear away what a killed writer has left."""
        if not self.owned.is_recorded:
            for folder in self._prepared_folders():
                self.owned.claim_content(folder)
            for checkpoint in self._checkpoints():
                self.owned.claim_checkpoint(checkpoint)
        if self.owned.is_recorded or not self.state.prepared:
            self._other_curves = self._curves()
        for name in ("run.json", "checkpoint", names.OWNED):
            for draft in files.drafts_of(self.path / name):
                draft.unlink()
        self.sweep()

    def _curves(self) -> set[Path]:
        folders = (self.path / name for name in (names.MEMBERS, *names.CURVES))
        nested = {file for folder in folders for file in folder.rglob(f"{_CURVES}.*")}
        return nested.union(self.path.glob(f"{_CURVES}.*"))

    def _claim_curves(self) -> None:
        """TensorFlow names its event files itself, so ours are those that have appeared since."""
        self.owned.claim_files(_CURVES, self._curves() - self._other_curves)


class Owned:
    """The files that a run has written, as named groups of glob patterns. No other is deleted.

    A claim comes before the writing, to outlast a crash.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._claims = folder, dict[str, list[str]]()
        self.is_recorded = False  # a copy of a run may have left its hidden files behind
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._claims = json.loads((folder / names.OWNED).read_bytes())
            self.is_recorded = True

    def claim_folder(self, name: str) -> None:
        """Claim a folder that is yet to be made, with whatever comes to be in it."""
        self._claim(name, [name])

    def claim_content(self, name: str) -> None:
        """Narrow a folder's claim to the files that it holds now."""
        self._claim(name, self._patterns((self._folder / name).glob("*")))

    def claim_checkpoint(self, prefix: str) -> None:
        endings = (".index", ".data-?????-of-?????*", "_temp", ".shares", ".index.tempstate*")
        self._claim(prefix, [prefix + ending for ending in endings])

    def claim_files(self, name: str, paths: Iterable[Path]) -> None:
        self._claim(name, sorted({*self._claims.get(name, ()), *self._patterns(paths)}))

    def keep_only(self, kept: Collection[str | None]) -> None:
        self.delete(*(name for name in self._claims if name not in kept))

    def delete(self, *claims: str) -> None:
        if not (claims := tuple(name for name in claims if name in self._claims)):
            return
        for name in claims:
            for pattern in filter(_stays_inside, self._claims.pop(name)):
                for path in list(self._folder.glob(pattern)):
                    if path.is_dir():
                        shutil.rmtree(path)
                    else:
                        path.unlink()
            if _stays_inside(name):
                with contextlib.suppress(OSError):  # it is no folder, or holds a file of the user's
                    (self._folder / name).rmdir()
        self._save()

    def _patterns(self, paths: Iterable[Path]) -> list[str]:
        return sorted(glob.escape(path.relative_to(self._folder).as_posix()) for path in paths)

    def _claim(self, name: str, patterns: list[str]) -> None:
        if self._claims.get(name) != patterns:
            self._claims[name] = patterns
            self._save()

    def _save(self) -> None:
        files.write_text(
            self._folder / names.OWNED, json.dumps(self._claims, indent=1, sort_keys=True)
        )


def _stays_inside(pattern: str) -> bool:
    path = Path(pattern)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


def _exports(path: Path) -> set[int]:
    numbers = files.numbers_in(path / "export")
    return {number for number in numbers if (path / f"export/{number}/saved_model.pb").exists()}


def _check_installed(config: dict) -> None:
    """The model and the kinds of columns may come from packages that this machine lacks."""
    spec_of(config["model"])
    for given in config.get("features", {}).values():
        if given.get("kind"):
            kind_for_option(given["kind"])
