"""The exported model of a run directory, for the commands that come after `train`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from ctr_estimator import logs, runtime
from ctr_estimator.config import Config
from ctr_estimator.console import Console
from ctr_estimator.engine import Engine
from ctr_estimator.exporting import export_version
from ctr_estimator.run_dir import RunDir
from ctr_estimator.scoring import Scorer, evaluate_rows
from ctr_estimator.state import Metrics
from feature_builder.schema import Schema
from input_fn.feed import Notes
from input_fn.log import Labelled, Log
from model_fn import kernels


class Trained:
    def __init__(self, run: RunDir, threads: int | None = None) -> None:
        self.run, exported = run, run.finished_model()
        self.checkpoint = run.path / exported.checkpoint
        engine = Engine(
            run.state.config.model, Schema.load(run.path / exported.prepared), exported.settings
        )
        self.engine = engine.with_settings(
            fused=exported.settings.fused and not kernels.unavailable(),
            threads=threads or runtime.default_threads(),
        )

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.engine, self.checkpoint)

    def reading(self, data: Sequence[str] | pa.Table, overrides: dict[str, Any]) -> Config:
        """Return the run's config for reading a later log: as in training, unless overridden."""
        remembered: dict[str, Any] = {"skip_bad_rows": False, "decimal": None}
        if not isinstance(data, pa.Table):
            remembered["format"] = logs.later_format(data, self.run.state.data_format or "csv")
        return self.run.state.config.replace(**remembered | overrides)

    def evaluate(self, log: Log, console: Console, name: str | None = None) -> Metrics:
        """With a name, the result also goes to the run's TensorBoard."""
        notes, skipped = Notes(), 0

        def counted() -> Iterator[Labelled]:
            nonlocal skipped
            for part in log.labelled():
                skipped += part.skipped
                advance(part.block.rows)
                yield part

        with console.progress("evaluating") as advance:
            summaries = (self.run.path, name) if name else None
            metrics = evaluate_rows(
                self.engine, self.checkpoint, counted(), notes, log.decimal, summaries
            )
        report_losses(console, notes, skipped)
        explain_undefined(console, metrics, ", ".join(log.source.paths) or "the frame")
        return metrics

    def export(self, folder: Path | None = None) -> Path:
        return export_version(self.engine, self.checkpoint, folder or self.run.path / "export")


def report_losses(console: Console, notes: Notes, skipped: int) -> None:
    for note in notes.drain():
        console.warn(note)
    if skipped:
        console.warn(f"skipped {skipped:,} bad rows.")


def explain_undefined(console: Console, metrics: Metrics, where: str) -> None:
    if metrics["calibration"] is None:
        console.warn(
            f"there are no clicks in {where}, so AUC, PR AUC and calibration are undefined."
        )
    elif metrics["auc"] is None:
        console.warn(f"there are only clicks in {where}, so AUC is undefined.")
