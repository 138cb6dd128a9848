"""Give a new run its counters: choose them, count the log, and hand each row its features."""

import dataclasses
import functools
import math
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from ctr_estimator.config import Config, seconds_in
from ctr_estimator.data.request_time import NoRequestTime, with_time_inputs
from ctr_estimator.system.console import Console
from feature_builder.counter_lookup import can_be_key
from feature_builder.counters import AGE, Counters, RequestTime, duration_name
from feature_builder.errors import InputError, suggestion
from feature_builder.kinds import Form
from feature_builder.kinds.counted import Counted
from feature_builder.schema import Schema
from input_fn.enrich.events import MOST_KEYS, at_scale
from input_fn.enrich.replay import Events, Features
from input_fn.enrich.table import LEARNED, SERVED, Table
from input_fn.preparation import Preparation
from input_fn.prepare.count import Totals
from input_fn.prepare.executor import scratch_in
from input_fn.prepare.partitions import Partitions
from input_fn.readers import match_names
from input_fn.source import RawBatch
from input_fn.split import Split

if TYPE_CHECKING:
    from input_fn.enrich.choice import Choice

# Trees take more features at little cost. Each field slows a model that has pairs of them.
_TREE_FEATURES, _FIELDS, _FIELDS_A_LABEL = 32, 8, 3
_MOST_COLUMNS = 32
_TIME_TO_CHOOSE = 0.15  # of what is left of a limit
_FEW_BINS = 18  # a number with so few may well be a code
_FIRST_VALID_ROW = 1 << 40  # so that the two logs' rows have numbers of their own


class _NoCounters(Exception):
    """Its text says why not."""


def with_counters(
    schema: Schema, steps: Preparation, totals: Totals, config: Config, console: Console
) -> Schema:
    """Return the schema with the counters that were named, or else with those that help."""
    clock = steps.split.log.clock
    if not config.counters:
        return schema
    try:
        if not (clock and clock.has_days):
            if not config.counter:
                return schema
            raise _NoCounters("the log has no clock. Name its column of times with --time")
        timed, time = with_time_inputs(schema, clock, config, totals.last_time or 0)
        choices = _choose_for_each_label(timed, time, steps, totals, config, console)
    except (_NoCounters, NoRequestTime) as reason:
        if config.counter:
            raise InputError(f"--counter cannot be used, as {reason}.") from None
        console.say(f"No counters, as {reason}.")
        return schema
    each = tuple(counter for choice in choices for counter in choice.counters.each)
    counters = choices[0].counters.model_copy(update={"each": each})
    _show(counters, choices[0].gain, console)
    return _with_fields(dataclasses.replace(timed, counters=counters), choices, config)


@contextmanager
def counting(
    schema: Schema, steps: Preparation, earlier: Table | None, console: Console
) -> Iterator[Preparation]:
    """Save the tables, and yield steps whose rows have their features.

    A log that follows the `earlier` table's rows goes on from it.
    """
    if not schema.counters:
        yield steps
        return
    partitions = steps.partitions or Partitions([steps.split])
    with scratch_in(steps.folder) as scratch:
        with console.progress("counting clicks") as advance:

            def events_of(rows: Sequence) -> Events:
                return Events.of(schema, rows, scratch, steps.seed, partitions.workers, advance)

            own = events_of([split.rows_in_window for split in partitions.splits])
            later = events_of(
                [functools.partial(_valid_rows, s) for s in partitions.splits if s.valid]
            )
            start = Table.empty(schema)
            if earlier and own.follow(earlier):
                start = dataclasses.replace(earlier, schema=schema)
            served, features = (own + later).replayed(start)
            served.save(steps.folder / SERVED)
            (own.counted(start) if later.files else served).save(steps.folder / LEARNED)
        keys = [len(each.keys) for each in served.each]
        del served
        console.say(
            f"Their table holds {sum(keys):,} keys, and at most {MOST_KEYS:,} for each counter."
        )
        enrich = functools.partial(_enriched, features)
        splits = [split.enriched(enrich) for split in partitions.splits]
        yield dataclasses.replace(
            steps,
            split=steps.split.enriched(enrich),
            partitions=steps.partitions and dataclasses.replace(partitions, splits=splits),
        )


def _valid_rows(split: Split) -> Iterator[RawBatch]:
    for batch in split.valid.labelled() if split.valid else ():
        batch = at_scale(batch, split.log.weight, split.log.weight_scale)
        first_row = _FIRST_VALID_ROW + batch.first_row
        yield dataclasses.replace(batch, valid=batch.weights, first_row=first_row)


def _enriched(features: Features, batch: RawBatch, is_of_valid_log: bool) -> RawBatch:
    return features.added_to(batch, _FIRST_VALID_ROW * is_of_valid_log)


