"""What the trees see of a row: numbers as they are, and categories as codes, counts and rates.

A table's entry for a training row would include that row's own label, and the trees would learn
to trust it too much. So while they grow, a training row gets the count of the other rows and
the click rate of the other folds. Any later row gets the whole table.

Where a field's values turn over, later rows often hold one that no table knows, so as large a
fraction of training rows is treated as unseen. Even then the other folds know how a value will fare
later. So the trees may instead be shown only what the earlier periods of the log knew. With a clock
they always are, for every rate.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaln

from feature_builder.batch import FIRST_VALUE, MISSING, RARE, EncodedBatch
from feature_builder.forest import Combination, TreeInput
from feature_builder.profile import is_unseen, turnover, unseen_by_chance
from feature_builder.schema import Schema

_FEW_VALUES = 32  # LightGBM's own category splits overfit a field with more
_MOST_CODES = 2000  # each costs the export a byte for every split on its field
_BAG_COLUMNS = 256  # over all lists
_FEWEST_BAG_COLUMNS = 8
_FOLDS = 5
_PERIODS = 30
_MOST_UNSEEN = 0.9
_PRIOR_ROWS = (2, 6, 20, 60, 200)  # a rate starts from one of these, at the log's own rate


def plain_inputs(schema: Schema, train: np.ndarray, valid: np.ndarray) -> list[TreeInput]:
    """Return what a sample must hold. The ids' counts [N] in each part choose a list's entries."""
    inputs, lists = [], schema.list_fields
    for field in schema.fields:
        if field in lists:
            own, later = train[field.ids], valid[field.ids]
            width = max(_BAG_COLUMNS // len(lists), _FEWEST_BAG_COLUMNS)
            # An entry that comes and goes would tell the trees little but the date.
            if _unseen_fraction(own, later):
                own, width = np.minimum(own, later), _FEWEST_BAG_COLUMNS
            order = np.argsort(-own, kind="stable")
            inputs.append(TreeInput(field.name, "bag", order[order != MISSING][:width]))
            continue
        tables = {"category": np.arange(field.size, dtype=float), "vector": np.arange(field.slots)}
        inputs += [
            TreeInput(field.name, view, tables.get(view, np.zeros(0))) for view in field.tree_views
        ]
    features = schema.counters.features_for(schema.label) if schema.counters else []
    return inputs + [TreeInput(name, "counter", np.zeros(0)) for name in features]


def _unseen_fraction(train: np.ndarray, valid: np.ndarray) -> float:
    """Take counts by local id to validation's unseen fraction, or to 0 if chance explains it."""
    values = int(valid[RARE:].sum())
    unseen = valid[is_unseen(train, np.arange(len(train)))].sum() / max(values, 1)
    return float(unseen) if turnover(unseen_by_chance(train), unseen, values) else 0.0


@dataclass(frozen=True, eq=False)
class Codes:
    """The local ids of a field, or of a combination, in the training and validation rows."""

    field: str
    size: int
    train: np.ndarray
    valid: np.ndarray
    combination: Combination | None = None
    unseen: float = 0.0  # the fraction of validation rows, if the values turn over
    smoothing: float = 1.0  # times the rows from which its rates would start

    @property
    def fields(self) -> tuple[str, ...]:
        return self.combination.fields if self.combination else (self.field,)

    def combined_with(self, other: "Codes") -> "Codes":
        train, valid = self.train * other.size + other.train, self.valid * other.size + other.valid
        keys, places = np.unique(train, return_inverse=True)
        nearest = np.searchsorted(keys[:-1], valid)
        return Codes(
            f"{self.field} × {other.field}",
            FIRST_VALUE + len(keys),
            FIRST_VALUE + places,
            np.where(keys[nearest] == valid, FIRST_VALUE + nearest, RARE),
            Combination(self.combination or self.field, other.field, (self.size, other.size), keys),
            max(self.unseen, other.unseen),
        )


