"""Read, check and write a checkpoint's tensors, without the graph of its model."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from feature_builder.errors import stored
from feature_builder.ops.tensorflow import session_config


def read_tensor(prefix: Path, name: str) -> np.ndarray:
    (tensor,) = _read_tensors(prefix, [name])
    return tensor


def _read_tensors(prefix: Path, names: Sequence[str]) -> Iterator[np.ndarray]:
    """Yield them one at a time. Unlike `tf.train.load_variable`, this makes no second copy."""
    dtypes = tf.train.load_checkpoint(str(prefix)).get_variable_to_dtype_map()
    with tf.Graph().as_default() as graph:
        name_input = tf.compat.v1.placeholder(tf.string, [1])
        restored = {
            dtype: tf.raw_ops.RestoreV2(
                prefix=str(prefix), tensor_names=name_input, shape_and_slices=[""], dtypes=[dtype]
            )[0]
            for dtype in {dtypes[name] for name in names}
        }
    with contextlib.closing(tf.compat.v1.Session(graph=graph, config=session_config())) as session:
        for name in names:
            yield np.asarray(session.run(restored[dtypes[name]], {name_input: [name]}))


def check_checkpoint(prefix: Path, only_its_end: bool = False) -> None:
    """Read every tensor, which has a checksum. Estimator would take a lost checkpoint for none.

    They lie in the order of their names, so the last one shows whether a file was cut short.
    """
    with stored(Path(f"{prefix}.index")):
        names = tf.train.load_checkpoint(str(prefix)).get_variable_to_shape_map()
    wanted = sorted(names)[-1:] if only_its_end else list(names)
    shards = sorted(prefix.parent.glob(f"{prefix.name}.data-*"))
    with stored(shards[0] if len(shards) == 1 else Path(f"{prefix}.data-*")):
        collections.deque(_read_tensors(prefix, wanted), maxlen=0)


def write_tensors(prefix: Path, tensors: Mapping[str, np.ndarray]) -> None:
    with tf.Graph().as_default(), tf.compat.v1.Session(config=session_config()) as session:
        inputs = [tf.compat.v1.placeholder(array.dtype) for array in tensors.values()]
        feed = dict(zip(inputs, tensors.values(), strict=True))
        session.run(save_op(str(prefix), list(tensors), inputs), feed)


def save_op(prefix: str, names: Sequence[str], tensors: Sequence[tf.Tensor]) -> tf.Operation:
    return tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=tensors
    )
