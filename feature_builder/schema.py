"""The raw columns of a log, the fields made from them, and the ids that each field owns."""

import dataclasses
import functools
import json
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pydantic import BaseModel

from feature_builder.errors import stored
from feature_builder.parsing.cells import VALUES_SUFFIX
from feature_builder.parsing.numbers import Decimal
from feature_builder.parsing.spellings import Rule
from feature_builder.parsing.times import UNIX
from feature_builder.trees.forest import Forest

# A field numbers its values from 0, and these two come first.
MISSING, RARE, FIRST_VALUE = 0, 1, 2
SCALED_LIMIT = 10.0  # standard deviations, for a scaled number and for a vector's entries
_PADDING_TO_SKIP = 200  # slots

Kind = Literal["categorical", "numeric", "timestamp", "vector"]
ExampleType = Literal["string", "int64", "float32"]
Encoding = Literal[
    "vocabulary", "hash", "bins", "scaled", "vector", "hour", "weekday", "cross", "leaf"
]


class Column(BaseModel, frozen=True):
    """One input of the export."""

    name: str
    kind: Kind
    multi_valued: bool = False
    has_values: bool = False
    slots: int = 1  # the room for a list, or the length of a vector
    decimal: Decimal | None = None
    time_format: str | None = None
    example_type: ExampleType = "string"  # in a tf.Example
    spelling: tuple[Rule, ...] | None = None  # of a category's tokens; format 1 has None
    renamed: str | None = None  # its input in the export, if its own name cannot be that
    history_of: str | None = None  # the column whose earlier values this list holds
    aligned_with: str | None = None  # the first of the histories that have this one's lengths

    @property
    def input_name(self) -> str:
        return self.renamed or self.name

    @property
    def holds_lists(self) -> bool:
        return self.multi_valued or self.kind == "vector"

    @property
    def takes_numbers(self) -> bool:
        return self.kind == "numeric" or self.time_format == UNIX


class Field(BaseModel, frozen=True):
    """One group of features, of which a row holds one or, if it has more slots, several."""

    name: str
    encoding: Encoding
    sources: tuple[str, ...]  # its column; for a cross, other fields
    size: int  # its local ids, MISSING and RARE among them
    slots: int = 1
    usual_padding: int = 0  # the slots that a list of the mean length leaves unused
    scale: float = 1.0  # multiplies its values
    edges: tuple[float, ...] = ()
    center: float = 0.0
    spread: float = 1.0
    centers: tuple[float, ...] = ()  # of each entry of a vector
    spreads: tuple[float, ...] = ()
    entry: int | None = None  # what the bins of a vector cut: this entry, or else its distance
    runs: tuple[tuple[int, int], ...] = ()  # (first id, length); each growth appends one

    @property
    def is_categorical(self) -> bool:
        """Whether later rows may bring values that training never had."""
        return self.encoding in ("vocabulary", "hash", "cross")

    @property
    def ids(self) -> np.ndarray:
        """The model's id for each local id."""
        return np.concatenate([np.arange(first, first + length) for first, length in self.runs])

    def ids_of(self, local: np.ndarray) -> np.ndarray:
        """As `ids[local]`, at a cost that does not grow with the field."""
        firsts, lengths = np.transpose(self.runs)
        ends = np.cumsum(lengths)
        return local + (firsts + lengths - ends)[np.searchsorted(ends, local, "right")]


