"""An evaluator adds validation curves to TensorBoard. Nothing that the chief does depends on it."""

import tensorflow as tf

from ctr_estimator.cluster.board import MemberBoard, wait_until
from ctr_estimator.cluster.worker import load_engine
from ctr_estimator.console import Console, number
from ctr_estimator.run_dir import RunDir
from ctr_estimator.scoring import evaluate_input
from input_fn.dataset import input_fn


def evaluate(board: MemberBoard, console: Console) -> None:
    """Score the newest checkpoint whenever there is one, the run's last included."""
    scored = set[str]()

    def catch_up() -> bool:
        dismissed = board.is_dismissed()
        if (orders := board.orders) and orders.round:
            run = RunDir.open(board.directory)
            if (latest := run.state.progress.latest) and latest not in scored:
                scored.add(latest)
                _score(run, latest, console)
        return dismissed

    wait_until(catch_up)


def _score(run: RunDir, checkpoint: str, console: Console) -> None:
    engine, prepared = load_engine(run)

    def batches() -> tf.data.Dataset:
        return input_fn(prepared.valid, batch_size=engine.rows_at_once, shuffle=False)

    try:
        metrics = evaluate_input(engine, run.path / checkpoint, batches, (run.path, "evaluator"))
    except (tf.errors.OpError, ValueError):
        if RunDir.open(run.path).state.progress.latest == checkpoint:
            raise
        return  # the chief has deleted it for a newer one
    console.say(f"{checkpoint}: valid NE {number(metrics['ne'])}")
