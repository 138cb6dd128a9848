"""The chief takes one machine's steps of `train`, and divides the epochs among the trainers."""

import functools
import time
from pathlib import Path
from typing import Any

import tensorflow as tf
from pydantic import BaseModel

from ctr_estimator.cluster.heartbeats import (
    POLL_SECONDS,
    ChiefHeartbeats,
    Place,
    Round,
    Sums,
    wait_until,
)
from ctr_estimator.cluster.server import is_listening, start_server, supervise
from ctr_estimator.cluster.trainer import TrainerHook
from ctr_estimator.cluster.validation import ClusterValidator
from ctr_estimator.config import Config
from ctr_estimator.data.prepare_run import prepare_run
from ctr_estimator.estimator import Model
from ctr_estimator.export import onnx
from ctr_estimator.run import files
from ctr_estimator.run.directory import RunDir
from ctr_estimator.system.console import Console
from ctr_estimator.system.signals import interrupt
from ctr_estimator.train import one_model, pipeline
from ctr_estimator.train.epochs import Context, EpochHook
from ctr_estimator.train.recorders import Recorder, summary_steps
from feature_builder.errors import InputError
from input_fn.files import list_files
from input_fn.manifest import Prepared


def lead(
    heartbeats: ChiefHeartbeats, config: Config, console: Console, *, overwrite: bool
) -> pipeline.Summary:
    cluster = heartbeats.cluster
    list_files([*config.data, *config.valid, *config.test])
    fused = one_model.use_kernel(config, console)
    if config.onnx:
        onnx.check_options(config)
    # The parameter servers write their own parts of a checkpoint, from any working directory.
    with RunDir.writing(config.directory.absolute(), create=config) as run:
        # A new run learns of a missing task before it prepares any data. A run with a checkpoint
        # may have only its export left, for which it needs nobody, and its workers may have ended.
        is_new = overwrite or not run.state.progress.latest
        if is_new:
            _form_cluster(heartbeats, console)
        trainers, servers = len(cluster.trainers), len(cluster.servers)
        prepared = prepare_run(run, config, console, overwrite=overwrite, trainers=trainers)
        model = one_model.choose_settings(run, prepared, console, fused=fused, machines=servers)
        if one_model.resume(run, model, prepared, console):
            if not is_new:
                _form_cluster(heartbeats, console)
            run.commit()  # the workers read the settings there
            _train_epochs(run, model, prepared, heartbeats, console)
        if not overwrite:  # with which a restarted chief would train again, and need them
            heartbeats.dismiss("worker")
        one_model.show_ending(run, prepared, console)
        return pipeline.finish(run, model, prepared, console)


def _form_cluster(heartbeats: ChiefHeartbeats, console: Console) -> None:
    """Wait until every task both writes to the run directory and answers on its port."""
    start_server(heartbeats.cluster, console)
    cluster, deadline = heartbeats.cluster, time.monotonic() + heartbeats.timeout
    missing = {task: at for task, at in cluster.addresses.items() if task != cluster.task}

    def has_formed() -> bool:
        for task, address in list(missing.items()):
            if heartbeats.has_arrived(task) and is_listening(address):
                del missing[task]
        if missing and time.monotonic() > deadline:
            names = ", ".join(f"{task} ({address})" for task, address in missing.items())
            raise InputError(
                f"{names} did not arrive in {heartbeats.timeout:g} s. Start every task on the same "
                "shared --model-dir with its port open to the others, or raise --cluster-timeout."
            )
        return not missing

    wait_until(has_formed)


def _train_epochs(
    run: RunDir, model: Model, prepared: Prepared, heartbeats: ChiefHeartbeats, console: Console
) -> None:
    trainers = len(heartbeats.cluster.trainers)
    recorder = _ClusterRecorder(run, console, trainers)
    hook = _ChiefHook(model, prepared, heartbeats, recorder, console)
    if idle := trainers - hook.busy:
        console.warn(
            f"the data was prepared in too few shards, so {idle} of {trainers} trainers "
            "have no rows. Pass --overwrite to start again with shards for all."
        )
    steps = summary_steps(prepared.train, model)
    with recorder.recording(prepared.train.rows):
        supervise(
            lambda stop: hook.train_partitions(run.path, stop, steps),
            lambda: _check_servers(heartbeats, recorder.signals),
        )


def _check_servers(heartbeats: ChiefHeartbeats, signals: list[int]) -> bool:
    """Raise where Estimator would wait for a dead parameter server forever."""
    for server in heartbeats.cluster.servers:
        if signals and heartbeats.is_gone(server):
            interrupt(signals[0])  # nothing can be saved
        if heartbeats.silence(server) > heartbeats.timeout:
            raise InputError(
                f"{server} ({heartbeats.cluster.addresses[server]}) was not heard from in "
                f"{heartbeats.timeout:g} s. Start every task again to resume from its checkpoint."
            )
    return False


class _Bookmark(BaseModel):
    """Lies beside a checkpoint, and says how far each partition had come."""

    shares: tuple[Sums, ...]  # of each partition
    seconds: float = 0.0


