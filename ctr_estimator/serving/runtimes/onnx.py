"""Scores a version's ONNX file in ONNX Runtime, with the outputs that its SavedModel has."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from ctr_estimator.export.columns import ONNX_FILE, ExportedColumns
from ctr_estimator.serving import messages_pb2 as messages
from ctr_estimator.serving.errors import RequestError
from ctr_estimator.serving.inputs.columns import Columns
from ctr_estimator.serving.inputs.examples import ExampleReader
from ctr_estimator.serving.runtimes import DEFAULT_SIGNATURE, Definition, Outputs, Runner, Scored

_FATAL = 4  # as a level of the log, which would otherwise repeat every refusal
# A large batch is scored in parts, whose tensors stay in the cache and bound the memory.
_CELLS_AT_ONCE, _FEWEST_AT_ONCE = 5000, 16
_CLASSES = np.array([[b"0", b"1"]], object)


class OnnxGraph:
    title = "ONNX Runtime"
    takes_bytes = False  # It would score their repr.

    def __init__(self, folder: Path, exported: ExportedColumns, threads: int | None) -> None:
        self._inputs = exported.inputs
        self._ids = [exported.ids_tensor.removesuffix(":0")] if exported.columns else []
        self._session = _open_session(folder / ONNX_FILE, self._ids, threads)
        self._outputs = [each.name for each in self._session.get_outputs()]

    def runner(self, signature: str, definition: Definition, inputs: Sequence[str]) -> Runner:
        outputs = sorted(definition["outputs"])
        if signature == DEFAULT_SIGNATURE:
            return lambda arrays: self._run(inputs, arrays, outputs)
        # ONNX has no operator that parses a tf.Example.
        columns = Columns(self._inputs, takes_bytes=self.takes_bytes)
        examples = ExampleReader(columns, self._inputs)
        return lambda arrays: self._run(columns.names, examples.read(arrays[0]), outputs)

    def _run(
        self, inputs: Sequence[str], arrays: Sequence[np.ndarray], outputs: list[str]
    ) -> Scored:
        step = max(_CELLS_AT_ONCE // (sum(x[:1].size for x in arrays) or 1), _FEWEST_AT_ONCE)
        parts = [
            self._score(dict(zip(inputs, (x[start : start + step] for x in arrays), strict=True)))
            for start in range(0, len(arrays[0]), step)
        ]
        found = dict(zip(self._outputs, map(np.concatenate, zip(*parts, strict=True)), strict=True))
        return _named(outputs, found), found[self._ids[0]] if self._ids else None

    def _score(self, arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return self._session.run(self._outputs, arrays)
        except InvalidArgument as error:
            raise RequestError(_reason_of(str(error))[:500]) from None


def _reason_of(message: str) -> str:
    """The node that checks a column is named with the message for the client.

    ONNX Runtime gives a node's name only inside its own text. Any other text is passed on whole.
    """
    node = message.partition("Name:'")[2].partition("' Status Message")[0]
    return node if node.startswith('column "') else message


def _named(names: list[str], found: Outputs) -> Outputs:
    """Return a signature's outputs, as model_fn/core/head.py defines them."""
    probability = found["probability"]
    known = found | {"outputs": probability}
    known["class"] = (probability >= 0.5).astype(np.int64)
    if "scores" in names:
        known["scores"] = np.stack([1 - probability, probability], axis=1)
        known["classes"] = _CLASSES.repeat(len(probability), axis=0)
    return {name: known[name] for name in names}


def _open_session(
    file: Path, more_outputs: list[str], threads: int | None
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL
    options.intra_op_num_threads = threads or 1  # The ops are so small that more can be slower.
    # A thread that spins while it waits takes a core from the event loop, or from another worker.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(file.parent.resolve())
    )
    # Protobuf merges messages that follow one another, so no `onnx` package is needed for this.
    more = messages.ModelProto(graph={"output": [{"name": name} for name in more_outputs]})
    model = file.read_bytes() + more.SerializeToString()
    session = onnxruntime.InferenceSession(
        model, options, ["CPUExecutionProvider"], enable_fallback=False
    )
    session._model_bytes = None  # a second copy of the weights, kept only for that fallback
    return session
