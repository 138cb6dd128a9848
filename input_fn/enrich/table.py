"""The counters' table at one moment, and the features that rows get from it.

B rows, F features, H half-lives.
"""

import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from scipy.special import expit, logit

from feature_builder.counter_lookup import key_tokens
from feature_builder.counters import SEPARATOR, Counter, Counters, Statistic, table_name
from feature_builder.errors import stored
from feature_builder.keyed import Keyed
from feature_builder.parsing.cells import cells_of, missing_cells
from feature_builder.parsing.zones import DAY
from feature_builder.schema import Schema
from input_fn.counter_column import with_features
from input_fn.enrich.sums import KeyedSums, Sums
from input_fn.readers import match_names
from input_fn.source import RawBatch

# In a folder of prepared data: the table of the rows that were given to learn from, and the one
# to serve, which has counted later rows too.
LEARNED, SERVED = "counters-learned.arrow", "counters.arrow"

_PENDING = b"pending"
_LONGEST_GAP = 30 * DAY
_NEGLIGIBLE = 1e-12  # far above the subnormal float32s, which runtimes read in unlike ways


@dataclass(frozen=True)
class Table:
    schema: Schema
    total: KeyedSums  # of all rows, under one key
    each: tuple[KeyedSums, ...]  # for each counter
    # The events of late labels that a log held, but that arrive after the table's time.
    pending: pa.Table | None = None

    @classmethod
    def empty(cls, schema: Schema) -> Self:
        assert schema.counters
        nothing = KeyedSums.empty(schema.counters.half_lives)
        return cls(schema, nothing, (nothing,) * len(schema.counters.each))

    @property
    def counters(self) -> Counters:
        assert self.schema.counters
        return self.schema.counters

    @property
    def time(self) -> float:
        """That of its latest row, in Unix seconds."""
        return float(self.total.sums.last.max(initial=-np.inf))

    @property
    def dated(self) -> float | None:
        """Its time, unless it has counted nothing."""
        return self.time if len(self.total.keys) else None

    @property
    def latest_believable_time(self) -> float:
        """A later row comes from a wrong clock, and would date the table past every request."""
        return np.inf if self.dated is None else max(time.time() + DAY, self.time + _LONGEST_GAP)

    @cached_property
    def keyed(self) -> dict[str, Keyed]:
        """What an export holds, by name: the table's time, and each counter's features."""
        tables = {table_name(None): Keyed(pa.array([], pa.string()), np.array([[self.time]]))}
        total = self.total.sums.with_an_empty_entry()[np.array([0])]
        for place, (counter, own) in enumerate(zip(self.counters.each, self.each, strict=True)):
            rows = features(self.counters, counter, own.sums.with_an_empty_entry(), total)
            tables[table_name(place)] = Keyed(own.keys, rows)
        return tables

    def added_to(self, batch: RawBatch, ages: np.ndarray) -> RawBatch:
        """Give rows the features of the table as it stands, as an export does."""
        parts, tokens = [ages[:, np.newaxis]], tokens_of(batch, self.schema)
        for place, counter in enumerate(self.counters.each):
            keys = keys_of(counter, tokens).dictionary_encode()
            known = self._places[place]
            found = np.array([known.get(key, -1) for key in keys.dictionary.to_pylist()], int)
            parts.append(self.keyed[table_name(place)].rows[found[keys.indices.to_numpy()]])
        seen = np.where(self.counters.may_see(ages)[:, np.newaxis], np.hstack(parts), np.nan)
        return with_features(batch, self.counters, seen)

    def click_rates(self, tokens: dict[str, pa.StringArray], label: str = "") -> np.ndarray:
        """Return a rough score [B] from the table alone: the mean of the keys' rates, in logits."""
        rate = Statistic(measure="rate", half_life=self.counters.half_lives[-1])
        total, logits = self.total.sums.with_an_empty_entry()[np.array([0])], []
        for counter, own in zip(self.counters.each, self.each, strict=True):
            if (counter.label or "") != label:
                continue
            places = pc.index_in(keys_of(counter, tokens), own.keys).fill_null(-1).to_numpy()
            sums, asked = (
                own.sums.with_an_empty_entry()[places],
                counter.model_copy(update={"statistics": (rate,)}),
            )
            rates = np.clip(features(self.counters, asked, sums, total)[:, 0], 1e-6, 1 - 1e-6)
            logits.append(logit(rates))
        if not logits:
            return np.full(len(next(iter(tokens.values()))), self.counters.click_rates[label])
        return expit(np.mean(logits, axis=0))

    @cached_property
    def _places(self) -> list[dict[str, int]]:
        """Arrow would hash all the keys again for each batch, however small."""
        return [{key: n for n, key in enumerate(own.keys.to_pylist())} for own in self.each]

    def save(self, file: Path) -> None:
        batches = [_as_batch(own) for own in (self.total, *self.each)]
        metadata = {}
        if self.pending:
            pq.write_table(self.pending, packed := pa.BufferOutputStream())
            metadata[_PENDING] = packed.getvalue().to_pybytes()
        with pa.ipc.new_file(str(file), batches[0].schema.with_metadata(metadata)) as writer:
            for batch in batches:
                writer.write_batch(batch)

    @classmethod
    def load(cls, file: Path, schema: Schema) -> Self:
        assert schema.counters
        half_lives = np.array(schema.counters.half_lives, float)
        with stored(file), pa.OSFile(str(file)) as stream:
            reader = pa.ipc.open_file(stream)
            places = range(1 + len(schema.counters.each))
            total, *each = (_from_batch(reader.get_batch(n), half_lives) for n in places)
            packed = (reader.schema.metadata or {}).get(_PENDING)
            pending = pq.read_table(pa.BufferReader(packed)) if packed else None
        return cls(schema, total, tuple(each), pending)


