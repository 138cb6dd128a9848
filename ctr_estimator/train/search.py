"""Short trials on validation rows choose the settings that no rule of thumb gets right.

A trial is pruned once its learning curve shows that it will not beat the best one so far.
"""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Callable, Set
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ctr_estimator.config import Metric
from ctr_estimator.estimator import Model
from ctr_estimator.run.state import Metrics, Progress, Trial, shortfall
from ctr_estimator.system.console import Console
from ctr_estimator.system.memory import cells_per_row, fits_in_memory
from ctr_estimator.train.defaults import LARGE_LOG
from ctr_estimator.train.epochs import Diverged, EpochHook, has_stalled, remaining_batches
from feature_builder.deadline import NO_DEADLINE, Deadline
from feature_builder.errors import plural
from feature_builder.search import Changes, Search
from input_fn.manifest import Prepared
from input_fn.records import Records
from model_fn.settings import Settings

# The budget counts multiply-adds, roughly, because seconds would not repeat.
_WORK = 8e10  # some twenty seconds of the fused kernel on two cores
_DENSE_COST = 0.15  # of a multiply-add in a matrix product
_TYPICAL_EPOCHS = 5
_FEWEST_TRIALS = 4
_FEWEST_TO_JUDGE_BY = 50  # validation clicks; on fewer, the search would follow their noise
_CLEAR_GAIN = 3e-4  # a smaller relative fall in NE, or in another metric's shortfall, is noise
_NARROW_GAIN = 1e-3
_MUCH_COSTLIER = 1.5

_FEWEST_EPOCHS_TO_PRUNE = 3  # before that, curves often cross
_RECENT = 0.8  # a curve's slope is taken since this fraction of the epochs so far
_CLEARLY_BEHIND = 1e-3
_RATES = ("learning_rate", "linear_rate")
_PENALTIES = ("l2", "linear_l2", "leaf_l2_ratio")


class Trials:
    """Trains models on one log, for at most so many `epochs`, and saves nothing."""

    def __init__(
        self, prepared: Prepared, metric: Metric, epochs: int, deadline: Deadline = NO_DEADLINE
    ) -> None:
        self._prepared, self._metric, self._epochs = prepared, metric, epochs
        self._deadline = deadline
        self._input_fns: dict[tuple[int, int], Callable[[], tf.data.Dataset]] = {}
        self._graph = tf.Graph()  # which owns the Python functions that they call

    def learning_curve(self, model: Model, prune: Callable[[Progress], bool]) -> Progress:
        """Train until the metric stalls, and return the validations."""
        progress, prepared, metric = Progress(), self._prepared, self._metric
        batches = self._input_fn(model)
        model = dataclasses.replace(model, is_measured=metric != "ne")

        def is_finished() -> bool:
            return prune(progress) or has_stalled(progress, metric, prepared.train.rows)

        with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Diverged):
            hook = EpochHook(
                model,
                prepared,
                progress,
                metric,
                is_finished,
                scratch=Path(folder),
                deadline=self._deadline,
            )
            hook.train(model.estimator(Path(folder)), lambda: batches())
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

    def cannot_reach(self, curve: Progress, target: float) -> bool:
        """Tell whether the curve falls too slowly to get down to the target."""
        if curve.done < _FEWEST_EPOCHS_TO_PRUNE:
            return False
        return self._extrapolated(curve, lambda epoch: self._best_by(curve, epoch)) > target

    def stays_behind(self, curve: Progress, leader: Progress) -> bool:
        """Tell whether the curve trails the leader's, epoch for epoch, and gains too slowly."""
        if curve.done < _FEWEST_EPOCHS_TO_PRUNE:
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


class _Tried(NamedTuple):
    changes: Changes
    settings: Settings
    curve: Progress  # which is empty if it diverged at once
    valid: Metrics  # at its best
    work: float


