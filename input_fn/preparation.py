"""Take a raw log to a schema and TFRecords: one pass counts, and a second encodes."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from feature_builder.errors import Disagreement, InputError
from feature_builder.inference.infer import Inferred, infer_schema
from feature_builder.inference.kinds import infer_kind
from feature_builder.options import SchemaOptions
from feature_builder.profile import Profile
from feature_builder.ragged import Ragged
from feature_builder.schema import Layout, Schema
from feature_builder.trees.rows import Rows
from input_fn.counting import Counted, Totals, count_log
from input_fn.jobs import Team
from input_fn.manifest import Manifest, Prepared
from input_fn.readers import match_names
from input_fn.records import Records, RecordWriter, id_counts, rows_per_shard, taken
from input_fn.shares import divide
from input_fn.split import Split
from input_fn.survey import Survey

if TYPE_CHECKING:
    from input_fn.feed import Notes

_SPARE_ROWS = 200_000


@dataclasses.dataclass(frozen=True)
class Preparation:
    """One preparation of a log into a folder. `run` does all of its steps."""

    split: Split
    folder: Path
    options: SchemaOptions = dataclasses.field(default_factory=SchemaOptions)
    negative_rate: float = 1.0
    seed: int = 0
    threads: int = 1
    readers: int = 1  # the shards divide evenly among this many
    on_rows: Callable[[int], None] = lambda rows: None
    earlier: Profile | None = None  # for an update: that of the logs before this one
    team: Team = dataclasses.field(default_factory=Team)
    shares: Sequence[Split] = ()  # of the split, one for each of the team; see `divided`

    def run(self) -> Prepared:
        counted = self.count()
        return self.write(self.infer(counted), counted.totals)

    def divided(self) -> "Preparation":
        """Return this preparation with a share of the log for each machine of the team."""
        shares = divide(self.split, self.team, self.folder, self.on_rows)
        return dataclasses.replace(self, shares=shares)

    def count(self) -> Counted:
        try:
            return self._count(self.shares or [self.split])
        except Disagreement:
            return self._count([self.split])

    def _count(self, shares: Sequence[Split]) -> Counted:
        return count_log(shares, self.options, self.folder, self.team, self.threads, self.on_rows)

    def infer(self, counted: Counted, from_examples: bool = False) -> Inferred:
        totals, counts, options = counted.totals, dict(counted.counts), counted.options
        self.check_labels(totals)
        unwanted = set(counted.outer)
        # A counter that orders the rows says nothing of later ones; a clock time does.
        for name in match_names([self.split.time] if self.split.time else [], counts).values():
            if infer_kind(name, counts[name], options.decimal)[0] != "timestamp":
                unwanted.add(name)
        for name in unwanted - {*(options.columns or ()), *options.features}:
            counts.pop(name, None)
        return infer_schema(
            counts,
            options,
            rows=totals.train_rows,
            clicks=totals.train_clicks,
            min_count=counted.min_count,
            from_examples=from_examples,
        )

    def write(self, inferred: Inferred, totals: Totals, in_order: bool = False) -> Prepared:
        """Encode every row, count the training rows' ids, and save it all."""
        from input_fn.feed import Notes

        schema, notes = inferred.schema, Notes()
        survey = Survey(schema, totals.train_lines, self.seed)
        records, (counts, all_counts), skipped = self._encode(
            schema, totals, notes, survey, in_order
        )
        lines = notes.drain()
        by_log = {"--data": totals.skipped, "--valid": skipped - totals.skipped}
        lines += [f"skipped {count:,} bad rows of {log}." for log, count in by_log.items() if count]
        if share := survey.duplicates.share():
            lines.append(
                f"about {share:.0%} of the validation rows are duplicates of training rows, so the "
                "validation metrics flatter the model. Remove duplicate rows from the log."
            )
        if self.earlier:
            profile, dropout = survey.of_later_log(self.earlier)
        else:
            profile, dropout = survey.of_first_log(all_counts)
        if dropout and totals.train_rows:
            weight = counts.sum() / all_counts.sum() * totals.train_rows
            counts = counts + dropout.added_counts(survey.sample("train"), weight, len(counts))
        manifest = Manifest(
            **records,
            totals=totals,
            split=self.split.description,
            columns=inferred.reports,
            notes=lines,
            profile=profile,
        )
        counted_schema = dataclasses.replace(schema, counts=schema.counts + counts)
        prepared = Prepared(counted_schema, manifest, self.folder, dropout)
        prepared.save()
        return prepared

    def _encode(
        self, schema: Schema, totals: Totals, notes: "Notes", survey: Survey, in_order: bool
    ) -> tuple[dict[str, Records], np.ndarray, int]:
        """Return the records, each id's rows [2, N] after and before sampling, and the bad rows."""
        from input_fn.feed import Encoder

        layout, values, clicked = (
            schema.layout(),
            schema.constant_values(),
            totals.train_clicked_lines,
        )
        slots, counts, skipped = len(layout.slot_fields), np.zeros((2, len(schema.counts))), 0
        lines = clicked + (totals.train_lines - clicked) * self.negative_rate
        rounds = math.ceil(lines / rows_per_shard(layout.entries, values is None) / self.readers)
        shards = None if in_order else rounds * self.readers
        train = RecordWriter(
            self.folder / "train", slots, values, shards, self.seed, layout.entries
        )
        valid = RecordWriter(self.folder / "valid", slots, values, None, self.seed, layout.entries)
        spare = RecordWriter(self.folder / "spare", slots, values, None, self.seed, layout.entries)
        spare_share = min(1 - self.negative_rate, _SPARE_ROWS / max(totals.train_lines, 1))

        encoder = Encoder.of_rows(schema, notes)
        for part in self.split.all_parts():
            skipped += part.skipped
            uses = {
                train: part.down_sampled(self.negative_rate, self.seed),
                valid: (part.labels, part.valid),
                spare: part.spare(spare_share, self.seed),
            }
            for run, encoded in encoder.run(part.block, self.split.log.decimal):
                for writer, (labels, weights) in uses.items():
                    rows = encoded | {"labels": labels[run], "weights": weights[run]}
                    if writer is valid and part.groups is not None:
                        rows["groups"] = part.groups[run]
                    if not (used := weights[run] > 0).all():
                        rows = taken(rows, used)
                    writer.add(rows)
                    if writer is train:
                        kept = _held(rows, schema, layout)
                counts[0] += kept
                if self.negative_rate < 1:
                    kept = _held(encoded | {"weights": part.train[run]}, schema, layout)
                counts[1] += kept
                survey.add("train", Rows(encoded["ids"], part.labels[run], part.train[run]))
                survey.add("valid", Rows(encoded["ids"], part.labels[run], part.valid[run]))
            self.on_rows(part.block.rows)
        records = {"train": train.close(), "valid": valid.close(), "spare": spare.close()}
        return records, counts, skipped

    def check_labels(self, totals: Totals) -> None:
        log = self.split.log
        where = log.source.description
        if not totals.rows:
            raise InputError(f"{where} has no usable rows ({totals.skipped:,} were skipped).")
        if not 0 < totals.train_clicks < totals.train_rows:
            which = "every" if totals.train_clicks else "no"
            hint = f'--positive "{log.positive}"' if log.positive else "--label and --positive"
            raise InputError(
                f"{which} training row of {where} is a click, so there is nothing to learn. "
                f"Check {hint}."
            )


def _held(rows: dict[str, Any], schema: Schema, layout: Layout) -> np.ndarray:
    """Count each id's rows. A field that only the trees see has values of 0, but is no padding."""
    is_silenced = np.array([not field.scale for field in schema.fields])[list(layout.slot_fields)]
    if "values" in rows and is_silenced.any():
        ids, values = Ragged.of(rows["ids"]), Ragged.of(rows["values"])
        is_real = ids.entries > np.array(layout.padding_ids)[ids.slots]
        marks = np.where(is_silenced[ids.slots], is_real, values.entries)
        rows = rows | {"ids": ids, "values": values.holding(marks)}
    return id_counts(rows, layout.size)
