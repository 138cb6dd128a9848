"""A model with its schema and settings, from which `tf.estimator.Estimator`s are made."""

import contextlib
import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ctr_estimator.system import runtime
from ctr_estimator.system.memory import cells_per_row
from feature_builder.layout import Layout
from feature_builder.schema import Schema
from model_fn.core.scale import entropy
from model_fn.registry import BLEND, LABELS, ModelSpec, spec_of
from model_fn.settings import Settings

if TYPE_CHECKING:
    import tensorflow as tf

_CELLS_AT_ONCE = 4_000_000
_ROWS_AT_ONCE = 65_536


@dataclass(frozen=True)
class Model:
    name: str
    schema: Schema
    settings: Settings
    is_measured: bool = True  # or its graphs have no metrics and no histograms

    @classmethod
    def of_members(cls, name: str, schema: Schema, members: dict[str, Settings]) -> Self:
        return cls(name, schema, _holding(members, members=members)).without_unused_trees()

    @classmethod
    def of_labels(cls, name: str, schema: Schema, labels: dict[str, Settings]) -> Self:
        return cls(name, schema, _holding(labels, labels=labels)).without_unused_trees()

    def without_unused_trees(self) -> Self:
        """Once the trees are dropped from a blend, no request has to walk them."""
        schema = self.schema
        if self.labels:
            forests = {k: f for k, f in schema.forests.items() if self.labels[k].schema.forest}
            schema = dataclasses.replace(schema, forests=forests)
        elif self.members and not any(member.spec.trees for member in self.members.values()):
            schema = dataclasses.replace(schema, forest=None)
        return dataclasses.replace(self, schema=schema)

    @cached_property
    def spec(self) -> ModelSpec:
        if self.settings.labels:
            return LABELS
        return BLEND if self.settings.members else spec_of(self.name)

    @cached_property
    def members(self) -> dict[str, "Model"]:
        return {
            name: dataclasses.replace(self, name=name, settings=self.settings.part(name))
            for name in self.settings.members
        }

    @cached_property
    def labels(self) -> dict[str, "Model"]:
        """Each label's own model, by its key."""
        return {
            label.key: dataclasses.replace(
                self, schema=self.schema.of_label(label), settings=self.settings.part(label.key)
            ).without_unused_trees()
            for label in self.schema.labels
            if label.key in self.settings.labels
        }

    @cached_property
    def layout(self) -> Layout:
        return self.schema.layout()

    @cached_property
    def slots(self) -> dict[str, slice]:
        """The slots of each field, tree leaves aside."""
        raw = [field.name for field in self.schema.fields if not field.is_leaf]
        return {name: self.schema.slots[name] for name in raw}

    @cached_property
    def shared_histories(self) -> list[str]:
        """The histories whose embeddings are their columns', in this model."""
        groups = self.layout.histories if self.spec.shares_embeddings else ()
        return [name for group in groups for name in group]

    @property
    def entropy(self) -> float:
        """What NE divides by."""
        return entropy(self.layout.click_rate)

    @property
    def rows_at_once(self) -> int:
        """The most rows to score in one call."""
        if parts := self.members or self.labels:
            return min(part.rows_at_once for part in parts.values())
        cells = cells_per_row(self.spec, self.layout, self.settings)
        return max(min(_CELLS_AT_ONCE // cells, _ROWS_AT_ONCE), 1)

    @property
    def rows_per_call(self) -> int:
        """The rows to train on in one call: the fused kernel takes many steps in each."""
        batch_size = self.settings.batch_size
        if not self.spec.runs_in_kernel(self.settings):
            return batch_size
        return batch_size * max(self.rows_at_once // batch_size, 1)

    def with_settings(self, **changes: Any) -> Self:
        return dataclasses.replace(self, settings=self.settings.model_copy(update=changes))

    def params(self, servers: int = 0) -> dict[str, Any]:
        ours: dict[str, Any] = {
            "servers": servers,
            "averages_epochs": True,
            "is_measured": self.is_measured,
        }
        if self.labels:
            ours["labels"] = [
                (x.schema.label, x.spec.load(), x.params()) for x in self.labels.values()
            ]
        return {"layout": self.layout, "settings": self.settings} | ours

    def estimator(
        self, folder: Path, summary_steps: int | None = None, servers: int = 0
    ) -> "tf.estimator.Estimator":
        """Checkpoints are left to `Recorder`, which takes them where a run can resume.

        Without the number of `servers`, it runs on this machine alone, whatever TF_CONFIG says.
        """
        import tensorflow as tf  # which scoring with an ONNX file does without

        from feature_builder.ops.tensorflow import session_config

        with contextlib.nullcontext() if servers else runtime.without_tf_config():
            config = tf.estimator.RunConfig(
                model_dir=str(folder),
                tf_random_seed=self.settings.seed,
                session_config=session_config(),
                save_summary_steps=summary_steps,
                save_checkpoints_secs=None,
                log_step_count_steps=None,
            )
        if servers:  # a session must not wait for the other trainers
            own = f"/job:{config.task_type}/task:{config.task_id}"
            config.session_config.device_filters.extend(["/job:ps", own])
        return tf.estimator.Estimator(self.spec.load(), config=config, params=self.params(servers))


def _holding(parts: dict[str, Settings], **named: Any) -> Settings:
    """Return the settings of a model that is made of others."""
    shared = next(iter(parts.values())).model_dump(include={"negative_rate", "seed", "threads"})
    return Settings(fused=any(own.fused for own in parts.values()), **shared, **named)
