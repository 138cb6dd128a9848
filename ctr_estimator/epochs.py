"""Train epoch by epoch: validate, keep the best checkpoint, stop early, and resume."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

from ctr_estimator import files
from ctr_estimator.config import Config
from ctr_estimator.console import Console, number
from ctr_estimator.engine import METRICS, Engine, plain_metrics
from ctr_estimator.run_dir import RunDir
from ctr_estimator.state import Epoch, Progress
from ctr_estimator.stopping import deferred_signals, has_stalled
from ctr_estimator.validation import Validation
from feature_builder.errors import InputError
from input_fn.dataset import input_fn
from input_fn.prepared import Prepared
from input_fn.records import Records
from model_fn import head
from model_fn.averaging import Averaging
from model_fn.metrics import entropy

CHECKPOINT_SECONDS = 300
_SUMMARIES_AN_EPOCH = 4


class Diverged(InputError):
    def __init__(self) -> None:
        super().__init__("training diverged: the loss is no longer finite. Lower --learning-rate.")


class CountingHook(tf.estimator.SessionRunHook):
    """Sums the rows, seconds, weight and loss of training, and calls `after_step`."""

    def __init__(self, sums: tuple[int, float, float, float] = (0, 0.0, 0.0, 0.0)) -> None:
        self.rows, self.seconds, self.weight, self.loss = sums

    def begin(self) -> None:
        (self._progress,) = tf.compat.v1.get_collection(head.PROGRESS)

    def before_run(
        self, run_context: tf.estimator.SessionRunContext
    ) -> tf.estimator.SessionRunArgs:
        self._started = time.perf_counter()
        return tf.estimator.SessionRunArgs(self._progress)

    def after_run(self, run_context: tf.estimator.SessionRunContext, run_values: Any) -> None:
        rows, weight, loss = run_values.results.tolist()
        self.rows, self.weight, self.loss = (
            self.rows + int(rows),
            self.weight + weight,
            self.loss + loss,
        )
        self.seconds += time.perf_counter() - self._started
        self.after_step(run_context, int(rows))

    def after_step(self, context: tf.estimator.SessionRunContext, rows: int) -> None:
        pass

    def start_over(self) -> None:
        self.rows, self.seconds, self.weight, self.loss = 0, 0.0, 0.0, 0.0

    def ne(self, engine: Engine) -> float:
        return self.loss / self.weight / entropy(engine.layout.click_rate)


def run_estimator(
    estimator: tf.estimator.Estimator, batches: Callable[[], tf.data.Dataset], hook: CountingHook
) -> None:
    try:
        estimator.train(batches, hooks=[hook])
    except tf.estimator.NanLossDuringTrainingError:
        raise Diverged from None


def save_checkpoint(run: RunDir, session: tf.compat.v1.Session, tag: str = "") -> str:
    """Write the session's variables to disk, and return the name to commit them by."""
    (saver,) = session.graph.get_collection(tf.compat.v1.GraphKeys.SAVERS)
    step = session.run(tf.compat.v1.train.get_global_step(session.graph))
    folder = run.path / "checkpoints"
    folder.mkdir(exist_ok=True)
    prefix = folder / f"model.ckpt-{tag}{step}"
    try:
        saver.save(session, str(prefix), write_meta_graph=False, write_state=False)
    except tf.errors.OutOfRangeError as error:
        # TensorFlow's name for a file too large, which Estimator would take for the input's end.
        raise OSError(error.message) from error
    files.flush([*folder.glob(f"{prefix.name}.*"), folder])
    return run.relative(prefix)


def is_finished(progress: Progress, config: Config, rows: int) -> bool:
    history = [epoch.valid["ne"] or 0.0 for epoch in progress.epochs]
    most = 1 if config.model == "gbdt" else config.epochs
    return len(history) >= most or (config.early_stop and has_stalled(history, rows))