class _ClusterRecorder(Recorder):
    """Keeps count of every trainer's rows, and saves those counts with each checkpoint."""

    round: Round
    _opened: float

    def __init__(self, run: RunDir, console: Console, trainers: int) -> None:
        super().__init__(run, console)
        self._from_the_top = _Bookmark(shares=(Sums(),) * trainers)

    def restore(self) -> None:
        """Start a round from the latest checkpoint.

        If one machine wrote that, or another number of trainers, its epoch is read from the top.
        """
        bookmark, latest = self._from_the_top, self.run.state.progress.latest
        if latest and (file := self._bookmark_of(latest)).exists():
            saved = _Bookmark.model_validate_json(file.read_bytes())
            bookmark = saved if len(saved.shares) == len(bookmark.shares) else bookmark
        self._open_round(bookmark)

    def count(self, context: Context, epochs: EpochHook, places: list[Place | None]) -> None:
        """Hand the trainers' progress to the hook that ends an epoch as on one machine."""
        before = self.round.total.rows
        for place in places:
            self.round = self.round.reaching(place)
        epochs.rows, epochs.weight, epochs.loss = self.round.total
        epochs.seconds = time.perf_counter() - self._opened
        epochs.after_step(context, epochs.rows - before)

    def commit(self, checkpoint: str, partial: tuple[int, float, float, float]) -> None:
        rows, seconds, _, _ = partial
        if not rows:
            self._open_round(self._from_the_top)
        bookmark = _Bookmark(shares=self.round.partitions, seconds=seconds)
        files.write_text(self._bookmark_of(checkpoint), bookmark.model_dump_json())
        # One machine reads the rows in another order, so run.json sends it to the top.
        super().commit(checkpoint, (0, 0.0, 0.0, 0.0))

    def _open_round(self, bookmark: _Bookmark) -> None:
        self.round = Round(epoch=int(self.run.state.progress.done), partitions=bookmark.shares)
        self._opened = time.perf_counter() - bookmark.seconds

    def _bookmark_of(self, checkpoint: str) -> Path:
        return self.run.path / f"{checkpoint}.shares"


class _ClusterEpochHook(EpochHook):
    def __init__(self, validator: ClusterValidator, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._validator = validator

    def _validate(self) -> dict[str, Any]:
        return self._validator.metrics(self._graph, self._meter, self._valid)


class _ChiefHook(TrainerHook):
    """Trains on the chief's own partition, and keeps count of everyone's."""

    def __init__(
        self,
        model: Model,
        prepared: Prepared,
        heartbeats: ChiefHeartbeats,
        recorder: _ClusterRecorder,
        console: Console,
    ) -> None:
        cluster, state = heartbeats.cluster, recorder.run.state
        progress, config = state.progress, state.config
        super().__init__(model, cluster, prepared)
        self.busy = sum(own.rows > 0 for own in self.partitions.values())  # others have no session
        validator = ClusterValidator(
            heartbeats, self.busy, recorder.run, self._notice_restarts, console
        )
        finished = functools.partial(one_model.is_finished, progress, config, prepared.train.rows)
        servers = len(cluster.servers)
        self._epochs = _ClusterEpochHook(
            validator, model, prepared, progress, config.metric, finished, recorder, servers
        )
        self._heartbeats, self._recorder, self._console = heartbeats, recorder, console
        self._servers: list[str | None] | None = None
        self._missed = set[int]()

    def begin(self) -> None:
        super().begin()
        self._epochs.begin()

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        """Estimator has just set the variables to the latest checkpoint, or to their start."""
        super().after_create_session(session, coord)
        if self._servers:
            self._console.warn("a parameter server was lost. Going on from the last checkpoint.")
        self._servers = self._server_tokens()
        self._recorder.restore()

    def next_place(self, context: Context) -> Place | None:
        while not self._stop.is_set():
            self._notice_restarts()
            beats = map(self._heartbeats.heartbeat, self._cluster.tasks("worker"))
            places = [self.place, *(beat.place for beat in beats if beat)]
            self._recorder.count(context, self._epochs, places)
            if context.stop_requested:
                return None
            self._heartbeats.post(round=self._recorder.round)
            if (partition := self._partition_to_train()) is not None:
                return self._recorder.round.place(partition)
            time.sleep(POLL_SECONDS)
        return None

    def _partition_to_train(self) -> int | None:
        """Its own first, then that of any worker that is gone, until the worker is back."""
        for partition, task in enumerate(self._cluster.trainers):
            if self._recorder.round.partitions[partition].rows >= self.partitions[partition].rows:
                continue
            if task == self._cluster.task:
                return partition
            if self._heartbeats.is_gone(task):
                if partition not in self._missed:
                    self._missed.add(partition)
                    self._console.warn(
                        f"{task} is gone. The chief takes its rows until it is back."
                    )
                return partition
            self._missed.discard(partition)
        return None

    def _notice_restarts(self) -> None:
        """A chief that is only waiting would not notice. Estimator restores on this error."""
        if self._server_tokens() != self._servers:
            raise tf.errors.AbortedError(None, None, "a parameter server was restarted")

    def _server_tokens(self) -> list[str | None]:
        beats = map(self._heartbeats.heartbeat, self._cluster.servers)
        return [beat.token if beat else None for beat in beats]
