"""Write a session's variables to disk, with no copy of them in memory."""

from pathlib import Path

import tensorflow as tf


def prepare_to_save() -> None:
    """Once rows have been gathered from a variable, each read makes a copy, until this op runs."""
    for variable in tf.compat.v1.global_variables():
        with tf.device(variable.device):
            tf.raw_ops.DisableCopyOnRead(resource=variable.handle)


def save(
    saver: tf.compat.v1.train.Saver,
    variables: list[tf.Variable],
    session: tf.compat.v1.Session,
    prefix: Path,
) -> None:
    users = (op for variable in variables for op in variable.handle.consumers())
    session.run([op for op in users if op.type == "DisableCopyOnRead"])
    try:
        saver.save(session, str(prefix), write_meta_graph=False, write_state=False)
    except tf.errors.OutOfRangeError as error:
        # TensorFlow's name for a file too large, which Estimator would take for the input's end.
        raise OSError(error.message) from error
