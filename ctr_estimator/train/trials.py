"""Train one trial of a search, and prune it once its curve shows that it will not win."""

import contextlib
import dataclasses
import math
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

from ctr_estimator.config import Metric
from ctr_estimator.estimator import Model
from ctr_estimator.run.state import Progress
from ctr_estimator.train.epochs import Diverged, EpochHook, has_stalled, remaining_batches
from ctr_estimator.train.recorders import TrialRecorder, summary_steps
from feature_builder.deadline import NO_DEADLINE, Deadline
from input_fn.manifest import Prepared
from model_fn.settings import Settings

_FEWEST_EPOCHS_TO_PRUNE = 3  # before that, curves often cross
_RECENT = 0.8  # a curve's slope is taken since this fraction of the epochs so far
_CLEARLY_BEHIND = 1e-3
_RATES = ("learning_rate", "linear_rate")
_PENALTIES = ("l2", "linear_l2", "leaf_l2_ratio")


class _OnceBuilt(tf.estimator.SessionRunHook):
    def __init__(self, then: Callable[[], None]) -> None:
        self._then = then

    def after_create_session(self, session: tf.compat.v1.Session, coord: object) -> None:
        self._then()


class Trials:
    """Trains models on one log, for at most so many `epochs`."""

    def __init__(
        self, prepared: Prepared, metric: Metric, epochs: int, deadline: Deadline = NO_DEADLINE
    ) -> None:
        self._prepared, self._metric, self._epochs = prepared, metric, epochs
        self._deadline = deadline
        self._input_fns: dict[tuple[int, int], Callable[[], tf.data.Dataset]] = {}
        self._one_at_a_time = threading.Lock()  # to build a graph, which seeds Python's `random`
        self._graph = tf.Graph()  # which owns the Python functions that they call

    def learning_curve(
        self, model: Model, prune: Callable[[Progress], bool], recorder: TrialRecorder | None = None
    ) -> Progress:
        """Train until the metric stalls, and return the validations. Only a `recorder` has more."""
        progress = recorder.progress if recorder else Progress()
        prepared, metric = self._prepared, self._metric
        model = dataclasses.replace(model, is_measured=bool(recorder))

        def is_finished() -> bool:
            has_ended = progress.done >= self._epochs
            return (
                prune(progress) or has_ended or has_stalled(progress, metric, prepared.train.rows)
            )

        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.suppress(Diverged),
            contextlib.ExitStack() as building,
        ):
            building.enter_context(self._one_at_a_time)
            batches = self._input_fn(model)
            hook = EpochHook(
                model,
                prepared,
                progress,
                metric,
                is_finished,
                recorder,
                scratch=Path(folder),
                deadline=self._deadline,
            )
            if recorder:
                estimator = model.estimator(recorder.folder, summary_steps(prepared.train, model))
            else:
                estimator = model.estimator(Path(folder))
            hook.train_beside_others(estimator, lambda: batches(), _OnceBuilt(building.close))
        return progress

    def _input_fn(self, model: Model) -> Callable[[], tf.data.Dataset]:
        """Tracing it takes as long as a small log's epochs, so trials share the traced function."""
        key = model.rows_per_call, model.settings.seed
        if key not in self._input_fns:
            batches = tf.function(
                lambda: remaining_batches(model, self._prepared, Progress(), self._epochs),
                autograph=False,
            )
            with self._graph.as_default():
                self._input_fns[key] = batches.get_concrete_function()
        return self._input_fns[key]


@dataclasses.dataclass(frozen=True)
class Pruner:
    """Tells from the start of a learning curve how it will stand after so many `epochs`.

    It is generous. It lets the recent slope go on to the last epoch, as a straight line in the
    logarithm of the epochs, while real curves flatten sooner and then turn up.
    """

    metric: Metric
    epochs: int

    def can_tell(self, curve: Progress) -> bool:
        return curve.done >= _FEWEST_EPOCHS_TO_PRUNE

    def cannot_reach(self, curve: Progress, target: float) -> bool:
        """Tell whether the curve falls too slowly to get down to the target."""
        if not self.can_tell(curve):
            return False
        return self._extrapolated(curve, lambda epoch: self._best_by(curve, epoch)) > target

    def stays_behind(self, curve: Progress, leader: Progress) -> bool:
        """Tell whether the curve trails the leader's, epoch for epoch, and gains too slowly."""
        if not self.can_tell(curve):
            return False

        def gap(epoch: float) -> float:
            return self._best_by(curve, epoch) - self._best_by(leader, epoch)

        return self._extrapolated(curve, gap) > _CLEARLY_BEHIND * self._best_by(leader, curve.done)

    def _best_by(self, curve: Progress, epoch: float) -> float:
        pairs = zip(curve.epochs, curve.shortfalls(self.metric), strict=True)
        return min((value for each, value in pairs if each.epoch <= epoch), default=math.inf)

    def _extrapolated(self, curve: Progress, value_at: Callable[[float], float]) -> float:
        since = max(each.epoch for each in curve.epochs if each.epoch <= _RECENT * curve.done)
        then, now = value_at(since), value_at(curve.done)
        slope = max(then - now, 0) / math.log(curve.done / since)
        return now - slope * math.log(self.epochs / curve.done)


def starts_slower(settings: Settings, leader: Settings) -> bool:
    """At a lower rate or with a heavier penalty, a curve trails at first even if it ends ahead."""
    is_lower = any(getattr(settings, key) < getattr(leader, key) for key in _RATES)
    return is_lower or any(getattr(settings, key) > getattr(leader, key) for key in _PENALTIES)
