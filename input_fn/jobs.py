"""Work on a share of a log, which this machine or another may do."""

import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

Result = TypeVar("Result")
OnRows = Callable[[int], None]


class Job(ABC, Generic[Result]):
    """A job and its result are plain data. Two machines may run it, so it changes no file."""

    @abstractmethod
    def run(self, folder: Path, on_rows: OnRows) -> Result:
        """Write any files in the empty `folder`, and call `on_rows` as a sign of progress."""


class Team:
    """The machines that prepare a log. This one has no others."""

    size = 1

    def run(self, jobs: Sequence[Job[Result]], scratch: Path, on_rows: OnRows) -> Iterator[Result]:
        """Yield the jobs' results in order. Their files are somewhere under `scratch`."""
        return (run_here(job, scratch, on_rows) for job in jobs)


def run_here(job: Job[Result], scratch: Path, on_rows: OnRows) -> Result:
    return job.run(Path(tempfile.mkdtemp(dir=scratch)), on_rows)


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """A machine whose job was taken over may still be writing there when the block ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as name:
        yield Path(name)
