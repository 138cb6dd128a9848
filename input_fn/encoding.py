"""The second pass over a log: encode a share's rows, write them, and count their ids."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from feature_builder.ragged import Ragged
from feature_builder.schema import Layout, Schema
from feature_builder.trees.rows import Rows
from input_fn.feed import Encoder, Notes
from input_fn.jobs import Job, OnRows
from input_fn.records import Records, RecordWriter, add_id_counts, taken
from input_fn.split import Split
from input_fn.survey import Survey

_SPARE_ROWS = 200_000


@dataclass
class Encoded:
    """Some consecutive rows of a log."""

    records: dict[str, list[Records]]  # "train", "valid" and "spare", each of every share
    counts: np.ndarray  # [N] each id's training rows
    all_counts: np.ndarray  # [N] the same, before down-sampling
    skipped: int
    notes: Notes
    survey: Survey

    def absorb(self, later: "Encoded") -> None:
        self.records = {use: own + later.records[use] for use, own in self.records.items()}
        self.counts = self.counts + later.counts
        self.all_counts = self.all_counts + later.all_counts
        self.skipped += later.skipped
        self.notes.absorb(later.notes)
        self.survey.absorb(later.survey)


@dataclass(frozen=True)
class Encode(Job[Encoded]):
    share: Split
    number: int  # the share's own
    schema: Schema
    lines: int  # the training rows of the whole log, as stored
    piles: int | None  # among which to deal the training rows; None keeps them in order
    negative_rate: float
    seed: int

    def run(self, folder: Path, on_rows: OnRows) -> Encoded:
        schema, layout, rate = self.schema, self.schema.layout(), self.negative_rate
        notes, survey, skipped = Notes(), Survey(layout, self.lines, self.seed), 0
        counts = np.zeros(layout.size)
        all_counts = np.zeros(layout.size) if rate < 1 else counts
        writers = {
            use: self._writer(folder / use, layout, self.piles if use == "train" else None)
            for use in ("train", "valid", "spare")
        }
        spare_share = min(1 - rate, _SPARE_ROWS / max(self.lines, 1))
        encoder = Encoder.of_rows(schema, notes)
        for part in self.share.all_parts():
            skipped += part.skipped
            uses = {
                "train": part.down_sampled(rate, self.seed),
                "valid": (part.labels, part.valid),
                "spare": part.spare(spare_share, self.seed),
            }
            for run, encoded in encoder.run(part.block, self.share.log.decimal):
                for use, (labels, weights) in uses.items():
                    rows = encoded | {"labels": labels[run], "weights": weights[run]}
                    if use == "valid" and part.groups is not None:
                        rows["groups"] = part.groups[run]
                    if not (used := weights[run] > 0).all():
                        rows = taken(rows, used)
                    writers[use].add(rows)
                    if use == "train":
                        add_id_counts(counts, _as_counted(rows, schema, layout))
                if rate < 1:
                    every_row = encoded | {"weights": part.train[run]}
                    add_id_counts(all_counts, _as_counted(every_row, schema, layout))
                for use, weights in {"train": part.train, "valid": part.valid}.items():
                    surveyed = Rows(encoded["ids"], part.labels[run], weights[run])
                    survey.add(use, surveyed, part.first_row + run.start)
            on_rows(part.block.rows)
        records = {use: [writer.close()] for use, writer in writers.items()}
        return Encoded(records, counts, all_counts, skipped, notes, survey)

    def _writer(self, stem: Path, layout: Layout, shards: int | None) -> RecordWriter:
        slots, values = len(layout.slot_fields), self.schema.constant_values()
        return RecordWriter(stem, slots, values, shards, self.seed + self.number, layout.entries)


def _as_counted(rows: dict[str, Any], schema: Schema, layout: Layout) -> dict[str, Any]:
    """A field that only the trees see has values of 0, but is no padding."""
    if "values" not in rows or all(field.scale for field in schema.fields):
        return rows
    is_silenced = np.array([not field.scale for field in schema.fields])[list(layout.slot_fields)]
    ids, values = Ragged.of(rows["ids"]), Ragged.of(rows["values"])
    is_real = ids.entries > np.array(layout.padding_ids)[ids.slots]
    marks = np.where(is_silenced[ids.slots], is_real, values.entries)
    return rows | {"ids": ids, "values": values.holding(marks)}
