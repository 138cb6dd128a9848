"""A sample of a log in memory, on which counters can be tried out."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.counters import Counters
from feature_builder.kinds import Form
from feature_builder.ops.tensorflow import fingerprints_of
from feature_builder.parsing.cells import cells_of, missing_cells
from feature_builder.sampling import Sampler, uniform
from feature_builder.schema import Schema
from input_fn.enrich.events import events_of
from input_fn.enrich.table import tokens_of
from input_fn.labels.arrays import label_arrays
from input_fn.prepare.executor import OnRows, Stored, Task
from input_fn.prepare.partitions import Partitions
from input_fn.readers import match_names
from input_fn.source import RawBatch
from input_fn.split import Split

_ROWS, _CELLS = 1_000_000, 12_000_000
_MOST_NUMBERS = 40
_MANY_VALUES = 10_000


@dataclass(frozen=True)
class Rows:
    events: (
        pa.Table
    )  # those of `events_of`, with each row's `label` and weights in `train` and `valid`
    tokens: pa.Table  # of the columns that may be keys
    numbers: np.ndarray  # [B, C] the hour of the day, and the numeric columns

    def taken(self, rows: np.ndarray) -> "Rows":
        return Rows(self.events.take(rows), self.tokens.take(rows), self.numbers[rows])


def sample_log(
    partitions: Partitions,
    schema: Schema,
    counters: Counters,
    columns: list[str],
    seed: int,
    scratch: Path,
    on_rows: OnRows,
) -> Rows:
    """Return rows in order of time, with the tokens of these columns and the schema's label."""
    workers = partitions.workers
    take = functools.partial(_sample, workers.store(schema, scratch), counters, columns, seed)
    samplers = workers.map(take, partitions.splits, scratch, on_rows)
    sampler = next(samplers)()
    for later in samplers:
        sampler.merge(later())
    parts = sampler.batches
    rows = Rows(
        pa.concat_tables(part.events for part in parts),
        pa.concat_tables(part.tokens for part in parts),
        np.concatenate([part.numbers for part in parts]),
    )
    return rows.taken(np.lexsort([rows.events[name].to_numpy() for name in ("row", "time")]))


def _sample(
    stored: Stored[Schema],
    counters: Counters,
    columns: list[str],
    seed: int,
    split: Split,
    task: Task,
) -> Stored[Sampler[Rows]]:
    schema = stored()
    numeric = [c.name for c in schema.columns if c.form is Form.NUMBER and not c.tells_time]
    numeric = numeric[:_MOST_NUMBERS]
    sampler = Sampler[Rows](min(_ROWS, _CELLS // (len(columns) + len(numeric))))
    widest = max(columns, key=lambda name: schema.field(name).size)
    for batch in split.all_batches():
        if batch.rows and batch.times is not None:
            batch = replace(batch, weights=batch.train + batch.valid)
            events = events_of(batch, counters, seed, schema.labels)
            for name, own in _targets(batch, schema).items():  # an arrival is no row to learn from
                padded = np.pad(own.astype(float), (0, len(events) - batch.rows))
                events = events.append_column(name, pa.array(padded))
            tokens, places = tokens_of(batch, schema, columns), events["place"].to_numpy()
            hours = (events["time"].to_numpy()[: batch.rows] + counters.time.offset) // 3600 % 24
            numbers = [hours, *(_numbers(batch, schema, name, split) for name in numeric)]
            units = batch.row_numbers
            if schema.field(widest).size > _MANY_VALUES:  # so that a user keeps all of their rows
                is_filled = pc.not_equal(tokens[widest], "").to_numpy(zero_copy_only=False)
                units = np.where(is_filled, fingerprints_of(tokens[widest]), units)
            cells = np.stack(numbers, axis=1).astype(np.float32)[places]
            keys = np.where(batch.weights > 0, uniform(units, seed + 4), 1)[places]
            sampler.add(Rows(events, pa.table(tokens).take(places), cells), keys)
        task.on_rows(batch.rows)
    return task.store(sampler)


def _targets(batch: RawBatch, schema: Schema) -> dict[str, np.ndarray]:
    train, valid, both = (
        schema.labelled(label_arrays(batch, schema.labels, weights))
        for weights in (batch.train, batch.valid, batch.weights)
    )
    return {"label": both["labels"], "train": train["weights"], "valid": valid["weights"]}


def _numbers(batch: RawBatch, schema: Schema, name: str, split: Split) -> np.ndarray:
    found = match_names([name], batch.columns)
    cells = cells_of(found[name], batch.columns) if found else missing_cells(batch.rows)
    parsed = schema.column(name).parse(schema.fields_by_column[name], cells, split.log.decimal)
    return np.clip(parsed.values[cells.first_entries], -1e30, 1e30)
