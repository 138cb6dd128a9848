"""Record a run's training, so that it can resume and so that its best epoch is kept."""

import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf

from ctr_estimator.config import Metric
from ctr_estimator.estimator import Model
from ctr_estimator.run.checkpoint import write_tensors
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.state import Epoch, Progress
from ctr_estimator.scoring.summaries import write_summaries
from ctr_estimator.system.console import RANKING_HEADINGS, Console, number
from ctr_estimator.system.signals import deferred_signals
from ctr_estimator.train.checkpoints import (
    Copy,
    bytes_in,
    checkpoint_name,
    copy_of,
    save_checkpoint,
    step_of,
    writing,
)
from feature_builder.errors import InputError
from input_fn.records import Records

Sums = tuple[int, float, float, float]  # rows, seconds, weight and loss since the last validation

NO_SUMS: Sums = (0, 0.0, 0.0, 0.0)
CHECKPOINT_SECONDS = 300
_BYTES_A_SECOND = 10e6  # of training, up to which checkpoints take a twentieth of its time
_SUMMARIES_AN_EPOCH = 4


class TrialRecorder:
    """Holds what a trial needs in order to stand as the training, should it win the search.

    Its weights are worth a copy only once its shortfall is below the `target`.
    """

    def __init__(self, folder: Path, target: float) -> None:
        self.folder, self._target = folder, target  # Estimator writes its summaries there
        self.progress, self.copies = Progress(), dict[int, Copy]()  # by step
        self.validations: dict[int, dict[str, Any]] = {}  # by step
        self.best_step = 0

    @property
    def is_whole(self) -> bool:
        return self.copies.keys() == {self.best_step, max(self.validations, default=0)}

    def after_step(self, context: tf.estimator.SessionRunContext, rows: int, partial: Sums) -> None:
        """A trial that is interrupted starts again."""

    def after_epoch(
        self,
        session: tf.compat.v1.Session,
        values: dict[str, Any],
        metric: Metric,
        may_copy: bool,
        is_last: bool,
    ) -> None:
        step, shortfalls = step_of(session), self.progress.shortfalls(metric)
        self.validations[step] = values
        if is_best := _is_best(shortfalls):
            self.best_step, self.progress.best_epoch = step, self.progress.done
            self.copies.clear()
        if may_copy and (is_best or is_last) and min(shortfalls) < self._target:
            self.copies[step] = copy_of(session)


class Recorder:
    """Saves at each validation, every few minutes, and before it stops on a signal.

    While too little work is at risk to pay for a checkpoint, a copy in memory stands in for it.
    """

    def __init__(self, run: RunDir, console: Console, member: str = "") -> None:
        self.run, self._console, self._member = run, console, member
        self._progress = run.state.learning_of(member).progress
        self._copies: dict[str, Copy] = {}  # by the checkpoint's name

    @contextmanager
    def recording(self, rows: int) -> Iterator[None]:
        self.run.point_at(self._progress.latest, self._member)
        self._saved_at = time.monotonic()
        with (
            deferred_signals() as self.signals,
            self._console.progress(f"training {self._member}".strip(), rows) as self._advance,
        ):
            try:
                yield
            except InputError:  # a model that diverges keeps its earlier epochs
                self._commit_copies()
                raise
            self._commit_copies()

    def after_step(self, context: tf.estimator.SessionRunContext, rows: int, partial: Sums) -> None:
        self._advance(rows)
        is_due = self.signals or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        if is_due and partial[0]:
            self.commit(self._save(context.session), partial)
        if self.signals:
            context.request_stop()

    def after_epoch(
        self,
        session: tf.compat.v1.Session,
        values: dict[str, Any],
        metric: Metric,
        may_copy: bool,
        is_last: bool,
    ) -> None:
        progress = self._progress
        is_best = _is_best(progress.shortfalls(metric))
        self._copies = {n: x for n, x in self._copies.items() if n == progress.best and not is_best}
        waits = may_copy and not is_last and self._is_little_at_risk(session)
        checkpoint = self._copy(session) if waits else self._save(session)
        if is_best:
            progress.best, progress.best_epoch = checkpoint, progress.done
        if waits:
            progress.latest, progress.partial = checkpoint, NO_SUMS
        else:
            self.commit(checkpoint, NO_SUMS)
        self._write_summaries(values, step_of(session))
        show_epoch(self._console, progress.epochs[-1], is_first=len(progress.epochs) == 1)

    def adopt(self, trial: TrialRecorder) -> None:
        """Make a whole trial the run's training so far."""
        progress = self._progress
        progress.epochs, progress.best_epoch = trial.progress.epochs, trial.progress.best_epoch
        progress.best = checkpoint_name(trial.best_step, self._tag)
        self._copies = {
            checkpoint_name(step, self._tag): copy for step, copy in trial.copies.items()
        }
        self.commit(checkpoint_name(max(trial.copies), self._tag), NO_SUMS)
        for step, values in trial.validations.items():
            self._write_summaries(values, step)
        tf.compat.v1.summary.FileWriterCache.clear()
        for events in trial.folder.glob("events.*"):
            shutil.move(events, self.run.folder_of(self._member))

    def commit(self, checkpoint: str, partial: Sums) -> None:
        for name in self._copies.keys() & {checkpoint, self._progress.best}:
            with writing(self.run, name) as prefix:
                write_tensors(prefix, self._copies[name])
        self._copies.clear()
        self._progress.latest, self._progress.partial = checkpoint, partial
        self.run.commit()
        self.run.point_at(checkpoint, self._member)
        self.run.sweep()
        self._saved_at = time.monotonic()

    def _commit_copies(self) -> None:
        if self._copies:
            self.commit(str(self._progress.latest), NO_SUMS)

    def _write_summaries(self, values: dict[str, Any], step: int) -> None:
        write_summaries(self.run.folder_of(self._member) / "eval_valid", values, step)

    def _is_little_at_risk(self, session: tf.compat.v1.Session) -> bool:
        return time.monotonic() - self._saved_at < bytes_in(session.graph) / _BYTES_A_SECOND

    def _copy(self, session: tf.compat.v1.Session) -> str:
        name = checkpoint_name(step_of(session), self._tag)
        self._copies[name] = copy_of(session)
        return name

    def _save(self, session: tf.compat.v1.Session) -> str:
        return save_checkpoint(self.run, session, self._tag)

    @property
    def _tag(self) -> str:
        return f"{self._member}-" if self._member else ""


def _is_best(shortfalls: list[float]) -> bool:
    return shortfalls[-1] < min(shortfalls[:-1], default=math.inf)


def summary_steps(records: Records, model: Model) -> int:
    return max(math.ceil(records.rows / model.settings.batch_size) // _SUMMARIES_AN_EPOCH, 1)


def show_epoch(console: Console, epoch: Epoch, is_first: bool) -> None:
    valid = epoch.valid
    ranking = {name: valid[key] for key, name in RANKING_HEADINGS.items() if key in valid}
    if is_first:
        names = "".join(f"{name:>9}" for name in ranking)
        console.say(f"epoch  train NE  valid NE  valid AUC{names}  calibration      rows/s")
    values = "".join(f"{number(value):>9}" for value in ranking.values())
    console.say(
        f"{epoch.epoch:5}{epoch.train_ne:10.4f}{number(valid['ne']):>10}{number(valid['auc']):>11}"
        f"{values}{number(valid['calibration'], 3):>13}"
        f"{round(epoch.rows / epoch.seconds, -2):12,.0f}"
    )
