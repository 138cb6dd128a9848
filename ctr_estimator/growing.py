"""Carry a checkpoint over to a schema that has more ids."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from feature_builder.growth import parent_ids
from feature_builder.schema import Schema
from model_fn.averaging import RUNNING

_TABLES_BY_ID = ("w", "v")


def write_grown_checkpoint(
    checkpoint: Path, old: Schema, new: Schema, accumulator: float, folder: Path
) -> None:
    """Make `folder` one that Estimator resumes from.

    A new id takes the weights of its field's rare id, which stood for it until now. Its optimizer
    state is that of an id that has learned nothing, or it would hardly move.
    """
    reader, parents = tf.train.load_checkpoint(str(checkpoint)), parent_ids(old, new)
    arrays = {}
    for saved_name in reader.get_variable_to_shape_map():
        if saved_name.endswith(RUNNING):
            continue  # learning goes on from the served average
        name, array = saved_name.replace(RUNNING, ""), reader.get_tensor(saved_name)
        table, _, slot = name.partition("/")
        if table in _TABLES_BY_ID and not slot:
            array = np.concatenate([array, array[parents]])
        elif table in _TABLES_BY_ID:
            fresh = np.full(
                (len(parents), *array.shape[1:]), accumulator * (slot == "accumulator"), array.dtype
            )
            array = np.concatenate([array, fresh])
        arrays[name] = array
    prefix = str(folder / "model.ckpt")
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(arrays),
        shape_and_slices=[""] * len(arrays),
        tensors=list(arrays.values()),
    )
    tf.compat.v1.train.update_checkpoint_state(str(folder), str(Path(prefix).resolve()))
