"""Start training from the weights of a version whose schema has since been extended."""

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from ctr_estimator.estimator import Model
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.version import Version
from ctr_estimator.train.checkpoints import save_checkpoint
from ctr_estimator.train.defaults import default_settings
from ctr_estimator.train.epochs import Context, CountingHook
from ctr_estimator.train.offload import OffloadingSaver
from feature_builder.inference.extend import earlier_ids
from input_fn.dataset import input_fn
from input_fn.manifest import Prepared
from model_fn.core.averaging import RUNNING
from model_fn.core.tables import pieces
from model_fn.output import Output
from model_fn.settings import Settings


class _TableRows(NamedTuple):
    """Some rows of a table. To `write` others in their place, feed those as `read`."""

    read: tf.Tensor
    write: tf.Operation

    @classmethod
    def of(cls, table: tf.Variable, ids: tf.Tensor) -> Self:
        read = tf.gather(table, ids)
        write = tf.raw_ops.ResourceScatterUpdate(resource=table.handle, indices=ids, updates=read)
        return cls(read, write)


class WarmStartHook(CountingHook):
    """Loads a version's weights, learns from some batches, and saves a checkpoint in `run`.

    A new or reused id takes the weights of its field's OOV id, which stood for its value until now.
    Its optimizer state is that of an id that has learned nothing, or it would hardly move.
    `linear_offsets` are then added to the linear weights, by id.
    """

    def __init__(
        self,
        run: RunDir,
        source: Version,
        model: Model,
        tag: str,
        advance: Callable[[int], None] = lambda rows: None,
        linear_offsets: dict[int, float] | None = None,
    ) -> None:
        super().__init__()
        self._run, self._model, self._tag, self._advance = run, model, tag, advance
        self._source = source
        self._old_size, self._linear_offsets = source.model.layout.size, linear_offsets or {}
        self._earlier, self._is_same = earlier_ids(source.model.schema, model.schema)
        self._hashed_rows = _expired_hashed_rows(source.model, self._earlier[self._is_same])

    def learn(self, batches: Callable[[], tf.data.Dataset]) -> str:
        """Return the checkpoint's name."""
        with self._run.scratch() as self._scratch:
            self.train(self._model.estimator(self._scratch), batches)
        return self._checkpoint

    def begin(self) -> None:
        super().begin()
        # A large average need not be carried over, since the first validation replaces it.
        OffloadingSaver.if_needed(self._scratch)
        self._variables = {each.op.name: each for each in tf.compat.v1.global_variables()}
        self._ids = tf.compat.v1.placeholder(tf.int32, [None])
        self._rows = {
            name: _TableRows.of(variable, self._ids)
            for name, variable in self._variables.items()
            if variable.shape.as_list()[:1] == [len(self._earlier)]
        }

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        # Learning goes on from the served average, with the optimizer state of the running weights.
        saved = self._source.variables
        saved_as = {name.replace(RUNNING, ""): name for name in saved if not name.endswith(RUNNING)}
        for name in self._variables:
            if saved_name := saved_as.get(name.replace(RUNNING, "")):  # not another optimizer's
                self._load(session, name, self._source.table(saved_name))

    def after_step(self, context: Context, rows: int) -> None:
        self._advance(rows)

    def end(self, session: tf.compat.v1.Session) -> None:
        self._checkpoint = save_checkpoint(self._run, session, self._source.scope + self._tag)

    def _load(self, session: tf.compat.v1.Session, name: str, old: np.ndarray) -> None:
        variable = self._variables[name]
        if name not in self._rows or old.shape[:1] != (self._old_size,):
            if (stale := self._hashed_rows.get(name.partition("/")[0])) is not None:
                old = old.copy()
                old[stale] = session.run(variable)[stale]
            session.run(variable.initializer, {variable.initializer.inputs[1]: old})
            return
        is_weight = variable.trainable or name + RUNNING in self._variables
        rows, row_shape = self._rows[name], tuple(variable.shape[1:])
        # FFM's rows are of another width where the number of trees differs.
        common = [slice(min(sizes)) for sizes in zip(old.shape[1:], row_shape, strict=True)]
        carried = np.flatnonzero(self._earlier >= 0 if is_weight else self._is_same)
        for ids in pieces(carried, row_shape):
            new = session.run(rows.read, {self._ids: ids}).copy()
            new[:, *common] = old[self._earlier[ids], *common]
            session.run(rows.write, {self._ids: ids, rows.read: new})
        if name == "w" and self._linear_offsets:
            feed = {self._ids: list(self._linear_offsets)}
            moved = session.run(rows.read, feed) + list(self._linear_offsets.values())
            session.run(rows.write, feed | {rows.read: moved})


def _expired_hashed_rows(old: Model, kept: np.ndarray) -> dict[str, np.ndarray]:
    """Return, for the tables that ids reach through a hash, the rows of those that are not kept."""
    if not old.spec.hashed_rows:
        return {}
    expired = np.setdiff1d(np.flatnonzero(old.layout.counts), kept)
    rows_of = pkgutil.resolve_name(old.spec.hashed_rows)
    return rows_of(old.layout, old.settings, expired) if len(expired) else {}


def inherited_settings(source: Version, given: dict[str, Any]) -> Settings:
    """Return what the source's search came to, under whatever is given."""
    settings = source.model.settings
    if given["optimizer"] != settings.optimizer:  # whose rates would not suit
        usual = default_settings(source.model.name, given, source.model.layout, rows=1)
        rates = usual.model_dump(include={"learning_rate", "linear_rate"})
        settings = settings.model_copy(update=rates)
    settings = settings.model_copy(update={"output": Output()} | given)
    # An update takes no average, but training does.
    trained = source.run.state.learning_of(source.member).settings
    averaged = bool(trained and trained.averaged) and settings.is_plain_adagrad
    return settings.model_copy(update={"averaged": averaged})


def save_first_checkpoint(run: RunDir, source: Version, model: Model, prepared: Prepared) -> str:
    """Training, on one machine or on a cluster, then resumes from it as from any other."""
    hook = WarmStartHook(run, source, model, "warm-")
    return hook.learn(lambda: input_fn(prepared.train).take(0))
