"""The warm-up file that TF Serving replays before a version takes traffic."""

from pathlib import Path

import numpy as np
import tensorflow as tf


def write_warmup(path: Path, inputs: dict[str, np.ndarray]) -> None:
    """Write a TFRecord of one PredictionLog: a `serving_default` request with these inputs.

    TF Serving looks for it at `VERSION/assets.extra/tf_serving_warmup_requests`. The four
    enclosing messages are spelt out by field number, which spares a dependency on their protos.
    """
    model_spec = _field(3, b"serving_default")  # ModelSpec.signature_name
    request = _field(1, model_spec)  # PredictRequest.model_spec
    for name, array in inputs.items():
        tensor = tf.make_tensor_proto(array).SerializeToString()
        request += _field(2, _field(1, name.encode()) + _field(2, tensor))  # PredictRequest.inputs
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(_field(6, _field(1, request)))  # PredictionLog.predict_log.request


def _field(number: int, payload: bytes) -> bytes:
    """Encode a length-delimited protobuf field."""
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
