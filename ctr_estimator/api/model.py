"""The classifier itself."""

import dataclasses
import functools
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np
import pyarrow as pa
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import UNUSED

from ctr_estimator.api import forks, libsvm, targets
from ctr_estimator.api.fitted import Fitted, Scratch
from ctr_estimator.api.training import TrainingRows
from ctr_estimator.config import Config, options_affecting
from ctr_estimator.data import held_out, logs
from ctr_estimator.export.release import export_to
from ctr_estimator.run.changes import with_inherited
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.state import Metrics
from ctr_estimator.scoring.drift import Drift, Figures
from ctr_estimator.scoring.evaluate import evaluate
from ctr_estimator.system import runtime
from ctr_estimator.system.console import Console
from ctr_estimator.train import train
from feature_builder.errors import InputError, suggestion, with_arguments
from feature_builder.labels import output_names
from model_fn.registry import spec_of

FilePath = str | os.PathLike[str]
Method = TypeVar("Method", bound=Callable[..., Any])

_CONSOLE = Console(warn=lambda text: warnings.warn(with_arguments(text), stacklevel=2))


class NotFitted(InputError, NotFittedError):
    pass


def _also_x_and_y(method: Method) -> Method:
    """Let a method take `frame` and `label` by scikit-learn's keywords too."""

    @functools.wraps(method)
    def renaming(*arguments: Any, **keywords: Any) -> Any:
        for theirs, ours in {"X": "frame", "y": "label"}.items():
            if theirs in keywords and ours not in keywords:
                keywords[ours] = keywords.pop(theirs)
        return method(*arguments, **keywords)

    return cast(Method, renaming)


