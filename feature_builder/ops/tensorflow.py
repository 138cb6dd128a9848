"""The primitives in stock TensorFlow ops. `Ops` describes each of them."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import tensorflow as tf

from feature_builder.batch import FIRST_VALUE, MISSING, RARE
from feature_builder.forest import Trees
from feature_builder.ops import Owners, calendar_tensorflow, keyed_tensorflow, trees_tensorflow
from feature_builder.ops.tensorflow_floats import with_plain_floats
from feature_builder.parsing.lists import SPACE
from feature_builder.parsing.spellings import REPLACEMENTS, Rule, pattern_to_respell

_ESCAPED = [bytes([byte]).decode("ascii", "backslashreplace") for byte in range(256)]


class TensorFlowOps:
    groups_columns = True  # so that a wide log has a small graph

    def __init__(self, tables: Path | None = None) -> None:
        self._tables = tables  # the folder of the `Keyed` tables' files

    def look_up(
        self,
        tokens: tf.Tensor,
        vocabularies: Sequence[pa.StringArray],
        spelling: Sequence[Rule] = (),
        owners: Owners = 0,
    ) -> tf.Tensor:
        """One table holds them all. A token's key is its fingerprint less its column's number."""
        keys, ids = [], []
        for owner, known in enumerate(vocabularies):
            tokens_and_gap = pa.concat_arrays([pa.array([""]), known.drop_null()])
            keys.append(fingerprints_of(tokens_and_gap) - owner)
            places = np.flatnonzero(known.is_valid())
            ids.append(np.append(MISSING, FIRST_VALUE + places).astype(np.int32))
        entries = tf.lookup.KeyValueTensorInitializer(np.concatenate(keys), np.concatenate(ids))
        table = tf.lookup.StaticHashTable(entries, RARE)
        return table.lookup(fingerprint(respelt(tokens, spelling)) - tf.cast(owners, tf.int64))

    def respell(
        self, tokens: tf.Tensor, vocabulary: pa.StringArray | None, spelling: Sequence[Rule]
    ) -> tf.Tensor:
        return respelt(tokens, spelling)

    def join(self, texts: Sequence[tf.Tensor], separator: str) -> tf.Tensor:
        return tf.strings.join(list(texts), separator) if len(texts) > 1 else texts[0]

    def keyed_rows(self, name: str, keys: tf.Tensor, width: int, dtype: tf.DType) -> tf.Tensor:
        if self._tables is None:
            return tf.fill(
                [tf.size(keys), width], tf.constant("" if dtype == tf.string else np.nan, dtype)
            )
        return keyed_tensorflow.keyed_rows(self._tables, name, keys, width, dtype)

    def bin(
        self, numbers: tf.Tensor, edges: Sequence[Sequence[float]], owners: Owners = 0
    ) -> tf.Tensor:
        """Not `bucketized_column`, which compares in float32 and gives NaN the top bin.

        A number is ranked among the edges of all the columns, and that rank among its own column's.
        """
        every_edge = np.unique(np.concatenate([[-np.inf], *edges]))
        room = len(every_edge) + 1  # for one column's ranks
        own_ranks = [
            owner * room + np.searchsorted(every_edge, [-np.inf, *own], "right")
            for owner, own in enumerate(edges)
        ]
        edges_before = np.cumsum([0, *map(len, own_ranks)], dtype=np.int32)
        ranks = tf.cast(_passed(every_edge, numbers), tf.int64) + room * tf.cast(owners, tf.int64)
        passed = _passed(np.concatenate(own_ranks), ranks) - tf.gather(edges_before, owners)
        return tf.where(tf.math.is_finite(numbers), passed - 1 + FIRST_VALUE, MISSING)

    def calendar(
        self, times: tf.Tensor, column: str, layout: str | None, unix: bool = False
    ) -> list[tf.Tensor]:
        return calendar_tensorflow.calendar(times, column, layout, unix)

    def split(self, cells: tf.Tensor, column: str, separator: str, filler: str) -> tf.Tensor:
        places, pieces, shape = tf.raw_ops.StringSplitV2(input=cells, sep=separator)
        trimmed = tf.strings.regex_replace(pieces, f"^{SPACE}+|{SPACE}+$", "")
        entries = tf.sparse.to_dense(tf.SparseTensor(places, trimmed, shape), filler)
        return tf.ensure_shape(entries, [None, None])

    def require(self, holds: tf.Tensor, fault: str, index: tf.Tensor) -> tf.Tensor:
        row = tf.strings.reduce_join(tf.as_string(tf.where(~holds)[:1, 0] + 1))
        message = tf.strings.join(["row ", row, f": {fault}"])
        refusal = tf.raw_ops.Assert(condition=tf.reduce_all(holds), data=[message])
        with tf.control_dependencies([refusal]):
            return tf.identity(index)

    def hash_text(
        self, tokens: tf.Tensor, buckets: int, column: str, spelling: Sequence[Rule] = ()
    ) -> tf.Tensor:
        tokens = respelt(tokens, spelling)
        found = tf.cast(tf.strings.to_hash_bucket_fast(tokens, buckets), tf.int32)
        return tf.where(tf.equal(tokens, ""), MISSING, found + FIRST_VALUE)

    def find(self, wanted: tf.Tensor, keys: np.ndarray) -> tf.Tensor:
        entries = tf.lookup.KeyValueTensorInitializer(keys, np.arange(len(keys), dtype=np.int32))
        return tf.lookup.StaticHashTable(entries, -1).lookup(wanted)

    def walk(
        self, trees: Trees, inputs: tf.Tensor, with_leaves: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        leaves, margin = trees_tensorflow.walk(trees, inputs)
        return leaves[:, :with_leaves], margin

    def hash_ids(self, ids: Sequence[tf.Tensor], buckets: int) -> tf.Tensor:
        columns = [tf.cast(own, tf.int64)[:, tf.newaxis] for own in ids]
        return tf.cast(tf.sparse.cross_hashed(columns, buckets).values, tf.int32)


def _passed(edges: np.ndarray, values: tf.Tensor) -> tf.Tensor:
    """Count the rising edges that each value has reached."""
    found = tf.raw_ops.UpperBound(sorted_inputs=edges[np.newaxis], values=values[tf.newaxis])
    return tf.reshape(found, [-1])


def respelt(tokens: tf.Tensor, rules: Sequence[Rule]) -> tf.Tensor:
    """As `spellings.respelt`, on tokens [U]."""
    if pattern := pattern_to_respell(rules):
        places = tf.where(tf.strings.regex_full_match(tokens, pattern))
        changed = _replaced(tf.gather_nd(tokens, places), rules)
        tokens = tf.tensor_scatter_nd_update(tokens, places, changed)
    if "bytes" not in rules:
        return tokens
    lengths = tf.strings.length(tokens)
    codes = tf.io.decode_raw(tf.strings.reduce_join(tokens), tf.uint8)
    owners = tf.repeat(tf.range(tf.size(tokens)), lengths)
    pieces = tf.gather(_ESCAPED, tf.cast(codes, tf.int32))
    joined = tf.strings.unsorted_segment_join(pieces, owners, tf.size(tokens))
    return tf.ensure_shape(joined, [None])


def _replaced(tokens: tf.Tensor, rules: Sequence[Rule]) -> tf.Tensor:
    if "float" in rules:
        tokens = with_plain_floats(tokens)
    for rule in rules:
        for pattern, replacement in REPLACEMENTS[rule]:
            tokens = tf.strings.regex_replace(tokens, pattern, replacement, replace_global=False)
    return tokens


def fingerprint(tokens: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(tokens, 2**63 - 1)


def fingerprints_of(tokens: pa.StringArray) -> np.ndarray:
    """Compute fingerprints now, whichever graph the caller is building."""
    return _fingerprinter()(*pack(tokens))


@functools.cache
def _fingerprinter() -> Callable[..., np.ndarray]:
    with tf.Graph().as_default(), tf.device("/cpu:0"):
        packed = [tf.compat.v1.placeholder(dtype) for dtype in (tf.string, tf.int32, tf.int32)]
        return tf.compat.v1.Session().make_callable(fingerprint(unpack(*packed)), packed)


def pack(tokens: pa.StringArray) -> tuple[bytes, np.ndarray, np.ndarray]:
    """Return Arrow's own text, starts and lengths: TensorFlow takes them with no Python strings."""
    _, offsets, text = tokens.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(tokens) + 1, tokens.offset * 4)
    return text.to_pybytes(), bounds[:-1], np.diff(bounds)


def unpack(text: tf.Tensor, starts: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(text, starts, lengths)


def session_config() -> tf.compat.v1.ConfigProto:
    """Graph optimisation takes longer than it saves on graphs of lookups and gathers."""
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return config
