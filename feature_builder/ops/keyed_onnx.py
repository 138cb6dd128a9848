"""Look a `Keyed` table up in ONNX. The graph is written without it, and filled by name."""

from collections.abc import Mapping

import numpy as np
import onnx
import pyarrow.compute as pc
from onnx import helper, numpy_helper

from feature_builder.keyed import Keyed
from feature_builder.ops.nodes import ML, Name, Nodes, text
from feature_builder.parsing.spellings import unescaped

_OTHER = -1  # the place of the last row
_FILLER = "\x1f" * 16  # ONNX Runtime wants at least one key


def keyed_rows(nodes: Nodes, keys: Name, name: str, width: int, dtype: type) -> Name:
    places = nodes.op(
        "LabelEncoder",
        keys,
        name=f"{name}.keys",
        domain=ML,
        keys_strings=[_FILLER],
        values_int64s=[_OTHER],
        default_int64=_OTHER,
    )
    rows = _tensor(np.full((1, width), "" if np.dtype(dtype) == object else np.nan, dtype), name)
    nodes.constants.append(rows)
    if np.dtype(dtype) != object:
        return nodes.op("Gather", rows.name, places)
    # ONNX Runtime's `Gather` copies only the first text of a row, so each is picked by itself.
    firsts = nodes.op("Mul", nodes.op("Unsqueeze", places, np.array([1])), np.int64(width))
    return nodes.op("Gather", rows.name, nodes.op("Add", firsts, np.arange(width)))


def _tensor(rows: np.ndarray, name: str) -> onnx.TensorProto:
    return numpy_helper.from_array(rows.ravel() if rows.dtype == object else rows, f"{name}.rows")


def joined(nodes: Nodes, first: Name, *others: Name, separator: str) -> Name:
    for other in others:
        first = nodes.op("StringConcat", nodes.op("StringConcat", first, text(separator)), other)
    return first


def fill(graph: onnx.GraphProto, tables: Mapping[str, Keyed]) -> None:
    """Put these tables in place of whichever the graph holds."""
    nodes = {node.name: node for node in graph.node}
    constants = {constant.name: constant for constant in graph.initializer}
    for name, (keys, rows) in tables.items():
        if (node := nodes.get(f"{name}.keys")) is None:
            continue  # the model reads none of its numbers
        texts, places = [_FILLER, *keys.to_pylist()], [_OTHER, *range(len(keys))]
        # TensorFlow spells out the bytes of such a value, which ONNX cannot.
        for place in np.flatnonzero(pc.match_substring(keys, "\\x")).tolist():
            if (plain := unescaped(texts[1 + place])) != texts[1 + place]:
                texts.append(plain)
                places.append(place)
        del node.attribute[:]
        node.attribute.append(helper.make_attribute("default_int64", _OTHER))
        # `make_attribute` would check the type of every key.
        strings = node.attribute.add(name="keys_strings", type=onnx.AttributeProto.STRINGS).strings
        strings.extend(map(str.encode, texts))
        node.attribute.add(name="values_int64s", type=onnx.AttributeProto.INTS).ints.extend(places)
        constants[f"{name}.rows"].CopyFrom(_tensor(rows, name))