def features(counters: Counters, counter: Counter, own: Sums, total: Sums) -> np.ndarray:
    """Return float32 [B, F] from the sums of some keys, and of all rows at the same refresh."""
    now = total.last
    counts = own.at(now)
    counts[counts < _NEGLIGIBLE] = 0

    def values(statistic: Statistic) -> np.ndarray:
        if statistic.half_life is None:
            return now - (own.first if statistic.measure == "first seen" else own.last)
        horizon = counters.half_lives.index(statistic.half_life)
        shows, clicks = counts[:, :, horizon].T
        if statistic.measure == "share":
            return shows / np.maximum(total.counts[:, 0, horizon], _NEGLIGIBLE)
        if statistic.measure == "rate":
            prior_shows, prior_clicks = counters.prior(counter)
            return (clicks + prior_clicks) / (shows + prior_shows)
        return shows if statistic.measure == "shows" else clicks

    return np.stack([values(each).astype(np.float32) for each in counter.statistics], axis=1)


def tokens_of(
    batch: RawBatch, schema: Schema, names: list[str] | None = None
) -> dict[str, pa.StringArray]:
    """Return the values [B] of the counters' columns, spelt as the graph spells them."""
    if names is None:
        names = schema.counters.key_columns if schema.counters else []
    found, tokens = match_names(names, batch.columns), {}
    for name in names:
        cells = cells_of(found[name], batch.columns) if name in found else missing_cells(batch.rows)
        tokens[name] = key_tokens(schema, name, cells, None)
    return tokens


def keys_of(counter: Counter, tokens: dict[str, pa.StringArray]) -> pa.StringArray:
    return pc.binary_join_element_wise(*(tokens[name] for name in counter.key), SEPARATOR)


def _as_batch(own: KeyedSums) -> pa.RecordBatch:
    sums = own.sums
    counts = pa.FixedSizeListArray.from_arrays(sums.counts.ravel(), 2 * len(sums.half_lives))
    columns = {"key": own.keys, "counts": counts, "first": sums.first, "last": sums.last}
    return pa.record_batch(columns)


def _from_batch(batch: pa.RecordBatch, half_lives: np.ndarray) -> KeyedSums:
    counts = batch["counts"].flatten().to_numpy().reshape(-1, 2, len(half_lives))
    first, last = batch["first"].to_numpy(), batch["last"].to_numpy()
    return KeyedSums(batch["key"], Sums(half_lives, counts, first, last))
