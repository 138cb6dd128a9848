"""Score raw blocks through `Estimator.predict` and `Estimator.evaluate`."""

import queue
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from ctr_estimator.engine import Engine, plain_metrics
from ctr_estimator.state import Metrics
from feature_builder.features import build_features
from feature_builder.numbers import Decimal
from input_fn.feed import BlockFeed, FeedDict, Notes
from input_fn.log import Labelled
from input_fn.source import Block

Scores = dict[str, np.ndarray]  # probability, logit, class, and the model's named terms


class Scorer:
    """Keeps one call of `Estimator.predict` open, so that its graph is built once.

    The call lives on a thread of its own, because it holds its graph as the thread's default.
    """

    def __init__(self, engine: Engine, checkpoint: Path) -> None:
        self.notes = Notes()
        self._requests: queue.SimpleQueue[tuple[FeedDict, Future[Scores]] | None] = (
            queue.SimpleQueue()
        )
        ready: Future[BlockFeed] = Future()
        arguments = (engine, checkpoint, self.notes, self._requests, ready)
        thread = threading.Thread(target=_predict_until_closed, args=arguments, daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _stop, self._requests, thread)
        self._feed = ready.result()

    def score(self, block: Block, decimal: Decimal | None = None) -> Scores:
        return _joined(self._submit(block, decimal))

    def score_each(
        self, blocks: Iterable[Block], decimal: Decimal | None
    ) -> Iterator[tuple[Block, Scores]]:
        """Score a stream, each block while the next is being read."""
        waiting = None
        for block in blocks:
            submitted = block, self._submit(block, decimal)
            if waiting:
                yield waiting[0], _joined(waiting[1])
            waiting = submitted
        if waiting:
            yield waiting[0], _joined(waiting[1])

    def _submit(self, block: Block, decimal: Decimal | None) -> list[Future[Scores]]:
        futures: list[Future[Scores]] = []
        for _, feed in self._feed.feeds(block, decimal):
            futures.append(Future())
            self._requests.put((feed, futures[-1]))
        return futures


def _joined(futures: list[Future[Scores]]) -> Scores:
    parts = [future.result() for future in futures] or [{"probability": np.zeros(0, np.float32)}]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _stop(requests: queue.SimpleQueue[Any], thread: threading.Thread) -> None:
    requests.put(None)
    if thread is not threading.current_thread():
        thread.join()


def _predict_until_closed(
    engine: Engine,
    checkpoint: Path,
    notes: Notes,
    requests: queue.SimpleQueue[Any],
    ready: Future[BlockFeed],
) -> None:
    feeds: list[BlockFeed] = []
    answer: Future[Any] = ready

    def input_fn() -> dict[str, tf.Tensor]:
        feeds.append(BlockFeed(engine.schema, notes, engine.cells_per_row))
        return build_features(engine.schema).encode(feeds[0].raw)

    def next_feed() -> FeedDict:
        nonlocal answer
        if not ready.done():
            ready.set_result(feeds[0])
        if (request := requests.get()) is None:
            raise StopIteration  # which a monitored session takes as the end of its input
        feed, answer = request
        return feed

    try:
        for scores in engine.estimator(checkpoint.parent).predict(
            input_fn,
            hooks=[tf.estimator.FeedFnHook(next_feed)],
            checkpoint_path=str(checkpoint),
            yield_single_examples=False,
        ):
            answer.set_result(scores)
    except Exception as error:
        answer.set_exception(error)
        while answer is not ready and (request := requests.get()):
            request[1].set_exception(error)


def evaluate_rows(
    engine: Engine,
    checkpoint: Path,
    labelled: Iterable[Labelled],
    notes: Notes,
    decimal: Decimal | None,
    summaries: tuple[Path, str] | None = None,
) -> Metrics:
    """`summaries` is the run directory and the name under which TensorBoard shows the result."""
    feeds: list[Iterator[FeedDict]] = []

    def input_fn() -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        raw = BlockFeed(engine.schema, notes, engine.cells_per_row)
        labels, weights = (tf.compat.v1.placeholder(tf.float32, [None]) for _ in range(2))
        feeds.append(
            feed | {labels: part.labels[rows], weights: part.weights[rows]}
            for part in labelled
            for rows, feed in raw.feeds(part.block, decimal)
        )
        return build_features(engine.schema).encode(raw.raw) | {"weights": weights}, labels

    hook = tf.estimator.FeedFnHook(lambda: next(feeds[0]))
    return evaluate_input(engine, checkpoint, input_fn, summaries, [hook])


def evaluate_input(
    engine: Engine,
    checkpoint: Path,
    input_fn: Callable[[], Any],
    summaries: tuple[Path, str] | None,
    hooks: list[tf.estimator.SessionRunHook] | None = None,
) -> Metrics:
    with tempfile.TemporaryDirectory() as nowhere:
        folder, name = summaries or (Path(nowhere), None)
        try:
            estimator = engine.estimator(folder)
            return plain_metrics(estimator.evaluate(input_fn, None, hooks, str(checkpoint), name))
        finally:
            tf.compat.v1.summary.FileWriterCache.clear()