def search_settings(
    model: Model,
    prepared: Prepared,
    console: Console,
    *,
    fixed: Set[str],
    metric: Metric,
    epochs: int,
    has_kernel: bool,
    deadline: Deadline = NO_DEADLINE,
) -> tuple[Model, list[Trial]]:
    """Return the model with its best settings, and the trials. On a large log they use a sample.

    The `fixed` settings are left alone. A model that `has_kernel` is charged the kernel's cost,
    whether or not that is built, so that every machine tries the same settings.
    """
    alternatives = [each for each in model.spec.alternatives if fixed.isdisjoint(each)]
    scales = [scale for scale in model.spec.search if scale.key not in fixed]
    if not (alternatives or scales) or deadline.has_passed:
        return model, []
    if _scarcer_outcome(prepared.valid) < _FEWEST_TO_JUDGE_BY:
        console.say("No search: the validation rows have too few clicks to tell settings apart.")
        return model, []
    budget, parts = _plan(model, prepared.train, has_kernel)
    sample = prepared.sample(parts) if parts > 1 else prepared
    if _FEWEST_TRIALS * _TYPICAL_EPOCHS * _epoch_cost(model, sample.train, has_kernel) > budget:
        return model, []

    def run(changes: Changes) -> _Tried | None:
        candidate = dataclasses.replace(model, schema=sample.schema).with_settings(**changes)
        work = _epoch_cost(candidate, sample.train, has_kernel)
        if _TYPICAL_EPOCHS * work + sum(tried.work for tried in search.results) > budget:
            return None
        if changes and not fits_in_memory(model.name, model.layout, candidate.settings):
            return None
        if changes and deadline.has_passed:
            return None
        advance(0, f"trying {model.name} with {_shown(changes) or 'its defaults'}")
        curve = trials.learning_curve(candidate, partial(should_prune, candidate.settings))
        advance(round(curve.done * sample.train.rows))
        valid, work = curve.best_valid(metric), max(curve.done, 1) * work
        return _Tried(changes, candidate.settings, curve, valid, work)

    def to_beat(best: _Tried, gain: float) -> float:
        return shortfall(best.valid, metric) * (1 - gain)

    def should_prune(settings: Settings, curve: Progress) -> bool:
        if not search.results or not (leader := search.best).valid:
            return False
        if model.spec.dense_weights(model.layout, settings):
            return False  # a network's curve can stay level for a while, and then fall again
        target = to_beat(leader, _CLEAR_GAIN)
        if min(curve.shortfalls(metric)) < target:
            return False
        is_slower = starts_slower(settings, leader.settings)
        is_behind = not is_slower and pruner.stays_behind(curve, leader.curve)
        return is_behind or pruner.cannot_reach(curve, target)

    def is_better(new: _Tried, best: _Tried) -> bool:
        return shortfall(new.valid, metric) < to_beat(best, _CLEAR_GAIN)

    def is_last(new: _Tried, best: _Tried) -> bool:
        """After a narrow gain that cost more, the next step would gain less and cost more still."""
        is_narrow = shortfall(new.valid, metric) > to_beat(best, _NARROW_GAIN)
        return is_narrow and new.work > _MUCH_COSTLIER * best.work

    trials, pruner = Trials(sample, metric, epochs, deadline), Pruner(metric, epochs)
    search: Search[_Tried] = Search(run, is_better, is_last=is_last)
    with console.progress("searching") as advance:
        for changes in ({}, *alternatives):
            search.attempt(changes)
        for scale in scales:
            start = getattr(model.with_settings(**search.changes).settings, scale.key)
            search.climb(scale.key, *scale.directions(start))
    model = model.with_settings(**search.changes)
    searched = dict.fromkeys(key for tried in search.results for key in tried.changes)
    chosen = _shown({key: getattr(model.settings, key) for key in searched}) or "the defaults"
    rows = f"a sample of {sample.train.rows:,} rows" if parts > 1 else "the validation rows"
    console.say(f"{plural(len(search.results), 'short trial')} on {rows} chose {chosen}.")
    return model, [
        Trial(changes=each.changes, valid_ne=each.valid.get("ne"), value=each.valid.get(metric))
        for each in search.results
    ]


def _shown(changes: Changes) -> str:
    return ", ".join(f"{key} {value:.3g}" for key, value in changes.items())


def _scarcer_outcome(records: Records) -> float:
    sums = [(rows["weights"] @ rows["labels"], rows["weights"].sum()) for rows in records.batches()]
    clicks, weight = np.sum(sums, axis=0)
    return min(clicks, weight - clicks)


def _plan(model: Model, train: Records, has_kernel: bool) -> tuple[float, int]:
    """Return the budget, and the number of parts into which to cut the log for a trial."""
    one_trial = _TYPICAL_EPOCHS * _epoch_cost(model, train, has_kernel)
    budget = _WORK * model.spec.search_budget
    if train.rows > LARGE_LOG:  # whose search may cost as much as its training
        budget = max(budget, one_trial)
    if _FEWEST_TRIALS * one_trial <= budget:
        return budget, 1
    return budget, min(math.ceil(2 * _FEWEST_TRIALS * one_trial / budget), len(train.files))


def _epoch_cost(model: Model, train: Records, has_kernel: bool) -> float:
    cells = cells_per_row(model.spec, model.layout, model.with_settings(fused=False).settings)
    per_row = cells + 8 * model.layout.entries + 200
    per_row *= model.spec.kernel_cost if has_kernel else model.spec.stock_cost
    dense = model.spec.dense_weights(model.layout, model.settings)
    return train.rows * (per_row + _DENSE_COST * dense)
