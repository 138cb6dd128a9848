"""Make one version of several. In its checkpoint, each of them has a scope of its own."""

from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

from ctr_estimator.estimator import Model
from ctr_estimator.run import files
from ctr_estimator.run.checkpoint import save_op
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.version import Version
from feature_builder.ops.tensorflow import session_config
from feature_builder.schema import Schema
from model_fn.core.averaging import RUNNING

_STEP = tf.compat.v1.GraphKeys.GLOBAL_STEP


def joined_members(members: Mapping[str, Version], checkpoint: str) -> Version:
    """Return their blend, whose output has yet to be fitted."""
    first = next(iter(members.values()))
    settings = {name: own.model.settings for name, own in members.items()}
    model = Model.of_members(first.run.state.config.model, first.model.schema, settings)
    return _joined(model, members, checkpoint)


def joined_labels(labels: Mapping[str, Version], schema: Schema, checkpoint: str) -> Version:
    name = next(iter(labels.values())).model.name
    settings = {key: own.model.settings for key, own in labels.items()}
    return _joined(Model.of_labels(name, schema, settings), labels, checkpoint)


def _joined(model: Model, parts: Mapping[str, Version], checkpoint: str) -> Version:
    first = next(iter(parts.values()))
    _merge_checkpoints(first.run, {name: own.checkpoint for name, own in parts.items()}, checkpoint)
    return Version(first.run, model, first.run.path / checkpoint, first.prepared)


def _merge_checkpoints(run: RunDir, members: Mapping[str, Path], merged: str) -> None:
    """Write the checkpoint named `merged`. One member at a time is in memory."""
    run.owned.claim_checkpoint(merged)
    steps = sum(tf.train.load_variable(str(each), _STEP) for each in members.values())
    with (
        run.scratch() as scratch,
        tf.Graph().as_default(),
        tf.compat.v1.Session(config=session_config()) as session,
    ):
        parts = [str(scratch / str(number)) for number in range(1 + len(members))]
        session.run(save_op(parts[0], [_STEP], [tf.constant(steps, tf.int64)]))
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
            session.run(save_op(part, [f"{member}/{name}" for name in names], tensors))
        prefix = run.path / merged
        session.run(
            tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=parts, destination_prefix=str(prefix), delete_old_dirs=False
            )
        )
    files.flush([*prefix.parent.glob(f"{prefix.name}.*"), prefix.parent])
