"""The raw columns of a log, the fields made from them, and the ids that each field owns."""

import dataclasses
import functools
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from feature_builder.ages import Ages
from feature_builder.batch import RARE, EncodedBatch
from feature_builder.counters import Counters
from feature_builder.errors import stored
from feature_builder.forest import Forest, forest_file, lightgbm_file
from feature_builder.joins import Join
from feature_builder.kinds import Column, Field, Form
from feature_builder.kinds.counted import Counted
from feature_builder.kinds.cross import Cross, Leaf
from feature_builder.kinds.sequence import aligned_histories
from feature_builder.labels import Label
from feature_builder.layout import Layout
from feature_builder.parsing.cells import VALUES_SUFFIX
from feature_builder.registry import kind_named


@dataclass(frozen=True)
class Schema:
    """Everything that decides how a raw row becomes ids and values."""

    columns: tuple[Column, ...]
    fields: tuple[Field, ...]
    counts: np.ndarray
    rows: float
    clicks: float
    min_count: int
    forest: Forest | None = None
    log_columns: tuple[str, ...] = ()  # all that its logs have had, also those that it leaves out
    ages: Ages = dataclasses.field(default_factory=Ages)
    counters: Counters | None = None
    labels: tuple[Label, ...] = ()  # none for one plain label
    forests: Mapping[str, Forest] = dataclasses.field(default_factory=dict)  # by label's key
    label: Label | None = None  # if this is the view of one label's model
    joins: tuple[Join, ...] = ()

    @property
    def input_columns(self) -> list[Column]:
        """Those that a request carries, since no side table has them."""
        joined = {name for join in self.joins for name in join.columns}
        return [column for column in self.columns if column.name not in joined]

    def of_label(self, label: Label) -> Self:
        """Return the schema as that label's model sees it. This is never stored."""
        return dataclasses.replace(
            self,
            counts=self.counts * (label.rows / self.rows),
            rows=label.rows,
            clicks=label.clicks,
            forest=self.forests.get(label.key),
            forests={},
            label=label,
        )

    def labelled(self, rows: EncodedBatch) -> EncodedBatch:
        """Give the rows the `labels` and `weights` that this schema's model is judged by."""
        if self.label:
            return rows.of_label(self.label.key).as_learned()
        return rows.of_label(self.labels[0].key) if self.labels else rows

    @property
    def click_rate(self) -> float:
        return self.labels[0].rate if self.labels and not self.label else self.clicks / self.rows

    @property
    def margins(self) -> dict[str, Forest]:
        """Each forest, by the name of its logit among the encoded arrays."""
        own = {f"{key}/margin": forest for key, forest in self.forests.items()}
        return {"margin": self.forest} if self.forest else own

    def layout(self) -> Layout:
        slots = [field.slots for field in self.fields]
        slot_fields = tuple(np.repeat(np.arange(len(slots)), slots).tolist())
        leaves = [field.ids for field in self.fields if field.is_leaf]
        leaf_ids = range(leaves[0][0], leaves[-1][-1] + 1) if leaves else range(0)
        names = tuple(field.name for field in self.fields)
        padded = {field.name for field in (*self.list_fields, *self.vector_fields.values())}
        padding = [field.runs[0][0] if field.name in padded else -1 for field in self.fields]
        padding_ids = tuple(np.repeat(padding, slots).tolist())
        vectors = tuple(map(names.index, self.vector_fields))
        histories = tuple({c.name: str(c.history_of) for c in group} for group in self.histories)
        known = slot_fields, self.counts, self.click_rate, leaf_ids, names, padding_ids
        unused = sum(field.usual_padding for field in self.fields)
        return Layout(*known, vectors, histories, self._shared_runs(), unused)

    @functools.cached_property
    def histories(self) -> list[list[Column]]:
        """The history columns, in groups whose entries belong together."""
        return aligned_histories(self.columns)

    def _shared_runs(self) -> tuple[tuple[int, int, int], ...]:
        """A history and its column grow together. MISSING, which means "empty", is its own."""
        runs = []
        for column in (column for group in self.histories for column in group):
            own, shared = self.field(column.name).runs, self.field(str(column.history_of)).runs
            for place, ((first, length), (other, _)) in enumerate(zip(own, shared, strict=True)):
                skipped = RARE if place == 0 else 0
                runs.append((first + skipped, other + skipped, length - skipped))
        return tuple(sorted(runs))

    def column(self, name: str) -> Column:
        return self._columns_by_name[name]

    def field(self, name: str) -> Field:
        return self._fields_by_name[name]

    @functools.cached_property
    def _columns_by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    @functools.cached_property
    def _fields_by_name(self) -> dict[str, Field]:
        return {field.name: field for field in self.fields}

    @functools.cached_property
    def fields_by_column(self) -> dict[str, list[Field]]:
        by_column = defaultdict(list)
        for field in self.fields:
            if not isinstance(field, Cross | Leaf | Counted):
                by_column[field.sources[0]].append(field)
        return dict(by_column)

    @property
    def crosses(self) -> list[Cross]:
        return [field for field in self.fields if isinstance(field, Cross)]

    @property
    def counted_fields(self) -> list[Counted]:
        return [field for field in self.fields if isinstance(field, Counted)]

    @functools.cached_property
    def vocabularies(self) -> dict[str, pa.StringArray]:
        return {f.name: f.vocabulary for f in self.fields if f.vocabulary is not None}

    @functools.cached_property
    def groups(self) -> list[tuple[str, ...]]:
        """The columns that are looked up together. Each has one field, of its own name."""
        groups = defaultdict(list)
        for name, fields in self.fields_by_column.items():
            column = self.column(name)
            if (key := column.group_key(fields)) is not None:
                groups[column.kind, key].append(name)
        return [tuple(names) for names in groups.values()]

    def input_names(self) -> dict[str, str]:
        """The export's input for each column, and for each list's values."""
        names = {column.name: column.input_name for column in self.input_columns}
        lists = [column for column in self.input_columns if column.has_values]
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
        return {field.sources[0]: field for field in self.fields if field.is_watched_for_drift}

    @functools.cached_property
    def list_fields(self) -> list[Field]:
        lists = {column.name for column in self.columns if column.form is Form.LIST}
        return [field for field in self.fields if field.name in lists]

    @functools.cached_property
    def vector_fields(self) -> dict[str, Field]:
        """The field of each vector's entries, which has its column's name."""
        return {field.name: field for field in self.fields if field.is_dense}

    @functools.cached_property
    def valued_fields(self) -> list[Field]:
        """Those whose values depend on the row."""
        return [field for field in self.fields if field.has_values] + self.list_fields

    def constant_values(self) -> np.ndarray | None:
        """Return the values [S] that every row has, if they do not depend on the row."""
        if self.valued_fields:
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

    def with_log_columns(self, names: Iterable[str]) -> Self:
        """A request may hold these columns, even if the model does not use them."""
        known = tuple(dict.fromkeys([*self.log_columns, *names]))
        return dataclasses.replace(self, log_columns=known)

    def with_counted(self, counts: np.ndarray) -> Self:
        """Add the rows [N] in which a log holds each id. Those ids have just been seen."""
        idle = {
            name: np.where(counts[self.field(name).ids] > 0, 0, days)
            for name, days in self.ages.idle.items()
        }
        ages = dataclasses.replace(self.ages, idle=idle)
        return dataclasses.replace(self, counts=self.counts + counts, ages=ages)

    def expired_ids(self, name: str) -> np.ndarray:
        """Return a field's local ids that were reset, and that no row has held since."""
        field = self.field(name)
        was_reset = self.ages.generations_of(name, field.size) > 0
        return np.flatnonzero(was_reset & (self.counts[field.ids] <= 0))

    def save(self, folder: Path) -> None:
        described = {
            "vocabularies": list(self.vocabularies),
            "columns": [{"kind": column.kind} | column.model_dump() for column in self.columns],
            "fields": [
                {"encoding": field.encoding}
                | field.model_dump(exclude_defaults=True, exclude={"vocabulary"})
                for field in self.fields
            ],
            "rows": self.rows,
            "clicks": self.clicks,
            "min_count": self.min_count,
            "log_columns": self.log_columns,
        }
        if self.counters:
            described["counters"] = self.counters.model_dump()
        if self.joins:
            described["joins"] = [join.model_dump() for join in self.joins]
        if self.labels:
            described["labels"] = [label.model_dump() for label in self.labels]
            described["forests"] = list(self.forests)
        (folder / "schema.json").write_text(json.dumps(described, indent=1))
        words = pa.schema({"field": pa.string(), "token": pa.string()})
        with pq.ParquetWriter(folder / "vocabularies.parquet", words) as writer:
            for name, tokens in self.vocabularies.items():
                writer.write_table(pa.table([pa.repeat(name, len(tokens)), tokens], schema=words))
        np.save(folder / "counts.npy", self.counts)
        self.ages.save(folder)
        if self.forest:
            self.forest.save(folder)
        for key, forest in self.forests.items():
            forest.save(folder, key)

    @classmethod
    def load(cls, folder: Path, migrate: Callable[[dict], dict] = dict) -> Self:
        """`migrate` may rewrite what `schema.json` holds."""
        with stored(folder / "vocabularies.parquet") as file:
            words = pq.ParquetFile(file).read()
        with stored(folder / "schema.json") as file:
            described = migrate(json.loads(file.read_text()))
            columns = tuple(
                kind_named(c["kind"]).model_validate(c) for c in described.pop("columns")
            )
            vocabularies = {
                name: words["token"].filter(pc.equal(words["field"], name)).combine_chunks()
                for name in described.pop("vocabularies")
            }
            fields = _fields_from(described.pop("fields"), columns, vocabularies)
            described["log_columns"] = tuple(described.get("log_columns", ()))
            if "counters" in described:
                described["counters"] = Counters.model_validate(described["counters"])
            described["labels"] = tuple(map(Label.model_validate, described.get("labels", ())))
            described["joins"] = tuple(map(Join.model_validate, described.get("joins", ())))
        with stored(folder / "counts.npy") as file:
            counts = np.load(file)
        has_trees = lightgbm_file(folder).exists() or forest_file(folder).exists()
        forest = _forest_in(folder) if has_trees else None
        described["forests"] = {
            key: _forest_in(folder, key) for key in described.get("forests", ())
        }
        return cls(columns, fields, counts, **described, forest=forest, ages=Ages.load(folder))


def _forest_in(folder: Path, label: str = "") -> Forest:
    with stored(forest_file(folder, label)):
        return Forest.load(folder, label)


def _fields_from(
    described: list[dict], columns: tuple[Column, ...], vocabularies: dict[str, pa.StringArray]
) -> tuple[Field, ...]:
    types = {(c.name, own.encoding): own for c in columns for own in c.field_types}
    derived: dict[str, type[Field]] = {own.encoding: own for own in (Cross, Leaf, Counted)}
    fields = []
    for field in described:
        own = derived.get(field["encoding"]) or types[field["sources"][0], field["encoding"]]
        fields.append(own.model_validate(field | {"vocabulary": vocabularies.get(field["name"])}))
    return tuple(fields)
