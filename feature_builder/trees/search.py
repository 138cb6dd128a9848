"""Choose how the trees grow, by short trials on validation rows, and grow them."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import lightgbm as lgb
import numpy as np

from feature_builder.batch import EncodedBatch
from feature_builder.deadline import NO_DEADLINE, Deadline
from feature_builder.errors import plural
from feature_builder.forest import TreeInput
from feature_builder.search import Changes, Search
from feature_builder.trees.boosting import Binned, Parameters, grow
from feature_builder.trees.combinations import extensions, pairs_of_fields, promising
from feature_builder.trees.inputs import Codes, InputCells, Sample

_WORK = 6e9  # cells times rounds, for all trials: some ten seconds on two cores
_TRIAL_RATE = 0.15
_MOST_ROUNDS = 500  # every tree is walked for every request
_AIMED_ROUNDS = 250
_MOST_COMBINED_FIELDS, _MOST_COMBINATIONS = 4, 24
_WORTH_GOING_ON = 0.005  # of the loss; after a smaller gain, more combinations would fit noise
_FEWEST_TO_JUDGE_BY = 10  # validation clicks, and non-clicks
_MOST_COPIES, _COPIED_CELLS = 4, 8_000_000
_TIME_FOR_TRIALS = 0.7  # of a limit
_RANDOM_FOREST = {"boosting": "rf", "bagging_fraction": 0.63, "bagging_freq": 1}


@dataclass(frozen=True)
class Recipe:
    """What trials may change."""

    leaves: int = 24
    l2: float = 30.0
    column_fraction: float = 0.4
    rate: float = _TRIAL_RATE
    rounds: int = _MOST_ROUNDS
    large_codes: bool = False  # whether large categories are also split on by their codes
    combinations: tuple[Codes, ...] = ()
    in_time: bool = False  # whether to trust that the rows are in time order
    copies: int = 1  # of each training row, each with the rates of other folds

    def __str__(self) -> str:
        parts = [f"{self.leaves} leaves", f"l2 {self.l2:g}", f"rate {self.rate:.2g}"]
        return ", ".join([*parts, plural(len(self.combinations), "combination")])


@dataclass(frozen=True)
class Grown:
    recipe: Recipe
    inputs: tuple[TreeInput, ...]
    booster: lgb.Booster
    losses: np.ndarray  # of each validation row, times its weight


_Seen = tuple[tuple[TreeInput, ...], Binned, EncodedBatch]  # and the validation rows as they are


@dataclass(frozen=True)
class Grower:
    sample: Sample
    given: Parameters  # these win over any recipe
    shared: Parameters  # the seed and the threads
    forest: bool = False
    use_labels: bool = True  # whether views may hold click rates
    on_start: Callable[[Recipe], None] = lambda recipe: None
    deadline: Deadline = NO_DEADLINE
    # By what the trees see. Most trials change something else, and share the latest rows.
    _seen: dict[tuple, _Seen] = dataclasses.field(default_factory=dict, init=False)

    @property
    def can_validate(self) -> bool:
        return self.sample.valid.scarcer_outcome >= _FEWEST_TO_JUDGE_BY

    def views(self, recipe: Recipe) -> list[InputCells]:
        if self.use_labels:
            return self.sample.all_views(recipe.large_codes, recipe.combinations, recipe.in_time)
        return self.sample.unlabelled_views(recipe.large_codes)

    def parameters(self, recipe: Recipe) -> Parameters:
        train = self.sample.train
        # LightGBM's minimums count lines, and one line of a summed log stands for many rows.
        lines = min(20 / train["weights"].mean(), train.size / 20) * recipe.copies
        ours: Parameters = {
            "num_leaves": recipe.leaves,
            "lambda_l2": min(recipe.l2, train.scarcer_outcome / 10),
            "feature_fraction": recipe.column_fraction,
            "learning_rate": recipe.rate,
            "num_iterations": recipe.rounds,
            "min_data_in_leaf": math.ceil(lines),
            "min_data_per_group": math.ceil(5 * lines),
            "min_data_in_bin": math.ceil(lines / 7),
            "cat_smooth": lines / 2,
        }
        if "num_leaves" not in self.given:
            ours["max_depth"] = math.ceil(math.log2(recipe.leaves)) + 3  # the walk's steps
        boosting = self.given.get("boosting", "rf" if self.forest else "gbdt")
        may_stop = boosting != "dart" and self.given.get("early_stopping_round", 1) > 0
        if boosting in ("rf", "random_forest"):
            ours |= _RANDOM_FOREST | {"num_iterations": min(100, recipe.rounds)}
        elif not (may_stop and self.can_validate):
            ours["num_iterations"] = min(math.ceil(1.5 * train.scarcer_outcome**0.5), recipe.rounds)
        elif "num_iterations" not in self.given:
            ours["early_stopping_round"] = round(2.5 / recipe.rate)
        return ours | self.shared | self.given

    def grow(self, recipe: Recipe) -> Grown:
        self.on_start(recipe)
        inputs, rows, valid = self._seen_by(recipe)
        booster = grow(rows, self.parameters(recipe), self.deadline)
        logits = _logits(booster, valid["inputs"]) if self.can_validate else np.zeros(valid.size)
        return Grown(recipe, inputs, booster, valid.weighted_losses(logits))

    def _seen_by(self, recipe: Recipe) -> _Seen:
        key = recipe.large_codes, recipe.combinations, recipe.in_time, recipe.copies
        if key not in self._seen:
            self._seen.clear()
            views = self.views(recipe)
            inputs = tuple(view.input for view in views)
            train, valid = self.sample.seen_through(views)
            rows = Binned(inputs, self._copied(train, recipe), valid if self.can_validate else None)
            self._seen[key] = inputs, rows, valid
        return self._seen[key]

    def is_better(self, grown: Grown, best: Grown) -> bool:
        """A gain within half its standard error is more likely luck."""
        gain, error = self.sample.valid.gain(best.losses, grown.losses)
        return gain > 0.5 * error

    def _copied(self, train: EncodedBatch, recipe: Recipe) -> EncodedBatch:
        """A row's rates hold the luck of its fold. Over several deals, the trees cannot fit it."""
        if recipe.copies == 1:
            return train
        copies, other = [train], self
        for _ in range(1, recipe.copies):
            other = dataclasses.replace(other, sample=other.sample.with_other_folds())
            copies.append(other.sample.seen_through(other.views(recipe))[0])
        rows = EncodedBatch.joined(copies)
        return rows | {"weights": rows["weights"] / recipe.copies}


