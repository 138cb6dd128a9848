"""Write a SavedModel as the next numbered version of a folder."""

import os
import tempfile
from pathlib import Path

from ctr_estimator import files
from ctr_estimator.engine import Engine
from ctr_estimator.serving.warmup import write_warmup
from feature_builder.receiver import missing_row, serving_input_receiver

_WARMUP = "tf_serving_warmup_requests"


def export_version(engine: Engine, checkpoint: Path, folder: Path) -> Path:
    """A server that watches the folder sees the version whole or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".draft", dir=folder) as name:
        draft = Path(name)
        write_warmup(draft / _WARMUP, missing_row(engine.schema))
        written = (
            engine.with_settings(fused=False)
            .estimator(draft)
            .export_saved_model(
                str(draft),
                lambda: serving_input_receiver(engine.schema),
                assets_extra={_WARMUP: str(draft / _WARMUP)},
                checkpoint_path=str(checkpoint),
            )
        )
        saved = Path(os.fsdecode(written))
        files.flush([*saved.rglob("*"), saved])
        version = saved.rename(files.next_number(folder))
    files.flush([folder])
    return version