def _choose_for_each_label(
    schema: Schema,
    time: RequestTime,
    steps: Preparation,
    totals: Totals,
    config: Config,
    console: Console,
) -> list["Choice"]:
    views = [schema.of_label(label) for label in schema.labels] or [schema]
    choices, reasons = [], []
    deadline = steps.deadline.after_fraction(_TIME_TO_CHOOSE)
    for place, view in enumerate(views):
        own = dataclasses.replace(steps, deadline=deadline.after_fraction(1 / (len(views) - place)))
        try:
            choices.append(_choose(view, time, own, totals, config, console))
        except _NoCounters as reason:
            reasons.append(reason)
    if not choices:
        raise reasons[0]
    return choices


def _choose(
    schema: Schema,
    time: RequestTime,
    steps: Preparation,
    totals: Totals,
    config: Config,
    console: Console,
) -> "Choice":
    last = totals.last_time or 0
    rates = {label.key: label.clicks / label.rows for label in schema.labels}
    refresh = round(seconds_in(config.refresh))
    counters = Counters.of_log(time, refresh, rates or {"": schema.click_rate})
    every = f"--refresh {config.refresh}"
    if not np.diff(counters.periods(np.array([totals.first_time or 0, last]))).any():
        raise _NoCounters(f"the log is too short to have met a refresh at {every}")
    keys = [_named_key(text, schema) for text in dict.fromkeys(config.counter)]
    columns = list(dict.fromkeys(name for key in keys for name in key)) or _key_columns(
        schema, time
    )
    if not columns:
        raise _NoCounters("no column holds categories to count")

    from input_fn.enrich.choice import Trials  # LightGBM is slow to import
    from input_fn.enrich.sample import sample_log

    partitions = steps.partitions or Partitions([steps.split])
    with scratch_in(steps.folder) as scratch, console.progress("choosing counters") as advance:
        rows = sample_log(partitions, schema, counters, columns, steps.seed, scratch, advance)
        label = schema.label.key if schema.label else None
        trials = Trials(rows, counters, steps.seed, steps.threads, label, steps.deadline)
        most = _TREE_FEATURES if config.spec.trees else _FIELDS
        if keys:
            return trials.of_keys(keys, most)
        if not trials.can_judge:
            raise _NoCounters("too few rows validate to judge them by. --counter names some")
        if not (choice := trials.best(most)):
            raise _NoCounters(f"none helps on the validation rows at {every}")
    return choice


def _named_key(text: str, schema: Schema) -> tuple[str, ...]:
    """Split `a+b` into two columns, unless the log has one of that very name."""
    known = list(schema.fields_by_column)
    names = [text] if match_names([text], known) else [name.strip() for name in text.split("+")]
    found = match_names(names, known)
    for name in names:
        if name not in found:
            hint = suggestion(name, known)
            raise InputError(f'--counter "{text}": the model has no column "{name}". {hint}')
        if not can_be_key(schema, found[name]):
            raise InputError(
                f'--counter "{text}": "{name}" cannot be a key. Name columns that hold one '
                "category or one binned number in each row."
            )
    return tuple(dict.fromkeys(found[name] for name in names))


def _key_columns(schema: Schema, time: RequestTime) -> list[str]:
    """Return those worth trying. Of a very wide log, these are the ones with the most values."""
    names = [
        column.name
        for column in schema.columns
        if can_be_key(schema, column.name) and column.name not in time.model_dump().values()
        if column.form is Form.TEXT or schema.field(column.name).size <= _FEW_BINS
    ]
    return sorted(names, key=lambda name: (-schema.field(name).size, name))[:_MOST_COLUMNS]


def _with_fields(schema: Schema, choices: Sequence["Choice"], config: Config) -> Schema:
    """A row's values keep the length that they had."""
    names = [AGE]  # which trees alone have too, as the mark of a row that has no table
    if config.spec.has_weights and not config.leaves_only:
        most = max(_FIELDS // len(choices), _FIELDS_A_LABEL, len(config.counter))
        names += [name for choice in choices for name in choice.ranked[:most]]
    if taken := set(names) & {field.name for field in schema.fields}:
        raise InputError(f'column "{taken.pop()}" has the name of a counter. Rename it.')
    before, after = len(schema.fields), len(schema.fields) + len(names)
    shrunk = [
        f.model_copy(update={"scale": f.scale * math.sqrt(before / after)}) for f in schema.fields
    ]
    histograms = ChainMap(*(choice.histograms for choice in choices))
    added = [Counted.fit(name, histograms[name], after**-0.5) for name in names]
    return schema.with_fields([*shrunk, *added])


def _show(counters: Counters, gain: float | None, console: Console) -> None:
    rows = [(each.name, each.description) for each in counters.each]
    console.table(("counter", "statistics, with their half-lives"), rows, text_columns=2)
    trial = f" In a short trial they cut the validation loss by {gain:.1%}." if gain else ""
    console.say(
        f"Counters assume a refresh every {duration_name(counters.refresh)} (--refresh), and "
        f'"{counters.time.column}" in each request.{trial} Name others with --counter, or pass '
        "--no-counters."
    )
