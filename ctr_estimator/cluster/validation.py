"""Each trainer scores a slice of the validation rows, and the chief takes the metrics of all."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from ctr_estimator.cluster.heartbeats import POLL_SECONDS, ChiefHeartbeats, Validation
from ctr_estimator.run.directory import RunDir
from ctr_estimator.scoring.meter import Meter
from ctr_estimator.scoring.scorer import EvalGraph
from ctr_estimator.system.console import Console
from feature_builder.batch import EncodedBatch
from input_fn.records import Records

_TARGETS = ("labels", "weights", "groups")
_ROWS_AT_ONCE = 1 << 16


class ClusterValidator:
    """The chief's side. It scores its own slice, and that of any worker that does not deliver."""

    def __init__(
        self,
        heartbeats: ChiefHeartbeats,
        trainers: int,
        run: RunDir,
        while_waiting: Callable[[], None],
        console: Console,
    ) -> None:
        self._heartbeats, self._trainers, self._run = heartbeats, trainers, run
        self._while_waiting, self._console = while_waiting, console

    def metrics(self, graph: EvalGraph, meter: Meter, records: Records) -> dict[str, object]:
        with self._run.scratch("cluster") as folder:
            request = Validation(folder=folder, trainers=min(self._trainers, records.rows))
            self._heartbeats.post(validation=request)
            try:
                return meter.over(self._scored(graph, records, request))
            finally:
                self._heartbeats.post(validation=None)

    def _scored(
        self, graph: EvalGraph, records: Records, request: Validation
    ) -> Iterator[EncodedBatch]:
        yield from _score_slice(graph, records, 0, request.trainers)
        deadline = time.monotonic() + self._heartbeats.timeout
        for number in range(1, request.trainers):
            if self._wait_for(number, file := _file_of(request, number), deadline):
                with np.load(file) as saved:
                    rows = EncodedBatch(saved)
                for start in range(0, rows.size, _ROWS_AT_ONCE):
                    yield rows.taken(slice(start, start + _ROWS_AT_ONCE))
            else:
                yield from _score_slice(graph, records, number, request.trainers)

    def _wait_for(self, number: int, file: Path, deadline: float) -> bool:
        task = self._heartbeats.cluster.trainers[number]
        while not file.exists():
            if self._heartbeats.is_gone(task):
                return False
            if time.monotonic() > deadline:
                self._console.warn(f"{task} is too slow to validate, so the chief does its part.")
                return False
            self._while_waiting()
            time.sleep(POLL_SECONDS)
        return True


def deliver_slice(
    graph: EvalGraph,
    records: Records,
    number: int,
    request: Validation,
    is_wanted: Callable[[], bool],
) -> None:
    """A worker's side. It gives up once the chief has gone on without it."""
    batches = []
    for rows in _score_slice(graph, records, number, request.trainers):
        if not is_wanted():
            return
        batches.append(rows)
    file = _file_of(request, number)
    with contextlib.suppress(OSError):  # the chief has deleted the folder, or will tire of waiting
        np.savez(draft := file.with_stem(f"draft-{number}"), **EncodedBatch.joined(batches))
        draft.replace(file)


def _score_slice(
    graph: EvalGraph, records: Records, number: int, count: int
) -> Iterator[EncodedBatch]:
    """Yield what the metrics need of each row. The slices are equal, however few the shards are."""
    first, end = (records.rows * n // count for n in (number, number + 1))
    starts = np.cumsum([0, *records.file_rows])
    files = slice(np.searchsorted(starts, first, "right") - 1, np.searchsorted(starts, end))
    start = int(starts[files.start])
    for rows in records.with_shards(records.shards[files]).batches():
        own = rows.taken(slice(max(first - start, 0), max(end - start, 0)))
        start += rows.size
        if own.size:
            targets = {name: own[name] for name in _TARGETS if name in own}
            yield EncodedBatch(targets, logit=graph.score(own)["logit"])


def _file_of(request: Validation, number: int) -> Path:
    return request.folder / f"slice-{number}.npz"
