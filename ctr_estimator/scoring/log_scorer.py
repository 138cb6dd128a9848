"""The steps from a log's rows to their scores, whatever runs the model. No TensorFlow."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ctr_estimator.data.held_out import HeldOut
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.drift import Drift
from ctr_estimator.scoring.enricher import Enricher
from ctr_estimator.scoring.meter import Meter
from feature_builder.batch import EncodedBatch
from feature_builder.errors import InputError
from feature_builder.parsing.numbers import Decimal
from input_fn.block_parser import Notes
from input_fn.labels.arrays import label_arrays
from input_fn.lists import without_misaligned_rows
from input_fn.source import RawBatch

Scores = dict[str, np.ndarray]  # probability and logit; from a graph also class and named terms


class LogScorer(ABC):
    def __init__(self, version: Version) -> None:
        self.version, self.model, self.schema = version, version.model, version.model.schema
        self.notes = Notes()
        self.enricher = Enricher(version, self.notes)
        self.meter = Meter(self.model.layout.click_rate, self.model.settings.threads)

    @abstractmethod
    def score(self, rows: EncodedBatch) -> Scores:
        """Take rows that this scorer has encoded."""

    @abstractmethod
    def _encoded(
        self, block: RawBatch, decimal: Decimal | None
    ) -> Iterator[tuple[slice, EncodedBatch]]:
        """Yield runs of the block's rows, each with its `ids` and whatever `score` needs."""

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
