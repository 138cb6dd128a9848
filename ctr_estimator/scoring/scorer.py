"""Score rows through the model's EVAL graph, fed from NumPy."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import tensorflow as tf

from ctr_estimator.estimator import Model
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.log_scorer import LogScorer, Scores
from feature_builder.batch import BY_SLOT, EncodedBatch
from feature_builder.errors import InputError
from feature_builder.ops.tensorflow import session_config
from feature_builder.parsing.numbers import Decimal
from feature_builder.ragged import Ragged
from input_fn.block_encoder import Encoder
from input_fn.source import RawBatch
from model_fn.core.head import ATTENTION, attention_of

v1 = tf.compat.v1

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


class Scorer(EvalGraph, LogScorer):
    """A version in graphs and sessions of its own. Encoded rows may be changed before scoring."""

    def __init__(self, version: Version) -> None:
        LogScorer.__init__(self, version)
        with tf.Graph().as_default() as self._graph:
            EvalGraph.__init__(self, self.model)
            saved_as = {version.scope + each.op.name: each for each in v1.global_variables()}
            self._saver = v1.train.Saver(saved_as, allow_empty=True)
        self._restore()

    def _restore(self) -> None:
        with self._graph.as_default():
            self.session = v1.Session(config=session_config())
            self._saver.restore(self.session, str(self.version.checkpoint))

    @contextmanager
    def unloaded(self) -> Iterator[None]:
        """Free the weights' memory within the block."""
        self.session.close()
        try:
            yield
        finally:
            self._restore()

    @classmethod
    def open(
        cls,
        folder: Path,
        number: int | None = None,
        threads: int | None = None,
        only_scores: bool = False,
    ) -> Self:
        """Load one whole version, though an update may be deleting it for the next.

        A caller that `only_scores` need not wait for all of the optimizer's state to be read.
        """
        while True:
            run = RunDir.open(folder)
            try:
                return cls(Version.of(run, number, threads, only_scores).loaded())
            except (InputError, tf.errors.OpError, ValueError):
                if RunDir.open(folder).state == run.state:
                    if not only_scores:
                        raise
                    only_scores = False  # the check names a damaged file

    @cached_property
    def by_label(self) -> dict[str, "Scorer"]:
        """Each label's own model, by its key. The only one of a plain label is under ""."""
        return {key: Scorer(own) for key, own in self.version.labels.items()} or {"": self}

    def _encoded(
        self, block: RawBatch, decimal: Decimal | None
    ) -> Iterator[tuple[slice, EncodedBatch]]:
        values, block = self.schema.constant_values(), self.enricher.added_to(block)
        return ((run, rows.with_values(values)) for run, rows in self._encoder.run(block, decimal))

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder.of_rows(self.schema, self.notes)