class CTRModel(ClassifierMixin, BaseEstimator):
    """A click model. `options` are the keys of a config file, such as `factor_dim` or `ignore`.

    Without `model_dir`, the run lives in a temporary folder for as long as this object does.
    """

    __module__ = "ctr_estimator"  # a pickle names the class by this, and private modules may move

    # scikit-learn takes any argument that is not named X or y for metadata to route.
    __metadata_request__fit: ClassVar = {"frame": UNUSED, "label": UNUSED}
    __metadata_request__predict: ClassVar = {"frame": UNUSED}
    __metadata_request__predict_proba: ClassVar = {"frame": UNUSED}

    _fitted: Fitted | None = None
    _has_trained = False  # as opposed to a model that was loaded or unpickled
    _is_clone = False

    def __init__(
        self, model: str = "ffm", model_dir: FilePath | None = None, **options: Any
    ) -> None:
        self.model, self.model_dir = model, model_dir
        self.set_params(**options)
        self._config()  # a bad option is refused at once

    @classmethod
    @runtime.in_callers_process()
    def load(cls, model_dir: FilePath) -> Self:
        """Open the run directory of `fit` or of `train`."""
        config = RunDir.open(Path(model_dir)).state.config
        fitted = Fitted.open(Path(model_dir), config.threads)
        _CONSOLE.warn_each(fitted.run.disagreements())
        left_out = options_affecting("paths") | {"warm_start"}
        if fitted.description.has_sample_weight:
            left_out.add("weight")
        loaded = cls(
            model_dir=model_dir, **config.model_dump(exclude_defaults=True, exclude=left_out)
        )
        loaded._fitted = fitted
        return loaded

    @_also_x_and_y
    @runtime.in_callers_process()
    def fit(
        self,
        frame: Any,
        label: Any = None,
        *,
        sample_weight: Any = None,
        valid: Any = None,
        overwrite: bool = False,
    ) -> Self:
        """Train as `train` does. `label` is the labels themselves, or names one column or several.

        `valid` is a frame that holds its labels, or `(X, y)`, or `(X, y, sample_weight)`.
        """
        forks.check_tensorflow_can_run()
        config, scratch = self._config(), None
        if not config.model_dir:
            scratch = Scratch()
            config = config.replace(model_dir=scratch.path)
        overwrite = overwrite or self._may_replace(config.directory)
        if self._is_clone and not overwrite and (config.directory / "run.json").exists():
            raise InputError(
                f"{config.directory} holds a run already, and a clone never resumes one. Leave "
                "--model-dir out of the search, or pass --overwrite."
            )
        if config.spec.trees and forks.has_lost_threads("lightgbm"):
            config = config.replace(threads=1)
        rows = TrainingRows(config, frame, label, sample_weight)
        rows.check_class_order(strictly=self._is_clone)
        with tempfile.TemporaryDirectory() as folder:
            summary = train(
                rows.write(Path(folder), valid),
                _CONSOLE,
                overwrite=overwrite,
                on_prepared=rows.description.save,
                undo_on=BaseException,
            )
        self._fitted = Fitted.open(config.directory, config.threads, scratch)
        self.summary_, self._has_trained = summary, True
        _CONSOLE.warn_each(self._fitted.run.disagreements())
        return self

    @_also_x_and_y
    def predict_proba(self, frame: Any) -> np.ndarray:
        """Return [rows, 2]: the probability of each of `classes_`."""
        click = self.probabilities(frame)["probability"]
        is_click_first = self._require_fitted().description.classes.is_click_first
        return np.stack([click, 1 - click] if is_click_first else [1 - click, click], axis=1)

    @_also_x_and_y
    def predict(self, frame: Any, threshold: float = 0.5) -> np.ndarray:
        """Return each row's class: that of a click, if its probability reaches the threshold."""
        classes = np.array(self._require_fitted().description.classes.values)
        return classes[(self.probabilities(frame)["probability"] >= threshold).astype(int)]

    @_also_x_and_y
    @runtime.in_callers_process()
    def probabilities(self, frame: Any) -> dict[str, np.ndarray]:
        """Return the export's `probability` and, with several labels, each one's, by name."""
        fitted = self._require_fitted()
        scorer, config = fitted.scorer(), fitted.run.state.config
        log = logs.open_log(config, self._table(frame, config.named_columns))
        drift, names = Drift(scorer.version), ["probability", *output_names(scorer.schema.labels)]
        parts = {name: [np.zeros(0)] for name in names}
        for block in log.batches():
            scores = scorer.score_block(block, None, drift)
            for name in names:
                parts[name].append(scores[name])
        _CONSOLE.warn_each(scorer.notes.drain())
        fitted.drift = drift.report(_CONSOLE)
        return {name: np.concatenate(own) for name, own in parts.items()}

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy. A label that is not in `classes_` is refused, not counted wrong."""
        self._require_fitted().description.classes.check(targets.labels_of(y))
        return super().score(X, y, sample_weight)

    @_also_x_and_y
    @runtime.in_callers_process()
    def evaluate(
        self, frame: Any, label: Any = None, *, sample_weight: Any = None, replay: bool = False
    ) -> Metrics:
        """Return the metrics of `eval --json`. The label is by default the column of training.

        With `replay`, counters are refreshed as the rows' time passes.
        """
        fitted = self._require_fitted()
        scorer, config = fitted.scorer(), fitted.run.state.config
        name = label if isinstance(label, str) else config.label
        weight = None if fitted.description.has_sample_weight else config.weight
        table = self._table(frame, config.replace(label=name).named_columns)
        table = targets.with_labels(table, name, label, fitted.description.classes)
        if sample_weight is not None:
            weight = targets.weight_name(table, weight)
            table = table.append_column(weight, targets.weights_of(sample_weight, len(table)))
        rows = held_out.of_data(fitted.run, table, {"label": name, "weight": weight}, _CONSOLE)
        drift = Drift(scorer.version)
        metrics = evaluate(
            scorer, dataclasses.replace(rows, is_replayed=replay), _CONSOLE, drift=drift
        )
        fitted.drift = drift.report(_CONSOLE)
        return metrics

    @runtime.in_callers_process()
    def export(self, output: FilePath | None = None, *, onnx: bool | None = None) -> Path:
        """Write the next numbered SavedModel under `output`, by default in the run directory."""
        forks.check_tensorflow_can_run()
        fitted = self._require_fitted()
        run, record = fitted.stored()
        if not output or Path(output).resolve() == (run.path / "export").resolve():
            fitted.check_is_current()
        return export_to(run.path, record.number, Path(output) if output else None, onnx)

    @property
    def classes_(self) -> np.ndarray:
        return np.array(self._require_fitted().description.classes.in_order)

    @property
    def n_features_in_(self) -> int:
        return self._require_fitted().description.inputs.width

    @property
    def feature_names_in_(self) -> np.ndarray:
        if (given := self._require_fitted().description.inputs).kind != "named":
            raise AttributeError("this model was fitted on columns that had no names.")
        return np.array(given.names, object)

    @property
    def drift_(self) -> Figures:
        if (drift := self._require_fitted().drift) is None:
            raise AttributeError("this model has not scored any rows yet.")
        return drift

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the options that were given. The others are left to `fit` to choose."""
        return {key: value for key, value in vars(self).items() if key in Config.model_fields}

    def set_params(self, **params: Any) -> Self:
        """Set any config keys. `fit` checks their values, as some are only right together."""
        for key in params:
            if key not in Config.model_fields:
                raise InputError(f'unknown key "{key}". {suggestion(key, Config.model_fields)}')
        self.__dict__.update(params)
        return self

    def __sklearn_clone__(self) -> Self:
        """A clone has no `model_dir`, in which it would resume or overwrite another's run."""
        clone = super().__sklearn_clone__()
        clone.model_dir, clone._is_clone = None, True
        return clone

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted is not None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.input_tags.sparse = not spec_of(self.model.lower()).needs_fields
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_has_trained": False}
        if self._fitted:
            state["_fitted"] = {"files": self._fitted.packed(), "threads": self._fitted.threads}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if packed := state.get("_fitted"):
            self._fitted = Fitted.unpacked(packed["files"], packed["threads"])

    def _config(self) -> Config:
        return with_inherited(_plain(self.get_params()))

    def _may_replace(self, folder: Path) -> bool:
        """Without `overwrite`, a model replaces only the run that it has trained itself."""
        return bool(self._has_trained and self._fitted and self._fitted.is_all_that_is_in(folder))

    def _require_fitted(self) -> Fitted:
        if self._fitted is None:
            raise NotFitted("this model is not fitted. Call fit() or CTRModel.load() first.")
        return self._fitted

    def _table(self, rows: Any, named: list[str]) -> pa.Table:
        fitted = self._require_fitted()
        schema = fitted.scorer().schema
        if fitted.run.state.data_format == "libsvm" and libsvm.is_matrix(rows):
            frame = libsvm.as_indices(rows, schema)
        else:
            frame = fitted.description.inputs.matched(rows)
        features = [column.name for column in schema.columns]
        return frame.table(frame.used(features, named))


def _plain(value: Any) -> Any:
    """A search draws its values from NumPy, whose types a config cannot store."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value
