"""Turn a checkpoint into the run's model: fit its output, evaluate it, and export it."""

import math
from pathlib import Path

import numpy as np

from ctr_estimator.calibration import Scored, fit_output
from ctr_estimator.console import Console
from ctr_estimator.embeddings import Embeddings, has_vectors
from ctr_estimator.engine import Engine
from ctr_estimator.exporting import export_version
from ctr_estimator.run_dir import RunDir
from ctr_estimator.scoring import evaluate_input
from ctr_estimator.state import Exported
from input_fn.dataset import input_fn
from input_fn.prepared import Prepared
from input_fn.records import Records

_ROWS_TO_FIT_ON = 5_000_000


def publish(
    run: RunDir,
    engine: Engine,
    prepared: Prepared,
    checkpoint: str,
    console: Console,
    export: bool = True,
) -> Exported:
    """Return what to commit. With no validation rows, the engine's output stays as it is."""
    path, valid, metrics = run.path / checkpoint, prepared.valid, None
    calibrate = run.state.config.calibrate
    stacked = engine.model in ("gbdt_lr", "gbdt_ffm") and not run.state.config.leaves_only
    if valid.rows and (calibrate or stacked):
        rows = _score(engine, path, valid, with_margin=stacked)
        if calibrate and not rows.has_both_labels:
            console.warn("not calibrated: that takes validation rows both with and without clicks.")
            calibrate = None
        engine = engine.with_settings(
            output=fit_output(rows, engine.settings.negative_rate, calibrate)
        )
    if valid.rows:

        def batches() -> object:
            return input_fn(valid, batch_size=engine.rows_at_once, shuffle=False)

        metrics = evaluate_input(engine, path, batches, (run.path, "best"))
    if has_vectors(engine):
        Embeddings.of(engine, path).write_projector(run.path)
    # A study's trial skips the SavedModel. `train` finds it missing, and writes it.
    version = export_version(engine, path, run.path / "export") if export else run.path / "export/1"
    return Exported(
        prepared=run.relative(prepared.folder),
        checkpoint=checkpoint,
        settings=engine.settings,
        export=run.relative(version),
        valid=metrics,
    )


def _score(engine: Engine, checkpoint: Path, records: Records, with_margin: bool) -> Scored:
    sample = records.share(0, math.ceil(records.rows / _ROWS_TO_FIT_ON))

    def batches() -> object:
        return input_fn(sample, batch_size=engine.rows_at_once, shuffle=False)

    estimator = engine.estimator(checkpoint.parent)
    scores = estimator.predict(
        batches, "learned", checkpoint_path=str(checkpoint), yield_single_examples=False
    )
    learned = np.concatenate([batch["learned"] for batch in scores])
    parts = [
        (features.get("margin", labels), labels, features["weights"])
        for features, labels in input_fn(
            sample, batch_size=1 << 16, shuffle=False
        ).as_numpy_iterator()
    ]
    margin, labels, weights = np.concatenate(parts, axis=1, dtype=float)
    return Scored(learned.astype(float), margin if with_margin else None, labels, weights)
