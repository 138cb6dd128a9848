"""`refresh`: count the new rows of a log, and publish the same weights with the new tables.

Nothing here imports TensorFlow, which would take longer than all the rest.
"""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ctr_estimator.export.publishing import publish
from ctr_estimator.export.tables import copy_with_tables
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.ledgers import COUNTED, counted_ledger
from ctr_estimator.run.placement import check_outside
from ctr_estimator.run.state import Published
from ctr_estimator.system.console import Console
from ctr_estimator.update.checks import LabelChecks, no_known_rows, period_of
from ctr_estimator.update.counts import Counts
from ctr_estimator.update.new_rows import NewPeriod, NewRows, find_new_rows
from ctr_estimator.update.outcome import Attempt, Outcome, Refusal, Result
from ctr_estimator.update.reading import Reader
from feature_builder.batch import EncodedBatch
from feature_builder.errors import InputError
from feature_builder.parsing.zones import DAY
from input_fn.enrich.replay import counted
from input_fn.enrich.table import SERVED, Table, tokens_of
from input_fn.enrich.tables import Tables, table_files
from input_fn.files.links import link_or_copy
from input_fn.labels.arrays import label_arrays
from input_fn.ledger import Period, with_period
from input_fn.manifest import Manifest
from input_fn.stored_rows import StoredRows

_ROWS_TO_CHECK = 100_000


def refresh_run(
    folder: Path,
    data: Sequence[str],
    options: dict[str, Any],
    console: Console,
    *,
    force: bool = False,
) -> Result:
    check_outside(folder, data)
    with (
        RunDir.writing(folder, is_refresh=True) as run,
        run.transaction(),
        run.scratch() as scratch,
    ):
        reader = Reader(run, options, scratch, console, force)
        _check_can_refresh(reader, run.published())
        outcome = Outcome(run.published().number, reader.skipped)
        if data and reader.schema.counters:
            outcome = _count_new_rows(reader, data, force)
        return outcome.result() | (publish_side_tables(reader) if reader.has_newer_tables else {})


def publish_side_tables(reader: Reader) -> Result:
    """Publish the current version with newer side tables, and with its counters as they are."""
    run, current = reader.run, reader.run.published()
    counts = Counts.of(run, current, reader.schema) if reader.schema.counters else None
    return {"published": True} | _publish_tables(reader, counts, files=[])


def _count_new_rows(reader: Reader, data: Sequence[str], force: bool) -> Outcome:
    run, current = reader.run, reader.run.published()
    new = find_new_rows(counted_ledger(run, current), data, reader, "skip", force, reader.console)
    outcome = Outcome.at_first(current.number, new, reader.skipped)
    if new.stamps:
        table = Table.load(run.path / current.table_folder / SERVED, reader.schema)
        if (accepted := _accepted(new, table, reader, force, outcome)) or new.restated:
            outcome.attempts.append(_publish(new, accepted, table, reader))
        else:
            _save_ledger(run, new)
    return outcome


def _check_can_refresh(reader: Reader, current: Published) -> None:
    run = reader.run
    if not (reader.schema.counters or reader.overrides.get("join")):
        raise InputError(
            f"the model of {run.path} has no counters to refresh. `update` learns new rows."
        )
    if current.number not in run.exports:
        raise InputError(f"version {current.number} of {run.path} has no export. Run `export`.")


