"""Train a run's members one after another, and make one model of those that are worth serving."""

import time
import zlib
from collections.abc import Sequence

from ctr_estimator.ensemble.blend import worth_serving
from ctr_estimator.ensemble.calibration import scored_sample
from ctr_estimator.ensemble.checkpoint import merge_checkpoints
from ctr_estimator.ensemble.members import served_bytes, serving_cost
from ctr_estimator.estimator import Model
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.state import Member
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import Console
from ctr_estimator.train.one_model import train_model
from feature_builder.deadline import NO_DEADLINE, Deadline
from feature_builder.errors import InputError
from input_fn.manifest import Prepared
from model_fn.registry import spec_of

_FEWEST_SECONDS = 3  # in fewer, a member would hardly have built its graph


def train_members(
    run: RunDir,
    prepared: Prepared,
    console: Console,
    names: Sequence[str],
    *,
    fused: bool,
    deadline: Deadline,
) -> Model:
    """Return their blend, whose checkpoint becomes the run's best. Its weights are fitted later."""
    if run.state.was_updated:
        console.say(f"{run.path} has been updated since it was trained, and trains no further.")
        return Version.current(run).model
    trained = _train_each(run, prepared, console, names, fused, deadline)
    bests = " ".join(each.checkpoint.name for each in trained.values())
    merged = f"checkpoints/model.ckpt-blend-{zlib.crc32(bests.encode()):08x}"
    if run.current and run.current.checkpoint == merged:
        return Version.current(run).model

    kept = _worth_serving(trained, prepared)
    merge_checkpoints(run, {name: trained[name].checkpoint for name in kept}, merged)
    run.state.progress.best = merged
    run.commit()
    members = {name: trained[name].model.settings for name in kept}
    return Model.of_members(run.state.config.model, prepared.schema, members)


def _train_each(
    run: RunDir,
    prepared: Prepared,
    console: Console,
    names: Sequence[str],
    fused: bool,
    deadline: Deadline,
) -> dict[str, Version]:
    """A member that fails, or that has no time, is left out while there is another."""
    trained = dict[str, Version]()
    for place, name in enumerate(names):
        seconds = 0 if spec_of(name).has_weights else prepared.seconds_for_trees
        learning = run.state.members.setdefault(name, Member(seconds=seconds))
        if trained and deadline.seconds_left < _FEWEST_SECONDS and not learning.progress.best:
            console.say(f"No time is left for {name}.")
            continue
        console.say()
        console.say(f"Training {name}, member {place + 1} of {len(names)}.")
        own = deadline.after_fraction(1 / (len(names) - place))
        started, before = time.perf_counter(), learning.progress.latest
        try:
            model = train_model(
                run,
                prepared,
                console,
                fused=fused,
                deadline=own if spec_of(name).has_weights else NO_DEADLINE,
                member=name,
            )
        except InputError as error:
            if not trained:
                raise
            console.warn(f"{name} is left out: {error.with_flags}")
            continue
        checkpoint = run.path / str(learning.progress.best)
        trained[name] = Version(run, model, checkpoint, prepared.folder)
        if learning.progress.latest != before:
            learning.seconds += time.perf_counter() - started
            learning.bytes = served_bytes(model)
    return trained


def _worth_serving(trained: dict[str, Version], prepared: Prepared) -> list[str]:
    scored = {name: scored_sample(Scorer(own), prepared.valid) for name, own in trained.items()}
    rows = next(iter(scored.values())) | {name: own["learned"] for name, own in scored.items()}
    return worth_serving(rows, {name: serving_cost(own.model) for name, own in trained.items()})
