"""Tokens as 63-bit fingerprints, which keep a graph small however long the tokens are."""

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tensorflow.python.eager import context


def fingerprint(tokens: tf.Tensor) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(tokens, 2**63 - 1)


def fingerprints_of(tokens: pa.StringArray) -> np.ndarray:
    """Compute fingerprints now, even while a graph is being built."""
    with context.eager_mode(), tf.device("/cpu:0"):
        return fingerprint(unpack(*pack(tokens))).numpy()


def pack(tokens: pa.StringArray) -> tuple[bytes, np.ndarray, np.ndarray]:
    """Return Arrow's own text, starts and lengths: TensorFlow takes them with no Python strings."""
    _, offsets, text = tokens.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(tokens) + 1, tokens.offset * 4)
    return text.to_pybytes(), bounds[:-1], np.diff(bounds)


def unpack(text: tf.Tensor, starts: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(text, starts, lengths)
