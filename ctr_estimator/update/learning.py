"""Go on from the current version's weights, with one shuffled pass over the new rows."""

import dataclasses
import math
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from scipy.special import expit

from ctr_estimator.ensemble.blend import balancing_shift
from ctr_estimator.ensemble.joining import joined_members
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.scorer import EvalGraph, Scorer
from ctr_estimator.system.console import Console
from ctr_estimator.system.memory import check_memory, is_large
from ctr_estimator.train.epochs import Context, Diverged
from ctr_estimator.train.warm_start import WarmStartHook
from ctr_estimator.update.gate import most_rows
from feature_builder.batch import EncodedBatch
from feature_builder.inference.extend import earlier_ids
from feature_builder.ragged import looked_up
from feature_builder.sampling import random_rows
from input_fn.dataset import input_fn
from input_fn.manifest import Prepared
from input_fn.records import Records

_LEAST_SURPRISE = 0.05  # of all clicks, by which a new id's must differ from what was expected
_LEAST_SHIFT = math.log(3)
_STANDARD_ERRORS = 5


class Learned(NamedTuple):
    version: Version  # still with the output steps of the current one
    progressive_ne: float  # of a blend, that of its best member
    earlier: EncodedBatch | None  # as it scored them before it learned them


def learn(
    scorer: Scorer,
    prepared: Prepared,
    last: Records | None,
    earlier: EncodedBatch | None,
    seed: int,
    console: Console,
) -> Learned:
    """Learn the prepared rows, score the `earlier` ones, and then learn the `last` ones.

    Each batch is scored before it is learned. The rows are shuffled, so that this is fair.
    """
    if not (label := scorer.schema.label):
        return _learn_all(scorer, prepared, last, earlier, seed, console)
    with scorer.version.run.scratch() as folder:
        own = prepared.of_label(label).copied(folder)
        last = last and last.model_copy(update={"label": label.key}).copied(folder / "last")
        learned = _learn_all(scorer, own, last, earlier, seed, console)
    return learned._replace(version=dataclasses.replace(learned.version, prepared=prepared.folder))


def _learn_all(
    scorer: Scorer,
    prepared: Prepared,
    last: Records | None,
    earlier: EncodedBatch | None,
    seed: int,
    console: Console,
) -> Learned:
    current = scorer.version
    if not current.members:
        return _learn_one(scorer, prepared, last, earlier, seed, console)
    learned = {
        name: _learn_one(Scorer(member), prepared, last, earlier, seed, console)
        for name, member in current.members.items()
    }
    checkpoint = f"checkpoints/model.ckpt-update{prepared.folder.name}-{current.member}blend"
    version = joined_members({name: own.version for name, own in learned.items()}, checkpoint)
    model = version.model.with_settings(output=current.model.settings.output)
    logits = {name: own.earlier["learned"] for name, own in learned.items() if own.earlier}
    return Learned(
        dataclasses.replace(version, model=model),
        min(own.progressive_ne for own in learned.values()),
        earlier and earlier | logits,
    )


def _learn_one(
    scorer: Scorer,
    prepared: Prepared,
    last: Records | None,
    earlier: EncodedBatch | None,
    seed: int,
    console: Console,
) -> Learned:
    current, offsets = scorer.version, _new_id_offsets(scorer, prepared)
    # Through the unseen id, their clicks would pass to tomorrow's new values.
    dropout = prepared.dropout and dataclasses.replace(prepared.dropout, spared=tuple(offsets))
    model = dataclasses.replace(current.model, schema=prepared.schema)
    model = model.with_settings(averaged=False)

    def batches(records: Records) -> tf.data.Dataset:
        size = model.rows_per_call
        return input_fn(records, batch_size=size, seed=seed, dropout=dropout, as_stored=True)

    def all_batches() -> tf.data.Dataset:
        first = batches(prepared.train)
        return first.concatenate(batches(last)) if last and last.rows else first

    weights = model.layout.size * model.spec.embedding_width(model.layout, model.settings)
    with (
        scorer.unloaded() if is_large(weights) else nullcontext(),
        console.progress("learning", prepared.train.rows + (last.rows if last else 0)) as advance,
    ):
        check_memory(model.name, model.layout, model.settings, loading=True)
        tag, unmeasured = (
            f"update{prepared.folder.name}-",
            dataclasses.replace(model, is_measured=False),
        )
        hook = _Hook(current.run, current, unmeasured, tag, advance, offsets)
        hook.first_rows, hook.earlier = prepared.train.rows, earlier
        checkpoint = hook.learn(all_batches)
    if not math.isfinite(hook.loss):
        raise Diverged
    version = Version(current.run, model, current.run.path / checkpoint, prepared.folder)
    return Learned(version, hook.first_loss / model.entropy, hook.earlier)


class _Hook(WarmStartHook):
    """Scores the `earlier` rows once it has learned so many `first_rows`."""

    first_rows: int
    first_loss = math.nan
    earlier: EncodedBatch | None

    def begin(self) -> None:
        super().begin()
        self._graph = EvalGraph(self._model) if self.earlier else None

    def after_step(self, context: Context, rows: int) -> None:
        super().after_step(context, rows)
        if self.rows == self.first_rows:
            self.first_loss = self.loss / self.weight
            self._score_earlier(context.session)

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        super().after_create_session(session, coord)
        if not self.first_rows:  # as when no row has the label that this one needs
            self._score_earlier(session)

    def _score_earlier(self, session: tf.compat.v1.Session) -> None:
        if self._graph and self.earlier:
            self._graph.session = session
            self.earlier = self.earlier | self._graph.score(self.earlier)


def _new_id_offsets(current: Scorer, prepared: Prepared) -> dict[int, float]:
    """Return what to add to the linear weights, by id. On most days there is nothing.

    A step moves a weight only so far. While a new ad with ten times the usual click rate caught up,
    the bias and every other field would take its clicks for their own, and spoil the scores of
    other ads. So the weight of such an id starts where its rows say that it belongs.
    """
    if not (current.model.spec.has_weights and prepared.train.rows):
        return {}
    rows = random_rows(prepared.train.batches(), most_rows(prepared.schema.layout()))
    earlier, is_same = earlier_ids(current.schema, prepared.schema)
    is_new = ~is_same | (current.schema.counts[earlier] <= 0)
    logits = current.score(rows | {"ids": looked_up(earlier, rows["ids"])})["learned"].astype(float)
    labels, weights, offsets = rows["labels"], rows["weights"].astype(float), {}
    for field in prepared.schema.fields:
        if not (field.is_categorical and field.slots == 1 and field.scale):
            continue
        slot = prepared.schema.slots[field.name].start
        ids, place = np.unique(rows["ids"][:, slot], return_inverse=True)
        expected = np.bincount(place, weights * expit(logits))
        surprise = np.abs(np.bincount(place, weights * labels) - expected)
        least = np.maximum(
            _LEAST_SURPRISE * weights @ labels, _STANDARD_ERRORS * np.sqrt(expected + 1)
        )
        for each in np.flatnonzero(is_new[ids] & (surprise > least)):
            own = place == each
            # One more row at an even rate keeps the shift finite.
            rate = (weights[own] @ labels[own] + 0.5) / (weights[own].sum() + 1)
            if abs(shift := balancing_shift(logits[own], weights[own], rate)) > _LEAST_SHIFT:
                logits[own] += shift  # so that its campaign does not get the same offset again
                offsets[int(ids[each])] = shift / field.scale
    return offsets
