"""A model with its schema and settings, as a `tf.estimator.Estimator`."""

import contextlib
import dataclasses
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import tensorflow as tf

from ctr_estimator import runtime
from ctr_estimator.sizes import cells_per_row
from ctr_estimator.state import Metrics, whole_if_near
from feature_builder.schema import Layout, Schema
from input_fn.feed import session_config
from model_fn import model_fn_of
from model_fn.settings import Settings

METRICS = ("rows", "auc", "pr_auc", "log_loss", "ne", "calibration", "accuracy")

_CELLS_AT_ONCE = 4_000_000
_ROWS_AT_ONCE = 65_536


@dataclass(frozen=True)
class Engine:
    model: str
    schema: Schema
    settings: Settings

    @cached_property
    def layout(self) -> Layout:
        return self.schema.layout()

    @property
    def cells_per_row(self) -> int:
        return cells_per_row(self.model, self.layout, self.settings)

    @property
    def rows_at_once(self) -> int:
        """The most rows to score in one call."""
        return max(min(_CELLS_AT_ONCE // self.cells_per_row, _ROWS_AT_ONCE), 1)

    @property
    def rows_per_call(self) -> int:
        """The rows to train on in one call: the fused kernel takes many steps in each."""
        batch_size = self.settings.batch_size
        return batch_size * (max(self.rows_at_once // batch_size, 1) if self.settings.fused else 1)

    def with_settings(self, **changes: Any) -> Self:
        return dataclasses.replace(self, settings=self.settings.model_copy(update=changes))

    def estimator(
        self, folder: Path, summary_steps: int | None = None, servers: int = 0
    ) -> tf.estimator.Estimator:
        """Checkpoints are left to `EpochHook`, which takes them where a run can resume.

        Without the number of `servers`, it runs on this machine alone, whatever TF_CONFIG says.
        """
        with contextlib.nullcontext() if servers else runtime.without_tf_config():
            config = tf.estimator.RunConfig(
                model_dir=str(folder),
                session_config=session_config(),
                save_summary_steps=summary_steps,
                save_checkpoints_secs=None,
                log_step_count_steps=None,
            )
        if servers:  # a session must not wait for the other trainers
            own = f"/job:{config.task_type}/task:{config.task_id}"
            config.session_config.device_filters.extend(["/job:ps", own])
        params = {"layout": self.layout, "settings": self.settings, "servers": servers}
        return tf.estimator.Estimator(model_fn_of(self.model), config=config, params=params)


def plain_metrics(values: dict[str, Any]) -> Metrics:
    """Return what `eval_metric_ops` gave as JSON's numbers, with None for an undefined one."""
    metrics = {name: float(values[name]) for name in METRICS}
    defined = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    return defined | {"rows": whole_if_near(metrics["rows"])}
