"""When to stop training."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_WORTHWHILE = 2e-4  # a relative fall in NE
LARGE_LOG = 500_000  # rows, past which validation NE is steady and an epoch is dear


def has_stalled(valid_ne: Sequence[float], rows: int) -> bool:
    """Tell whether the latest epochs brought no worthwhile gain."""
    patience = 1 if rows > LARGE_LOG else 2
    earlier, latest = valid_ne[:-patience], valid_ne[-patience:]
    return bool(earlier) and min(latest) > min(earlier) * (1 - _WORTHWHILE)


class Interrupted(BaseException):
    """Not a KeyboardInterrupt, which Typer would swallow."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


def interrupt(number: int, _frame: object = None) -> None:
    raise Interrupted(number)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that the block can save first. A second one acts at once."""
    caught: list[int] = []

    def remember(number: int, _frame: object) -> None:
        if caught:
            interrupt(number)
        caught.append(number)

    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )
    before = {number: signal.signal(number, remember) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])
