"""A short way to write ONNX nodes by hand."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

ML = "ai.onnx.ml"
OPSETS = {"": 20, ML: 3}  # the string operators came with 20

Name = str  # of a tensor
Operand = Name | np.ndarray | np.generic  # an array becomes a constant


class Nodes:
    """A graph's nodes, in the order in which they run, and its constants."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._numbers = itertools.count()

    def op(self, kind: str, *operands: Operand, outputs: int = 1, **attributes: Any) -> Name:
        """Add a node, and return its first output."""
        return self.outputs(kind, *operands, count=outputs, **attributes)[0]

    def outputs(self, kind: str, *operands: Operand, count: int, **attributes: Any) -> list[Name]:
        """Add a node, and return all of its outputs."""
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        names = [self._new_name(kind) for _ in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names

    def cast(self, x: Name, dtype: type) -> Name:
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def require(self, conditions: Name, message: str, x: Name) -> Name:
        """Return text [U] once all conditions hold, or fail with the message."""
        return self.op("StringConcat", x, self.each_or_fail(text([""]), conditions, message))

    def each_or_fail(self, value: np.ndarray, conditions: Name, message: str) -> Name:
        """Return the value [1] for each condition, if all hold.

        ONNX has no assertion. An index out of range is an error, though, and names its node.
        """
        index = self.cast(self.op("Not", conditions), np.int64)
        return self.op("Gather", value, index, name=message)

    def _constant(self, array: np.ndarray | np.generic) -> Name:
        self.constants.append(
            numpy_helper.from_array(np.asarray(array), self._new_name("constant"))
        )
        return self.constants[-1].name

    def _new_name(self, kind: str) -> Name:
        return f"{kind}:ctr:{next(self._numbers)}"


Writer = Callable[..., Name]  # takes the Nodes and the names of its inputs


def text(value: str | list[str]) -> np.ndarray:
    return np.array(value, object)


def piece(nodes: Nodes, texts: Name, mark: str, after: bool = False) -> Name:
    """Return what stands before the first mark in each text, or after it."""
    # One more text, which has the mark, makes sure of two columns.
    padded = nodes.op("Concat", texts, text([f"~{mark}~"]), axis=0)
    pieces = nodes.op("StringSplit", padded, outputs=2, delimiter=mark, maxsplit=1)
    column = nodes.op("Gather", pieces, np.int64(after), axis=1)
    return nodes.op("Slice", column, np.array([0]), np.array([-1]))
