"""The one way in which rows are scored: through the model's EVAL graph, fed from NumPy."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import tensorflow as tf

from ctr_estimator.data.held_out import HeldOut
from ctr_estimator.estimator import Model
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.drift import Drift
from ctr_estimator.scoring.enricher import Enricher
from ctr_estimator.scoring.meter import Meter
from feature_builder.batch import BY_SLOT, EncodedBatch
from feature_builder.errors import InputError
from feature_builder.ops.tensorflow import session_config
from feature_builder.parsing.numbers import Decimal
from feature_builder.ragged import Ragged
from input_fn.block_encoder import Encoder
from input_fn.block_parser import Notes
from input_fn.labels.arrays import label_arrays
from input_fn.lists import without_misaligned_rows
from input_fn.source import RawBatch
from model_fn.core.head import ATTENTION, attention_of

v1 = tf.compat.v1

Scores = dict[str, np.ndarray]  # probability, logit, class, learned, and the model's named terms
Feed = dict[tf.Tensor, np.ndarray]


class EvalGraph:
    """Adds the model to the current graph. In a training graph, the two share their variables."""

    session: tf.compat.v1.Session  # set by the graph's owner

    def __init__(self, model: Model, servers: int = 0) -> None:
        self._model, self._is_ragged = model, bool(model.schema.list_fields)
        per_row = ["labels", "weights", *model.schema.margins]
        offsets = [label.array("offset") for label in model.schema.labels if label.effects]
        shape = [None] if self._is_ragged else [None, len(model.layout.slot_fields)]
        with tf.name_scope("validation"), tf.device(None):
            self._inputs = {name: v1.placeholder(tf.float32, [None]) for name in per_row}
            for name in offsets if model.labels else ():  # which only logged rows have
                self._inputs[name] = v1.placeholder_with_default([0.0], [None])
            self._inputs["ids"] = v1.placeholder(tf.int32, shape)
            self._inputs["values"] = v1.placeholder(tf.float32, shape)
            if self._is_ragged:
                self._inputs |= {n: v1.placeholder(tf.int32, shape) for n in ("slots", "lengths")}
            features, mode = dict(self._inputs), tf.estimator.ModeKeys.EVAL
            params = model.params(servers) | {"is_measured": False}
            spec = model.spec.load()(features, features.pop("labels"), mode, params)
        self._attention = attention_of(spec.predictions)
        self._predictions = {
            n: x for n, x in spec.predictions.items() if not n.startswith(ATTENTION)
        }

    def score(self, rows: EncodedBatch) -> Scores:
        return EncodedBatch.joined(
            self.session.run(self._predictions, feed) for feed in self._feeds(rows)
        )

    def attention(self, row: EncodedBatch) -> Scores:
        """Return, by history, the weight [L] of each of one padded row's slots."""
        (feed,) = self._feeds(row)
        return self.session.run(self._attention, feed)

    def scored(self, batches: Iterable[EncodedBatch]) -> Iterator[EncodedBatch]:
        return (rows | self.score(rows) for rows in batches)

    def metrics(self, batches: Iterable[EncodedBatch]) -> dict[str, Any]:
        return self.meter.over(self.scored(batches))

    @cached_property
    def meter(self) -> Meter:
        return Meter(self._model.layout.click_rate, self._model.settings.threads)

    def _feeds(self, rows: EncodedBatch) -> Iterator[Feed]:
        most = self._model.rows_at_once
        starts = np.arange(0, rows.size, most)
        if self._is_ragged:  # and maybe far longer than the training rows
            rows = rows | {name: Ragged.of(rows[name]) for name in BY_SLOT}
            calls = rows["ids"].starts[:-1] // (most * self._model.layout.entries)
            starts = np.flatnonzero(np.diff(calls, prepend=-1))
        for start, end in itertools.pairwise([*starts, rows.size]):
            part = rows.taken(slice(start, end)).as_arrays()
            yield {tensor: part[name] for name, tensor in self._inputs.items() if name in part}


