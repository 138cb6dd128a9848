"""Turn a checkpoint into the run's model: fit its output, evaluate it, and export it."""

import math
from pathlib import Path

import numpy as np

from ctr_estimator.calibration import Scored, blended, calibrated, levelled
from ctr_estimator.config import Config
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
from model_fn.settings import Output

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
    if valid.rows:
        output = _fit_output(run.state.config, engine, prepared, path, console)
        engine = engine.with_settings(output=output)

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


def _fit_output(
    config: Config, engine: Engine, prepared: Prepared, checkpoint: Path, console: Console
) -> Output:
    stacked = engine.model in ("gbdt_lr", "gbdt_ffm") and not config.leaves_only
    if not (stacked or config.calibrate or prepared.spare.rows):
        return Output()
    rate, totals = engine.settings.negative_rate, prepared.manifest.totals
    rows = _score(engine, checkpoint, prepared.valid, with_margin=stacked)
    output = blended(rows, rate)
    if prepared.spare.rows and totals.train_clicks:
        spare = _score(engine, checkpoint, prepared.spare, with_margin=stacked)
        output = levelled(output, rows, spare, rate, totals.train_clicks / totals.train_rows)
    if config.calibrate and rows.has_both_labels:
        return calibrated(output, rows, rate, config.calibrate)
    if config.calibrate:
        console.warn("not calibrated: that takes validation rows both with and without clicks.")
    return output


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
