"""Make an export that differs from another only in its tables. It needs no TensorFlow."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from ctr_estimator.export.columns import COLUMNS_FILE, ONNX_FILE
from ctr_estimator.run import files
from feature_builder.errors import needing_extra
from feature_builder.keyed import Keyed, files_of
from input_fn.enrich.tables import Tables
from input_fn.files.links import link_or_copy


def copy_with_tables(export: Path, draft: Path, tables: Tables) -> Path:
    """Return the new SavedModel's folder, which is inside the empty folder `draft`.

    The two share the graph and the weights on disk. An ONNX file holds its tables, so is a copy.
    """
    saved = Path(shutil.copytree(export, draft / "saved", copy_function=link_or_copy))
    columns = Path("assets.extra", COLUMNS_FILE)
    assets = [file for name in tables.keyed for file in files_of(saved / "assets", name)]
    for file in (*assets, saved / columns, saved / ONNX_FILE):
        file.unlink(missing_ok=True)  # or writing it would change the other export too
    write_assets(saved / "assets", tables.keyed)
    dated = tables.counts.dated if tables.counts else None
    described = json.loads((export / columns).read_bytes()) | {"counted_until": dated}
    (saved / columns).write_text(json.dumps(described, indent=1), encoding="utf-8")
    if (export / ONNX_FILE).exists():
        with needing_extra("onnx", "a run with --onnx"):
            import onnx

            from feature_builder.ops.keyed_onnx import fill

        model = onnx.load_model_from_string((export / ONNX_FILE).read_bytes())
        fill(model.graph, tables.keyed)
        (saved / ONNX_FILE).write_bytes(model.SerializeToString())
    files.flush([*saved.rglob("*"), saved])
    return saved


def write_assets(folder: Path, tables: Mapping[str, Keyed]) -> None:
    for name, keyed in tables.items():
        keyed.save(folder, name)
