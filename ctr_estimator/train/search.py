"""Short trials on validation rows choose the settings that no rule of thumb gets right."""

import dataclasses
import math
import tempfile
from collections.abc import Mapping, Sequence, Set
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from ctr_estimator.config import Metric
from ctr_estimator.estimator import Model
from ctr_estimator.run.state import Metrics, Progress, Trial, shortfall
from ctr_estimator.system.console import Advance, Console
from ctr_estimator.system.memory import cells_per_row, fits_in_memory, memory_at_hand, memory_needed
from ctr_estimator.train.defaults import LARGE_LOG
from ctr_estimator.train.recorders import TrialRecorder
from ctr_estimator.train.side_by_side import SideBySide, Wanted
from ctr_estimator.train.trials import Pruner, Trials, starts_slower
from feature_builder.deadline import NO_DEADLINE, Deadline
from feature_builder.errors import plural
from feature_builder.search import Changes, Search
from input_fn.manifest import Prepared
from input_fn.records import Records
from model_fn.registry import Scale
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
_CORES_A_NETWORK, _CORES_A_TRIAL = 2, 4  # which one trial keeps busy
_MOST_AT_ONCE = 3  # the search can foresee only two trials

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
    scratch: Path | None = None,
) -> Found:
    """Run the trials. On a large log they use a sample.

    The `fixed` settings are left alone. A model that `has_kernel` is charged the kernel's cost,
    whether or not that is built, so that every machine tries the same settings. Given a `scratch`
    folder, trials on the whole log are recorded there.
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

    trials = Trials(sample, metric, epochs, deadline)
    on_sample = dataclasses.replace(model, schema=sample.schema)
    with console.progress("searching") as advance:
        searcher = _Searcher(
            on_sample,
            sample.train,
            trials,
            Pruner(metric, epochs),
            budget,
            has_kernel,
            deadline,
            scratch if parts == 1 else None,
            advance,
        )
        search = searcher.search(alternatives, scales)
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


@dataclasses.dataclass
class _Searcher:
    """Decides which trials to run, and for how long."""

    model: Model
    rows: Records
    trials: Trials
    pruner: Pruner
    budget: float
    has_kernel: bool
    deadline: Deadline
    scratch: Path | None
    advance: Advance

    def __post_init__(self) -> None:
        model = self.model
        self._is_network = model.spec.dense_weights(model.layout, model.settings) > 0
        self._search: Search[_Tried] = Search(self._run, self._is_better, is_last=self._is_last)
        self._runner = SideBySide(self._trial, _trials_at_once(model, self._is_network))

    def search(
        self, alternatives: Sequence[Mapping[str, float]], scales: Sequence[Scale]
    ) -> Search[_Tried]:
        search = self._search
        with ExitStack() as stack:
            stack.callback(tf.compat.v1.summary.FileWriterCache.clear)
            stack.enter_context(self._runner)
            search.attempt({}, then=alternatives)
            # Each goes further from the defaults than the one before.
            for place, changes in enumerate(alternatives):
                if not search.attempt(changes, alternatives[place + 1 :]) and self._is_far_behind():
                    break
            for scale in scales:
                if not (scale.key in _MAIN or scale is scales[0] or self._is_worth_more()):
                    break
                start = getattr(self.model.with_settings(**search.changes).settings, scale.key)
                search.climb(scale.key, *scale.directions(start))
        return search

    def _run(self, changes: Changes) -> _Tried | None:
        if not self._can_afford(changes):
            return None
        for tried in self._search.results:
            if tried.recorder and tried is not self._search.best:
                tried.recorder.copies.clear()
        self.advance(0, f"trying {self.model.name} with {_shown(changes) or 'its defaults'}")
        tried = self._runner.run(changes, list(filter(self._can_afford, self._search.upcoming)))
        self.advance(round(tried.curve.done * self.rows.rows))
        return tried

    def _can_afford(self, changes: Changes) -> bool:
        model = self.model.with_settings(**changes)
        work = _TYPICAL_EPOCHS * _epoch_cost(model, self.rows, self.has_kernel)
        if work + sum(tried.work for tried in self._search.results) > self.budget:
            return False
        fits = fits_in_memory(model.name, model.layout, model.settings)
        return not changes or (fits and not self.deadline.has_passed)

    def _trial(self, changes: Changes, wanted: Wanted) -> _Tried:
        """It may start before its turn, and then waits for that wherever it could be pruned."""

        def should_stop(curve: Progress) -> bool:
            # A network's curve can stay level for a while, and then fall again.
            if self._is_network or not self.pruner.can_tell(curve):
                return self._runner.has_ended or (wanted.done() and not wanted.result())
            is_wanted = wanted.result() and not self._runner.has_ended
            return not is_wanted or self._should_prune(model.settings, curve)

        model, recorder = self.model.with_settings(**changes), None
        if self.scratch:
            results = self._search.results
            target = self._to_beat(self._search.best, _CLEAR_GAIN) if results else math.inf
            recorder = TrialRecorder(Path(tempfile.mkdtemp(dir=self.scratch)), target)
        curve = self.trials.learning_curve(model, should_stop, recorder)
        work = max(curve.done, 1) * _epoch_cost(model, self.rows, self.has_kernel)
        valid = curve.best_valid(self.pruner.metric)
        return _Tried(changes, model.settings, curve, valid, work, recorder)

    def _should_prune(self, settings: Settings, curve: Progress) -> bool:
        if not self._search.results or not (leader := self._search.best).valid:
            return False
        target = self._to_beat(leader, _CLEAR_GAIN)
        if min(curve.shortfalls(self.pruner.metric)) < target:
            return False
        is_slower = starts_slower(settings, leader.settings)
        is_behind = not is_slower and self.pruner.stays_behind(curve, leader.curve)
        return is_behind or self.pruner.cannot_reach(curve, target)

    def _to_beat(self, tried: _Tried, gain: float = 0) -> float:
        return shortfall(tried.valid, self.pruner.metric) * (1 - gain)

    def _is_better(self, new: _Tried, best: _Tried, gain: float = _CLEAR_GAIN) -> bool:
        return self._to_beat(new) < self._to_beat(best, gain)

    def _is_last(self, new: _Tried, best: _Tried) -> bool:
        """After a narrow gain that cost more, the next step would gain less and cost more still."""
        narrow = _LARGE_GAIN if self._is_network else _NARROW_GAIN  # its trials are never pruned
        return not self._is_better(new, best, narrow) and new.work > _MUCH_COSTLIER * best.work

    def _is_far_behind(self) -> bool:
        """Tell it of the latest trial."""
        results = self._search.results
        return bool(results) and self._is_better(self._search.best, results[-1], _LARGE_GAIN)

    def _is_worth_more(self) -> bool:
        """Where the penalties have gained little, the other settings gain less still."""
        if sum(tried.work for tried in self._search.results) < _LITTLE_WORK:
            return True
        return self._is_better(self._search.best, self._search.results[0], _LARGE_GAIN)


def _trials_at_once(model: Model, is_network: bool) -> int:
    by_cores = model.settings.threads // (_CORES_A_NETWORK if is_network else _CORES_A_TRIAL)
    # Half of the memory is left for the copies of their weights.
    by_memory = memory_at_hand() // (2 * memory_needed(model.name, model.layout, model.settings))
    return max(min(by_cores, by_memory, _MOST_AT_ONCE), 1)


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