@dataclass(frozen=True)
class Layout:
    """All that a model needs to know of the ids."""

    slot_fields: tuple[int, ...]  # [S] the field of each slot
    counts: np.ndarray  # [N] the weight of the training rows that hold each id
    click_rate: float  # of the training rows, before any down-sampling
    leaf_ids: range = range(0)
    field_names: tuple[str, ...] = ()  # [F]
    padding_ids: tuple[int, ...] = ()  # [S] what an unused slot of a list holds; -1 in other slots
    vector_fields: tuple[int, ...] = ()  # those with a slot for each entry of a vector
    # Each group holds aligned histories, with the field whose earlier values each one lists.
    histories: tuple[dict[str, str], ...] = ()
    shared_runs: tuple[tuple[int, int, int], ...] = ()  # (a history's id, its column's, how many)
    usual_padding: int = 0  # the slots that lists of their mean lengths leave unused

    @property
    def size(self) -> int:
        return len(self.counts)

    @property
    def entries(self) -> int:
        """The slots that a usual row fills, which are what it costs."""
        return len(self.slot_fields) - self.usual_padding

    @property
    def is_mostly_padding(self) -> bool:
        """Whether an export should take rows ragged. With little padding, padded is quicker."""
        return self.usual_padding > max(self.entries, _PADDING_TO_SKIP)

    @property
    def field_count(self) -> int:
        return self.slot_fields[-1] + 1

    @functools.cached_property
    def embedding_rows(self) -> np.ndarray:
        """[N]: where each id's embedding is. A history's values have those of its column."""
        rows = np.arange(self.size, dtype=np.int32)
        for first, shared, length in self.shared_runs:
            rows[first : first + length] = np.arange(shared, shared + length)
        return rows

    @functools.cached_property
    def shared_counts(self) -> np.ndarray:
        """[N]: `counts`, for the rows of a table that histories share with their columns."""
        return np.bincount(self.embedding_rows, self.counts, self.size)

    def slots_of(self, field_name: str) -> slice:
        field = self.field_names.index(field_name)
        return slice(bisect_left(self.slot_fields, field), bisect_right(self.slot_fields, field))

    def mask(self, ids: Any) -> Any:
        """Take ids [B, S], an array or a tensor, to True for a real entry and False for padding."""
        return ids > np.array(self.padding_ids or -1, np.int32)  # it is its field's lowest id


