"""A side table, whose columns a log's rows get by their key. E entries, B rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.counters import SEPARATOR
from feature_builder.errors import stored
from feature_builder.join_lookup import Stored, layout_of
from feature_builder.joins import MOST_ENTRIES, Join, table_name
from feature_builder.keyed import Keyed
from feature_builder.kinds import Form
from feature_builder.parsing.cells import VALUES_SUFFIX, cells_of
from feature_builder.parsing.spellings import respelt
from feature_builder.schema import Schema
from input_fn.block_parser import Notes, ParsedBlock, Parser
from input_fn.readers import match_names
from input_fn.source import Places, RawBatch, taken_cells

SIDE_TABLES = "side-*.arrow"

_KEY, _TIME = "\0key", "\0time"


@dataclass(frozen=True)
class SideTable:
    join: Join
    keys: pa.StringArray  # [E] respelt, with each key's entries together and the oldest first
    times: np.ndarray  # [E] from when each holds; -inf in a table without times
    columns: dict[str, pa.Array]  # [E] as they were read, by the model's names

    def entries_of(self, batch: RawBatch) -> np.ndarray:
        """Return the entry [B] that held at each row's time, or else -1."""
        if not (found := match_names([self.join.key], batch.columns)):
            return np.full(batch.rows, -1)
        cells = cells_of(found[self.join.key], batch.columns)
        tokens = respelt(cells.tokens, self.join.spelling).to_pylist()
        spans = np.array([self._spans.get(token, (0, 0)) for token in tokens], int).reshape(-1, 2)
        first, end = spans[cells.first_entries].T
        # A search of all rows at once for the first entry that begins after each.
        low, times = first, np.inf if batch.times is None else batch.times
        while (is_open := low < end).any():
            middle = np.where(is_open, (low + end) // 2, 0)
            has_begun = self.times[middle] <= times
            low = np.where(is_open & has_begun, middle + 1, low)
            end = np.where(is_open & ~has_begun, middle, end)
        return np.where(low > first, low - 1, -1)

    def keyed(self, schema: Schema, place: int) -> dict[str, Keyed]:
        """Return what an export holds, by name."""
        entries, keys, tables = np.arange(len(self.keys)), self.keys, {}
        if self.join.time_column:
            firsts, ends = np.array(list(self._spans.values())).T
            starts = np.maximum(firsts, ends - MOST_ENTRIES)[:, np.newaxis]
            kept = starts + np.arange(MOST_ENTRIES)
            is_entry = kept < ends[:, np.newaxis]
            times = np.where(is_entry, self.times[kept * is_entry], np.inf)
            times = np.vstack([times, np.full(MOST_ENTRIES, np.inf)])
            tables[table_name(place, "times")] = Keyed(keys.take(firsts), times)
            entries, numbers = kept[is_entry], pa.array(1 + np.nonzero(is_entry)[1])
            keys = pc.binary_join_element_wise(
                keys.take(entries), numbers.cast(pa.string()), SEPARATOR
            )
        layout, parsed = layout_of(schema, self.join), self._parsed(schema, np.append(entries, -1))
        for part in {own.part for own in layout}:
            rows = np.hstack([_cells(own, parsed) for own in layout if own.part == part])
            tables[table_name(place, part)] = Keyed(keys, rows)
        return tables

    def columns_at(self, entries: np.ndarray) -> dict[str, pa.Array]:
        places = pa.array(entries, mask=entries < 0)
        return {name: taken_cells(column, places) for name, column in self.columns.items()}

    @cached_property
    def _spans(self) -> dict[str, tuple[int, int]]:
        """By key, where its entries begin and end."""
        codes = self.keys.dictionary_encode().indices.to_numpy()
        firsts = np.flatnonzero(np.diff(codes, prepend=-1))
        spans = zip(firsts.tolist(), [*firsts[1:].tolist(), len(codes)], strict=True)
        return dict(zip(self.keys.take(firsts).to_pylist(), spans, strict=True))

    def _parsed(self, schema: Schema, entries: np.ndarray) -> ParsedBlock:
        name = f'the side table of "{self.join.key}"'
        block = RawBatch(
            self.columns_at(entries), len(entries), name, Places(f"{name}, entry", entries + 1)
        )
        columns = [column for column in schema.columns if column.name in self.join.columns]
        return Parser(schema, Notes(), columns).parse(block, None)

    def save(self, file: Path) -> None:
        table = pa.table(self.columns | {_KEY: self.keys, _TIME: self.times})
        with pa.ipc.new_file(str(file), table.schema) as writer:
            writer.write_table(table)

    @classmethod
    def load(cls, file: Path, join: Join) -> Self:
        with stored(file), pa.OSFile(str(file)) as stream:
            batch = pa.ipc.open_file(stream).get_batch(0)
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        return cls(join, columns.pop(_KEY), columns.pop(_TIME).to_numpy(), columns)


@dataclass(frozen=True)
class SideTables:
    """Those of one model, in the order of its `joins`."""

    each: Sequence[SideTable] = ()

    def __bool__(self) -> bool:
        return bool(self.each)

    @classmethod
    def load(cls, folder: Path, schema: Schema) -> Self:
        joins = enumerate(schema.joins)
        return cls([SideTable.load(folder / f"side-{n}.arrow", join) for n, join in joins])

    def save(self, folder: Path) -> None:
        for place, table in enumerate(self.each):
            table.save(folder / f"side-{place}.arrow")

    def added_to(self, batch: RawBatch) -> RawBatch:
        """A row that has been joined keeps the entries that it got then."""
        names = {name for table in self.each for name in table.columns}
        if not (names and batch.rows) or (
            batch.unmatched is not None and names <= {*batch.columns}
        ):
            return batch
        columns, unmatched = dict(batch.columns), []
        for own in match_names(names, columns).values():  # a request could not carry them
            del columns[own]
        for table in self.each:
            entries = table.entries_of(batch)
            columns |= table.columns_at(entries)
            unmatched.append(entries < 0)
        return replace(batch, columns=columns, unmatched=np.stack(unmatched, 1).astype(np.int8))

    def keyed(self, schema: Schema) -> dict[str, Keyed]:
        tables = (table.keyed(schema, place) for place, table in enumerate(self.each))
        return {name: keyed for own in tables for name, keyed in own.items()}


def _cells(own: Stored, parsed: ParsedBlock) -> np.ndarray:
    """Return [E, width] of float64, or of text as objects."""
    column = own.column
    if column.form is Form.VECTOR:
        return parsed.vectors[column.name].astype(float)
    cells, distinct = parsed.cells[column.name], parsed.distinct[column.name]
    index = cells.first_entries[:, np.newaxis]
    if column.holds_lists:
        lengths = np.ones_like(cells.index) if cells.lengths is None else cells.lengths
        index, values = cells.padded(slice(None), max(column.slots, lengths.max()))
        # A history keeps its latest entries, and any other list its first.
        skipped = np.maximum(lengths - column.slots, 0) * bool(column.history_of)
        kept = skipped[:, np.newaxis] + np.arange(column.slots)
        index, values = (np.take_along_axis(each, kept, axis=1) for each in (index, values))
        if own.name == column.name + VALUES_SUFFIX:
            return values.astype(float)
    return (distinct if isinstance(distinct, np.ndarray) else np.array(distinct, object))[index]
