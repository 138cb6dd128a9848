"""The tasks that follow the chief: workers, parameter servers and the evaluator."""

import functools
import threading
from typing import Any

import tensorflow as tf

from ctr_estimator.cluster.heartbeats import (
    POLL_SECONDS,
    Heartbeat,
    MemberHeartbeats,
    Place,
    Round,
    Validation,
    wait_until,
)
from ctr_estimator.cluster.server import start_server, supervise
from ctr_estimator.cluster.trainer import TrainerHook
from ctr_estimator.cluster.validation import deliver_slice
from ctr_estimator.data.held_out import VALIDATION
from ctr_estimator.estimator import Model
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.migrations.prepared import load_prepared
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.scorer import EvalGraph
from ctr_estimator.scoring.summaries import evaluate_to
from ctr_estimator.system import runtime
from ctr_estimator.system.console import Console, number
from ctr_estimator.train.pipeline import use_kernel
from input_fn.manifest import Prepared


def work(heartbeats: MemberHeartbeats, console: Console) -> None:
    """A worker trains on its partition of each round that the chief announces."""
    start_server(heartbeats.cluster, console)
    supervise(functools.partial(_follow_chiefs, heartbeats, console), heartbeats.is_dismissed)


def hold_tables(heartbeats: MemberHeartbeats, console: Console) -> None:
    """A parameter server's whole job. The trainers send it everything that it runs."""
    start_server(heartbeats.cluster, console)
    wait_until(heartbeats.is_dismissed)


def follow_checkpoints(heartbeats: MemberHeartbeats, console: Console) -> None:
    """An evaluator scores each newest checkpoint for TensorBoard. The chief does not need it."""
    scored = set[str]()

    def catch_up() -> bool:
        dismissed = heartbeats.is_dismissed()
        if (orders := heartbeats.orders) and orders.round:
            run = RunDir.open(heartbeats.directory)
            if (latest := run.state.progress.latest) and latest not in scored:
                scored.add(latest)
                _score(run, latest, console)
        return dismissed

    wait_until(catch_up)


def _score(run: RunDir, checkpoint: str, console: Console) -> None:
    model, prepared = _load_model(run)
    try:
        version = Version(run, model, run.path / checkpoint, prepared.folder)
        metrics = evaluate_to("eval_evaluator", version, VALIDATION, console, None)
    except (tf.errors.OpError, ValueError):
        if RunDir.open(run.path).state.progress.latest == checkpoint:
            raise
        return  # the chief has deleted it for a newer one
    console.say(f"{checkpoint}: valid NE {number(metrics['ne'])}")


def _load_model(run: RunDir) -> tuple[Model, Prepared]:
    """Return what the chief has chosen, on stock ops. The options of this process play no part."""
    assert run.state.prepared and run.state.settings
    prepared = load_prepared(run.path / run.state.prepared)
    model = Model(run.state.config.model, prepared.schema, run.state.settings)
    threads = run.state.config.threads or runtime.default_threads()
    return model.with_settings(fused=False, threads=threads), prepared


def _follow_chiefs(heartbeats: MemberHeartbeats, console: Console, stop: threading.Event) -> None:
    """A restarted chief may have prepared the run anew, so each chief gets a new graph."""
    while not stop.wait(POLL_SECONDS):
        if (orders := heartbeats.orders) and orders.round:
            run = RunDir.open(heartbeats.directory)
            model, prepared = _load_model(run)
            model = model.with_settings(fused=use_kernel(run.state.config, console))
            hook = _WorkerHook(model, prepared, heartbeats, orders.token)
            console.say(f"{heartbeats.cluster.task} trains on {hook.records.rows:,} rows an epoch.")
            if hook.records.rows:
                hook.train_partitions(heartbeats.directory, stop)
            else:
                while not stop.wait(POLL_SECONDS) and hook.orders:
                    pass


class _WorkerHook(TrainerHook):
    def __init__(
        self, model: Model, prepared: Prepared, heartbeats: MemberHeartbeats, chief: str
    ) -> None:
        super().__init__(model, heartbeats.cluster, prepared)
        self._heartbeats, self._chief = heartbeats, chief
        ((self._partition, self.records),) = self.partitions.items()
        self._delivered: Validation | None = None

    @property
    def orders(self) -> Heartbeat | None:
        """None once the chief has been replaced."""
        orders = self._heartbeats.orders
        return orders if orders and orders.token == self._chief else None

    def begin(self) -> None:
        super().begin()
        self._graph = EvalGraph(self._model, len(self._cluster.servers))
        # Estimator would look for the chief's variables only every 30 s. Claim that they are ready,
        # and do the looking here.
        v1 = tf.compat.v1
        self._unready = v1.report_uninitialized_variables(v1.global_variables())
        for key in (v1.GraphKeys.READY_OP, v1.GraphKeys.READY_FOR_LOCAL_INIT_OP):
            v1.add_to_collection(key, tf.constant([], tf.string))

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        super().after_create_session(session, coord)
        while self._round() and session.run(self._unready).size:
            self._stop.wait(POLL_SECONDS)

    def next_place(self, context: tf.estimator.SessionRunContext) -> Place | None:
        while announced := self._round():
            place = announced.reaching(self.place).place(self._partition)
            if place.sums.rows < self.records.rows:
                return place
            self._validate_if_asked(context.session)
            self._stop.wait(POLL_SECONDS)
        return None

    def after_step(self, context: tf.estimator.SessionRunContext, rows: int) -> None:
        super().after_step(context, rows)
        self._heartbeats.post(place=self.place)

    def _validate_if_asked(self, session: tf.compat.v1.Session) -> None:
        request = self._validation()
        if request and request != self._delivered and self._partition < request.trainers:
            self._graph.session = session
            deliver_slice(
                self._graph,
                self._prepared.valid,
                self._partition,
                request,
                is_wanted=lambda: self._validation() == request,
            )
            self._delivered = request

    def _validation(self) -> Validation | None:
        return orders.validation if (orders := self.orders) and self._round() else None

    def _round(self) -> Round | None:
        """Return None once there is no more to do for this chief."""
        return orders.round if (orders := self.orders) and not self._stop.is_set() else None
