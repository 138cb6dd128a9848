"""Hold an ONNX file to the scores of its SavedModel, before either is published."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import onnxruntime
import tensorflow as tf

from ctr_estimator.export.columns import ONNX_FILE
from ctr_estimator.run.version import Version
from ctr_estimator.system import runtime
from feature_builder.decoding import Request, decoded
from feature_builder.errors import InputError
from feature_builder.kinds import Form
from feature_builder.labels import output_names
from feature_builder.ops.tensorflow import session_config
from feature_builder.parsing.zones import DAY
from feature_builder.receiver import missing_row
from input_fn.enrich.table import Table
from input_fn.manifest import Manifest

TOLERANCE = 1e-5
_ROWS, _CELLS = 1000, 200_000
_ERRORS = 3  # as a level of the log, whose warnings are about the converter's leftovers


def check_scores(version: Version, saved_model: Path) -> None:
    requests = list(_requests(version))
    names = ["probability", *output_names(version.model.schema.labels)]
    expected = _saved_model_scores(saved_model, requests, names)
    session = opened(saved_model / ONNX_FILE)
    found = np.hstack([session.run(names, request) for request in requests])
    if not (gap := np.abs(found - expected).max()) <= TOLERANCE:
        raise InputError(
            f"the ONNX model's probabilities differ from the SavedModel's by up to {gap:.2g}, so "
            "nothing was published. Please report this, and go on with --no-onnx."
        )


def opened(model: Path | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = runtime.default_threads()
    options.log_severity_level = _ERRORS
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other class
        raise InputError(f"ONNX Runtime cannot run this model. Pass --no-onnx. {error}") from error


def _requests(version: Version) -> Iterator[Request]:
    """A small update holds no rows out, so those of `train` are always used as well."""
    schema, count = version.model.schema, min(_ROWS, version.model.rows_at_once)
    count = min(count, _CELLS // len(version.model.layout.slot_fields))
    for folder in {version.prepared, version.trees_folder}:
        if rows := next(Manifest.load(folder).valid.under(folder).batches(), None):
            yield (request := decoded(schema, rows.taken(slice(count)).padded()))
            if version.counts and version.counts.dated is not None:
                yield request | _a_day_later(version.counts, len(next(iter(request.values()))))
    missing = missing_row(schema)
    yield {name: np.full_like(x, "") if x.dtype == object else x for name, x in missing.items()}


def _a_day_later(table: Table, rows: int) -> Request:
    """Return the inputs that date so many rows after the table, so that they see it."""
    time, seconds = table.counters.time, table.time + DAY
    date = datetime.fromtimestamp(seconds + table.counters.time.offset, UTC)
    column = table.schema.column(time.column)
    cells: dict[str, object] = {time.column: seconds if column.tells_time else seconds // DAY}
    if column.form is Form.TEXT:
        cells = {time.column: date.strftime("%Y-%m-%dT%H:%M:%S")}
    elif time.year and time.month:
        cells = {time.year: date.year, time.month: date.month, time.column: date.day}
    dtype = object if column.form is Form.TEXT else float
    return {table.schema.column(n).input_name: np.full(rows, x, dtype) for n, x in cells.items()}


def _saved_model_scores(folder: Path, requests: list[Request], names: list[str]) -> np.ndarray:
    with tf.compat.v1.Session(graph=tf.Graph(), config=session_config()) as session:
        graph = tf.compat.v1.saved_model.load(session, [tf.saved_model.SERVING], str(folder))
        signature = graph.signature_def["serving_default"]
        feeds = [{signature.inputs[name].name: x for name, x in each.items()} for each in requests]
        outputs = [signature.outputs[name].name for name in names]
        return np.hstack([session.run(outputs, feed) for feed in feeds])
