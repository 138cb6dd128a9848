"""Short trials on validation rows choose the settings that no rule of thumb gets right."""

import dataclasses
import math
import tempfile
from collections.abc import Set
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ctr_estimator.config import Metric
from ctr_estimator.estimator import Model
from ctr_estimator.run.state import Metrics, Progress, Trial, shortfall
from ctr_estimator.system.console import Console
from ctr_estimator.system.memory import cells_per_row, fits_in_memory
from ctr_estimator.train.defaults import LARGE_LOG
from ctr_estimator.train.recorders import TrialRecorder
from ctr_estimator.train.trials import Pruner, Trials, starts_slower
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
_LITTLE_WORK = 5e9  # about a second, which is not worth saving
_LARGE_GAIN = 4e-3
_NARROW_GAIN = 1e-3
_MUCH_COSTLIER = 1.5

_MAIN = ("l2", "leaf_l2_ratio")  # which are always searched


class _Tried(NamedTuple):
    changes: Changes
    settings: Settings
    curve: Progress  # which is empty if it diverged at once
    valid: Metrics  # at its best
    work: float
    recorder: TrialRecorder | None


class Found(NamedTuple):
    model: Model  # with its best settings
    trials: list[Trial]
    trained: TrialRecorder | None = None  # the best trial, if that can stand as the training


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
    rival: float = math.inf,
    scratch: Path | None = None,
) -> Found:
    """Run the trials. On a large log they use a sample.

    The `fixed` settings are left alone. A model that `has_kernel` is charged the kernel's cost,
    whether or not that is built, so that every machine tries the same settings. A `rival` is the
    shortfall of the best member so far, if this is one of several. Given a `scratch` folder,
    trials on the whole log are recorded there.
    """
    alternatives = [each for each in model.spec.alternatives if fixed.isdisjoint(each)]
    scales = [scale for scale in model.spec.search if scale.key not in fixed]
    if not (alternatives or scales) or deadline.has_passed:
        return Found(model, [])
    if _scarcer_outcome(prepared.valid) < _FEWEST_TO_JUDGE_BY:
        console.say("No search: the validation rows have too few clicks to tell settings apart.")
        return Found(model, [])
    budget, parts = _plan(model, prepared.train, has_kernel)
    sample = prepared.sample(parts) if parts > 1 else prepared
    if _FEWEST_TRIALS * _TYPICAL_EPOCHS * _epoch_cost(model, sample.train, has_kernel) > budget:
        return Found(model, [])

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
        recorder = new_recorder() if scratch and parts == 1 else None
        curve = trials.learning_curve(
            candidate, partial(should_prune, candidate.settings), recorder
        )
        advance(round(curve.done * sample.train.rows))
        valid, work = curve.best_valid(metric), max(curve.done, 1) * work
        return _Tried(changes, candidate.settings, curve, valid, work, recorder)

    def new_recorder() -> TrialRecorder:
        for tried in search.results:
            if tried.recorder and tried is not search.best:
                tried.recorder.copies.clear()
        target = to_beat(search.best, _CLEAR_GAIN) if search.results else math.inf
        return TrialRecorder(Path(tempfile.mkdtemp(dir=scratch)), target)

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

    def is_far_behind(tried: _Tried) -> bool:
        return to_beat(tried, _LARGE_GAIN) > shortfall(search.best.valid, metric)

    def is_worth_going_on() -> bool:
        """Where the penalties have gained little, the other settings gain less still.

        A network is the exception, so it goes on unless it will be a lesser member of a blend.
        """
        first, best = search.results[0], search.best
        has_gained = shortfall(best.valid, metric) < to_beat(first, _LARGE_GAIN)
        is_network = model.spec.dense_weights(model.layout, model.settings) > 0
        is_leading = is_network and shortfall(best.valid, metric) < rival * (1 - _LARGE_GAIN)
        return has_gained or is_leading or sum(each.work for each in search.results) < _LITTLE_WORK

    trials, pruner = Trials(sample, metric, epochs, deadline), Pruner(metric, epochs)
    search: Search[_Tried] = Search(run, is_better, is_last=is_last)
    with console.progress("searching") as advance:
        search.attempt({})
        for changes in alternatives:  # each goes further from the defaults than the one before
            if not search.attempt(changes) and search.results and is_far_behind(search.results[-1]):
                break
        for scale in scales:
            if search.results and not (
                scale.key in _MAIN or scale is scales[0] or is_worth_going_on()
            ):
                break
            start = getattr(model.with_settings(**search.changes).settings, scale.key)
            search.climb(scale.key, *scale.directions(start))
    model = model.with_settings(**search.changes)
    searched = dict.fromkeys(key for tried in search.results for key in tried.changes)
    chosen = _shown({key: getattr(model.settings, key) for key in searched}) or "the defaults"
    rows = f"a sample of {sample.train.rows:,} rows" if parts > 1 else "the validation rows"
    console.say(f"{plural(len(search.results), 'short trial')} on {rows} chose {chosen}.")
    tried = [
        Trial(changes=each.changes, valid_ne=each.valid.get("ne"), value=each.valid.get(metric))
        for each in search.results
    ]
    best = search.best.recorder if search.results else None
    return Found(model, tried, best if best and best.is_whole else None)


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
