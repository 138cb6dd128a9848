"""Choose counters by what they gain on validation rows, in short trials with boosted trees.

Keys are tried one at a time, each on the errors that the keys before it have left. Those that
help are then judged together, against trees that know each value's click rate in training.
That much a model learns without counters, from the weights of its ids.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import lightgbm as lgb
import numpy as np
import pyarrow.compute as pc
from scipy.special import logit

from feature_builder.batch import FIRST_VALUE, EncodedBatch
from feature_builder.bins import Histogram
from feature_builder.counters import AGE, Counters
from feature_builder.deadline import NO_DEADLINE, Deadline
from feature_builder.forest import TreeInput
from feature_builder.sampling import uniform
from feature_builder.trees.inputs import InputCells, Sample
from input_fn.enrich.events import Sweep
from input_fn.enrich.sample import Rows
from input_fn.enrich.sums import KeyedSums
from input_fn.enrich.table import keys_of

Key = tuple[str, ...]

_TRAIN_ROWS, _VALID_ROWS = 40_000, 60_000  # with clicks, and as many without
_MOST_COLUMNS, _MOST_KEYS = 6, 5
_PAIRED = 2  # the columns that are paired with each of the others
_FEWEST_TO_JUDGE_BY = 50  # validation clicks, and non-clicks
_PARAMETERS = {
    "objective": "cross_entropy",  # a summed row's label is a fraction
    "num_leaves": 16,
    "learning_rate": 0.25,
    "feature_fraction": 0.5,
    "lambda_l2": 30,
    "min_data_in_leaf": 50,
    "max_bin": 63,
    "early_stopping_round": 6,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}


class _Least(NamedTuple):
    errors: float  # standard errors, so that it is no luck
    fraction: float  # of the loss, so that it is worth the time to serve


_LEAST_OF_A_KEY, _LEAST_OF_ALL = _Least(0.7, 0.0004), _Least(2, 0.001)


class Choice(NamedTuple):
    counters: Counters
    ranked: list[str]  # their features, the most useful first
    histograms: dict[str, Histogram]  # by feature
    gain: float | None = None  # the fraction of the validation loss that they removed, if judged


class _Fit(NamedTuple):
    logits: np.ndarray  # of the training rows, and then of the validation rows
    losses: np.ndarray  # of each validation row, times its weight
    gains: np.ndarray  # of the splits on each column


@dataclass
class Trials:
    rows: Rows
    counters: Counters  # with none yet
    seed: int
    threads: int
    label: str | None = None  # its key, if the model has `labels`
    deadline: Deadline = NO_DEADLINE  # after which no further key is tried

    def __post_init__(self) -> None:
        events = self.rows.events
        self._labels = events["label"].to_numpy()
        self._train, self._valid = (events[use].to_numpy() for use in ("train", "valid"))
        self._features: dict[Key, np.ndarray] = {}
        # The trees get only some of the rows, though all of them are counted.
        keys, outcomes = uniform(np.arange(len(events)), self.seed), (self._labels > 0).astype(int)

        def kept_fraction(weights: np.ndarray, most: int) -> np.ndarray:
            rows = np.bincount(outcomes[weights > 0], minlength=2)
            return (most / np.maximum(rows, most))[outcomes]

        of_train = kept_fraction(self._train, _TRAIN_ROWS)
        of_valid = kept_fraction(self._valid, _VALID_ROWS)
        train = np.flatnonzero((self._train > 0) & (keys < of_train))
        valid = np.flatnonzero((self._valid > 0) & (keys < of_valid))
        self._used, self._first_valid = np.concatenate([train, valid]), len(train)
        weights = np.concatenate([self._train[train], (self._valid * of_train / of_valid)[valid]])
        self._used_rows = EncodedBatch(labels=self._labels[self._used], weights=weights)
        self._used_rows["weights"] = weights / min(weights[: len(train)].mean(), 1)

    @property
    def can_judge(self) -> bool:
        train, valid = self._parts(self._used_rows)
        clicked = np.count_nonzero(valid["labels"] > 0), np.count_nonzero(valid["labels"] < 1)
        return min(clicked) >= _FEWEST_TO_JUDGE_BY and train.scarcer_outcome > 0

    def best(self, most_features: int) -> Choice | None:
        """Return None if no counters help."""
        fit, gains = self._plain_fit, dict[Key, float]()
        for key in self._candidates():
            more = self._fit(np.hstack([self._plain, self._of_key(key)]), fit.logits)
            if gain := self._gain(more, fit, _LEAST_OF_A_KEY):
                fit, gains[key] = more, gain
            if self.deadline.has_passed:
                break
        if not (keys := sorted(gains, key=lambda key: -gains[key])[:_MOST_KEYS]):
            return None
        # The counters may do better in place of what training alone knows, or on top of it.
        alone, without = self._fit_keys(keys), self._without_counters(keys)
        gain = self._gain(alone, without, _LEAST_OF_ALL) or self._gain(
            self._fit_keys(keys, without), without, _LEAST_OF_ALL
        )
        return self._choice(keys, alone, most_features)._replace(gain=gain) if gain else None

    def of_keys(self, keys: Sequence[Key], most_features: int) -> Choice:
        """Choose only the statistics."""
        return self._choice(keys, self._fit_keys(keys), most_features, keeps_every_key=True)

    def _candidates(self) -> list[Key]:
        """Return the columns that tell most of a click, and pairs of them."""
        views, gains = self._views(), dict.fromkeys(self.rows.tokens.column_names, 0.0)
        for view, gain in zip(views, self._fit(self._cells(views)).gains, strict=True):
            if view.input.field in gains:
                gains[view.input.field] += gain
        columns = sorted(gains, key=lambda name: -gains[name])[:_MOST_COLUMNS]
        large = [name for name in columns if name in {codes.field for codes in self._sample.large}]
        columns = list(dict.fromkeys([*large, *columns]))
        pairs = [p for p in itertools.combinations(columns, 2) if p[0] in columns[:_PAIRED]]
        return [*((name,) for name in columns), *pairs]

    def _choice(
        self, keys: Sequence[Key], fit: _Fit, most: int, keeps_every_key: bool = False
    ) -> Choice:
        whole = [self.counters.with_every_statistic(key, self.label) for key in keys]
        names = [name for counter in whole for name in counter.feature_names]
        gains = dict(zip(names, fit.gains[-len(names) :], strict=True))
        # With no gain to go by, the longest rate is the likeliest to help.
        likeliest = {f"{c.name}: {c.statistics[-3].name}" for c in whole}
        ranked = sorted(names, key=lambda name: (-gains[name], name not in likeliest))
        firsts = [min(counter.feature_names, key=ranked.index) for counter in whole]
        useful = [name for name in ranked if gains[name] > 0]
        ranked = list(dict.fromkeys([*firsts, *useful] if keeps_every_key else useful))
        ranked = ranked[: max(most, len(firsts))]
        chosen = []
        for counter in whole:
            named = zip(counter.feature_names, counter.statistics, strict=True)
            if own := tuple(statistic for name, statistic in named if name in ranked):
                chosen.append(counter.model_copy(update={"statistics": own}))
        train, _ = self._parts(self._used_rows | {"features": self._of_keys(keys)})
        values = dict(zip([AGE, *names], train["features"].T.astype(float), strict=True))
        histograms = {
            name: Histogram.of(values[name], train["weights"], train.clicks)
            for name in (AGE, *ranked)
        }
        return Choice(self.counters.model_copy(update={"each": tuple(chosen)}), ranked, histograms)

    # What the trees see

    def _of_key(self, key: Key) -> np.ndarray:
        """Return the age and every statistic, for the rows that are used."""
        if key not in self._features:
            counter = self.counters.with_every_statistic(key, self.label)
            tokens = {name: self.rows.tokens[name].combine_chunks() for name in key}
            events = self.rows.events.append_column("key", keys_of(counter, tokens))
            asking = events.take(self._used)
            is_blind = asking["asks"].is_null().to_numpy()
            asking = asking.append_column("period", pc.coalesce(asking["asks"], asking["counted"]))
            nothing = KeyedSums.empty(self.counters.half_lives)
            counted = events.append_column("period", events["counted"])
            self._features[key] = Sweep(self.counters, counter, nothing, nothing).advance(
                counted, asking
            )
            self._features[key][is_blind] = np.nan
        return self._features[key]

    def _of_keys(self, keys: Sequence[Key]) -> np.ndarray:
        return np.hstack([self._of_key(keys[0])[:, :1], *(self._of_key(k)[:, 1:] for k in keys)])

    @cached_property
    def _sample(self) -> Sample:
        coded = [column.combine_chunks().dictionary_encode() for column in self.rows.tokens.columns]
        inputs = [TreeInput("", "number", np.zeros(0))] * self.rows.numbers.shape[1]
        for name, own in zip(self.rows.tokens.column_names, coded, strict=True):
            inputs.append(TreeInput(name, "category", np.arange(FIRST_VALUE + len(own.dictionary))))
        codes = (FIRST_VALUE + own.indices.to_numpy().astype(np.float32) for own in coded)
        rows = EncodedBatch(
            inputs=np.column_stack([self.rows.numbers, *codes]), labels=self._labels
        )
        train, valid = ((rows | {"weights": w}).taken(w > 0) for w in (self._train, self._valid))
        return Sample(inputs, train, valid, self.seed)

    def _views(self, keys: Sequence[Key] = ()) -> list[InputCells]:
        codes = {own.field: own for own in self._sample.codes}
        pairs = [codes[key[0]].combined_with(codes[key[1]]) for key in keys if len(key) == 2]
        return self._sample.all_views(False, pairs, in_time=True)

    def _cells(self, views: Sequence[InputCells]) -> np.ndarray:
        """Return the views of the rows that are used."""
        train, valid = np.split(self._used, [self._first_valid])
        train, valid = (
            np.cumsum(w > 0)[r] - 1 for w, r in ((self._train, train), (self._valid, valid))
        )
        columns = [np.concatenate([view.train[train], view.valid[valid]]) for view in views]
        return np.column_stack(columns).astype(np.float32)

    @cached_property
    def _plain(self) -> np.ndarray:
        """The numbers, and the categories of few values."""
        views = self._sample.unlabelled_views()
        return self._cells([view for view in views if view.input.view != "count"])

    # The trials

    @cached_property
    def _plain_fit(self) -> _Fit:
        return self._fit(self._plain)

    def _fit_keys(self, keys: Sequence[Key], start: _Fit | None = None) -> _Fit:
        """After the plain columns, a rate gets no credit for merely telling a few values apart."""
        cells = np.hstack([self._plain, self._of_keys(keys)])
        return self._fit(cells, (start or self._plain_fit).logits)

    def _without_counters(self, keys: Sequence[Key]) -> _Fit:
        """It starts where `_fit_keys` does, so that only what the two see differs."""
        return self._fit(self._cells(self._views(keys)), self._plain_fit.logits)

    def _fit(self, cells: np.ndarray, start: np.ndarray | None = None) -> _Fit:
        """Boost on from the logits in `start`."""
        rows = self._used_rows
        if start is None:
            train, _ = self._parts(rows)
            start = np.full(rows.size, logit(train.clicks.sum() / train["weights"].sum()))
        train, valid = self._parts(rows | {"cells": cells, "start": start})
        parameters = _PARAMETERS | {"seed": self.seed, "num_threads": self.threads}
        first = _dataset(train)
        if not self.can_judge:
            parameters |= {"early_stopping_round": 0}
        booster = lgb.train(
            parameters,
            first,
            100 if self.can_judge else 10,
            valid_sets=[_dataset(valid, first)] if self.can_judge else None,
        )
        logits = start + booster.predict(cells, raw_score=True, num_threads=self.threads)
        losses = valid.weighted_losses(logits[self._first_valid :])
        return _Fit(logits, losses, booster.feature_importance("gain"))

    def _gain(self, fit: _Fit, other: _Fit, least: _Least) -> float:
        """Return the fraction of the other's loss that a fit removes, or 0 if too little."""
        _, valid = self._parts(self._used_rows)
        (gain, error), whole = valid.gain(other.losses, fit.losses), other.losses.sum()
        return float(gain / whole * (gain > max(least.errors * error, least.fraction * whole)))

    def _parts(self, rows: EncodedBatch) -> tuple[EncodedBatch, EncodedBatch]:
        return rows.taken(slice(self._first_valid)), rows.taken(slice(self._first_valid, None))


def _dataset(rows: EncodedBatch, reference: lgb.Dataset | None = None) -> lgb.Dataset:
    return lgb.Dataset(
        rows["cells"], rows["labels"], reference, rows["weights"], init_score=rows["start"]
    )
