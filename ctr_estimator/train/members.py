"""Train a run's members one after another, and make one model of them."""

import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ctr_estimator.ensemble.blend import worth_serving
from ctr_estimator.ensemble.calibration import scored_sample
from ctr_estimator.ensemble.joining import joined_labels, joined_members
from ctr_estimator.ensemble.members import members_for, served_bytes, serving_cost
from ctr_estimator.ensemble.missing_shifts import with_all_fitted
from ctr_estimator.estimator import Model
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.state import Member
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import Console
from ctr_estimator.train.one_model import train_model
from feature_builder.deadline import NO_DEADLINE, Deadline
from feature_builder.errors import InputError
from feature_builder.labels import Label
from input_fn.manifest import Prepared
from model_fn.registry import spec_of

Members = dict[str, Version]  # by model

_FEWEST_SECONDS = 3  # in fewer, a member would hardly have built its graph


@dataclass(frozen=True)
class Trainer:
    """Trains each label's model, or its members."""

    run: RunDir
    console: Console
    fused: bool

    def train(self, prepared: Prepared, deadline: Deadline) -> Version:
        """Return a version with its output fitted, whose checkpoint is now the run's best.

        If no member has learned anything new, that is the current version.
        """
        state = self.run.state
        if state.was_updated:
            self.console.say(
                f"{self.run.path} has been updated since it was trained, and trains no further."
            )
            return Version.current(self.run)
        labels, trained = prepared.schema.labels or (None,), {}
        for place, label in enumerate(labels):
            with self._rows_of(prepared, label) as rows:
                own = deadline.after_fraction(1 / (len(labels) - place))
                trained[label.key if label else ""] = self._train_each(rows, prepared, own)
        bests = [own.checkpoint.name for each in trained.values() for own in each.values()]
        name = f"checkpoints/model.ckpt-joint-{zlib.crc32(' '.join(bests).encode()):08x}"
        if self.run.current and self.run.current.checkpoint == name:
            return Version.current(self.run)

        if prepared.schema.labels:
            versions = {key: self._fitted(own, f"{name}-{key}") for key, own in trained.items()}
            version = joined_labels(versions, prepared.schema, name)
        else:
            version = self._fitted(trained[""], name)
        state.progress.best = name
        self.run.commit()
        return version

    @contextmanager
    def _rows_of(self, prepared: Prepared, label: Label | None) -> Iterator[Prepared]:
        if not label:
            yield prepared
            return
        with self.run.scratch() as folder:
            yield prepared.of_label(label).copied(folder)

    def _train_each(self, rows: Prepared, prepared: Prepared, deadline: Deadline) -> Members:
        """A member that fails, or that has no time, is left out while there is another."""
        config, label, trained = self.run.state.config, rows.schema.label, Members()
        names = members_for(config, rows.schema) or [config.model]
        for place, name in enumerate(names):
            parts = [label.key if label else "", name if config.spec.is_blend else ""]
            member, has_weights = "/".join(filter(None, parts)), spec_of(name).has_weights
            seconds = (
                0 if has_weights else prepared.seconds_for_trees / len(rows.schema.labels or [0])
            )
            record = self.run.state.members.setdefault(member, Member(seconds=seconds))
            title = f'{name} for "{label.name}"' if label else name
            if trained and deadline.seconds_left < _FEWEST_SECONDS and not record.progress.best:
                self.console.say(f"No time is left for {title}.")
                continue
            self.console.say()
            self.console.say(f"Training {title}.")
            own = deadline.after_fraction(1 / (len(names) - place)) if has_weights else NO_DEADLINE
            try:
                model = self._train_one(member, rows, own)
            except InputError as error:
                if not trained:
                    raise
                self.console.warn(f"{title} is left out: {error.with_flags}")
                continue
            checkpoint = self.run.path / str(record.progress.best)
            trained[name] = Version(self.run, model, checkpoint, prepared.folder)
        return trained

    def _train_one(self, member: str, rows: Prepared, deadline: Deadline) -> Model:
        record = self.run.state.members[member]
        started, before = time.perf_counter(), record.progress.latest
        model = train_model(
            self.run, rows, self.console, fused=self.fused, deadline=deadline, member=member
        )
        if record.progress.latest != before:
            record.seconds += time.perf_counter() - started
            record.bytes = served_bytes(model)
        return model

    def _fitted(self, trained: Members, checkpoint: str) -> Version:
        """Blend the members that are worth serving, unless the model is no blend."""
        version = next(iter(trained.values()))
        if self.run.state.config.spec.is_blend:
            kept = {name: trained[name] for name in _worth_serving(trained)}
            version = joined_members(kept, checkpoint)
        return with_all_fitted(version, self.console)


def _worth_serving(trained: Members) -> list[str]:
    scored = {name: scored_sample(Scorer(own), own.data.valid) for name, own in trained.items()}
    rows = next(iter(scored.values())) | {name: own["learned"] for name, own in scored.items()}
    return worth_serving(rows, {name: serving_cost(own.model) for name, own in trained.items()})
