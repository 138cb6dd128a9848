"""Loads the compiled ops."""

import functools
from pathlib import Path
from types import ModuleType

import tensorflow as tf

PATH = Path(__file__).with_name("libctr_ops.so")


def ops() -> ModuleType:
    loaded = load()
    if isinstance(loaded, str):
        raise RuntimeError(f"cannot use the fused kernels: {loaded}")
    return loaded


@functools.cache
def load() -> ModuleType | str:
    """Return the module of ops, or the reason that there is none."""
    if not PATH.exists():
        return "the C++ ops were not built (the install found no working compiler)"
    try:
        return tf.load_op_library(str(PATH))
    except tf.errors.OpError as error:
        return f"the C++ ops did not load ({error.message})"


def given(*tensors: tf.Tensor | None) -> list[tf.Tensor]:
    """Return the input list of these. Variables go by their handles, so nothing copies them."""
    present = [each for each in tensors if each is not None]
    return [each.handle if isinstance(each, tf.Variable) else each for each in present]
