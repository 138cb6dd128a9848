"""`tune`: search a model's options with Optuna, on validation rows alone.

A search space says what may change for a model, and tries one choice. Its `defaults` are the first
trial, which is what `train` would do. With its `options`, `train` repeats a trial.
"""

import math
import time
import warnings
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from ctr_estimator.config import Config, Metric, flag, options_affecting
from ctr_estimator.experiments.run_group import RunGroup
from ctr_estimator.run import files
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.state import Metrics, Progress, shortfall
from ctr_estimator.system.console import METRIC_HEADINGS, number
from ctr_estimator.system.memory import check_memory
from ctr_estimator.system.views import Result, Table
from ctr_estimator.train import one_model
from ctr_estimator.train.defaults import default_settings
from ctr_estimator.train.trials import Trials
from feature_builder.errors import InputError
from input_fn.manifest import Prepared

Options = dict[str, Any]  # keys of a config

_FINISHED = (TrialState.COMPLETE, TrialState.PRUNED)
_RANDOM_TRIALS = 8
_SHOWN = 8
# How many times smaller or larger than its default an option may become.
_REACH = {"linear_l2": 10, "linear_rate": 4, "l2": 10, "learning_rate": 4, "factor_dim": 2}
_LIGHTGBM = {
    "num_leaves": IntDistribution(4, 128, log=True),
    "learning_rate": FloatDistribution(0.02, 0.2, log=True),
    "min_data_in_leaf": IntDistribution(5, 300, log=True),
    "lambda_l2": FloatDistribution(0.1, 300, log=True),
    "feature_fraction": FloatDistribution(0.2, 1),
}


def tune(group: RunGroup, trials: float, timeout: float, output: Path) -> Result:
    """Go on until the study has `trials` in all, or until this call has taken `timeout` seconds."""
    if group.config.has_label_models:
        raise InputError(
            "tune takes one plain label. Leave out the others, [labels] and --train-only."
        )
    deadline, config = time.monotonic() + timeout, group.configure("defaults", test=())
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with group.prepared(config) as (run, prepared), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        study = _open_study(group, config)
        search = (
            _TreeSpace(group, config) if config.spec.trees else _WeightSpace(group, run, prepared)
        )
        if not search.space:
            raise InputError("every option that tune would search is set. Leave some out.")
        while not (done := study.get_trials(states=_FINISHED)) or (
            len(done) < trials and time.monotonic() < deadline
        ):
            _run_trial(group, study, search, is_first=not done)

    best = min((t for t in done if t.state == TrialState.COMPLETE), key=lambda t: t.values[0])
    chosen = group.config.replace(**search.options(best.params))
    files.write_text(output, _config_text(chosen, group.is_synthetic))
    result = {
        "model": config.model,
        "metric": config.metric,
        "default_ne": _ne(done[0], config.metric),
        "best_ne": _ne(best, config.metric),
        "default_value": _value(done[0], config.metric),
        "best_value": _value(best, config.metric),
        "best": best.params,
        "config": str(output),
        "trials": [
            {
                "trial": n,
                "valid_ne": _ne(t, config.metric),
                "value": _value(t, config.metric),
                "pruned": t.state == TrialState.PRUNED,
                "params": t.params,
            }
            for n, t in enumerate(done, start=1)
        ],
    }
    return group.save("tune.json", result)


def table(result: Result) -> Table:
    trials, metric = result["trials"], result["metric"]
    figures = {"ne": "valid_ne", metric: "value"}
    whole = [trial for trial in trials if not trial["pruned"] and trial["valid_ne"] is not None]
    shown = sorted(whole, key=lambda trial: shortfall({metric: trial["value"]}, metric))[:_SHOWN]
    if trials[0] not in shown:
        shown.append(trials[0])
    keys = list(dict.fromkeys(key for trial in trials for key in trial["params"]))
    rows = [
        (
            "defaults" if trial is trials[0] else str(trial["trial"]),
            *(number(trial[key]) for key in figures.values()),
            *(f"{trial['params'][key]:.3g}" if key in trial["params"] else "-" for key in keys),
        )
        for trial in shown
    ]
    title = f"The best of {len(trials)} trials ({sum(trial['pruned'] for trial in trials)} pruned)"
    names = [f"valid {METRIC_HEADINGS[key]}" for key in figures]
    return Table(title, ("trial", *names, *(key.rpartition(".")[2] for key in keys)), rows)


class _WeightSpace:
    """Trials share the prepared data, save nothing, and may be pruned after any epoch."""

    def __init__(self, group: RunGroup, run: RunDir, prepared: Prepared) -> None:
        self._config, self._prepared = run.state.config, prepared
        self._trials = Trials(prepared, self._config.metric, self._config.epochs)
        fused = one_model.use_kernel(self._config, group.quiet)
        self._model = one_model.choose_settings(run, prepared, group.console, fused=fused)
        spec = self._config.spec
        wanted = {"linear_rate", *spec.defaults, *(scale.key for scale in spec.search)}
        wanted.update(
            *spec.alternatives, spec.sized_defaults(self._model.layout, prepared.train.rows)
        )
        keys = [key for key in (*_REACH, "l2_power") if key in wanted]
        free = set(keys) - self._config.given_settings().keys()
        self.defaults = {key: getattr(self._model.settings, key) for key in keys if key in free}
        self.space = {key: _around(key, value) for key, value in self.defaults.items()}

    def options(self, params: Options) -> Options:
        return params | {"trials": False}

    def validate(self, trial: optuna.Trial) -> Metrics:
        # By way of a config, so that `train` finds the very same settings in it.
        config, layout = self._config.replace(**self.options(trial.params)), self._model.layout
        given, rows = config.given_settings(), self._prepared.train.rows
        settings = default_settings(config.model, given, layout, rows)
        model = self._model.with_settings(
            **settings.model_dump(exclude={"fused", "threads", "output"})
        )
        check_memory(config.model, layout, model.settings)
        pruned = False

        def prune(curve: Progress) -> bool:
            nonlocal pruned
            if curve.done == int(curve.done):
                trial.report(min(curve.shortfalls(config.metric)), int(curve.done))
                pruned = trial.should_prune()
            return pruned

        curve = self._trials.learning_curve(model, prune)
        if pruned:
            raise optuna.TrialPruned
        return curve.best_valid(config.metric)


