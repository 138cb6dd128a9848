"""Train one model on prepared data: choose its settings, and run its epochs.

It is the run's only model, or else the `member` of that name. Both steps resume.
"""

import functools

import tensorflow as tf

from ctr_estimator.config import Config
from ctr_estimator.data.warm_start import warm_start_source
from ctr_estimator.estimator import Model
from ctr_estimator.export import onnx
from ctr_estimator.run.checkpoint import check_checkpoint
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.state import Progress
from ctr_estimator.system import runtime
from ctr_estimator.system.console import METRIC_HEADINGS, Console
from ctr_estimator.system.memory import check_memory
from ctr_estimator.train.defaults import default_settings, has_kernel, has_ops
from ctr_estimator.train.epochs import EpochHook, has_stalled, remaining_batches
from ctr_estimator.train.recorders import Recorder, show_epoch, summary_steps
from ctr_estimator.train.search import search_settings
from ctr_estimator.train.warm_start import inherited_settings, save_first_checkpoint
from feature_builder.deadline import NO_DEADLINE, Deadline
from feature_builder.errors import InputError
from input_fn.manifest import Prepared
from model_fn import kernels

_TIME_TO_SEARCH = 0.6  # of a limit


def train_model(
    run: RunDir,
    prepared: Prepared,
    console: Console,
    *,
    fused: bool,
    deadline: Deadline,
    member: str = "",
) -> Model:
    is_new = not run.state.learning_of(member).settings
    searching = deadline.after_fraction(_TIME_TO_SEARCH)
    model = choose_settings(
        run, prepared, console, fused=fused, deadline=searching, member=member, keeps_trial=True
    )
    if resume(run, model, prepared, console, member, is_new):
        _train_epochs(run, model, prepared, console, deadline, member)
    show_ending(run, prepared, console, member)
    return model


def choose_settings(
    run: RunDir,
    prepared: Prepared,
    console: Console,
    *,
    fused: bool,
    machines: int = 0,
    deadline: Deadline = NO_DEADLINE,
    member: str = "",
    keeps_trial: bool = False,
) -> Model:
    """The settings are chosen once, and kept for every resumption.

    If it `keeps_trial`, the best one becomes the training, provided that it saw the whole log.
    """
    state, config = run.state.learning_of(member), run.state.config.of_member(member)
    given, layout = config.given_settings(), prepared.schema.layout()
    source = None if state.settings else warm_start_source(run, member)
    if source:
        settings = inherited_settings(source, given)
    else:
        rows = prepared.train.rows
        settings = state.settings or default_settings(config.model, given, layout, rows)
    model = Model(config.model, prepared.schema, settings).with_settings(
        fused=fused and has_ops(config), threads=config.threads or runtime.default_threads()
    )
    check_memory(config.model, layout, model.settings, machines, loading=bool(source))
    if config.onnx is not None:
        run.state.onnx = config.onnx
    if run.state.onnx and len(run.state.members) <= 1:  # members differ in nothing that could fail
        onnx.check_model(model)
    if not state.settings:
        if source:
            state.progress.latest = save_first_checkpoint(run, source, model, prepared)
        elif config.trials:
            model = _searched(run, model, prepared, console, deadline, member, keeps_trial)
        else:
            state.trials = []
        state.settings = model.settings
    run.commit()
    return model


def _searched(
    run: RunDir,
    model: Model,
    prepared: Prepared,
    console: Console,
    deadline: Deadline,
    member: str,
    keeps_trial: bool,
) -> Model:
    state, config = run.state.learning_of(member), run.state.config.of_member(member)
    # With leaves alone, their ratio would only repeat the other penalties.
    fixed = {*config.given_settings(), *["leaf_l2_ratio"] * config.leaves_only}
    with run.scratch() as scratch:
        found = search_settings(
            model,
            prepared,
            console,
            fixed=fixed,
            metric=config.metric,
            epochs=config.epochs,
            has_kernel=has_kernel(config),
            deadline=deadline,
            scratch=scratch if keeps_trial else None,
        )
        state.settings, state.trials = found.model.settings, found.trials
        if found.trained:
            Recorder(run, console, member).adopt(found.trained)
    return found.model


