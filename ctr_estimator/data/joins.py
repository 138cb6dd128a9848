"""Read the side tables of --join, and make them part of a new run's schema."""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_estimator.config import Config
from ctr_estimator.data.request_time import NoRequestTime, with_time_inputs
from ctr_estimator.system.console import Console
from feature_builder.errors import InputError, plural, suggestion
from feature_builder.joins import Join
from feature_builder.kinds import Form
from feature_builder.parsing.cells import cells_of
from feature_builder.parsing.spellings import choose_rules, respelt
from feature_builder.schema import Schema
from input_fn.clock import Clock
from input_fn.clock_inference import clocks_of_columns
from input_fn.log import Log
from input_fn.readers import match_names
from input_fn.side_table import SideTable, SideTables
from input_fn.source import Places, RawBatch, Source
from input_fn.stacking import stacked

_MOST_KEYS_LOST = 0.5  # by a newer table, before it looks cut short


def with_side_tables(log: Log, config: Config, console: Console) -> Log:
    first, tables = next(log.with_head_apart().batches()), []
    taken = set(first.columns)
    for key, path in config.joins.items():
        if not (first.sparse or match_names([key], first.columns)):
            hint = suggestion(key, first.columns)
            raise InputError(f'--join {key}={path}: {first.path} has no column "{key}". {hint}')
        tables.append(table := _read(key, path, taken))
        taken |= table.columns.keys()
        timed = f', each from its "{table.join.time_column}" on' if table.join.time_column else ""
        if timed and not (log.clock and log.clock.has_days):
            raise InputError(
                f"--join {key}={path} has several entries for a key{timed}, so each row of the "
                "log needs a time too. Name its column with --time."
            )
        entries, columns = f"{len(table.keys):,}", plural(len(table.columns), "column")
        console.say(f'Joining {columns} of {path} by "{key}": {entries} entries{timed}.')
    return dataclasses.replace(log, side_tables=SideTables(tables))


def with_joins(schema: Schema, log: Log, config: Config, now: float) -> tuple[Schema, SideTables]:
    """Return the schema, and the tables with only the columns that it has kept."""
    tables = []
    for table in log.side_tables.each if log.side_tables else ():
        own = table.join
        key = match_names([own.key], schema.fields_by_column).get(own.key)
        if not key or schema.column(key).form is not Form.TEXT:
            raise InputError(f'--join "{own.key}" must name a column with one id in each row.')
        columns = {name: own.columns[name] for name in schema.input_names() if name in own.columns}
        time = None
        if own.time_column and log.clock:
            try:
                schema, time = with_time_inputs(schema, log.clock, config, now)
            except NoRequestTime as reason:
                raise InputError(f'--join "{own.key}" has times, but {reason}.') from None
        if columns:
            join = own.model_copy(update={"key": key, "columns": columns, "time": time})
            cells = {name: table.columns[name] for name in columns}
            tables.append(dataclasses.replace(table, join=join, columns=cells))
    joins = tuple(table.join for table in tables)
    return dataclasses.replace(schema, joins=joins), SideTables(tables)


def newer_tables(old: SideTables, paths: Mapping[str, str], force: bool) -> SideTables:
    """Return a version's tables, with those of these keys read anew. If none differs, `old`."""
    keys = [table.join.key for table in old.each]
    given = {own: paths[key] for key, own in match_names(paths, keys).items()}
    for key in paths.keys() - match_names(paths, keys).keys():
        raise InputError(
            f'--join {key}={paths[key]}: the model has no side table by "{key}". Train a new one '
            f"to add it. {suggestion(key, keys)}"
        )
    tables = [
        _newer(table, given[table.join.key], force) if table.join.key in given else table
        for table in old.each
    ]
    return old if all(map(_are_alike, tables, old.each)) else SideTables(tables)


def _newer(old: SideTable, path: str, force: bool) -> SideTable:
    table = _read(old.join.key, path, (), old.join)
    lost = 1 - pc.mean(pc.is_in(old.keys, table.keys)).as_py()
    if lost > _MOST_KEYS_LOST and not force:
        raise InputError(
            f"--join {old.join.key}={path} lacks {lost:.0%} of the current table's keys, and would "
            "replace it. Give the whole table, or pass --force if the change is real."
        )
    return table


