"""A folder of prepared data: its schema, its TFRecords, and what was found on the way."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from feature_builder.review import ColumnReport
from feature_builder.schema import Schema
from input_fn.counting import Totals
from input_fn.records import Records


class Manifest(BaseModel, frozen=True):
    train: Records
    valid: Records
    spare: Records  # non-clicks that down-sampling kept from training
    totals: Totals
    split: str
    columns: list[ColumnReport]
    notes: list[str]


@dataclass(frozen=True)
class Prepared:
    schema: Schema
    manifest: Manifest
    folder: Path

    @property
    def train(self) -> Records:
        return self.manifest.train.under(self.folder)

    @property
    def valid(self) -> Records:
        return self.manifest.valid.under(self.folder)

    @property
    def spare(self) -> Records:
        return self.manifest.spare.under(self.folder)

    def save(self) -> None:
        self.schema.save(self.folder)
        movable = {name: getattr(self, name).under(Path()) for name in ("train", "valid", "spare")}
        text = self.manifest.model_copy(update=movable).model_dump_json(indent=1)
        (self.folder / "manifest.json").write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        manifest = Manifest.model_validate_json((folder / "manifest.json").read_bytes())
        return cls(Schema.load(folder), manifest, folder)