def best_trees(grower: Grower, trials: bool) -> tuple[Grown, int]:
    """Return the final trees, and the number of trials behind them."""
    leaves = 24 if grower.sample.train.scarcer_outcome > 1000 else 6
    first = Recipe(leaves, in_time=grower.sample.has_clock)
    if not (trials and grower.can_validate):
        return grower.grow(dataclasses.replace(first, rate=0.1)), 0

    for_trials = grower.deadline.after_fraction(_TIME_FOR_TRIALS)

    def run(changes: Changes) -> Grown | None:
        if search.results and for_trials.has_passed:
            return None
        recipe = dataclasses.replace(first, **changes)
        best = search.best.recipe if search.results else None
        # Time order gains the most, so it is tried whatever the log's size.
        if best and recipe.in_time == best.in_time:
            overruled = grower.parameters(recipe) == grower.parameters(best)
            work = sum(_work(grower, grown) for grown in (*search.results, search.best))
            if work > _WORK or (overruled and recipe.large_codes == best.large_codes):
                return None
        return grower.grow(recipe)

    search: Search[Grown] = Search(run, grower.is_better)
    search.attempt({})
    if grower.use_labels and grower.sample.turns_over and not first.in_time:
        search.attempt({"in_time": True})
    if grower.use_labels and (combined := _with_combinations(grower, search.best, for_trials)):
        search.consider({"combinations": combined.recipe.combinations}, combined)
    search.climb("leaves", (4 * leaves, 16 * leaves), (max(leaves // 4, 3),))
    if grower.sample.large:
        search.climb("large_codes", (True,))
    search.climb("l2", (120.0,), (3.0,))
    search.climb("column_fraction", (0.8,), (0.2,))
    return _refined(grower, search.best), len(search.results)


def _with_combinations(grower: Grower, best: Grown, deadline: Deadline) -> Grown | None:
    """Try pairs of fields and, for as long as that helps, add a field to those that gain most."""
    sample, logits = grower.sample, _early_logits(grower, best)
    kept, candidates = list[Codes](), pairs_of_fields(sample)
    for length in range(2, _MOST_COMBINED_FIELDS + 1):
        if deadline.has_passed:
            break
        to_beat = (1 - _WORTH_GOING_ON) * best.losses.sum()
        for new in promising(sample, candidates, logits, kept):
            grown = grower.grow(dataclasses.replace(best.recipe, combinations=(*kept, *new)))
            is_close = grown.losses.sum() < (1 + _WORTH_GOING_ON) * best.losses.sum()
            if is_close and not (best.recipe.combinations or grower.is_better(grown, best)):
                grown = _smoother(grower, grown)
            best = grown if grower.is_better(grown, best) else best
            if best.losses.sum() > to_beat or deadline.has_passed:
                break
        kept = _by_gain(best)[:_MOST_COMBINATIONS]
        if best.losses.sum() > to_beat:
            break
        candidates = extensions(sample, [codes for codes in kept if len(codes.fields) == length])
    if not kept:
        return None
    if len(kept) == len(best.recipe.combinations):
        return best
    fewer = tuple(codes for codes in best.recipe.combinations if codes in kept)
    return grower.grow(dataclasses.replace(best.recipe, combinations=fewer))


def _smoother(grower: Grower, grown: Grown) -> Grown:
    """Pairs that differ mostly as their two fields do need more smoothing than they seem to."""
    if _work(grower, grown) > _WORK / 2 or grower.deadline.has_passed:
        return grown
    pairs = (dataclasses.replace(codes, smoothing=10) for codes in grown.recipe.combinations)
    return grower.grow(dataclasses.replace(grown.recipe, combinations=tuple(pairs)))


def _early_logits(grower: Grower, grown: Grown) -> np.ndarray:
    """Later rounds have fitted the training rows' noise, and would hide a combination's signal."""
    train, _ = grower.sample.seen_through(grower.views(grown.recipe))
    return _logits(grown.booster, train["inputs"], min(grown.booster.num_trees(), 30))


def _by_gain(grown: Grown) -> list[Codes]:
    """Return the combinations on which the trees split, the most useful first."""
    owners = [item.combination for item in grown.inputs for _ in range(item.width)]
    gains = defaultdict[object, float](float)
    for owner, gain in zip(owners, grown.booster.feature_importance("gain"), strict=True):
        gains[owner] += gain
    used = [codes for codes in grown.recipe.combinations if gains[codes.combination] > 0]
    return sorted(used, key=lambda codes: -gains[codes.combination])


def _refined(grower: Grower, best: Grown) -> Grown:
    """Grow the best recipe again in ways that are slower, but overfit less."""
    recipe = best.recipe
    if "early_stopping_round" not in grower.parameters(recipe) or grower.deadline.has_passed:
        return best
    rate = max(_TRIAL_RATE * best.booster.num_trees() / _AIMED_ROUNDS, 0.03)
    if "learning_rate" not in grower.given and rate <= 0.8 * _TRIAL_RATE:
        recipe = dataclasses.replace(recipe, rate=rate)
    has_folds = not grower.sample.has_clock and any(item.view == "rate" for item in best.inputs)
    if has_folds and not grower.given:
        copies = _COPIED_CELLS // (grower.sample.train.size * best.booster.num_feature())
        recipe = dataclasses.replace(recipe, copies=min(max(copies, 1), _MOST_COPIES))
    if recipe == best.recipe:
        return best
    refined = grower.grow(recipe)
    was_cut_short = grower.deadline.has_passed and refined.losses.sum() > best.losses.sum()
    return best if was_cut_short else refined


def _work(grower: Grower, grown: Grown) -> float:
    """The budget counts work, because seconds would not repeat."""
    rounds = grown.booster.num_trees() + 50  # for binning, and for the rounds past the best
    rows = grower.sample.train.size + 500 * grown.recipe.leaves  # each leaf is searched
    return rows * grown.booster.num_feature() * rounds


def _logits(booster: lgb.Booster, cells: np.ndarray, rounds: int | None = None) -> np.ndarray:
    """Not `raw_score`, which for a random forest is the sum and not the mean."""
    threads = booster.params["num_threads"]
    p = np.clip(booster.predict(cells, num_iteration=rounds, num_threads=threads), 1e-9, 1 - 1e-9)
    return np.log(p / (1 - p))