def resume(
    run: RunDir,
    model: Model,
    prepared: Prepared,
    console: Console,
    member: str = "",
    is_new: bool = False,
) -> bool:
    """Show the epochs so far, and tell whether the model has more to train.

    The epochs of a model that `is_new` are those of its best trial.
    """
    state, name = run.state.learning_of(member), member or run.path
    progress = state.progress
    finished = is_finished(progress, run.state.config.of_member(member), prepared.train.rows)
    if run.state.was_updated:
        console.say(f"{name} has been updated since it was trained, and trains no further.")
    elif (progress.epochs or progress.partial[0]) and not is_new:
        console.say(f"{name} has finished training." if finished else f"Resuming {name}.")
    for epoch in progress.epochs:
        show_epoch(console, epoch, is_first=epoch is progress.epochs[0])
    if finished or run.state.was_updated:
        return False
    if progress.latest:
        check_checkpoint(run.path / progress.latest)
    state.settings = model.settings
    return True


def is_finished(progress: Progress, config: Config, rows: int) -> bool:
    most = config.epochs if config.spec.has_weights else 1
    stalled = config.early_stop and has_stalled(progress, config.metric, rows)
    return progress.done >= most or stalled


def show_ending(run: RunDir, prepared: Prepared, console: Console, member: str = "") -> None:
    progress, config = run.state.learning_of(member).progress, run.state.config.of_member(member)
    if not config.spec.has_weights:
        return
    if not is_finished(progress, config, prepared.train.rows):
        console.say("Stopped for lack of time. The same command goes on from here.")
    elif progress.done < config.epochs:
        improved = "fell" if config.metric == "ne" else "rose"
        console.say(f"Stopped early: valid {METRIC_HEADINGS[config.metric]} no longer {improved}.")
    console.say(f"Kept epoch {progress.best_epoch}.")


def _train_epochs(
    run: RunDir, model: Model, prepared: Prepared, console: Console, deadline: Deadline, member: str
) -> None:
    progress, config = run.state.learning_of(member).progress, run.state.config.of_member(member)
    # The kernel, and with it the size of a call, may have changed since the checkpoint.
    repeated = (progress.rows_validated + progress.partial[0]) % model.rows_per_call
    progress.partial = (progress.partial[0] - repeated, *progress.partial[1:])
    recorder, rows = Recorder(run, console, member), prepared.train.rows
    finished = functools.partial(is_finished, progress, config, rows)
    with recorder.recording(rows), run.scratch() as scratch:
        estimator = model.estimator(run.folder_of(member), summary_steps(prepared.train, model))
        hook = EpochHook(
            model,
            prepared,
            progress,
            config.metric,
            finished,
            recorder,
            scratch=scratch,
            deadline=deadline,
        )
        hook.train(estimator, lambda: remaining_batches(model, prepared, progress, config.epochs))


def use_kernel(config: Config, console: Console) -> bool:
    if config.kernel == "stock" or (config.kernel != "fused" and not has_ops(config)):
        return False
    if not has_ops(config):
        raise InputError(
            "--kernel fused trains the deep models, and the other built-in ones by adagrad with no "
            "--l1 or --l21. It trains FM only without --history."
        )
    if (reason := kernels.unavailable()) is None:
        return config.kernel == "fused" or not tf.config.list_logical_devices("GPU")
    remedy = "Install a C++ compiler, then reinstall ctr-estimator."
    if config.kernel == "fused":
        raise InputError(f"--kernel fused: {reason}. {remedy}")
    console.warn(f"training on stock ops, which can be several times slower: {reason}. {remedy}")
    return False
