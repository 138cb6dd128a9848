"""Extend a schema by a later log. Living ids, bins and trees stay as they are."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.ages import PENDING
from feature_builder.batch import FIRST_VALUE, RARE
from feature_builder.counts import CountedLog, Counts
from feature_builder.inference.expiry import owner_of, with_turnover
from feature_builder.inference.infer import ColumnReport, review
from feature_builder.options import SchemaOptions, TrainedColumn
from feature_builder.schema import Schema


def counting_options(schema: Schema, options: SchemaOptions) -> SchemaOptions:
    """Rare values add up, so of a large column only those of a single row may go uncounted."""
    minimums = [2, options.min_count or schema.min_count]
    minimums += [given.min_count for given in options.features.values() if given.min_count]
    trained = {c.name: TrainedColumn(c.kind, c.holds_lists, c.list_format) for c in schema.columns}
    return SchemaOptions(min_count=min(minimums), trained=trained)


def _later_log(schema: Schema, counts: dict[str, Counts], options: SchemaOptions) -> CountedLog:
    """Return a later log's counts, with the histories and the minimum count of the schema."""
    histories = {column.name: column.history_of for column in schema.columns if column.history_of}
    options = options.model_copy(update={"histories": histories})
    return CountedLog(counts, options, schema.rows, schema.clicks, schema.min_count)


def grow_schema(
    schema: Schema,
    counts: dict[str, Counts],
    options: SchemaOptions,
    today: float | None = None,
    expire_after: float | None = None,
) -> Schema:
    """Give ids to the values that reach the minimum count, and drop those that have expired.

    Both times are in days. With no `today`, the log starts a new run. It may then repeat earlier
    rows, so its counts stand alone. NE's base rate stays, so that versions compare.
    """
    if today is None:
        days, ages = 0.0, dataclasses.replace(schema.ages, days=(), pending={})
    else:
        days, ages = schema.ages.days_until(today, expire_after), schema.ages.on(today)
    schema, log = dataclasses.replace(schema, ages=ages), _later_log(schema, counts, options)
    totals = _running_totals(schema, log)
    others = {name: own for name, own in counts.items() if name not in log.options.histories}
    log = dataclasses.replace(log, counts=others | totals)
    by_column = (
        column.grown_fields(schema.fields_by_column[column.name], log) for column in schema.columns
    )
    grown = {field.name: field for fields in by_column for field in fields}
    owners = {name: owner_of(schema, schema.field(name)) for name in schema.vocabularies}
    met = {name: totals[owner].tokens for name, owner in owners.items() if owner in totals}
    in_order = [grown[field.name] for field in schema.fields if field.name in grown]
    schema = with_turnover(schema, in_order, met, days, expire_after)
    return _with_pending(schema, totals, days, expire_after)


def with_rare_values(schema: Schema, counts: dict[str, Counts], options: SchemaOptions) -> Schema:
    """Remember the values of the first log that got no id, so that later ones can add to them."""
    return _with_pending(schema, _running_totals(schema, _later_log(schema, counts, options)))


def _running_totals(schema: Schema, log: CountedLog) -> dict[str, Counts]:
    """For each vocabulary that can grow, count the log's values with their pending rows."""
    totals = {}
    for name in schema.vocabularies.keys() & schema.fields_by_column.keys():
        if name in log.options.histories or log.options.of(name).vocabulary:
            continue
        if log.sharers(name):
            own = schema.column(name).respelt(log.shared_counts(name))
            pending = schema.ages.pending.get(name, PENDING.empty_table())
            earlier = pending["seen"].take(pc.index_in(own.tokens, pending["token"]))
            totals[name] = dataclasses.replace(own, seen=own.seen + earlier.fill_null(0).to_numpy())
    return dict(sorted(totals.items()))


def _with_pending(
    schema: Schema, totals: dict[str, Counts], days: float = 0, expire_after: float | None = None
) -> Schema:
    pending = {}
    for name, own in schema.ages.pending.items():
        if name in totals:
            own = own.filter(pc.invert(pc.is_in(own["token"], totals[name].tokens)))
        own = pa.table([own["token"], own["seen"], pc.add(own["idle"], days)], schema=PENDING)
        pending[name] = own.filter(pc.less(own["idle"], expire_after)) if expire_after else own
    for name, counts in totals.items():
        met = pa.table([counts.tokens, counts.seen, np.zeros(len(counts.seen))], schema=PENDING)
        rare = met.filter(pc.invert(pc.is_in(counts.tokens, schema.vocabularies[name])))
        pending[name] = pa.concat_tables([rare, pending.get(name, PENDING.empty_table())])
    return dataclasses.replace(schema, ages=schema.ages.with_pending(pending))


def review_later_log(
    schema: Schema, counts: dict[str, Counts], options: SchemaOptions
) -> list[ColumnReport]:
    log = _later_log(schema, counts, options)
    return [
        review(
            column, schema.fields_by_column[column.name], column.respelt(counts[column.name]), log
        )
        for column in schema.columns
        if column.name in counts
    ]


def without_trees(schema: Schema) -> Schema:
    """Drop the forest and its leaves. The other ids close up."""
    if not schema.forest:
        return dataclasses.replace(schema, forests={})
    raw = [field for field in schema.fields if not field.is_leaf]
    counts = np.concatenate([schema.counts[field.ids] for field in raw])
    empty = dataclasses.replace(schema, fields=(), counts=np.zeros(0), forest=None)
    laid_out = empty.with_fields([field.model_copy(update={"runs": ()}) for field in raw])
    return dataclasses.replace(laid_out, counts=counts)


def earlier_ids(old: Schema, new: Schema) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each id [N] of `new`, the id that stood for it in `old`, and if it is the same.

    For one that is new or was reset, that is its field's rare id. A leaf of other trees has -1.
    """
    earlier, is_same = np.full(len(new.counts), -1), np.zeros(len(new.counts), bool)
    has_same_trees = old.forest and new.forest and old.forest.trees is new.forest.trees
    for before in old.fields:
        if not before.is_leaf or has_same_trees:
            ids, kept = new.field(before.name).ids, np.flatnonzero(_is_kept(old, new, before.name))
            earlier[ids] = before.ids[RARE]
            earlier[ids[kept]], is_same[ids[kept]] = before.ids[kept], True
    return earlier, is_same


class IdChanges(NamedTuple):
    new: int
    expired: int


def id_changes(old: Schema, new: Schema) -> IdChanges:
    """Count the ids that were given to a value, and those that were taken from one."""
    given = expired = 0
    for name, before in old.vocabularies.items():
        is_held = before.is_valid().to_numpy(zero_copy_only=False)
        kept = np.count_nonzero(is_held & _is_kept(old, new, name)[FIRST_VALUE:])
        given += pc.count(new.vocabularies[name]).as_py() - kept
        expired += pc.count(before).as_py() - kept
    return IdChanges(given, expired)


def _is_kept(old: Schema, new: Schema, name: str) -> np.ndarray:
    """Mark the local ids of a field of `old` that stand for the same value in `new`."""
    before, after = (each.ages.generations_of(name, each.field(name).size) for each in (old, new))
    return before == after[: len(before)]
