"""What `tune` may change for each model, and how it tries one choice."""

import math
from typing import Any, Protocol

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution

from ctr_estimator import training
from ctr_estimator.config import Config
from ctr_estimator.defaults import default_settings
from ctr_estimator.loop.bench import Bench
from ctr_estimator.run_dir import RunDir
from ctr_estimator.sizes import check_memory
from ctr_estimator.trials import learning_curve
from input_fn.prepared import Prepared
from model_fn import MODELS

Options = dict[str, Any]  # keys of a config

_WEIGHT_OPTIONS = {
    "lr": (),
    "poly2": ("l2", "learning_rate"),
    "mlr": ("l2", "learning_rate"),
    "fm": ("l2", "learning_rate", "l2_power", "factor_dim"),
    "ffm": ("l2", "learning_rate", "l2_power", "factor_dim"),
}
# How many times smaller or larger than its default an option may become.
_REACH = {"l2": 10, "linear_l2": 10, "learning_rate": 4, "linear_rate": 4, "factor_dim": 2}
_SET_WITH = {"linear_l2": "l2", "linear_rate": "learning_rate"}
_LIGHTGBM = {
    "num_leaves": IntDistribution(4, 128, log=True),
    "learning_rate": FloatDistribution(0.02, 0.2, log=True),
    "min_data_in_leaf": IntDistribution(5, 300, log=True),
    "lambda_l2": FloatDistribution(0.1, 300, log=True),
    "feature_fraction": FloatDistribution(0.2, 1),
}


class Search(Protocol):
    space: dict[str, BaseDistribution]
    defaults: Options  # the first trial, which is what `train` would do

    def options(self, params: Options) -> Options:
        """Return the keys with which `train` repeats a trial."""

    def valid_ne(self, trial: optuna.Trial) -> float: ...


class WeightSearch:
    """Trials share the prepared data, save nothing, and may be pruned after any epoch."""

    def __init__(self, bench: Bench, run: RunDir, prepared: Prepared) -> None:
        self._config, self._prepared = run.state.config, prepared
        fused = training.use_kernel(self._config, bench.quiet)
        self._engine = training.settle(run, prepared, bench.console, fused=fused)
        keys = ("linear_l2", "linear_rate", *_WEIGHT_OPTIONS[MODELS[self._config.model].module])
        self.defaults = {
            key: getattr(self._engine.settings, key) for key in keys if self._is_free(key)
        }
        self.space = {key: _around(key, value) for key, value in self.defaults.items()}

    def options(self, params: Options) -> Options:
        return params | {"trials": False}

    def valid_ne(self, trial: optuna.Trial) -> float:
        # By way of a config, so that `train` finds the very same settings in it.
        config, layout = self._config.replace(**self.options(trial.params)), self._engine.layout
        settings = default_settings(config, layout, self._prepared.train.rows)
        engine = self._engine.with_settings(
            **settings.model_dump(exclude={"fused", "threads", "output"})
        )
        check_memory(config.model, layout, engine.settings)
        pruned = False

        def give_up(curve: list[float]) -> bool:
            nonlocal pruned
            trial.report(min(curve), len(curve))
            pruned = trial.should_prune()
            return pruned

        curve = learning_curve(engine, self._prepared, config.epochs, give_up)
        if pruned:
            raise optuna.TrialPruned
        return float(min(curve, default=math.inf))

    def _is_free(self, key: str) -> bool:
        return all(getattr(self._config, name) is None for name in (key, _SET_WITH.get(key, key)))


class TreeSearch:
    """Trees grow while the data is prepared, so each trial is a whole run, which is not kept."""

    def __init__(self, bench: Bench, config: Config) -> None:
        from feature_builder.boosting import checked_parameters  # LightGBM is slow to import

        self._bench, self._config = bench, config
        fixed = {*checked_parameters(config.lightgbm), *["learning_rate"] * config.forest}
        self.defaults: Options = {}
        self.space = {
            f"lightgbm.{key}": each for key, each in _LIGHTGBM.items() if key not in fixed
        }
        if config.model != "gbdt" and config.leaf_l2 is None:
            self.space["leaf_l2"] = FloatDistribution(1, 1000, log=True)

    def options(self, params: Options) -> Options:
        if not params:
            return {}
        own = {key: value for key, value in params.items() if "." not in key}
        trees = {key.partition(".")[2]: value for key, value in params.items() if key not in own}
        return own | {"lightgbm": self._config.lightgbm | trees}

    def valid_ne(self, trial: optuna.Trial) -> float:
        with self._bench.scratch() as bench:
            return bench.train("trial", **self.options(trial.params)).valid_ne


def _around(key: str, default: float) -> BaseDistribution:
    if key == "l2_power":
        return FloatDistribution(0, max(default, 1))
    low, high = default / _REACH[key], default * _REACH[key]
    if key == "factor_dim":
        return IntDistribution(math.ceil(low), int(high), log=True)
    return FloatDistribution(low, high, log=True)
