"""The hooks that count training's rows, validate after each epoch, and decide when to stop."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TypeAlias

import tensorflow as tf

from ctr_estimator.config import Metric
from ctr_estimator.estimator import Model
from ctr_estimator.run.state import Epoch, Progress
from ctr_estimator.scoring.evaluate import plain_metrics
from ctr_estimator.scoring.losses import Losses
from ctr_estimator.scoring.meter import Meter
from ctr_estimator.scoring.scorer import EvalGraph
from ctr_estimator.system.memory import memory_at_hand
from ctr_estimator.train.checkpoints import can_be_copied, prepare_to_save
from ctr_estimator.train.defaults import LARGE_LOG
from ctr_estimator.train.offload import OffloadingSaver
from ctr_estimator.train.recorders import NO_SUMS, Recorder, Sums, TrialRecorder
from feature_builder.deadline import NO_DEADLINE, Deadline
from feature_builder.errors import InputError
from input_fn.dataset import input_fn
from input_fn.manifest import Prepared
from model_fn.core import head
from model_fn.core.averaging import EpochAverage

Context: TypeAlias = tf.estimator.SessionRunContext

_MOST_BYTES_IN_MEMORY = 1e9  # of training rows
_LEAST_GAIN = 2e-4  # a relative fall in NE, or in another metric's shortfall


class Diverged(InputError):
    def __init__(self) -> None:
        super().__init__("training diverged: the loss is no longer finite. Lower --learning-rate.")


class CountingHook(tf.estimator.SessionRunHook):
    """Sums the rows, seconds, weight and loss of training, and calls `after_step`."""

    def __init__(self, sums: Sums = NO_SUMS) -> None:
        self.rows, self.seconds, self.weight, self.loss = sums

    def begin(self) -> None:
        (self._counts,) = tf.compat.v1.get_collection(head.PROGRESS)
        prepare_to_save()

    def before_run(self, context: Context) -> tf.estimator.SessionRunArgs:
        self._started = time.perf_counter()
        return tf.estimator.SessionRunArgs(self._counts)

    def after_run(self, context: Context, run_values: Any) -> None:
        rows, weight, loss = run_values.results.tolist()
        self.rows += int(rows)
        self.weight += weight
        self.loss += loss
        self.seconds += time.perf_counter() - self._started
        self.after_step(context, int(rows))

    def after_step(self, context: Context, rows: int) -> None:
        """What a subclass does with each step's rows."""

    def train(
        self, estimator: tf.estimator.Estimator, batches: Callable[[], Any], *hooks: Any
    ) -> None:
        try:
            self.train_beside_others(estimator, batches, *hooks)
        finally:
            tf.compat.v1.summary.FileWriterCache.clear()

    def train_beside_others(
        self, estimator: tf.estimator.Estimator, batches: Callable[[], Any], *hooks: Any
    ) -> None:
        """Leave the writers of summaries open, since TensorFlow can only close all of them."""
        try:
            estimator.train(batches, hooks=[*hooks, self])
        except tf.estimator.NanLossDuringTrainingError:
            raise Diverged from None


