"""The chief takes one machine's steps of `train`, and shares the epochs with the workers."""

import time

import tensorflow as tf

from ctr_estimator import training
from ctr_estimator.cluster.background import supervise
from ctr_estimator.cluster.board import ChiefBoard, wait_until
from ctr_estimator.cluster.epochs import ChiefHook, Tally
from ctr_estimator.cluster.server import is_listening, start_server
from ctr_estimator.cluster.shares import divide
from ctr_estimator.config import Config
from ctr_estimator.console import Console
from ctr_estimator.engine import Engine
from ctr_estimator.epochs import summary_steps
from ctr_estimator.preparing import prepare_run
from ctr_estimator.run_dir import RunDir
from ctr_estimator.stopping import deferred_signals, interrupt
from feature_builder.errors import InputError
from input_fn.prepared import Prepared
from input_fn.readers import list_files


def lead(
    board: ChiefBoard, config: Config, console: Console, *, overwrite: bool
) -> training.Summary:
    cluster = board.cluster
    list_files([*config.data, *config.valid, *config.test])
    # The parameter servers write their own parts of a checkpoint, from any working directory.
    with RunDir.writing(config.directory.absolute(), create=config) as run:
        start_server(cluster, console)
        _wait_for_everyone(board)
        readers, servers = len(cluster.trainers), len(cluster.servers)
        prepared = prepare_run(run, config, console, overwrite=overwrite, readers=readers)
        engine = training.settle(run, prepared, console, fused=False, machines=servers)
        if training.resume(run, engine, prepared, console):
            run.commit()  # the workers read the settings there
            _train_epochs(run, engine, prepared, board, console)
        board.dismiss("worker")
        return training.conclude(run, engine, prepared, console)


def _wait_for_everyone(board: ChiefBoard) -> None:
    """A task has arrived once it both writes to the run directory and answers on its port."""
    cluster, deadline = board.cluster, time.monotonic() + board.timeout
    missing = {task: at for task, at in cluster.addresses.items() if task != cluster.task}

    def has_formed() -> bool:
        for task, address in list(missing.items()):
            if board.has_arrived(task) and is_listening(address):
                del missing[task]
        if missing and time.monotonic() > deadline:
            names = ", ".join(f"{task} ({address})" for task, address in missing.items())
            raise InputError(
                f"{names} did not arrive in {board.timeout:g} s. Start every task on the same "
                "shared --model-dir with its port open to the others, or raise --cluster-timeout."
            )
        return not missing

    wait_until(has_formed)


def _train_epochs(
    run: RunDir, engine: Engine, prepared: Prepared, board: ChiefBoard, console: Console
) -> None:
    cluster = board.cluster
    shares = divide(prepared.train, cluster)
    if idle := sum(not share.rows for share in shares):
        console.warn(
            f"the data was prepared in too few shards, so {idle} of {len(shares)} trainers have no "
            "rows. Pass --overwrite to start again with shards for all."
        )
    run.point_at(run.state.progress.latest)
    with (
        deferred_signals() as signals,
        console.progress("training", prepared.train.rows) as advance,
    ):
        tally = Tally(run, engine, prepared, console, advance, signals, board)
        hook = ChiefHook(engine, prepared, board, tally, console)
        try:
            supervise(
                lambda stop: hook.train(run.path, stop, summary_steps(prepared.train, engine)),
                lambda: _check_servers(board, signals),
            )
        finally:
            tf.compat.v1.summary.FileWriterCache.clear()


def _check_servers(board: ChiefBoard, signals: list[int]) -> bool:
    """Raise where Estimator would wait for a dead parameter server forever."""
    for server in board.cluster.servers:
        if signals and board.is_gone(server):
            interrupt(signals[0])  # nothing can be saved
        if board.silence(server) > board.timeout:
            raise InputError(
                f"{server} ({board.cluster.addresses[server]}) was not heard from in "
                f"{board.timeout:g} s. Start every task again to go on from the last checkpoint."
            )
    return False
