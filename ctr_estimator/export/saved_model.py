"""Write a version as a SavedModel."""

import os
import tempfile
from pathlib import Path

from ctr_estimator.export import onnx
from ctr_estimator.export.columns import COLUMNS_FILE, ExportedColumns
from ctr_estimator.export.warmup import write_warmup
from ctr_estimator.run import files, names
from ctr_estimator.run.version import Version
from feature_builder.receiver import missing_row, serving_input_receiver

_WARMUP = "tf_serving_warmup_requests"


def export_version(version: Version, folder: Path, with_onnx: bool) -> Path:
    """Write to a folder outside the run. A server that watches it sees only a whole version."""
    names.check_folder_name(folder, "--output")
    names.refuse_run_file(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".draft", dir=folder) as draft:
        saved = write_saved_model(version, Path(draft), with_onnx)
        numbered = saved.rename(files.next_number(folder))
    files.flush([folder])
    return numbered


def write_saved_model(version: Version, draft: Path, with_onnx: bool) -> Path:
    """Return the SavedModel's folder, which is inside the empty folder `draft`."""
    model = version.model.with_settings(fused=False)
    write_warmup(draft / _WARMUP, missing_row(model.schema))
    columns = ExportedColumns.of(model.schema, version.profile)
    (draft / COLUMNS_FILE).write_text(columns.model_dump_json(indent=1), encoding="utf-8")
    written = model.estimator(draft).export_saved_model(
        str(draft),
        lambda: serving_input_receiver(model.schema, model.layout.is_mostly_padding),
        assets_extra={name: str(draft / name) for name in (_WARMUP, COLUMNS_FILE)},
        checkpoint_path=str(version.checkpoint),
    )
    saved = Path(os.fsdecode(written))
    if with_onnx:
        onnx.add_to(saved, version)
    files.flush([*saved.rglob("*"), saved])
    return saved