@dataclass(frozen=True)
class InputCells:
    """An input of the trees, with its cells in the training and validation rows."""

    input: TreeInput
    train: np.ndarray
    valid: np.ndarray


class Sample:
    """Rows of `plain_inputs`, in the log's order, from which every view is made."""

    def __init__(
        self,
        inputs: Sequence[TreeInput],
        train: EncodedBatch,
        valid: EncodedBatch,
        seed: int,
        has_clock: bool = False,
    ) -> None:
        self.has_clock = has_clock
        # Weights count rows, as the penalties expect, unless they are too small to mean that.
        lift = max(1 / train["weights"].mean(), 1)
        self.train, self.valid = (r | {"weights": r["weights"] * lift} for r in (train, valid))
        self._deal(seed)
        before = np.cumsum(self.train["weights"]) - self.train["weights"]
        self._periods = (before / self.train["weights"].sum() * _PERIODS).astype(np.int64)
        self._numbers: list[InputCells] = []
        self.codes: list[Codes] = []  # of categories, and of numbers by their bins
        ends = np.cumsum([item.width for item in inputs])
        for item, end in zip(inputs, ends, strict=True):
            cells = [rows["inputs"][:, end - item.width : end] for rows in (train, valid)]
            if item.view == "category":
                train_ids, valid_ids = (column[:, 0].astype(np.int64) for column in cells)
                self.codes.append(Codes(item.field, len(item.table), train_ids, valid_ids))
            else:
                self._numbers.append(InputCells(item, *cells))
        numeric = {view.input.field for view in self._numbers}
        self.codes = [c if c.field in numeric else _with_turnover(c) for c in self.codes]
        categories = [codes for codes in self.codes if codes.field not in numeric]
        self._small = [codes for codes in categories if codes.size <= _FEW_VALUES]
        self.large = [codes for codes in categories if codes.size > _FEW_VALUES]

    def _deal(self, seed: int) -> None:
        self._seed, self._rates = seed, dict[tuple[Codes, bool], InputCells]()
        self._folds = np.random.default_rng(seed).permutation(self.train.size) % _FOLDS
        self._keys = np.random.default_rng(seed + 1).random(self.train.size)

    def with_other_folds(self) -> "Sample":
        """Its training rows see other rates, and its tables are the same."""
        other = copy.copy(self)
        other._deal(self._seed + 2)
        return other

    @property
    def turns_over(self) -> bool:
        return any(codes.unseen for codes in self.large)

    def unlabelled_views(self, large_codes: bool = False) -> list[InputCells]:
        """Return the views that hold no label: trees on these can read `all_views` too."""
        steady = [codes for codes in self.large if not codes.unseen]
        return [
            *self._numbers,
            *map(self._category, self._small),
            *(self._count(codes, held_out=False) for codes in steady),
            *map(self._category, steady if large_codes else ()),
        ]

    def all_views(
        self, large_codes: bool, combinations: Sequence[Codes], in_time: bool
    ) -> list[InputCells]:
        """With `in_time`, a field that turns over is seen as the earlier periods knew it."""
        large = sorted(self.large, key=lambda codes: bool(codes.unseen))
        return [
            *self._numbers,
            *map(self._category, self._small),
            *(self._count(codes, in_time) for codes in large),
            *map(self._category, large if large_codes else ()),
            *(self._count(codes, in_time) for codes in combinations),
            *(self._rate(codes, in_time) for codes in (*large, *combinations)),
        ]

    def seen_through(self, views: Sequence[InputCells]) -> tuple[EncodedBatch, EncodedBatch]:
        train = np.column_stack([view.train for view in views])
        valid = np.column_stack([view.valid for view in views])
        return self.train | {"inputs": train}, self.valid | {"inputs": valid}

    def _new(self, codes: Codes, in_time: bool = False) -> np.ndarray:
        """Choose the training rows that meet their value unseen, in validation's fraction."""
        present, new = codes.train != MISSING, codes.train == RARE
        if in_time:
            new = present & (new | (self._earlier(codes, np.ones(len(new))) == 0))
        fraction = new.sum() / max(present.sum(), 1)
        more = (min(codes.unseen, _MOST_UNSEEN) - fraction) / max(1 - fraction, 1e-9)
        return new | (present & (self._keys < more))

    def _earlier(self, codes: Codes, amounts: np.ndarray) -> np.ndarray:
        """Return, for each training row, the sum of `amounts` over its id's earlier periods."""
        sums, earlier = np.zeros(codes.size), np.zeros(len(amounts))
        for rows in np.split(np.arange(len(amounts)), np.flatnonzero(np.diff(self._periods)) + 1):
            earlier[rows] = sums[codes.train[rows]]
            sums += np.bincount(codes.train[rows], amounts[rows], codes.size)
        return earlier

    def _other_folds(self, codes: Codes, amounts: np.ndarray) -> np.ndarray:
        cell = codes.train * _FOLDS + self._folds
        return np.bincount(codes.train, amounts)[codes.train] - np.bincount(cell, amounts)[cell]

    def _category(self, codes: Codes) -> InputCells:
        met = np.where(self._new(codes), RARE, codes.train)
        table = np.full(codes.size, np.nan)
        frequent = np.argsort(-np.bincount(met), kind="stable")[:_MOST_CODES]
        table[frequent] = np.arange(len(frequent))
        return InputCells(TreeInput(codes.field, "category", table), table[met], table[codes.valid])

    def _count(self, codes: Codes, in_time: bool = False, held_out: bool = True) -> InputCells:
        """Count lines, not weights, which after down-sampling would betray the label."""
        table = np.bincount(codes.train, minlength=codes.size).astype(float)
        train = table[codes.train] - held_out
        if codes.unseen:
            if in_time:
                train = self._earlier(codes, np.ones(len(train)))
            train[self._new(codes, in_time)], table[RARE] = 0, 0
        return InputCells(
            TreeInput(codes.field, "count", table, codes.combination), train, table[codes.valid]
        )

    def _rate(self, codes: Codes, in_time: bool) -> InputCells:
        key = codes, self.has_clock or (in_time and bool(codes.unseen))
        if key not in self._rates:
            self._rates[key] = self._new_rate(*key)
        return self._rates[key]

    def _new_rate(self, codes: Codes, in_time: bool) -> InputCells:
        clicks, rows = self.train.clicks, self.train["weights"]
        prior = codes.smoothing * self._prior_rows(codes)

        def rate(total: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            return (total(clicks) + prior * clicks.sum() / rows.sum()) / (total(rows) + prior)

        known = self._earlier if in_time else self._other_folds
        table = rate(lambda amounts: np.bincount(codes.train, amounts, codes.size))
        train = rate(lambda amounts: known(codes, amounts))
        if codes.unseen:
            train[self._new(codes, in_time)], table[RARE] = np.nan, np.nan
        return InputCells(
            TreeInput(codes.field, "rate", table, codes.combination), train, table[codes.valid]
        )

    def _prior_rows(self, codes: Codes) -> float:
        """Choose the smoothing under which the values' clicks are likeliest (empirical Bayes)."""
        amounts, is_shared = (
            (self.train.clicks, self.train["weights"]),
            np.bincount(codes.train) > 1,
        )
        clicks, rows = (np.bincount(codes.train, each)[is_shared] for each in amounts)
        mean = amounts[0].sum() / amounts[1].sum()

        def likelihood(prior: float) -> float:
            a, b = prior * mean, prior * (1 - mean)
            return (betaln(a + clicks, b + rows - clicks) - betaln(a, b)).sum()

        return max(_PRIOR_ROWS, key=likelihood)


def _with_turnover(codes: Codes) -> Codes:
    counts = (np.bincount(ids, minlength=codes.size) for ids in (codes.train, codes.valid))
    return replace(codes, unseen=_unseen_fraction(*counts))
