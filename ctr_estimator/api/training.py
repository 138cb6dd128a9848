"""Turn the arguments of `fit` into the logs and the config of `train`."""

import contextlib
import warnings
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ctr_estimator.api import targets
from ctr_estimator.api.fitted import Description
from ctr_estimator.api.frames import Array, Frame, Inputs, as_array, frame_of, write_parquet
from ctr_estimator.api.targets import Classes, distinct
from ctr_estimator.config import Config
from ctr_estimator.data.targets import with_split_labels
from feature_builder.errors import InputError
from feature_builder.time_columns import names_the_event
from input_fn.readers import match_names
from model_fn.registry import spec_of

_LARGE_VALUE = 100


class TrainingRows:
    """`config` comes to name the columns that hold the labels and the weights."""

    def __init__(self, config: Config, rows: Any, label: Any, sample_weight: Any) -> None:
        frame = frame_of(rows)
        label = ",".join(label) if targets.are_names(label, frame) else label
        self.config = config.replace(label=label) if isinstance(label, str) else config
        self.config = with_split_labels(self.config, frame.names)
        if frame.kind == "sparse":
            _check_sparse(frame, config.model)
        if label is None and frame.kind in ("array", "sparse"):
            raise InputError("fit() on an array requires y to be passed, but the target y is None.")
        self._used = self._used_in(frame)
        self._table = frame.table(self._used)
        self._labels: Array | None = None
        if targets.are_labels(label):
            self._labels = targets.labels_of(label, len(self._table))
            inputs, classes = Inputs.of(frame), Classes.of(self._labels, self.config)
            self._add_labels(classes.for_the_run(self._labels))
        else:
            inputs, classes = Inputs.of(frame, self.config.label_columns), Classes()
        if sample_weight is not None:
            self._add_weights(targets.weights_of(sample_weight, len(self._table)))
        self.description = Description(
            inputs=inputs, classes=classes, has_sample_weight=sample_weight is not None
        )

    def check_class_order(self, strictly: bool) -> None:
        """scikit-learn's metrics take the columns of `predict_proba` for the sorted labels."""
        if self._labels is None:
            return
        classes, labels = self.description.classes.in_order, distinct(self._labels)
        if self.description.classes.is_click_first and not strictly:
            warnings.warn(
                f"{classes[0]!r} is taken for the click, and the export gives its probability. It "
                "sorts first, so it is the first column of `predict_proba`. To choose the other "
                f"class, pass `positive={classes[1]!r}`.",
                stacklevel=2,
            )
        message = (
            f"the model's classes are {classes}, with the click last, but scikit-learn's metrics "
            "and tools would expect the labels' own values, sorted. Pass the labels as 0 and 1, "
            "with 1 for a click, and leave out `positive`."
        )
        if strictly and labels != classes:
            raise InputError(message)
        if labels == classes[::-1]:
            warnings.warn(message, stacklevel=2)

    def write(self, folder: Path, valid: Any) -> Config:
        """Write the logs, and return the config that trains on them."""
        paths = {"data": [write_parquet(self._table, folder / "data.parquet")], "valid": []}
        if valid is not None:
            paths["valid"] = [write_parquet(self._valid_table(valid), folder / "valid.parquet")]
        return self.config.replace(format=None, test=(), **paths)

    def _used_in(self, frame: Frame) -> set[str]:
        ignored = match_names(self.config.ignore, frame.header).values()
        features = [name for name in self.config.columns or frame.header if name not in ignored]
        clocks = _possible_clocks(frame) if self.config.time is None else []
        return frame.used([*features, *clocks], self.config.named_columns)

    def _add_labels(self, labels: Array) -> None:
        name = self.config.label
        # It may well be the labels in another form, so it is not safe to learn from.
        for own in match_names([name], self._table.column_names).values():
            if own not in self.config.ignore:
                warnings.warn(
                    f'column "{own}" is left out, because it has the name of the label. Drop it if '
                    'it holds the labels. To learn from it, pass another name, as in `label="y"`.',
                    stacklevel=2,
                )
            self._table = self._table.drop_columns(own)
        self._table = self._table.append_column(name, labels)

    def _add_weights(self, weights: Array) -> None:
        if self._labels is not None and not self.config.impressions:
            weighted = self._labels.filter(weights.cast(pa.bool_()))
            if len(distinct(weighted)) < 2:
                raise InputError("only one class has weight, so there is nothing to learn.")
        for own in match_names([targets.WEIGHT], self._used).values():
            if own == self.config.weight:
                continue
            if self._table[own].to_pylist() == weights.to_pylist():  # which may give labels away
                self.config = self.config.replace(ignore=(*self.config.ignore, own))
            else:
                warnings.warn(
                    f'column "{own}" differs from the weights, so it is learned from like any '
                    f'other. To leave it out, pass `ignore="{own}"`.',
                    stacklevel=2,
                )
        name = targets.weight_name(self._table, self.config.weight)
        self._table = self._table.append_column(name, weights)
        self.config = self.config.replace(weight=name)

    def _valid_table(self, valid: Any) -> pa.Table:
        parts = valid if isinstance(valid, tuple) else (valid, None)
        if len(parts) not in (2, 3):
            raise InputError("`valid` must be a frame, (X, y) or (X, y, sample_weight).")
        rows, label, *weights = parts
        config, described = self.config, self.description
        frame = described.inputs.matched(rows)
        table = frame.table(self._used_in(frame))
        if isinstance(label, str):
            raise InputError("`valid` takes the labels themselves, or a frame that holds them.")
        table = targets.with_labels(table, config.label, label, described.classes)
        if weights and not config.weight:
            raise InputError("`valid` has weights, so `fit` needs `sample_weight` too.")
        if config.weight and (weights or described.has_sample_weight):
            values = targets.weights_of(weights[0] if weights else 1, len(table))
            table = targets.with_column(table, config.weight, values)
        return table


def _possible_clocks(frame: Frame) -> list[str]:
    """A column that is no feature may still say when each row happened, if it can be read."""
    names = []
    for name, column in zip(frame.header, frame.columns, strict=True):
        with contextlib.suppress(InputError):
            if names_the_event(name) and not pa.types.is_nested(as_array(column, name).type):
                names.append(name)
    return names


def _check_sparse(frame: Frame, model: str) -> None:
    if spec_of(model).needs_fields:
        raise InputError(
            f"{model} needs each feature's field, and a sparse matrix has none. Pass "
            "the columns as they were before one-hot encoding, or use --model fm, poly2 or lr."
        )
    _, values = frame.columns
    if (largest := pc.max(pc.abs(values.flatten())).as_py() or 0) > _LARGE_VALUE:
        warnings.warn(
            f"the sparse matrix holds values up to {largest:g}. They are not binned, and large "
            "ones spoil the model. Scale them, or pass the columns as a frame.",
            stacklevel=2,
        )
