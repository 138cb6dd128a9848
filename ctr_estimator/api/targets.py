"""Labels and weights that are given apart from the rows, and which of two classes is a click."""

import re
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel
from sklearn.utils import column_or_1d

from ctr_estimator.api.frames import Array, Frame, as_array
from ctr_estimator.config import Reading
from feature_builder.errors import InputError
from input_fn.log import Log
from input_fn.readers import match_names
from input_fn.source import Source

Label = bool | int | float | str

WEIGHT = "sample_weight"

_CLICK_WORDS = re.compile(
    r"click(s|ed|through)?|tap(ped)?|conver(t|ted|sion)|buy|bought|purchased?|order(ed)?|sale|sold"
    r"|install(ed)?|engaged?|like[ds]?|accept(ed)?|hit|success|pos(itive)?|yes|true"
)
_NON_CLICK_WORDS = re.compile(
    r"no|not|non|none|never|without|false|neg(ative)?|skip(s|ped)?|ignored?|(dis)?miss(ed)?"
    rf"|impression|(no|non|not|un|dis)({_CLICK_WORDS.pattern})"
)


class Classes(BaseModel, frozen=True):
    values: tuple[Label, Label] = (0, 1)  # no click, and a click
    are_recoded: bool = False  # the run has them as 0 and 1, since the commands cannot read them
    is_click_first: bool = False  # in `classes_`, and so among the columns of `predict_proba`

    @classmethod
    def of(cls, labels: Array, reading: Reading) -> Self:
        """What the commands read as a click is one. Otherwise words decide, and then the order."""
        if reading.impressions:
            return cls()
        values = distinct(labels)
        if len(values) < 2:
            held = f"one class, {values[0]!r}" if values else "no class"
            raise InputError(f"the labels hold {held}, so there is nothing to learn.")
        clicks = _read_as_clicks(values, reading.positive)
        if len(values) == 2 and all(map(_is_class, values)):
            first, last = values
            if clicks == [False, True]:
                return cls(values=(first, last))
            if clicks == [True, False]:
                return cls(values=(last, first))
            if reading.positive is None and _says_click(first) > _says_click(last):
                return cls(values=(last, first), are_recoded=True, is_click_first=True)
            if reading.positive is None:
                return cls(values=(first, last), are_recoded=True)
        if clicks is not None or reading.positive is not None or reading.skip_bad_rows:
            return cls()  # several values are clicks, or non-clicks, or bad rows
        kind = "classes" if all(map(_is_class, values)) else "continuous or unusable values"
        raise InputError(
            f"Only binary classification is supported. The labels hold {len(values):,} {kind}, "
            f"such as {', '.join(map(repr, values[:3]))}. Name the value that means a click with "
            "--positive, or, if they count clicks, pass --impressions COL."
        )

    @property
    def in_order(self) -> list[Label]:
        return list(self.values[::-1] if self.is_click_first else self.values)

    def check(self, labels: Array) -> None:
        if others := [value for value in distinct(labels) if value not in self.values]:
            raise InputError(
                f"the labels hold {others[0]!r}, but the model's classes are "
                f"{self.in_order[0]!r} and {self.in_order[1]!r}."
            )

    def for_the_run(self, labels: Array) -> Array:
        """Return labels as the run reads them. A missing one stays missing."""
        if not self.are_recoded:
            return labels
        self.check(labels)
        labels = _decoded(labels)
        seen = labels.drop_null().unique()
        codes = pa.array([self.values.index(value) for value in seen.to_pylist()], pa.int8())
        return codes.take(pc.index_in(labels, seen))


def are_labels(label: Any) -> bool:
    """Tell the labels themselves from a column's name."""
    return label is not None and not isinstance(label, str)


def are_names(label: Any, frame: Frame) -> bool:
    """Tell a list of columns, such as ["click", "buy"], from a label for each row."""
    if not (isinstance(label, list | tuple) and all(isinstance(each, str) for each in label)):
        return False
    return 0 < len(label) == len(match_names(label, frame.names))


def labels_of(label: Any, rows: int | None = None) -> Array:
    try:
        values = column_or_1d(np.asarray(label), warn=True)
    except ValueError as error:
        raise InputError(f"the labels cannot be read: {error}") from error
    if rows is not None and len(values) != rows:
        raise InputError(f"there are {len(values):,} labels for {rows:,} rows.")
    return as_array(values, "the labels")


def weights_of(sample_weight: Any, rows: int) -> Array:
    """A negative or missing weight is left to the log, which refuses or skips its row."""
    try:
        weights = np.asarray(sample_weight, float)
    except (TypeError, ValueError) as error:
        raise InputError(f"`sample_weight` cannot be read as numbers: {error}.") from error
    if weights.shape not in ((), (rows,)):
        raise InputError(f"`sample_weight` has shape {weights.shape}, expected ({rows},).")
    if not weights.any():
        raise InputError("`sample_weight` is zero in every row.")
    return pa.array(np.broadcast_to(weights, rows))


def weight_name(table: pa.Table, option: str | None) -> str:
    """Return a name for the column of `sample_weight` that none of the table's could go by."""
    if option and match_names([option], table.column_names):
        raise InputError(f'both `sample_weight` and the column "{option}" give weights. Keep one.')
    taken, name = {name.casefold() for name in table.column_names}, WEIGHT
    while name in taken:
        name += "_"
    return name


def with_column(table: pa.Table, name: str, values: Array) -> pa.Table:
    """Add a column, in place of any that has its name."""
    others = [each for each in table.column_names if each != name]
    return table.select(others).append_column(name, values)


def with_labels(table: pa.Table, name: str, label: Any, classes: Classes) -> pa.Table:
    """Give the table the column `name` as the run reads it, from `label` or else from its own."""
    if are_labels(label):
        return with_column(table, name, classes.for_the_run(labels_of(label, len(table))))
    for own in match_names([name], table.column_names).values():
        table = with_column(table, own, classes.for_the_run(table[own]))
    return table


def distinct(labels: Array) -> list[Any]:
    """Return the values that are not missing, sorted as scikit-learn sorts its classes."""
    try:
        return sorted(_decoded(labels).drop_null().unique().to_pylist())
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"the labels hold {labels.type}, expected one value a row.") from error


def _decoded(labels: Array) -> Array:
    is_categorical = pa.types.is_dictionary(labels.type)
    return labels.cast(labels.type.value_type) if is_categorical else labels


def _is_class(value: Any) -> bool:
    return value.is_integer() if isinstance(value, float) else isinstance(value, Label)


def _says_click(label: Label) -> int:
    """Return 1 for a label such as "Clicked", -1 for "skip" or "no_click", and otherwise 0."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(label))]
    if any(map(_NON_CLICK_WORDS.fullmatch, words)):
        return -1
    return int(any(map(_CLICK_WORDS.fullmatch, words)))


def _read_as_clicks(values: list[Any], positive: str | None) -> list[bool] | None:
    """Return which values `train` takes for clicks, or None if it refuses any."""
    try:
        log = Log(Source(()), positive, table=pa.table({"label": values}))
        return np.concatenate([part.labels == 1 for part in log.labelled()]).tolist()
    except (InputError, OverflowError):
        return None
