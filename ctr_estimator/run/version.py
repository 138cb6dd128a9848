"""A model that a run has trained, with its weights. Only those need TensorFlow."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from ctr_estimator.estimator import Model
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.migrations.prepared import load_schema, stored_clock, stored_profile
from ctr_estimator.run.state import Published
from ctr_estimator.system import runtime
from feature_builder.forest import lightgbm_file
from feature_builder.profile import Profile
from input_fn.clock import Clock
from input_fn.enrich.table import LEARNED, SERVED, Table
from input_fn.enrich.tables import Tables
from input_fn.manifest import Manifest, Prepared
from input_fn.side_table import SideTables


@dataclass(frozen=True)
class Version:
    run: RunDir
    model: Model
    checkpoint: Path
    prepared: Path  # the folder of the data that it last learned from
    number: int = 0  # until it is published
    table_folder: Path | None = None  # of its `tables`, if that is not `prepared`
    member: str = ""  # its name, if it is one of the members or labels in the checkpoint

    @classmethod
    def current(cls, run: RunDir, threads: int | None = None) -> Self:
        return cls.of(run, None, threads)

    @classmethod
    def of(
        cls, run: RunDir, number: int | None, threads: int | None = None, only_scores: bool = False
    ) -> Self:
        """Return a published version, set up to score on this machine. The run takes its config."""
        from ctr_estimator.run.checkpoint import check_checkpoint
        from model_fn import kernels

        version = cls.without_weights(run, number, threads)
        check_checkpoint(version.checkpoint, only_its_end=only_scores)
        fused = version.model.settings.fused and not kernels.unavailable()
        return dataclasses.replace(version, model=version.model.with_settings(fused=fused))

    @classmethod
    def without_weights(cls, run: RunDir, number: int | None, threads: int | None) -> Self:
        """As `of`, for a caller that will not read the checkpoint."""
        record = run.published(number)
        run.state.follow(record)
        assert record.prepared and record.checkpoint and record.settings
        prepared, checkpoint = run.path / record.prepared, run.path / record.checkpoint
        model = Model(run.state.config.model, load_schema(prepared), record.settings)
        threads = threads or runtime.default_threads()
        model = model.without_unused_trees().with_settings(threads=threads)
        return cls(run, model, checkpoint, prepared, record.number, run.path / record.table_folder)

    def loaded(self) -> Self:
        """Read now whatever scoring a log will need, since an update may delete those files."""
        has_tables = any([self.counts, self.sides])
        _ = self.profile, has_tables and self.clock
        return self

    @property
    def record(self) -> Published:
        return self.run.published(self.number)

    @property
    def scope(self) -> str:
        """What the names of its variables start with, in the checkpoint."""
        return f"{self.member}/" if self.member else ""

    @property
    def members(self) -> dict[str, "Version"]:
        return {
            name: dataclasses.replace(self, model=model, member=self.scope + name)
            for name, model in self.model.members.items()
        }

    @property
    def labels(self) -> dict[str, "Version"]:
        """Each label's own model, by its key."""
        return {
            key: dataclasses.replace(self, model=model, member=key)
            for key, model in self.model.labels.items()
        }

    @property
    def models(self) -> list["Version"]:
        """Its members, the weightiest first, or else itself. Of labels, the first one's."""
        if labels := self.labels:
            return next(iter(labels.values())).models
        members, weights = self.members, self.model.settings.output.weights
        return [members[n] for n in sorted(members, key=lambda n: -weights.get(n, 0))] or [self]

    @property
    def variables(self) -> dict[str, list[int]]:
        """The shape of each of its variables in the checkpoint."""
        import tensorflow as tf

        saved = tf.train.list_variables(str(self.checkpoint))
        return {n.removeprefix(self.scope): shape for n, shape in saved if n.startswith(self.scope)}

    @property
    def trees_folder(self) -> Path:
        """Where LightGBM's own model is. An update leaves the trees of `train` as they are."""
        return self.run.path / str(self.run.state.prepared)

    @property
    def lightgbm_file(self) -> Path:
        label = self.model.schema.label
        return lightgbm_file(self.trees_folder, label.key if label else "")

    @cached_property
    def data(self) -> Prepared:
        schema, manifest = self.model.schema, Manifest.load(self.prepared)
        return Prepared(schema, manifest.of_label(schema.label), self.prepared)

    @cached_property
    def profile(self) -> Profile:
        return stored_profile(self.data)

    @cached_property
    def clock(self) -> Clock | None:
        return stored_clock(self.prepared, self.run.state.config)

    @cached_property
    def tables(self) -> Tables:
        return Tables(self.model.schema, self.counts, self.sides)

    @cached_property
    def counts(self) -> Table | None:
        """The counters' table that it serves."""
        schema, folder = self.model.schema, self.table_folder or self.prepared
        return Table.load(folder / SERVED, schema) if schema.counters else None

    @cached_property
    def sides(self) -> SideTables:
        return SideTables.load(self.table_folder or self.prepared, self.model.schema)

    @property
    def learned_counts(self) -> Table | None:
        """The table of the rows that it was given to learn from. A pickled model has none."""
        file = self.prepared / LEARNED
        return Table.load(file, self.model.schema) if file.exists() else None

    def table(self, name: str) -> np.ndarray:
        from ctr_estimator.run.checkpoint import read_tensor

        return read_tensor(self.checkpoint, self.scope + name)