class Scorer(EvalGraph):
    """A version in graphs and sessions of its own. Encoded rows may be changed before scoring."""

    def __init__(self, version: Version) -> None:
        self.version, self.model, self.schema = version, version.model, version.model.schema
        self.notes = Notes()
        self.enricher = Enricher(version, self.notes)
        with tf.Graph().as_default():
            super().__init__(self.model)
            self.session = v1.Session(config=session_config())
            saved_as = {version.scope + each.op.name: each for each in v1.global_variables()}
            v1.train.Saver(saved_as, allow_empty=True).restore(
                self.session, str(version.checkpoint)
            )

    @classmethod
    def open(cls, folder: Path, number: int | None = None, threads: int | None = None) -> Self:
        """Load one whole version, though an update may be deleting it for the next."""
        while True:
            run = RunDir.open(folder)
            try:
                scorer = cls(Version.of(run, number, threads))
                version = scorer.version
                version.profile, (version.counts or version.tables.sides) and version.clock  # noqa: B018 - while they exist
                return scorer
            except (InputError, tf.errors.OpError, ValueError):
                if RunDir.open(folder).state == run.state:
                    raise

    @cached_property
    def by_label(self) -> dict[str, "Scorer"]:
        """Each label's own model, by its key. The only one of a plain label is under ""."""
        return {key: Scorer(own) for key, own in self.version.labels.items()} or {"": self}

    def targets(self, part: RawBatch) -> EncodedBatch:
        """Return the `labels` and `weights` by which this model is judged."""
        return self.schema.labelled(label_arrays(part, self.schema.labels, part.weights))

    def score_labelled(self, part: RawBatch, decimal: Decimal | None) -> EncodedBatch:
        rows = self.encode(part, decimal) | self.targets(part)
        return rows | self.score(rows)

    def encode(self, block: RawBatch, decimal: Decimal | None) -> EncodedBatch:
        return EncodedBatch.joined(encoded for _, encoded in self._encoded(block, decimal))

    def score_block(
        self, block: RawBatch, decimal: Decimal | None, drift: Drift | None = None
    ) -> Scores:
        scores = []
        for run, encoded in self._encoded(block, decimal):
            if drift:
                drift.add(encoded, (block, run))
            scores.append(self.score(encoded))
        return EncodedBatch.joined(scores)

    def batches(self, held_out: HeldOut, drift: Drift | None = None) -> Iterator[EncodedBatch]:
        """Yield all of the rows, encoded and in order, with their labels and weights."""
        for rows, raw in self._labelled(held_out):
            if drift:
                drift.add(rows, raw)
            if (rows := rows.with_weight()).size:
                yield rows

    def enriched(self, held_out: HeldOut) -> HeldOut:
        """Return the rows joined and, if they are to be replayed, with their counters' features."""
        if not (parts := held_out.parts):
            return held_out
        if held_out.is_replayed:
            return replace(held_out, parts=partial(self.enricher.replayed, parts))
        return replace(held_out, parts=lambda: map(self.enricher.joined, parts()))

    def usable_parts(self, held_out: HeldOut) -> Iterator[RawBatch]:
        for whole in self.enriched(held_out).usable_parts(self.notes):
            part = without_misaligned_rows(whole, self.schema.columns)
            self.notes.skipped += part.skipped - whole.skipped
            if part.weights.any():
                yield part

    def _labelled(
        self, held_out: HeldOut
    ) -> Iterator[tuple[EncodedBatch, tuple[RawBatch, slice] | None]]:
        if held_out.parts is None:
            if not (records := self.version.data.valid).rows:
                raise InputError(f"{self.version.run.path} keeps no validation rows. Pass --data.")
            yield from ((self.schema.labelled(rows), None) for rows in records.batches())
            return
        for part in self.usable_parts(held_out):
            targets = self.targets(part) | ({} if part.groups is None else {"groups": part.groups})
            for run, encoded in self._encoded(part, held_out.decimal):
                yield encoded | targets.taken(run), (part, run)

    def _encoded(
        self, block: RawBatch, decimal: Decimal | None
    ) -> Iterator[tuple[slice, EncodedBatch]]:
        values, block = self.schema.constant_values(), self.enricher.added_to(block)
        return ((run, rows.with_values(values)) for run, rows in self._encoder.run(block, decimal))

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder.of_rows(self.schema, self.notes)