class EpochHook(CountingHook):
    def __init__(
        self,
        run: RunDir,
        engine: Engine,
        prepared: Prepared,
        console: Console,
        advance: Callable[[int], None],
        signals: list[int],
        servers: int = 0,
    ) -> None:
        super().__init__(run.state.progress.partial)
        self._servers = servers
        self._run, self._engine, self._prepared = run, engine, prepared
        self._console, self._advance, self._signals = console, advance, signals
        self._saved_at = time.monotonic()

    def begin(self) -> None:
        super().begin()
        self._validation = Validation(self._engine, self._prepared.valid, self._servers)
        self._averaging = Averaging()

    def after_step(self, context: tf.estimator.SessionRunContext, rows: int) -> None:
        self._advance(rows)
        state, epoch_rows = self._run.state, self._prepared.manifest.train.rows
        if self.rows >= epoch_rows:
            self._end_epoch(context.session)
        elif self._signals or time.monotonic() - self._saved_at > CHECKPOINT_SECONDS:
            self._commit(save_checkpoint(self._run, context.session))
        if self._signals or (
            not self.rows and is_finished(state.progress, state.config, epoch_rows)
        ):
            context.request_stop()

    def _end_epoch(self, session: tf.compat.v1.Session) -> None:
        progress = self._run.state.progress
        self._averaging.end_epoch(session, len(progress.epochs) + 1)
        values = self._validation.metrics(session)
        if not math.isfinite(values["ne"] + self.loss):
            raise Diverged
        epoch = Epoch(
            epoch=len(progress.epochs) + 1,
            rows=self.rows,
            seconds=self.seconds,
            train_ne=self.ne(self._engine),
            valid=plain_metrics(values),
        )
        checkpoint = save_checkpoint(self._run, session)
        if all(values["ne"] < (earlier.valid["ne"] or 0) for earlier in progress.epochs):
            progress.best, progress.best_epoch = checkpoint, epoch.epoch
        progress.epochs.append(epoch)
        self.start_over()
        self._commit(checkpoint)
        _write_summaries(self._run.path / "eval_valid", values, int(checkpoint.rpartition("-")[2]))
        show_epoch(self._console, epoch)

    def _commit(self, checkpoint: str) -> None:
        progress = self._run.state.progress
        progress.latest, progress.partial = (
            checkpoint,
            (self.rows, self.seconds, self.weight, self.loss),
        )
        self._run.commit()
        self._run.point_at(checkpoint)
        self._run.sweep()
        self._saved_at = time.monotonic()


def train_epochs(run: RunDir, engine: Engine, prepared: Prepared, console: Console) -> None:
    """Go on from the latest checkpoint, through the very rows that an unbroken run would see."""
    progress, records, settings = run.state.progress, prepared.train, engine.settings
    calls_done = progress.partial[0] // engine.rows_per_call
    progress.partial = (calls_done * engine.rows_per_call, *progress.partial[1:])

    def batches() -> tf.data.Dataset:
        return input_fn(
            records,
            batch_size=engine.rows_per_call,
            epochs=run.state.config.epochs - len(progress.epochs),
            seed=settings.seed,
            first_epoch=len(progress.epochs),
        ).skip(calls_done)

    run.point_at(progress.latest)
    estimator = engine.estimator(run.path, summary_steps(records, engine))
    with deferred_signals() as signals, console.progress("training", records.rows) as advance:
        try:
            run_estimator(
                estimator, batches, EpochHook(run, engine, prepared, console, advance, signals)
            )
        finally:
            tf.compat.v1.summary.FileWriterCache.clear()


def summary_steps(records: Records, engine: Engine) -> int:
    return max(math.ceil(records.rows / engine.settings.batch_size) // _SUMMARIES_AN_EPOCH, 1)


def show_epoch(console: Console, epoch: Epoch) -> None:
    if epoch.epoch == 1:
        console.say("epoch  train NE  valid NE  valid AUC  calibration      rows/s")
    valid = epoch.valid
    console.say(
        f"{epoch.epoch:5}{epoch.train_ne:10.4f}{number(valid['ne']):>10}{number(valid['auc']):>11}"
        f"{number(valid['calibration'], 3):>13}{round(epoch.rows / epoch.seconds, -2):12,.0f}"
    )


def _write_summaries(folder: Path, values: dict[str, Any], step: int) -> None:
    summary = tf.compat.v1.Summary.FromString(values["pr_curve"])
    summary.value[0].tag = "pr_curve"
    for name in ("loss", *METRICS):
        if math.isfinite(value := values["log_loss" if name == "loss" else name]):
            summary.value.add(tag=name, simple_value=value)
    writer = tf.compat.v1.summary.FileWriterCache.get(str(folder))
    writer.add_summary(summary, step)
    writer.flush()
