"""A folder of prepared data: its schema, its TFRecords, and what was found on the way."""

import dataclasses
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel

from feature_builder.errors import stored
from feature_builder.inference.infer import ColumnReport
from feature_builder.labels import Label
from feature_builder.profile import Profile
from feature_builder.schema import Schema
from input_fn.clock import Clock
from input_fn.dropout import Dropout
from input_fn.prepare.count import Totals
from input_fn.records import Records

_USES = ("train", "valid", "spare")


class Manifest(BaseModel, frozen=True):
    train: Records
    valid: Records
    spare: Records  # non-clicks that down-sampling kept from training
    totals: Totals
    split: str
    columns: list[ColumnReport]
    notes: list[str]
    profile: Profile | None = None
    clock: Clock | None = None
    weight_scale: float = 1.0  # by which the log's light weights were multiplied

    @classmethod
    def load(cls, folder: Path) -> Self:
        with stored(folder / "manifest.json") as file:
            return cls.model_validate_json(file.read_bytes())

    def of_label(self, label: Label | None) -> Self:
        key = label.key if label else None
        own = {use: getattr(self, use).model_copy(update={"label": key}) for use in _USES}
        return self.model_copy(update=own)


class Prepared:
    def __init__(
        self, schema: Schema, manifest: Manifest, folder: Path, dropout: Dropout | None = None
    ) -> None:
        self.schema, self.manifest, self.folder, self.dropout = schema, manifest, folder, dropout
        self.seconds_for_trees = 0.0  # if this process has grown them
        self.train = manifest.train.under(folder)
        self.valid = manifest.valid.under(folder)
        self.spare = manifest.spare.under(folder)

    @cached_property
    def train_in_memory(self) -> list[dict[str, np.ndarray]]:
        """Read once for all trials and epochs."""
        return self.train.in_memory()

    def of_label(self, label: Label) -> "Prepared":
        """Return the rows as one label's model sees them. `input_fn` needs a `copied` one."""
        manifest = self.manifest.of_label(label)
        return Prepared(self.schema.of_label(label), manifest, self.folder, self.dropout)

    def copied(self, folder: Path) -> "Prepared":
        own = {name: getattr(self, name).copied(folder / name) for name in _USES}
        return Prepared(self.schema, self.manifest.model_copy(update=own), folder, self.dropout)

    def sample(self, parts: int) -> "Prepared":
        """Return one shard in every `parts`, as a smaller log with id counts of its own."""
        train, valid = self.train.partition(0, parts), self.valid.partition(0, parts)
        counts = np.zeros((2, len(self.schema.counts)))
        for rows in train.batches():
            ids = self.dropout.applied(rows["ids"], 0) if self.dropout else rows["ids"]
            rows.add_id_counts(counts[0])
            (rows | {"ids": ids}).add_id_counts(counts[1])
        schema = dataclasses.replace(self.schema, counts=counts.max(axis=0))
        manifest = self.manifest.model_copy(update={"train": train, "valid": valid})
        return Prepared(schema, manifest, self.folder, self.dropout)

    def drop_training_rows(self) -> None:
        """Free the shards that only learning needed."""
        unneeded = (*self.train.files, *self.spare.files)
        self.train = self.spare = self.train.with_shards([])
        self._save_manifest()
        for file in unneeded:
            file.unlink(missing_ok=True)

    def save(self) -> None:
        self.schema.save(self.folder)
        if self.dropout:
            self.dropout.save(self.folder)
        self._save_manifest()

    def _save_manifest(self) -> None:
        movable = {name: getattr(self, name).under(Path()) for name in _USES}
        text = self.manifest.model_copy(update=movable).model_dump_json(indent=1)
        (self.folder / "manifest.json").write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, folder: Path, schema: Schema | None = None) -> Self:
        schema = schema or Schema.load(folder)
        return cls(schema, Manifest.load(folder), folder, Dropout.load(folder))
