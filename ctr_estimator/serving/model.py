"""One loaded version, and the choice of the runtime that scores it."""

import gc
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from google.protobuf.json_format import MessageToDict

from ctr_estimator.export.columns import ONNX_FILE, ExportedColumns, ExportedInput
from ctr_estimator.serving import messages_pb2 as messages
from ctr_estimator.serving.errors import RequestError, quote
from ctr_estimator.serving.inputs.columns import Columns, RequestArrays
from ctr_estimator.serving.monitoring import ColumnFractions, log
from ctr_estimator.serving.runtimes import (
    DEFAULT_SIGNATURE,
    Definition,
    Graph,
    Runner,
    Runtime,
    Scored,
)
from feature_builder.errors import InputError, needing_extra, suggestion


@dataclass
class Signature:
    """Scores batches of checked requests."""

    columns: Columns
    runner: Runner
    fractions: ColumnFractions
    is_warm: bool = False  # The first run may optimise the graph, and so be slow.

    def run(self, batch: Sequence[RequestArrays]) -> Scored:
        scored = self.runner(self.columns.join(batch))
        self.is_warm = True
        return scored


class Model:
    """A version that has loaded and scored a row. It is freed when its last request lets go."""

    def __init__(
        self, folder: Path, version: int, threads: int | None, runtime: Runtime | None = None
    ) -> None:
        self.version = version
        self.signature_defs = _read_definitions(folder)
        exported = ExportedColumns.load(folder, self.signature_defs[DEFAULT_SIGNATURE]["inputs"])
        graph = _load_graph(folder, exported, threads, runtime)
        self.runtime_title, self.click = graph.title, exported.click
        self.gives_ids = bool(exported.columns)
        self.fractions = ColumnFractions(exported.columns, exported.counted_until)
        self._signatures = {}
        for name, definition in self.signature_defs.items():
            if name == DEFAULT_SIGNATURE:
                columns = Columns(exported.inputs, exported.unused, takes_bytes=graph.takes_bytes)
            else:  # It takes serialized tf.Examples, which stay bytes in any runtime.
                (key,) = definition["inputs"]
                columns = Columns({key: ExportedInput(kind="example", form="text", column=key)})
            runner = graph.runner(name, definition, columns.names)
            self._signatures[name] = Signature(columns, runner, self.fractions)
        self._warm_up()

    def signature(self, name: str) -> Signature:
        if name not in self._signatures:
            raise RequestError(
                f"Serving signature name: {quote(name)} not found in signature def. "
                + suggestion(name[:100], self._signatures)
            )
        return self._signatures[name]

    def _warm_up(self) -> None:
        signature = self.signature(DEFAULT_SIGNATURE)
        rows = signature.columns.read([signature.columns.missing] * 2)
        probability = signature.run([rows])[0].get("probability")
        if probability is None or probability.shape != (2,) or not np.isfinite(probability).all():
            raise ValueError('it gives no finite "probability" for a row of missing values')


def check_runtime(runtime: Runtime | None, folders: Sequence[Path]) -> None:
    """Refuse a runtime that could score none of these versions, the newest of which is first."""
    if runtime == "onnx":
        if folders and not any((folder / ONNX_FILE).is_file() for folder in folders):
            raise _no_onnx_file(folders[0])
        with needing_extra("onnx", "--runtime onnx"):
            importlib.import_module("ctr_estimator.serving.runtimes.onnx")


def _read_definitions(folder: Path) -> dict[str, Definition]:
    saved = messages.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    for graph in saved.meta_graphs:
        if "serve" in graph.meta_info_def.tags and DEFAULT_SIGNATURE in graph.signature_def:
            return {
                name: MessageToDict(
                    graph.signature_def[name],
                    including_default_value_fields=True,
                    preserving_proto_field_name=True,
                )
                for name in sorted(graph.signature_def)
            }
    raise ValueError(f'it has no signature "{DEFAULT_SIGNATURE}"')


def _load_graph(
    folder: Path, exported: ExportedColumns, threads: int | None, runtime: Runtime | None
) -> Graph:
    has_onnx_file = (folder / ONNX_FILE).is_file()
    if runtime == "onnx" and not has_onnx_file:
        raise _no_onnx_file(folder)
    if has_onnx_file and not runtime and importlib.util.find_spec("onnxruntime") is None:
        log(
            f"{folder} has an ONNX file, but onnxruntime is not installed, so TensorFlow scores "
            "it. For a faster server, run: pip install 'ctr-estimator[onnx]'"
        )
    elif has_onnx_file and runtime != "tensorflow":
        from ctr_estimator.serving.runtimes.onnx import OnnxGraph

        return OnnxGraph(folder, exported, threads)

    is_first = "tensorflow" not in sys.modules
    from ctr_estimator.serving.runtimes.tensorflow import TensorFlowGraph

    if is_first:
        gc.freeze()  # or a full collection would walk all of its modules while requests wait
    return TensorFlowGraph(folder, exported, threads)


def _no_onnx_file(folder: Path) -> InputError:
    return InputError(
        f"{folder} has no ONNX file. Write a version that has one with `export --onnx`, or leave "
        "out --runtime."
    )