class _TreeSpace:
    """Trees grow while the data is prepared, so each trial is a whole run, which is not kept."""

    def __init__(self, group: RunGroup, config: Config) -> None:
        from feature_builder.trees.boosting import checked_parameters

        self._group, self._config = group, config
        fixed = set(checked_parameters(config.lightgbm))
        if config.forest:
            fixed.add("learning_rate")
        self.defaults: Options = {}
        self.space = {
            f"lightgbm.{key}": each for key, each in _LIGHTGBM.items() if key not in fixed
        }
        if config.spec.leaf_trees and config.leaf_l2 is None:
            self.space["leaf_l2"] = FloatDistribution(1, 1000, log=True)

    def options(self, params: Options) -> Options:
        if not params:
            return {}
        own = {key: value for key, value in params.items() if "." not in key}
        trees = {key.partition(".")[2]: value for key, value in params.items() if key not in own}
        return own | {"lightgbm": self._config.lightgbm | trees}

    def validate(self, trial: optuna.Trial) -> Metrics:
        with self._group.scratch() as group:
            return group.train("trial", **self.options(trial.params)).valid


def _around(key: str, default: float) -> BaseDistribution:
    if key == "l2_power":
        return FloatDistribution(0, max(default, 1))
    low, high = default / _REACH[key], default * _REACH[key]
    if key == "factor_dim":
        return IntDistribution(math.ceil(low), int(high), log=True)
    return FloatDistribution(low, high, log=True)


def _open_study(group: RunGroup, config: Config) -> optuna.Study:
    storage = JournalStorage(JournalFileBackend(str(group.folder / "optuna.journal")))
    if group.overwrite and "tune" in optuna.get_all_study_names(storage):
        optuna.delete_study(study_name="tune", storage=storage)
    # Late, and only for the worst half: a slow start often ends well.
    pruner = optuna.pruners.MedianPruner(n_startup_trials=4, n_warmup_steps=2)
    study = optuna.create_study(
        storage=storage, pruner=pruner, study_name="tune", load_if_exists=True
    )
    options = config.model_dump(mode="json", include=options_affecting("data", "model", "length"))
    recorded = study.user_attrs.get("options", options) if study.trials else options
    before = Config().model_dump(mode="json") | recorded
    if changed := [key for key in options if before[key] != options[key]]:
        raise InputError(
            f"{group.folder} holds a search with another {flag(changed[0])}. Use a new "
            "--model-dir, or pass --overwrite to start again in this one."
        )
    study.set_user_attr("options", options)
    for interrupted in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(interrupted.number, state=TrialState.FAIL)
    return study


def _run_trial(
    group: RunGroup, study: optuna.Study, search: _TreeSpace | _WeightSpace, is_first: bool
) -> None:
    place = len(study.get_trials(states=_FINISHED)) + 1
    # A seed for each trial, or a resumed study would draw its first ones again.
    seed = (group.config.seed * 100_003 + place) % 2**32
    study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
    if is_first:
        study.enqueue_trial(search.defaults)
    trial = study.ask(
        {k: v for k, v in search.space.items() if k in search.defaults or not is_first}
    )
    try:
        valid = search.validate(trial)
    except optuna.TrialPruned:
        study.tell(trial, state=TrialState.PRUNED)
        group.console.say(f"trial {place}: pruned")
        return
    except InputError as error:
        if is_first:
            raise
        group.console.warn(f"trial {place} failed: {error.with_flags}")
        valid = {}
    metric = group.config.metric
    trial.set_user_attr("ne", valid.get("ne"))
    study.tell(trial, shortfall(valid, metric))
    note = " (the best so far)" if shortfall(valid, metric) <= study.best_value else ""
    figure = f"valid {METRIC_HEADINGS[metric]} {number(valid.get(metric))}"
    group.console.say(f"trial {place}: {figure}{' (the defaults)' if is_first else note}")


def _value(trial: FrozenTrial, metric: Metric) -> float | None:
    """Optuna holds the metric's shortfall."""
    if trial.value is None or not math.isfinite(trial.value):
        return None
    return trial.value if metric == "ne" else 1 - trial.value


def _ne(trial: FrozenTrial, metric: Metric) -> float | None:
    return _value(trial, metric) if metric == "ne" else trial.user_attrs.get("ne")


def _config_text(config: Config, is_synthetic: bool) -> str:
    left_out = {"model_dir", "threads"} | (options_affecting("paths") if is_synthetic else set())
    options = config.toml(exclude_defaults=True, exclude=left_out)
    return f"# The best trial of `tune`, for `train --config`.\n{options}"
