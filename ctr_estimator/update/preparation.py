"""Extend the current version's schema by an update's rows, and encode them."""

import dataclasses

from ctr_estimator.run.version import Version
from ctr_estimator.update.held_out import Division, seed_of
from ctr_estimator.update.reading import Reader
from feature_builder.errors import InputError
from feature_builder.inference.extend import counting_options, grow_schema
from feature_builder.inference.infer import Inferred
from input_fn.manifest import Prepared
from input_fn.preparation import Preparation
from input_fn.prepare.count import Totals
from input_fn.records import Records
from input_fn.split import Split
from input_fn.stored_rows import StoredRows


def prepare(
    current: Version,
    reader: Reader,
    rows: Division,
    today: float,
) -> tuple[Prepared, Records | None]:
    """Return the data to learn first, and the records to learn last. `today` dates the ids."""
    config, old, options = reader.config, current.model.schema, reader.config.schema_options()
    console, held_out = reader.console, rows.valid.rows if rows.valid else rows.fresh
    with console.progress("preparing") as advance:
        steps = Preparation(
            _split(reader, rows.uncounted or rows.first),
            current.run.new_prepared_folder(),
            counting_options(old, options),
            config.negative_rates.of_models,
            seed=seed_of(current),
            threads=current.model.settings.threads,
            on_rows=advance,
            earlier=current.profile,
        )
        schema = old
        if rows.uncounted:
            counts = steps.count().of_columns(old)
            schema = grow_schema(old, counts, options, today, config.expire_after_days)
        schema, last = schema.with_log_columns(reader.columns), None
        if len(rows.last):
            split, folder = _split(reader, rows.last), reader.scratch / f"last-{steps.folder.name}"
            encoded = dataclasses.replace(steps, split=split, folder=folder).encode(
                schema, _totals(split)
            )
            schema = schema.with_counted(encoded.counts)
            last = encoded.records["train"]
        split = _split(reader, rows.first, held_out)
        prepared = dataclasses.replace(steps, split=split).write(
            Inferred(schema, []), _totals(split)
        )
    reader.sides.save(prepared.folder)
    console.warn_each(prepared.manifest.notes)
    if not prepared.train.rows:
        raise InputError("--negative-rate has left no row to learn from. Give more rows.")
    return prepared, last


def _split(reader: Reader, rows: StoredRows, held_out: StoredRows | None = None) -> Split:
    valid, rate = (
        reader.log_of(held_out) if held_out else None,
        reader.config.negative_rates.of_split,
    )
    return Split(reader.log_of(rows), valid, fraction=0, negative_rate=rate)


def _totals(split: Split) -> Totals:
    totals = Totals()
    for batch in split.training_log():
        totals.add(batch)
    return totals
