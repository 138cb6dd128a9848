"""Take a raw log to a schema and TFRecords: one pass counts, and a second encodes."""

import contextlib
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from feature_builder.deadline import NO_DEADLINE, Deadline
from feature_builder.errors import Disagreement, InputError
from feature_builder.inference.extend import with_rare_values
from feature_builder.inference.infer import Inferred, infer_schema
from feature_builder.options import SchemaOptions
from feature_builder.profile import Profile
from feature_builder.schema import Schema
from input_fn.manifest import Manifest, Prepared
from input_fn.prepare.count import Counted, Totals, count_log
from input_fn.prepare.day_counters import with_clock_as_timestamp
from input_fn.prepare.executor import OnRows
from input_fn.prepare.partitions import Partitions
from input_fn.split import Split

if TYPE_CHECKING:
    from input_fn.prepare.encode import Encoded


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
    on_rows: OnRows = lambda rows: None
    earlier: Profile | None = None  # for an update: that of the logs before this one
    partitions: Partitions | None = None  # by default this process reads the whole split
    deadline: Deadline = NO_DEADLINE  # of all training. The passes over the log cannot heed it

    def run(self) -> Prepared:
        counted = self.count()
        return self.write(self.infer(counted), counted.totals)

    def count(self) -> Counted:
        if self.partitions:
            # Partitions may differ on whether a column of lists holds vectors.
            with contextlib.suppress(Disagreement):
                return count_log(self.partitions, self.options, self.folder, 1, self.on_rows)
        whole = Partitions([self.split])
        return count_log(whole, self.options, self.folder, self.threads, self.on_rows)

    def infer(self, counted: Counted, from_examples: bool = False) -> Inferred:
        totals, counts, options = counted.totals, dict(counted.counts), counted.options
        self.check_labels(totals)
        for name in counted.outer - {*(options.columns or ()), *options.features}:
            counts.pop(name, None)
        clock = self.split.log.clock
        options = with_clock_as_timestamp(options, counts, clock)
        inferred = infer_schema(
            counts,
            options,
            rows=totals.train_rows,
            clicks=totals.train_clicks,
            min_count=counted.min_count,
            from_examples=from_examples,
            unwanted=counted.day_counters.unwanted(counts, options, clock),
        )
        schema = with_rare_values(inferred.schema, counts, options).with_log_columns(
            counted.present
        )
        return dataclasses.replace(inferred, schema=schema)

    def write(self, inferred: Inferred, totals: Totals) -> Prepared:
        """Encode every row, count the training rows' ids, and save it all."""
        schema = inferred.schema
        encoded = self.encode(schema, totals)
        counts, all_counts, profiler = encoded.counts, encoded.all_counts, encoded.profiler
        lines, skipped = encoded.notes.drain(), encoded.skipped
        by_log = {"--data": totals.skipped, "--valid": skipped - totals.skipped}
        lines += [f"skipped {count:,} bad rows of {log}." for log, count in by_log.items() if count]
        if copies := profiler.duplicates.fraction():
            lines.append(
                f"about {copies:.0%} of the validation rows are duplicates of training rows, so "
                "the validation metrics flatter the model. Remove duplicate rows from the log."
            )
        if self.earlier:
            profile, dropout = profiler.of_later_log(schema, self.earlier)
        else:
            profile, dropout = profiler.of_first_log(
                schema, all_counts, self.split.validates_on_later_rows
            )
        if dropout and totals.train_rows:
            weight = counts.sum() / all_counts.sum() * totals.train_rows
            counts = counts + dropout.added_counts(profiler.sample("train"), weight, len(counts))
        manifest = Manifest(
            **encoded.records,
            totals=totals,
            split=self.split.description,
            columns=inferred.reports,
            notes=lines,
            profile=profile,
            clock=self.split.log.clock,
            weight_scale=self.split.log.weight_scale,
        )
        prepared = Prepared(schema.with_counted(counts), manifest, self.folder, dropout)
        prepared.save()
        return prepared

    def encode(self, schema: Schema, totals: Totals) -> "Encoded":
        """Write the shards. The first log of a run also starts its ledger."""
        from input_fn.prepare.encode import encode_log  # the first step that needs TensorFlow

        return encode_log(
            self.partitions or Partitions([self.split]),
            schema,
            totals,
            self.folder,
            self.negative_rate,
            self.seed,
            self.readers,
            self.on_rows,
            starts_ledger=not self.earlier,
        )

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
