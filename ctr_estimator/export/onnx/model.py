"""Write a model as ONNX: its own encoder and `model_fn`, converted from their TensorFlow graph."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf
from onnx import TensorProto, numpy_helper
from onnx.helper import make_tensor_value_info

from ctr_estimator.estimator import Model
from ctr_estimator.export.onnx.conversion import Conversion
from ctr_estimator.export.onnx.ops import sigmoid
from feature_builder.features import Features
from feature_builder.keyed import Keyed
from feature_builder.kinds import Form
from feature_builder.ops.keyed_onnx import fill
from feature_builder.ops.onnx import OnnxOps
from feature_builder.receiver import IDS, missing_row
from feature_builder.schema import Schema
from model_fn.labels import probabilities

LARGEST_FILE = 2**31 - 2**24  # protobuf's limit, less some room
_PAGE = 2**16  # external weights start at multiples of this, so that a runtime can map them


def write_onnx(model: Model, checkpoint: Path, path: Path, tables: Mapping[str, Keyed]) -> None:
    """Past `LARGEST_FILE`, the weights go into a file beside it whose name ends in `.data`."""
    converted = graph_of(model)
    reader, graph = tf.train.load_checkpoint(str(checkpoint)), converted.graph
    fill(graph, tables)
    columns = model.schema.input_names().values()
    weights = [each for each in graph.input if each.name not in columns]
    shapes = reader.get_variable_to_shape_map()
    size = sum(4 * np.prod(shapes[each.name.removesuffix(":0")]) for each in weights)
    is_large = size + converted.ByteSize() > LARGEST_FILE
    store: Callable[[np.ndarray, str], TensorProto] = numpy_helper.from_array
    if is_large:
        store = partial(_stored_outside, path.with_name(f"{path.name}.data"))
    for each in weights:
        array = np.asarray(reader.get_tensor(each.name.removesuffix(":0")))
        graph.initializer.append(store(array, each.name))
        graph.input.remove(each)
    path.write_bytes(converted.SerializeToString())


def graph_of(model: Model) -> onnx.ModelProto:
    """Return the ONNX model, with an input in place of each weight."""
    model = model.with_settings(fused=False)
    schema, ops = model.schema, OnnxOps()
    with tf.Graph().as_default():
        inputs = _placeholders(schema)
        raw = {name: inputs[own] for name, own in schema.input_names().items()}
        features = Features(schema, ops).encode(raw, ragged=model.layout.is_mostly_padding)
        ids = features.pop("padded_ids", features["ids"])
        # tf2onnx would move a Transpose as far as this output, and then lose the output.
        ids = ops.by_hand(lambda nodes, x: x, [ids], tf.int32, [None, None])
        tf.compat.v1.train.create_global_step()
        spec = model.spec.load()(features, None, tf.estimator.ModeKeys.PREDICT, model.params())
        logit = spec.predictions["logit"]

        def probability(logits: tf.Tensor) -> tf.Tensor:
            return ops.by_hand(sigmoid, [logits], tf.float32, [None])

        served = {"probability": probability(logit), "logit": logit}
        served |= probabilities(
            schema.labels if model.labels else (), spec.predictions, probability
        )
        outputs = served | {IDS: ids}
        outputs = {name: tf.identity(x) for name, x in outputs.items()}
        converted = Conversion(ops.writers).convert(inputs, outputs)
    del converted.graph.output[:]  # the ids keep their name, by which our server watches them
    for name in served:
        converted.graph.output.append(make_tensor_value_info(name, TensorProto.FLOAT, ["rows"]))
    for each in converted.graph.input:
        for axis, size in enumerate(each.type.tensor_type.shape.dim):
            if not size.dim_value:
                size.dim_param = f"{each.name} entries" if axis else "rows"
    return converted


def _placeholders(schema: Schema) -> dict[str, tf.Tensor]:
    lengths = {c.input_name: c.slots for c in schema.columns if c.form is Form.VECTOR}
    return {
        name: tf.compat.v1.placeholder(
            tf.as_dtype(cell.dtype), [None, lengths.get(name)][: cell.ndim], f"input_{place}"
        )
        for place, (name, cell) in enumerate(missing_row(schema).items())
    }


def _stored_outside(file: Path, array: np.ndarray, name: str) -> TensorProto:
    with file.open("ab") as data:
        data.write(bytes(-data.tell() % _PAGE))
        place = {"location": file.name, "offset": data.tell(), "length": array.nbytes}
        array.tofile(data)
    return TensorProto(
        name=name,
        dims=array.shape,
        data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
        data_location=TensorProto.EXTERNAL,
        external_data=[{"key": key, "value": str(value)} for key, value in place.items()],
    )