def _accepted(
    new: NewRows, table: Table, reader: Reader, force: bool, outcome: Outcome
) -> list[tuple[NewPeriod, Period]]:
    """Set aside the periods that fail the gate's checks. The table's own rates score the rows."""
    ledger, accepted = new.ledger, []
    labels, periods = reader.schema.labels, max(len(new.periods), 1)
    checks = LabelChecks(labels, ledger.periods, reader.config, periods, first_aucs={})
    profile = Manifest.load(reader.run.path / str(reader.run.published().prepared)).profile or {}
    fields = reader.schema.column_fields
    in_training = {name: profile[fields[name].name].training.missing for name in fields}

    def check(rows: StoredRows) -> tuple[Period, list[str]]:
        sample = rows.sample(_ROWS_TO_CHECK)
        scored, missing = _scored(sample, table)
        faults = [
            *checks.label_faults(scored, no_known_rows),
            *checks.empty_columns(missing, in_training, len(sample)),
        ]
        # Each refresh is a period of its own, so that an hour is held against the hours before it.
        faults = faults or [*checks.rate_faults(scored, None, no_known_rows)]
        return period_of(
            next(filter(None, scored.values())), scored, len(sample) / len(rows), None, missing
        ), faults

    for period in new.periods:
        if period.day is None:
            found, faults = None, [f'the rows have no time in "{table.counters.time.column}".']
        elif period.day * DAY > table.latest_believable_time:
            found, faults = None, ["the rows are dated far in the future, so a clock looks wrong."]
        else:
            found, faults = check(period.rows)
        if found and (force or not faults):
            reader.console.warn_each(f"counted by --force, though {fault}" for fault in faults)
            accepted.append((period, found.model_copy(update={"was_forced": bool(faults)})))
            checks.accept(accepted[-1][1])
        else:
            outcome.refusals.append(Refusal.of(period, faults[0]))
            period.set_aside(faults[0], ledger.updates)
    return accepted


def _scored(rows: StoredRows, table: Table) -> tuple[dict[str, EncodedBatch], dict[str, float]]:
    """Return them by label, and the fraction of them in which each key's column is empty."""
    parts, tokens, labels = [], [], table.schema.labels
    for batch in rows.read():
        parts.append(label_arrays(batch, labels, batch.weights))
        tokens.append(tokens_of(batch, table.schema))
    joined = {name: pa.concat_arrays([own[name] for own in tokens]) for name in tokens[0]}
    missing = {name: pc.mean(pc.equal(own, "")).as_py() for name, own in joined.items()}
    arrays, scored = EncodedBatch.joined(parts), {}
    for key in [label.key for label in labels] or [""]:
        own = arrays.of_label(key).as_learned() | {"probability": table.click_rates(joined, key)}
        scored[key] = own.with_weight() if own["weights"].any() else EncodedBatch()
    return scored, missing


def _publish(
    new: NewRows, accepted: Sequence[tuple[NewPeriod, Period]], table: Table, reader: Reader
) -> Attempt:
    rows = StoredRows.joined(period.rows for period, _ in accepted)
    weight = sum(float(batch.weights.sum()) for batch in rows.read())
    files = list(dict.fromkeys(address for period, _ in accepted for address in period.addresses))
    table = counted(table, (rows + new.restated).read(), reader.scratch)
    new.mark_restated_learned()
    for period, found in accepted:
        period.mark_learned(new.known_until)
        new.ledger.periods = with_period(new.ledger.periods, found)
    published = _publish_tables(reader, Counts(table, new.ledger_now()), files)
    clicks = sum(found.clicks for _, found in accepted)
    return Attempt(files, weight, clicks, {"counted_until": table.dated}, published)


def _publish_tables(reader: Reader, counts: Counts | None, files: list[str]) -> Result:
    run, current = reader.run, reader.run.published()
    folder = run.new_prepared_folder()
    folder.mkdir(parents=True)
    if counts:
        counts.save(folder)
    reader.sides.save(folder)
    run.close_prepared_folder(folder)
    tables = Tables(reader.schema, counts.table if counts else None, reader.sides)
    record = current.again("refresh", table=run.relative(folder), files=files)
    write = functools.partial(copy_with_tables, run.path / current.export, tables=tables)
    publish(run, record, write)
    reader.has_newer_tables = False
    return {"version": record.number, "export": str(run.path / record.export)}


def _save_ledger(run: RunDir, new: NewRows) -> None:
    """Nothing is counted, but the next refresh need not read these files again."""
    current, folder = run.published(), run.new_prepared_folder()
    new.ledger_now().save(folder, COUNTED)
    for file in table_files(run.path / current.table_folder):
        link_or_copy(file, folder / file.name)
    run.close_prepared_folder(folder)
    current.table = run.relative(folder)
    run.commit()
