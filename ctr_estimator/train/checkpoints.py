"""Record a run's training, so that it can resume and so that its best epoch is kept."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tensorflow as tf

from ctr_estimator.config import Metric
from ctr_estimator.estimator import Model
from ctr_estimator.run import files
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.state import Epoch
from ctr_estimator.scoring.evaluate import write_summaries
from ctr_estimator.system.console import RANKING_HEADINGS, Console, number
from ctr_estimator.system.signals import deferred_signals
from input_fn.records import Records

Sums = tuple[int, float, float, float]  # rows, seconds, weight and loss since the last validation

NO_SUMS: Sums = (0, 0.0, 0.0, 0.0)
CHECKPOINT_SECONDS = 300
_SUMMARIES_AN_EPOCH = 4


class Recorder:
    """Saves at each validation, every few minutes, and before it stops on a signal."""

    def __init__(self, run: RunDir, console: Console, member: str = "") -> None:
        self.run, self._console, self._member = run, console, member
        self._progress = run.state.learning_of(member).progress

    @contextmanager
    def recording(self, rows: int) -> Iterator[None]:
        self.run.point_at(self._progress.latest, self._member)
        self._saved_at = time.monotonic()
        with (
            deferred_signals() as self.signals,
            self._console.progress(f"training {self._member}".strip(), rows) as self._advance,
        ):
            yield

    def after_step(self, context: tf.estimator.SessionRunContext, rows: int, partial: Sums) -> None:
        self._advance(rows)
        is_due = self.signals or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS
        if is_due and partial[0]:
            self.commit(self._save(context.session), partial)
        if self.signals:
            context.request_stop()

    def after_epoch(
        self, session: tf.compat.v1.Session, values: dict[str, Any], metric: Metric
    ) -> None:
        progress, checkpoint = self._progress, self._save(session)
        *earlier, latest = progress.shortfalls(metric)
        if latest < min(earlier, default=math.inf):
            progress.best, progress.best_epoch = checkpoint, progress.done
        self.commit(checkpoint, NO_SUMS)
        curve = self.run.folder_of(self._member) / "eval_valid"
        write_summaries(curve, values, self.run.path / checkpoint)
        show_epoch(self._console, progress.epochs[-1], is_first=len(progress.epochs) == 1)

    def commit(self, checkpoint: str, partial: Sums) -> None:
        self._progress.latest, self._progress.partial = checkpoint, partial
        self.run.commit()
        self.run.point_at(checkpoint, self._member)
        self.run.sweep()
        self._saved_at = time.monotonic()

    def _save(self, session: tf.compat.v1.Session) -> str:
        return save_checkpoint(self.run, session, f"{self._member}-" if self._member else "")


def save_checkpoint(run: RunDir, session: tf.compat.v1.Session, tag: str = "") -> str:
    """Write the session's variables to disk, and return the name to commit them by."""
    (saver,) = session.graph.get_collection(tf.compat.v1.GraphKeys.SAVERS)
    step = session.run(tf.compat.v1.train.get_global_step(session.graph))
    folder = run.path / "checkpoints"
    folder.mkdir(exist_ok=True)
    prefix = folder / f"model.ckpt-{tag}{step}".replace("/", "-")
    run.owned.claim_checkpoint(run.relative(prefix))
    variables = session.graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)
    save_variables(saver, variables, session, prefix)
    files.flush([*folder.glob(f"{prefix.name}.*"), folder])
    return run.relative(prefix)


def prepare_to_save() -> None:
    """Once rows have been gathered from a variable, each read makes a copy, until this op runs."""
    for variable in tf.compat.v1.global_variables():
        with tf.device(variable.device):
            tf.raw_ops.DisableCopyOnRead(resource=variable.handle)


def save_variables(
    saver: tf.compat.v1.train.Saver,
    variables: list[tf.Variable],
    session: tf.compat.v1.Session,
    prefix: Path,
) -> None:
    """Make no copy of them in memory. The graph must have had `prepare_to_save`."""
    users = (op for variable in variables for op in variable.handle.consumers())
    session.run([op for op in users if op.type == "DisableCopyOnRead"])
    try:
        saver.save(session, str(prefix), write_meta_graph=False, write_state=False)
    except tf.errors.OutOfRangeError as error:
        # TensorFlow's name for a file too large, which Estimator would take for the input's end.
        raise OSError(error.message) from error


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
