"""Put the checkpoints of members into one, where each has a scope of its own."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import tensorflow as tf

from ctr_estimator.run import files
from ctr_estimator.run.directory import RunDir
from feature_builder.ops.tensorflow import session_config
from model_fn.core.averaging import RUNNING

_STEP = tf.compat.v1.GraphKeys.GLOBAL_STEP


def merge_checkpoints(run: RunDir, members: Mapping[str, Path], merged: str) -> None:
    """Write the checkpoint named `merged`. One member at a time is in memory."""
    run.owned.claim_checkpoint(merged)
    steps = sum(tf.train.load_variable(str(each), _STEP) for each in members.values())
    with (
        run.scratch() as scratch,
        tf.Graph().as_default(),
        tf.compat.v1.Session(config=session_config()) as session,
    ):
        parts = [str(scratch / str(number)) for number in range(1 + len(members))]
        session.run(_saved(parts[0], [_STEP], [tf.constant(steps, tf.int64)]))
        for part, (member, source) in zip(parts[1:], members.items(), strict=True):
            dtypes = tf.train.load_checkpoint(str(source)).get_variable_to_dtype_map()
            # Learning goes on from the averages, so the running weights are of no more use.
            names = [name for name in sorted(dtypes) if not name.endswith(RUNNING)]
            tensors = tf.raw_ops.RestoreV2(
                prefix=str(source),
                tensor_names=names,
                shape_and_slices=[""] * len(names),
                dtypes=[dtypes[name] for name in names],
            )
            session.run(_saved(part, [f"{member}/{name}" for name in names], tensors))
        prefix = run.path / merged
        session.run(
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=parts, destination_prefix=str(prefix), delete_old_dirs=False
            )
        )
    files.flush([*prefix.parent.glob(f"{prefix.name}.*"), prefix.parent])


def _saved(prefix: str, names: Sequence[str], tensors: Sequence[tf.Tensor]) -> tf.Operation:
    return tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=names, shape_and_slices=[""] * len(names), tensors=tensors
    )
