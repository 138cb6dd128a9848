"""Write a training session's variables to a checkpoint, or copy them in memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tensorflow as tf

from ctr_estimator.run import files
from ctr_estimator.run.directory import RunDir
from ctr_estimator.system.memory import memory_at_hand

_LARGEST_COPY = 300e6  # bytes


Copy = dict[str, np.ndarray]  # of all variables, by name


def save_checkpoint(run: RunDir, session: tf.compat.v1.Session, tag: str = "") -> str:
    """Write the session's variables to disk, and return the name to commit them by."""
    (saver,) = session.graph.get_collection(tf.compat.v1.GraphKeys.SAVERS)
    with writing(run, name := checkpoint_name(step_of(session), tag)) as prefix:
        save_variables(saver, _variables(session.graph), session, prefix)
    return name


@contextmanager
def writing(run: RunDir, name: str) -> Iterator[Path]:
    prefix = run.path / name
    prefix.parent.mkdir(exist_ok=True)
    run.owned.claim_checkpoint(name)
    yield prefix
    files.flush([*prefix.parent.glob(f"{prefix.name}.*"), prefix.parent])


def can_be_copied(graph: tf.Graph) -> bool:
    """Tell whether a few copies of its variables would take little of the free memory."""
    return bytes_in(graph) <= min(_LARGEST_COPY, memory_at_hand() / 16)


def copy_of(session: tf.compat.v1.Session) -> Copy:
    return session.run({each.op.name: each for each in _variables(session.graph)})


def bytes_in(graph: tf.Graph) -> int:
    return sum(each.shape.num_elements() * each.dtype.size for each in _variables(graph))


def checkpoint_name(step: int, tag: str) -> str:
    return f"checkpoints/model.ckpt-{tag.replace('/', '-')}{step}"


def step_of(session: tf.compat.v1.Session) -> int:
    return int(session.run(tf.compat.v1.train.get_global_step(session.graph)))


def _variables(graph: tf.Graph) -> list[tf.Variable]:
    return graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES)


def prepare_to_save() -> None:
    """Once rows have been gathered from a variable, each read makes a copy, until this op runs."""
    for variable in tf.compat.v1.global_variables():
        with tf.device(variable.device):
            tf.raw_ops.DisableCopyOnRead(resource=variable.handle)


def save_variables(
    saver: tf.compat.v1.train.Saver,
    variables: list[tf.Variable],
    session: tf.compat.v1.Session,
    prefix: Path,
) -> None:
    """Make no copy of them in memory. The graph must have had `prepare_to_save`."""
    users = (op for variable in variables for op in variable.handle.consumers())
    session.run([op for op in users if op.type == "DisableCopyOnRead"])
    try:
        saver.save(session, str(prefix), write_meta_graph=False, write_state=False)
    except tf.errors.OutOfRangeError as error:
        # TensorFlow's name for a file too large, which Estimator would take for the input's end.
        raise OSError(error.message) from error