@dataclass(frozen=True)
class Schema:
    """Everything that decides how a raw row becomes ids and values."""

    columns: tuple[Column, ...]
    fields: tuple[Field, ...]
    vocabularies: dict[str, pa.StringArray]  # by field; a token's local id is FIRST_VALUE + place
    counts: np.ndarray
    rows: float
    clicks: float
    min_count: int
    forest: Forest | None = None

    def layout(self) -> Layout:
        slots = [field.slots for field in self.fields]
        slot_fields = tuple(np.repeat(np.arange(len(slots)), slots).tolist())
        leaves = [field.ids for field in self.fields if field.encoding == "leaf"]
        leaf_ids = range(leaves[0][0], leaves[-1][-1] + 1) if leaves else range(0)
        names = tuple(field.name for field in self.fields)
        padded = {field.name for field in (*self.list_fields, *self.vector_fields.values())}
        padding = [field.runs[0][0] if field.name in padded else -1 for field in self.fields]
        padding_ids = tuple(np.repeat(padding, slots).tolist())
        vectors = tuple(map(names.index, self.vector_fields))
        histories = tuple({c.name: str(c.history_of) for c in group} for group in self.histories)
        known = slot_fields, self.counts, self.clicks / self.rows, leaf_ids, names, padding_ids
        unused = sum(field.usual_padding for field in self.fields)
        return Layout(*known, vectors, histories, self._shared_runs(), unused)

    @functools.cached_property
    def histories(self) -> list[list[Column]]:
        """The history columns, in groups whose entries belong together."""
        groups: dict[str, list[Column]] = {}
        for column in sorted(self.columns, key=lambda column: column.name):
            if column.history_of:
                groups.setdefault(column.aligned_with or column.name, []).append(column)
        return list(groups.values())

    def _shared_runs(self) -> tuple[tuple[int, int, int], ...]:
        """A history and its column grow together. MISSING, which means "empty", is its own."""
        fields, runs = {field.name: field for field in self.fields}, []
        for column in (column for group in self.histories for column in group):
            own, shared = fields[column.name].runs, fields[str(column.history_of)].runs
            for place, ((first, length), (other, _)) in enumerate(zip(own, shared, strict=True)):
                skipped = RARE if place == 0 else 0
                runs.append((first + skipped, other + skipped, length - skipped))
        return tuple(sorted(runs))

    def column(self, name: str) -> Column:
        return self._columns_by_name[name]

    @functools.cached_property
    def _columns_by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    def input_names(self) -> dict[str, str]:
        """The export's input for each column, and for each list's values."""
        names = {column.name: column.input_name for column in self.columns}
        lists = [column for column in self.columns if column.has_values]
        return names | {c.name + VALUES_SUFFIX: c.input_name + VALUES_SUFFIX for c in lists}

    @functools.cached_property
    def slots(self) -> dict[str, slice]:
        """Each field's slots in a row."""
        ends = np.cumsum([field.slots for field in self.fields]).tolist()
        return {f.name: slice(end - f.slots, end) for f, end in zip(self.fields, ends, strict=True)}

    @functools.cached_property
    def local_ids(self) -> np.ndarray:
        """[N]: each id's number within its field."""
        local = np.zeros(len(self.counts), np.int32)
        for field in self.fields:
            local[field.ids] = np.arange(field.size)
        return local

    @functools.cached_property
    def column_fields(self) -> dict[str, Field]:
        """The field through which each column is watched: a time's hour, a vector's distance."""
        own = [f for f in self.fields if f.encoding not in ("weekday", "vector", "cross", "leaf")]
        return {field.sources[0]: field for field in own if field.entry is None}

    @functools.cached_property
    def list_fields(self) -> list[Field]:
        lists = {column.name for column in self.columns if column.multi_valued}
        return [field for field in self.fields if field.name in lists]

    @functools.cached_property
    def vector_fields(self) -> dict[str, Field]:
        """The field of each vector's entries, which has its column's name."""
        return {field.name: field for field in self.fields if field.encoding == "vector"}

    def constant_values(self) -> np.ndarray | None:
        """Return the values [S] that every row has, if they do not depend on the row."""
        scaled = any(field.encoding == "scaled" for field in self.fields)
        if scaled or self.list_fields or self.vector_fields:
            return None
        return np.array([field.scale for field in self.fields], np.float32)

    def with_fields(self, fields: list[Field]) -> Self:
        """Add fields, or replace them by larger ones. New ids go last, and no old id moves."""
        by_name, size = {field.name: field for field in self.fields}, len(self.counts)
        for field in fields:
            if growth := field.size - sum(length for _, length in field.runs):
                field = field.model_copy(update={"runs": (*field.runs, (size, growth))})
            by_name[field.name], size = field, size + growth
        counts = np.pad(self.counts, (0, size - len(self.counts)))
        return dataclasses.replace(self, fields=tuple(by_name.values()), counts=counts)

    def save(self, folder: Path) -> None:
        described = {
            "columns": [column.model_dump() for column in self.columns],
            "fields": [field.model_dump(exclude_defaults=True) for field in self.fields],
            "rows": self.rows,
            "clicks": self.clicks,
            "min_count": self.min_count,
        }
        (folder / "schema.json").write_text(json.dumps(described, indent=1))
        words = pa.schema({"field": pa.string(), "token": pa.string()})
        with pq.ParquetWriter(folder / "vocabularies.parquet", words) as writer:
            for name, tokens in self.vocabularies.items():
                writer.write_table(pa.table([pa.repeat(name, len(tokens)), tokens], schema=words))
        np.save(folder / "counts.npy", self.counts)
        if self.forest:
            self.forest.save(folder)

    @classmethod
    def load(cls, folder: Path) -> Self:
        with stored(folder / "schema.json") as file:
            described = json.loads(file.read_text())
            columns = tuple(map(Column.model_validate, described.pop("columns")))
            fields = tuple(map(Field.model_validate, described.pop("fields")))
        with stored(folder / "vocabularies.parquet") as file:
            words = pq.ParquetFile(file).read()
        vocabularies = {
            field.name: words["token"].filter(pc.equal(words["field"], field.name)).combine_chunks()
            for field in fields
            if field.encoding == "vocabulary"
        }
        with stored(folder / "counts.npy") as file:
            counts = np.load(file)
        with stored(folder / "forest.npz") as file:
            forest = (
                Forest.load(folder) if (folder / "lightgbm.txt").exists() or file.exists() else None
            )
        return cls(columns, fields, vocabularies, counts, **described, forest=forest)
