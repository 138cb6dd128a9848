"""The chief's side of the epochs: it trains on its own share, and keeps count of everyone's."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf
from pydantic import BaseModel

from ctr_estimator import files
from ctr_estimator.cluster.board import POLL_SECONDS, ChiefBoard
from ctr_estimator.cluster.rounds import Place, Round, Sums
from ctr_estimator.cluster.shares import ShareHook, divide
from ctr_estimator.console import Console
from ctr_estimator.engine import Engine
from ctr_estimator.epochs import EpochHook
from ctr_estimator.run_dir import RunDir
from input_fn.prepared import Prepared


class _Bookmark(BaseModel):
    """Lies beside a checkpoint, and says how far each share had come."""

    shares: tuple[Sums, ...]
    seconds: float = 0.0


class Tally(EpochHook):
    """Validates, saves and stops as on one machine, but by the rows of all the trainers."""

    round: Round
    _opened: float

    def __init__(
        self,
        run: RunDir,
        engine: Engine,
        prepared: Prepared,
        console: Console,
        advance: Callable[[int], None],
        signals: list[int],
        board: ChiefBoard,
    ) -> None:
        servers = len(board.cluster.servers)
        super().__init__(run, engine, prepared, console, advance, signals, servers)
        self._from_the_top = _Bookmark(shares=(Sums(),) * len(board.cluster.trainers))

    def restore(self) -> None:
        """Start a round from the latest checkpoint.

        If one machine wrote that, or another number of trainers, its epoch is read from the top.
        """
        bookmark, latest = self._from_the_top, self._run.state.progress.latest
        if latest and (file := self._bookmark_of(latest)).exists():
            saved = _Bookmark.model_validate_json(file.read_bytes())
            bookmark = saved if len(saved.shares) == len(bookmark.shares) else bookmark
        self._open_round(bookmark)

    def count(self, context: tf.estimator.SessionRunContext, places: list[Place | None]) -> None:
        before = self.round.total.rows
        for place in places:
            self.round = self.round.reaching(place)
        self.rows, self.weight, self.loss = self.round.total
        self.seconds = time.perf_counter() - self._opened
        self.after_step(context, self.rows - before)

    def _end_epoch(self, session: tf.compat.v1.Session) -> None:
        super()._end_epoch(session)
        self._open_round(self._from_the_top)

    def _commit(self, checkpoint: str) -> None:
        mid_epoch = _Bookmark(shares=self.round.shares, seconds=self.seconds)
        bookmark = mid_epoch if self.rows else self._from_the_top
        files.write_text(self._bookmark_of(checkpoint), bookmark.model_dump_json())
        # One machine reads the rows in another order, so run.json sends it to the top too.
        self.start_over()
        super()._commit(checkpoint)

    def _open_round(self, bookmark: _Bookmark) -> None:
        self.round = Round(epoch=len(self._run.state.progress.epochs), shares=bookmark.shares)
        self._opened = time.perf_counter() - bookmark.seconds

    def _bookmark_of(self, checkpoint: str) -> Path:
        return self._run.path / f"{checkpoint}.shares"


class ChiefHook(ShareHook):
    def __init__(
        self, engine: Engine, prepared: Prepared, board: ChiefBoard, tally: Tally, console: Console
    ) -> None:
        super().__init__(
            engine, board.cluster, dict(enumerate(divide(prepared.train, board.cluster)))
        )
        self._board, self._tally, self._console = board, tally, console
        self._servers: list[str | None] | None = None
        self._missed = set[int]()

    def begin(self) -> None:
        super().begin()
        self._tally.begin()

    def after_create_session(self, session: tf.compat.v1.Session, coord: Any) -> None:
        """Estimator has just set the variables to the latest checkpoint, or to their start."""
        super().after_create_session(session, coord)
        if self._servers:
            self._console.warn("a parameter server was lost. Going on from the last checkpoint.")
        self._servers = self._server_tokens()
        self._tally.restore()

    def next_place(self, context: tf.estimator.SessionRunContext) -> Place | None:
        while not self._stop.is_set():
            if self._server_tokens() != self._servers:
                # A chief that is only waiting would not notice. Estimator restores on this error.
                raise tf.errors.AbortedError(None, None, "a parameter server was restarted")
            notices = map(self._board.notice, self._cluster.tasks("worker"))
            self._tally.count(
                context, [self.place, *(notice.place for notice in notices if notice)]
            )
            if context.stop_requested:
                return None
            self._board.post(round=self._tally.round)
            if (share := self._share_to_train()) is not None:
                return self._tally.round.place(share)
            time.sleep(POLL_SECONDS)
        return None

    def _share_to_train(self) -> int | None:
        """Its own share first, then that of any worker that is gone, until the worker is back."""
        for share, task in enumerate(self._cluster.trainers):
            if self._tally.round.shares[share].rows >= self._shares[share].rows:
                continue
            if task == self._cluster.task:
                return share
            if self._board.is_gone(task):
                if share not in self._missed:
                    self._missed.add(share)
                    self._console.warn(
                        f"{task} is gone. The chief takes its rows until it is back."
                    )
                return share
            self._missed.discard(share)
        return None

    def _server_tokens(self) -> list[str | None]:
        notices = map(self._board.notice, self._cluster.servers)
        return [notice.token if notice else None for notice in notices]