class EpochHook(CountingHook):
    """Adds each validation to `progress`. With no recorder, it saves nothing.

    It validates after the first step past each of `Settings.validations_per_epoch` even marks, and
    only once if a step passes several. A cluster counts whole epochs, and validates at their ends.
    Given a `scratch` folder, it keeps the averages of large tables there. At the `deadline`
    it validates at once, and stops.
    """

    def __init__(
        self,
        model: Model,
        prepared: Prepared,
        progress: Progress,
        metric: Metric,
        is_finished: Callable[[], bool],
        recorder: Recorder | TrialRecorder | None = None,
        servers: int = 0,
        scratch: Path | None = None,
        deadline: Deadline = NO_DEADLINE,
    ) -> None:
        super().__init__(progress.partial)
        self._scratch, self._deadline = scratch, deadline
        self._model, self._progress, self._servers = model, progress, servers
        self._epoch_rows, self._valid = prepared.train.rows, prepared.valid
        self._metric, self._is_finished, self._recorder = metric, is_finished, recorder
        self._meter = Meter(model.layout.click_rate, model.settings.threads)
        self._marks = 1 if servers else model.settings.validations_per_epoch
        self._rows_validated = 0 if servers else progress.rows_validated

    def begin(self) -> None:
        super().begin()
        self._graph, self._average = EvalGraph(self._model, self._servers), EpochAverage()
        self._offloader = OffloadingSaver.if_needed(self._scratch) if self._scratch else None

    def after_step(self, context: Context, rows: int) -> None:
        mark = self._mark_at(self._rows_validated + self.rows)
        if mark > self._mark_at(self._rows_validated):
            fraction = 1 if mark == self._marks else mark / self._marks
            self._validate_and_record(context, round(int(self._progress.done) + fraction, 2))
        elif self._deadline.has_passed:
            done, fraction = (
                self._progress.done,
                (self._rows_validated + self.rows) / self._epoch_rows,
            )
            number = round(int(done) + min(max(fraction, 0.01), 0.99), 2)
            if number > done:
                self._validate_and_record(context, number)
        if self._recorder:
            partial = self.rows, self.seconds, self.weight, self.loss
            self._recorder.after_step(context, rows, partial)

    def _mark_at(self, rows: int) -> int:
        return rows * self._marks // self._epoch_rows

    def _validate_and_record(self, context: Context, number: int | float) -> None:
        session = self._graph.session = context.session
        with self._offloader.with_averages(session) if self._offloader else nullcontext():
            self._average.end_epoch(session, len(self._progress.epochs) + 1)
            values = self._validate()
        if not math.isfinite(values["ne"] + self.loss):
            raise Diverged
        train_ne, valid = self.loss / self.weight / self._model.entropy, plain_metrics(values)
        if valid[self._metric] is None:
            raise InputError(
                f'--metric "{self._metric}" is undefined on the validation rows, which have no '
                "click to rank against a non-click. Check their labels and any --group, or leave "
                "--metric out."
            )
        self._progress.epochs.append(
            Epoch(
                epoch=number, rows=self.rows, seconds=self.seconds, train_ne=train_ne, valid=valid
            )
        )
        self.rows, self.seconds, self.weight, self.loss = NO_SUMS
        self._rows_validated = self._progress.rows_validated
        is_last = self._is_finished() or self._deadline.has_passed
        if self._recorder:
            may_copy = not (self._servers or self._offloader) and can_be_copied(session.graph)
            self._recorder.after_epoch(session, values, self._metric, may_copy, is_last)
        if is_last:
            context.request_stop()

    def _validate(self) -> dict[str, Any]:
        if self._recorder or self._metric != "ne":
            return self._meter.over(self._graph.scored(self._valid.batches()))
        losses = Losses(self._graph.scored(self._valid.batches()))
        return {"rows": losses.rows, "ne": losses.mean / self._model.entropy}


def remaining_batches(
    model: Model, prepared: Prepared, progress: Progress, epochs: int
) -> tf.data.Dataset:
    """Return the very rows that an unbroken run would see from here on."""
    done, size, seed = int(progress.done), model.rows_per_call, model.settings.seed
    batches = input_fn(
        prepared.train,
        batch_size=size,
        epochs=epochs - done,
        seed=seed,
        first_epoch=done,
        dropout=prepared.dropout,
        as_stored=True,
        shards=prepared.train_in_memory if _fits_in_memory(prepared) else None,
    )
    return batches.skip((progress.rows_validated + progress.partial[0]) // size)


def _fits_in_memory(prepared: Prepared) -> bool:
    size = sum(file.stat().st_size for file in prepared.train.files)
    return size <= min(_MOST_BYTES_IN_MEMORY, memory_at_hand() / 16)


def has_stalled(progress: Progress, metric: Metric, rows: int) -> bool:
    """Tell whether an epoch's validations, and on a small log two at least, brought no gain."""
    in_an_epoch = sum(round(progress.done - each.epoch, 2) < 1 for each in progress.epochs)
    patience = max(in_an_epoch, 1 if rows > LARGE_LOG else 2)
    curve = progress.shortfalls(metric)
    earlier, latest = curve[:-patience], curve[-patience:]
    return bool(earlier) and min(latest) >= min(earlier) * (1 - _LEAST_GAIN)
