"""Grow trees with LightGBM: repeatably, silently, and only of a kind that `Trees` can hold."""

import contextlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import lightgbm as lgb
import numpy as np
from lightgbm.basic import LightGBMError, _ConfigAliases

from feature_builder.batch import EncodedBatch
from feature_builder.deadline import NO_DEADLINE, Deadline
from feature_builder.errors import InputError, suggestion
from feature_builder.forest import TreeInput

Parameters = dict[str, Any]  # LightGBM's, by their main names

_REPEATABLE = {"objective": "binary", "deterministic": True, "force_col_wise": True}
_FEWEST_ROUNDS = 20  # however late it is
_LOGISTIC = ("binary", "cross_entropy", "xentropy")
_BY_COLUMN = (
    *("categorical_feature", "ignore_column", "label_column", "weight_column", "group_column"),
    *("monotone_constraints", "interaction_constraints", "feature_contri", "max_bin_by_feature"),
    *("cegb_penalty_feature_lazy", "cegb_penalty_feature_coupled"),
    *("forcedsplits_filename", "forcedbins_filename"),
)
_REFUSED = {
    "linear_tree": "the exported trees hold one number in each leaf",
    "pred_early_stop": "the exported trees are always walked to the end",
    "input_model": "the trees always grow anew",
    **dict.fromkeys(("machines", "machine_list_filename"), "the trees grow on one machine"),
    **dict.fromkeys(_BY_COLUMN, "it names columns by position, and the trees' are not the log's"),
}
# These favour one class, which shifts every probability. Each is listed with its harmless values.
_REBALANCING = {
    "is_unbalance": (False, "false"),
    **dict.fromkeys(("scale_pos_weight", "pos_bagging_fraction", "neg_bagging_fraction"), (1, "1")),
}


def checked_parameters(given: Mapping[str, Any]) -> Parameters:
    """Return a user's parameters under their main names, so that they replace ours."""
    main_names = _main_names()
    checked: Parameters = {}
    for key, value in given.items():
        if (name := main_names.get(key)) is None:
            raise InputError(f'[lightgbm]: unknown key "{key}". {suggestion(key, main_names)}')
        if name in checked:
            raise InputError(f'[lightgbm]: "{key}" sets {name} a second time. Keep one.')
        if name in _REFUSED and value not in (False, "false"):
            raise InputError(f"[lightgbm]: {key} cannot be set, as {_REFUSED[name]}.")
        if name in _REBALANCING and value not in _REBALANCING[name]:
            raise InputError(
                f"[lightgbm]: {key} cannot be set, as it would make the probabilities wrong. To "
                "train on fewer non-clicks, use --negative-rate, which corrects for them."
            )
        if name == "objective" and value not in _LOGISTIC:
            raise InputError(f'[lightgbm]: {key} is {value!r}, but clicks need "binary".')
        if name in ("num_iterations", "early_stopping_round") and type(value) is not int:
            raise InputError(f"[lightgbm]: {key} is {value!r}, expected a whole number.")
        checked[name] = value
    return checked


class Binned:
    """Rows as LightGBM takes them. It bins them when trees first grow on them, and only then."""

    def __init__(
        self, inputs: Sequence[TreeInput], train: EncodedBatch, valid: EncodedBatch | None
    ) -> None:
        views = np.repeat([item.view for item in inputs], [item.width for item in inputs])
        self.train = _dataset(
            train, categorical_feature=np.flatnonzero(views == "category").tolist()
        )
        self.valid = [_dataset(valid, reference=self.train)] if valid else None


def grow(rows: Binned, parameters: Parameters, deadline: Deadline = NO_DEADLINE) -> lgb.Booster:
    """Return the trees, cut back to the best validation if the parameters stop early."""
    parameters = _REPEATABLE | parameters | {"verbosity": -1}
    if parameters.get("force_row_wise"):
        del parameters["force_col_wise"]
    if rows.valid is None:
        parameters.pop("early_stopping_round", None)

    def stop_in_time(state: lgb.callback.CallbackEnv) -> None:
        if deadline.has_passed and state.iteration >= _FEWEST_ROUNDS:
            raise lgb.EarlyStopException(state.iteration, state.evaluation_result_list or [])

    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as starting:
        starting.enter_context(_no_stderr())
        try:
            return lgb.train(
                parameters,
                rows.train,
                valid_sets=rows.valid,
                callbacks=[lambda _: starting.close(), stop_in_time],
            )
        except (LightGBMError, TypeError, ValueError) as error:
            reason = " ".join(str(error).partition(" at /")[0].split()).rstrip(".")
            raise InputError(f"[lightgbm]: LightGBM refuses these parameters: {reason}.") from error


def _main_names() -> dict[str, str]:
    """Map each spelling of a parameter to its main name. No public call lists them."""
    spellings = _ConfigAliases._get_all_param_aliases()
    return {spelling: name for name, own in spellings.items() for spelling in own}


def _dataset(rows: EncodedBatch, **options: Any) -> lgb.Dataset:
    """LightGBM takes labels of 0 and 1, so a row with both outcomes becomes two."""
    by_label = np.stack([rows["weights"] - rows.clicks, rows.clicks], axis=1)
    row, label = by_label.nonzero()
    cells = rows["inputs"] if len(row) == rows.size else rows["inputs"][row]
    return lgb.Dataset(cells, label, weight=by_label[row, label], **options)


@contextlib.contextmanager
def _no_stderr() -> Iterator[None]:
    """LightGBM's C++ prints a bad parameter before it raises it, whatever the verbosity."""
    saved, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    try:
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(nowhere)
