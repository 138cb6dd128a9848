"""TensorFlow ops that tf2onnx cannot convert, or converts wrongly or slowly."""

from functools import partial

import numpy as np
import tensorflow as tf

from feature_builder.ops.nodes import Name, Nodes, Writer


def writer_of(op: tf.Operation) -> Writer | None:
    """Return None for an op that is left to tf2onnx."""
    match op.type:
        case "Equal":  # tf2onnx would cast text to numbers
            return lambda nodes, x, y: nodes.op("Equal", x, y)
        case "NotEqual":
            return lambda nodes, x, y: nodes.op("Not", nodes.op("Equal", x, y))
        case "StaticRegexFullMatch":
            pattern = op.get_attr("pattern")
            return lambda nodes, x: nodes.op("RegexFullMatch", x, pattern=pattern)
        case "SelectV2" if op.outputs[0].dtype != tf.bool:  # it would multiply NaN by 0
            return lambda nodes, *operands: nodes.op("Where", *operands)
        case "Reshape" if tf.get_static_value(op.inputs[1]) is None:
            return _reshape
        case "Pack" if op.outputs[0].shape.rank == 2 and op.get_attr("axis") == 0:
            return _stack  # it would take a node for each column
        case "GatherV2" | "ResourceGather" if _picks_single_numbers(op):
            return _gather if op.inputs[1].shape.rank > 1 else _gather_from_vector
        case "GatherV2" if _picks_within_rows(op):
            return lambda nodes, x, places, axis: nodes.op("GatherElements", x, places, axis=1)
        case "FloorMod" if op.outputs[0].dtype.is_integer:
            return _floor_mod
        case "FloorDiv" if op.outputs[0].dtype.is_integer:
            return _floor_div
        case "RightShift":
            return _right_shift
        case "UnsortedSegmentSum" if op.outputs[0].shape.rank == 1:
            return _segment_sum
        case "UnsortedSegmentSum" if op.inputs[0].shape.rank == op.outputs[0].shape.rank == 2:
            return partial(_segment_sum_of_rows, width=op.outputs[0].shape[1])
        case "LowerBound" | "UpperBound":
            passes = "Greater" if op.type == "LowerBound" else "GreaterOrEqual"
            length, dtype = op.inputs[0].shape[1], op.outputs[0].dtype.as_numpy_dtype
            return lambda nodes, edges, x: nodes.cast(
                search(nodes, edges, x, length, passes), dtype
            )
    return None


def _picks_single_numbers(op: tf.Operation) -> bool:
    indices, output = op.inputs[1], op.outputs[0]
    is_of_a_vector = indices.shape.rank == output.shape.rank and op.get_attr("batch_dims") == 0
    return is_of_a_vector and bool(indices.shape.rank) and output.dtype != tf.string


def _picks_within_rows(op: tf.Operation) -> bool:
    return op.get_attr("batch_dims") == 1 and all(x.shape.rank == 2 for x in op.inputs[:2])


def _gather(nodes: Nodes, table: Name, indices: Name, *axis: Name) -> Name:
    """ONNX Runtime's `Gather` makes a call to copy each number."""
    found = nodes.op("GatherElements", table, nodes.op("Reshape", indices, np.array([-1])))
    return _reshape(nodes, found, nodes.op("Shape", indices))


def _gather_from_vector(nodes: Nodes, table: Name, indices: Name, *axis: Name) -> Name:
    return nodes.op("GatherElements", table, indices)


def search(nodes: Nodes, edges: Name, values: Name, length: int, passes: str) -> Name:
    """Count the rising edges [R, length] that values [R, B] pass, by the operator `passes`."""
    count = nodes.op("Expand", np.int64(0), nodes.op("Shape", values))
    for bit in reversed(range(length.bit_length())):
        more = nodes.op("Min", nodes.op("Add", count, np.int64(2**bit)), np.int64(length))
        edge = nodes.op("GatherElements", edges, nodes.op("Sub", more, np.int64(1)), axis=1)
        count = nodes.op("Where", nodes.op(passes, values, edge), more, count)
    return count


def _reshape(nodes: Nodes, x: Name, shape: Name) -> Name:
    """A request's lists may have no entries, and by default ONNX reads a size of 0 as "keep"."""
    return nodes.op("Reshape", x, nodes.cast(shape, np.int64), allowzero=1)


def _stack(nodes: Nodes, *rows: Name) -> Name:
    return nodes.op("Reshape", nodes.op("Concat", *rows, axis=0), np.array([len(rows), -1]))


def _floor_mod(nodes: Nodes, x: Name, y: Name) -> Name:
    """Of integers. tf2onnx rounds a negative one towards 0, where TensorFlow rounds it down."""
    return nodes.op("Mod", x, y)


def _floor_div(nodes: Nodes, x: Name, y: Name) -> Name:
    return nodes.op("Div", nodes.op("Sub", x, _floor_mod(nodes, x, y)), y)


def _right_shift(nodes: Nodes, x: Name, bits: Name) -> Name:
    """ONNX shifts only unsigned numbers."""
    return _floor_div(nodes, x, nodes.op("Pow", nodes.op("CastLike", np.int64(2), x), bits))


def _segment_sum(nodes: Nodes, values: Name, segments: Name, count: Name) -> Name:
    """Each value has a segment of its own, in a tensor of the same shape."""
    values, segments, count = (
        nodes.op("Reshape", x, np.array([-1])) for x in (values, segments, count)
    )
    zeros = nodes.op(
        "Expand", nodes.op("CastLike", np.int64(0), values), nodes.cast(count, np.int64)
    )
    return nodes.op("ScatterElements", zeros, segments, values, reduction="add")


def _segment_sum_of_rows(nodes: Nodes, rows: Name, segments: Name, count: Name, width: int) -> Name:
    """Of rows [E, width]. ONNX Runtime's `ScatterND` would add them on racing threads."""
    count = nodes.cast(nodes.op("Reshape", count, np.array([1])), np.int64)
    zeros = nodes.op("Expand", np.float32(0), nodes.op("Concat", count, np.array([width]), axis=0))
    segments = nodes.op("Unsqueeze", segments, np.array([1]))
    each_cell = nodes.op("Expand", segments, nodes.op("Shape", rows))
    return nodes.op("ScatterElements", zeros, each_cell, rows, reduction="add")


def sigmoid(nodes: Nodes, x: Name) -> Name:
    """ONNX Runtime's own is only within 1e-7, which is too coarse for a rare click."""
    odds_against = nodes.op("Exp", nodes.op("Neg", x))
    return nodes.op("Reciprocal", nodes.op("Add", odds_against, np.float32(1)))