def _are_alike(first: SideTable, second: SideTable) -> bool:
    def as_text(table: SideTable) -> list:
        return [table.keys, *(_decoded(column) for column in table.columns.values())]

    return as_text(first) == as_text(second) and np.array_equal(first.times, second.times)


def _decoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _read(key: str, path: str, taken: Collection[str], join: Join | None = None) -> SideTable:
    """A column whose name is `taken` gets the key's before it. A newer table has its `join`."""
    option, log = f"--join {key}={path}", Log(Source((path,), label=key))
    try:
        columns = stacked([batch for batch in log.batches() if batch.rows], path)
    except InputError as error:
        raise InputError(f"{option}: {error}") from error
    found = _spelt([key, *(join.columns.values() if join else ())], columns, option)
    cells = cells_of(found[key], columns)
    if cells.lengths is not None:
        raise InputError(f'{option}: "{key}" holds lists, expected one key a row.')
    rules = join.spelling if join else choose_rules(cells.tokens, np.ones(len(cells.tokens)))
    keys = respelt(cells.tokens, rules).take(cells.index)
    if not (has_key := pc.not_equal(keys, "").to_numpy(zero_copy_only=False)).any():
        raise InputError(f'{option}: no row has a value in "{key}".')

    batch = RawBatch(columns, len(keys), path, Places(f"{path} row", range(1, len(keys) + 1)))
    codes = keys.dictionary_encode().indices.to_numpy()
    clocks: list[Clock] = []
    if _repeated(codes[has_key]) is not None or (join and join.time_column):
        clocks = [] if join and not join.time_column else _entry_clocks(log, batch, codes, has_key)
        clocks = [x for x in clocks if not join or match_names([x.column], [str(join.time_column)])]
        if not clocks:
            raise _ambiguous(option, keys.filter(has_key), codes[has_key], join)
    times = clocks[0].read(batch) if clocks else None
    times = np.full(len(keys), -np.inf) if times is None else times
    order = np.lexsort([times, codes])
    order = order[has_key[order]]

    if not join:
        # When an entry ends would tell a row of its own future.
        left_out = {found[key], *(name for clock in clocks for name in clock.columns)}
        names = {
            f"{key}.{name}" if match_names([name], taken) else name: name
            for name in columns
            if name not in left_out
        }
        time_column = clocks[0].column if clocks else None
        join = Join(key=key, spelling=rules, columns=names, time_column=time_column)
    own = {
        name: columns[found.get(spelt, spelt)].take(order) for name, spelt in join.columns.items()
    }
    return SideTable(join, keys.take(order), times[order], own)


def _spelt(names: list[str], columns: Mapping[str, pa.Array], option: str) -> dict[str, str]:
    found = match_names(names, columns)
    for name in (name for name in names if name not in found):
        raise InputError(f'{option} has no column "{name}". {suggestion(name, columns)}')
    return found


def _entry_clocks(log: Log, batch: RawBatch, codes: np.ndarray, used: np.ndarray) -> list[Clock]:
    """Return the columns of times that tell a key's entries apart, the one of their starts first.

    Without such a start there are none.
    """
    starts, others = list[tuple[float, Clock]](), list[tuple[float, Clock]]()
    for clock in clocks_of_columns(log, batch):
        if (times := clock.read(batch)) is None:
            continue
        _, ranks = np.unique(times, return_inverse=True)
        if _repeated((codes * np.int64(len(codes)) + ranks)[used]) is None:
            is_start = np.isfinite(times[used]).all()
            (starts if is_start else others).append((np.nanmean(times), clock))
    in_order = [*sorted(starts, key=lambda pair: pair[0]), *others] if starts else []
    return [clock for _, clock in in_order]


def _repeated(codes: np.ndarray) -> int | None:
    """Return the place of a code that occurs twice."""
    _, firsts, counts = np.unique(codes, return_index=True, return_counts=True)
    return int(firsts[counts > 1].min()) if (counts > 1).any() else None


def _ambiguous(option: str, keys: pa.Array, codes: np.ndarray, join: Join | None) -> InputError:
    place = _repeated(codes)
    if place is None and join:
        return InputError(f'{option} needs a time in "{join.time_column}" in every row.')
    remedy = "Keep one row for each key"
    if not join or join.time_column:
        remedy += ", or give each of its rows another time from which it holds"
    return InputError(f'{option}: the key "{keys[place].as_py()}" is repeated. {remedy}.')
