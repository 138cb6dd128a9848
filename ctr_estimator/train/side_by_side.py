"""Start the trials that a search may want next, on the cores that its current trial leaves idle."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, Self, TypeVar

from ctr_estimator.system import runtime
from feature_builder.search import Changes

Result = TypeVar("Result")
Wanted = Future[bool]  # decided once a trial's turn has come, or once it no longer can


class _Early(NamedTuple):
    wanted: Wanted
    result: Future


class SideBySide(Generic[Result]):
    """The search sees the same trials in the same order, however many run at once."""

    def __init__(self, trial: Callable[[Changes, Wanted], Result], at_once: int) -> None:
        self._trial, self._spare = trial, at_once - 1
        self._pool = ThreadPoolExecutor(2 * at_once)  # an unwanted trial takes a moment to end
        self._early: dict[str, _Early] = {}
        self.has_ended = False  # as after an interruption, when even a wanted trial must stop

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.has_ended = True
        self._keep_only([])
        self._pool.shutdown()

    def run(self, changes: Changes, upcoming: Sequence[Changes]) -> Result:
        """Return one trial's result. The `upcoming` ones are in the order of their likelihood."""
        early = self._early.pop(_key(changes), None)
        self._keep_only(upcoming := upcoming[: self._spare])
        for each in upcoming:
            if _key(each) not in self._early:
                wanted = Wanted()
                self._early[_key(each)] = _Early(
                    wanted, self._pool.submit(self._quiet, each, wanted)
                )
        wanted = early.wanted if early else Wanted()
        wanted.set_result(True)
        return early.result.result() if early else self._trial(changes, wanted)

    def _keep_only(self, upcoming: Sequence[Changes]) -> None:
        for key in self._early.keys() - set(map(_key, upcoming)):
            self._early.pop(key).wanted.set_result(False)

    def _quiet(self, changes: Changes, wanted: Wanted) -> Result:
        with runtime.quietly():
            return self._trial(changes, wanted)


def _key(changes: Changes) -> str:
    return repr(sorted(changes.items()))
