"""The primitives in ONNX, whose strings can only be matched, split and joined.

`Ops` describes each of them. In the TensorFlow graph that is converted, each is an op that never
runs, and which stands for the nodes that a function here writes.
"""

import sys
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import tensorflow as tf
from onnx import numpy_helper

from feature_builder.batch import FIRST_VALUE, MISSING, RARE
from feature_builder.errors import InputError
from feature_builder.forest import Trees
from feature_builder.ops import Owners, calendar_onnx, keyed_onnx, trees_onnx
from feature_builder.ops.nodes import ML, Name, Nodes, Writer, piece, text
from feature_builder.parsing.floats import FLOAT, tokens_by_value
from feature_builder.parsing.lists import SPACE
from feature_builder.parsing.spellings import REPLACEMENTS, Rule, pattern_to_respell, unescaped

# TensorFlow's, for `crossed_column` and FingerprintCat64.
_CROSS_KEY, _CROSS_FACTOR = np.uint64(0xDECAFCAFFE), np.uint64(0xC6A4A7935BD1E995)


class OnnxOps:
    groups_columns = False  # a node looks up one column

    def __init__(self) -> None:
        self.writers: dict[str, Writer] = {}  # by the name of the op that each stands for
        self._made: dict[tuple[Writer, str], tf.Tensor] = {}

    def by_hand(
        self, write: Writer, inputs: Sequence[tf.Tensor], dtype: tf.DType, shape: list[int | None]
    ) -> tf.Tensor:
        """Return a tensor that TensorFlow never computes, and whose ONNX nodes `write` adds."""
        token = str(len(self.writers))
        (output,) = tf.raw_ops.PyFunc(input=inputs, token=token, Tout=[dtype], name="by_hand")
        self.writers[output.op.name] = write
        return tf.ensure_shape(output, shape)

    def _once(
        self, write: partial, x: tf.Tensor, dtype: tf.DType, shape: list[int | None]
    ) -> tf.Tensor:
        """As `by_hand`, for a step that both a column's fields and the counters take."""
        if (key := (write.func, x.name)) not in self._made:
            self._made[key] = self.by_hand(write, [x], dtype, shape)
        return self._made[key]

    def look_up(
        self,
        tokens: tf.Tensor,
        vocabularies: Sequence[pa.StringArray],
        spelling: Sequence[Rule] = (),
        owners: Owners = 0,
    ) -> tf.Tensor:
        (vocabulary,) = vocabularies
        write = partial(category_ids, spelling=spelling, vocabulary=vocabulary.to_pylist())
        return self.by_hand(write, [self.respell(tokens, vocabulary, spelling)], tf.int32, [None])

    def respell(
        self, tokens: tf.Tensor, vocabulary: pa.StringArray | None, spelling: Sequence[Rule]
    ) -> tf.Tensor:
        known = vocabulary.drop_null().to_pylist() if vocabulary and "float" in spelling else []
        write = partial(respelt, spelling=spelling, known=known)
        return self._once(write, tokens, tf.string, [None]) if spelling else tokens

    def join(self, texts: Sequence[tf.Tensor], separator: str) -> tf.Tensor:
        write = partial(keyed_onnx.joined, separator=separator)
        return self.by_hand(write, texts, tf.string, [None]) if len(texts) > 1 else texts[0]

    def keyed_rows(self, name: str, keys: tf.Tensor, width: int, dtype: tf.DType) -> tf.Tensor:
        write = partial(keyed_onnx.keyed_rows, name=name, width=width, dtype=dtype.as_numpy_dtype)
        return self.by_hand(write, [keys], dtype, [None, width])

    def bin(
        self, numbers: tf.Tensor, edges: Sequence[Sequence[float]], owners: Owners = 0
    ) -> tf.Tensor:
        (own,) = edges
        return self.by_hand(partial(bin_ids, edges=own), [numbers], tf.int32, [None])

    def calendar(
        self, times: tf.Tensor, column: str, layout: str | None, unix: bool = False
    ) -> list[tf.Tensor]:
        write = partial(calendar_onnx.calendar, column=column, layout=layout, unix=unix)
        parts = self._once(write, times, tf.int64, [calendar_onnx.PARTS, None])
        return [tf.gather(parts, place) for place in range(calendar_onnx.PARTS)]

    def split(self, cells: tf.Tensor, column: str, separator: str, filler: str) -> tf.Tensor:
        write = partial(split, column=column, separator=separator, filler=filler)
        return self.by_hand(write, [cells], tf.string, [None, None])

    def require(self, holds: tf.Tensor, fault: str, index: tf.Tensor) -> tf.Tensor:
        def write(nodes: Nodes, conditions: Name, x: Name) -> Name:
            return nodes.op("Add", x, nodes.each_or_fail(np.zeros(1, np.int32), conditions, fault))

        return self.by_hand(write, [holds[:, tf.newaxis], index], tf.int32, [None, None])

    def hash_text(
        self, tokens: tf.Tensor, buckets: int, column: str, spelling: Sequence[Rule] = ()
    ) -> tf.Tensor:
        raise cannot_hash(column)

    def find(self, wanted: tf.Tensor, keys: np.ndarray) -> tf.Tensor:
        def write(nodes: Nodes, x: Name) -> Name:
            table = {"keys_int64s": keys.tolist(), "values_int64s": range(len(keys))}
            places = nodes.op("LabelEncoder", x, domain=ML, default_int64=-1, **table)
            return nodes.cast(places, np.int32)

        return self.by_hand(write, [wanted], tf.int32, [None])

    def walk(
        self, trees: Trees, inputs: tf.Tensor, with_leaves: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        columns, column = trees_onnx.split_columns(trees, inputs)
        write = partial(trees_onnx.walk, trees=trees, column=column, with_leaves=with_leaves)
        found = self.by_hand(write, [columns], tf.float32, [None, 1 + with_leaves])
        return tf.cast(found[:, 1:], tf.int32), found[:, 0]

    def hash_ids(self, ids: Sequence[tf.Tensor], buckets: int) -> tf.Tensor:
        wide = [tf.cast(own, tf.int64) for own in ids]
        return self.by_hand(partial(cross_buckets, buckets=buckets), wide, tf.int32, [None])


def cannot_hash(column: str) -> InputError:
    return InputError(
        f'column "{column}" is hashed, and ONNX has no operator that hashes text. Train without '
        "its hash_buckets, or pass --no-onnx."
    )


def bin_ids(nodes: Nodes, numbers: Name, edges: Sequence[float]) -> Name:
    """Take float64 [U] to local ids, by a balanced tree: a binary search in one operator."""
    ids = [MISSING, *range(FIRST_VALUE, FIRST_VALUE + len(edges) + 1), MISSING]
    cuts = [-sys.float_info.max, *edges, np.inf]  # NaN is below none, and so comes last
    spans = [(0, len(cuts))]  # the first and last of the ids under each node
    splits, leaves = [], []
    for node, (first, last) in enumerate(spans):  # grows as children are found
        if first == last:
            splits.append(("LEAF", 0.0, 0, 0))
            leaves.append((node, float(ids[first])))
            continue
        middle = (first + last) // 2
        splits.append(("BRANCH_LT", cuts[middle], len(spans), len(spans) + 1))
        spans += [(first, middle), (middle + 1, last)]
    modes, thresholds, left, right = zip(*splits, strict=True)
    leaf_nodes, leaf_ids = zip(*leaves, strict=True)
    found = nodes.op(
        "TreeEnsembleRegressor",
        nodes.op("Reshape", numbers, np.array([-1, 1])),
        domain=ML,
        n_targets=1,
        nodes_treeids=[0] * len(splits),
        nodes_nodeids=range(len(splits)),
        nodes_featureids=[0] * len(splits),
        nodes_modes=modes,
        nodes_values_as_tensor=numpy_helper.from_array(np.array(thresholds)),
        nodes_truenodeids=left,
        nodes_falsenodeids=right,
        target_treeids=[0] * len(leaves),
        target_nodeids=leaf_nodes,
        target_ids=[0] * len(leaves),
        target_weights=leaf_ids,
    )
    return nodes.op("Reshape", nodes.cast(found, np.int32), np.array([-1]))


def split(nodes: Nodes, cells: Name, column: str, separator: str, filler: str) -> Name:
    """Take text [B] to entries [B, L]."""
    # One more cell makes sure that neither split has no columns.
    cells = nodes.op("Concat", cells, text(["x"]), axis=0)
    pieces, lengths = nodes.outputs("StringSplit", cells, count=2, delimiter=separator)
    shape = nodes.op("Shape", pieces)
    # With no delimiter and no split, the operator trims spaces. It can trim nothing else.
    trimmed = nodes.op("Reshape", nodes.op("StringSplit", pieces, outputs=2, maxsplit=0), shape)
    is_untrimmed = nodes.op("RegexFullMatch", trimmed, pattern=f"(?s){SPACE}.*|.*{SPACE}")
    fault = f'column "{column}" has an entry with a tab or the like at its end. Send it trimmed.'
    trimmed = nodes.require(nodes.op("Not", is_untrimmed), fault, trimmed)
    places = nodes.op("Range", np.int64(0), nodes.op("Gather", shape, np.int64(1)), np.int64(1))
    is_entry = nodes.op("Less", places, nodes.op("Unsqueeze", lengths, np.array([1])))
    entries = nodes.op("Where", is_entry, trimmed, text(filler))
    return nodes.op("Slice", entries, np.array([0]), np.array([-1]))


def cross_buckets(nodes: Nodes, *local_ids: Name, buckets: int) -> Name:
    """Hash int64 ids [B] together, as `crossed_column` does."""

    def scaled(x: Name) -> Name:
        return nodes.op("Mul", x, _CROSS_FACTOR)

    def mixed(x: Name) -> Name:
        shifted = nodes.op("BitShift", x, np.uint64(47), direction="RIGHT")
        return nodes.op("BitwiseXor", x, shifted)

    hashed = nodes.op("Identity", _CROSS_KEY)
    for ids in local_ids:
        own = scaled(mixed(scaled(nodes.cast(ids, np.uint64))))
        hashed = nodes.op("BitwiseXor", nodes.op("BitwiseXor", hashed, _CROSS_FACTOR), own)
        hashed = mixed(scaled(mixed(scaled(hashed))))
    return nodes.cast(nodes.op("Mod", hashed, np.uint64(buckets)), np.int32)


def category_ids(
    nodes: Nodes, tokens: Name, spelling: Sequence[Rule], vocabulary: list[str | None]
) -> Name:
    """Take `respelt` tokens [U] to their local ids."""
    known = {token: FIRST_VALUE + n for n, token in enumerate(vocabulary) if token is not None}
    ids = {"": MISSING} | known
    if "bytes" in spelling:
        ids |= {unescaped(token): id_ for token, id_ in ids.items()}
    found = nodes.op(
        "LabelEncoder",
        tokens,
        domain=ML,
        keys_strings=list(ids),
        values_int64s=list(ids.values()),
        default_int64=RARE,
    )
    return nodes.cast(found, np.int32)


def respelt(nodes: Nodes, tokens: Name, spelling: Sequence[Rule], known: list[str]) -> Name:
    """Operators on text are slow, so the rules run only on the tokens that they may change."""
    if not (pattern := pattern_to_respell(spelling)):
        return tokens
    found = nodes.op("NonZero", nodes.op("RegexFullMatch", tokens, pattern=pattern))
    places = nodes.op("Squeeze", found, np.array([0]))
    changed = nodes.op("Gather", tokens, places)
    if "float" in spelling:
        changed = _with_plain_floats(nodes, changed, tokens_by_value(known))
    for rule in spelling:
        changed = _respelt(nodes, changed, rule)
    return nodes.op("ScatterElements", tokens, places, changed)


def _with_plain_floats(nodes: Nodes, tokens: Name, known: dict[float, str]) -> Name:
    """ONNX can spell only an integer, so any other float is sought among the `known` values."""
    is_float = nodes.op("RegexFullMatch", tokens, pattern=FLOAT)
    numbers = nodes.cast(nodes.op("Where", is_float, tokens, text("nan")), np.float64)
    integers = nodes.cast(numbers, np.int64)
    is_integer = nodes.op("Equal", nodes.cast(integers, np.float64), numbers)
    tokens = nodes.op("Where", is_integer, nodes.cast(integers, object), tokens)
    if not known:
        return tokens
    values = sorted(known)
    below = [np.nan] * (FIRST_VALUE + 1)  # for the ids of NaN, and of a number under every edge
    places = bin_ids(nodes, numbers, values)
    is_known = nodes.op("Equal", nodes.op("Gather", np.array([*below, *values]), places), numbers)
    names = text([""] * len(below) + [known[value] for value in values])
    return nodes.op("Where", is_known, nodes.op("Gather", names, places), tokens)


def _respelt(nodes: Nodes, tokens: Name, rule: Rule) -> Name:
    for pattern, replacement in REPLACEMENTS[rule]:
        matches = nodes.op("RegexFullMatch", tokens, pattern=pattern)
        if rule == "whole":
            replaced = piece(nodes, tokens, ".")
        elif rule == "fraction":
            replaced = _without_last_zeros(nodes, tokens)
        else:
            replaced = nodes.op("Identity", text(replacement))
        tokens = nodes.op("Where", matches, replaced, tokens)
    return tokens


def _without_last_zeros(nodes: Nodes, numbers: Name) -> Name:
    """Mark the end, and cut off runs of zeros before the mark: up to 127 in all."""
    for run in (64, 32, 16, 8, 4, 2, 1):
        numbers = piece(nodes, nodes.op("StringConcat", numbers, text("|")), "0" * run + "|")
    return piece(nodes, numbers, "|")
