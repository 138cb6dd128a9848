"""Divide a split among a team, so that each row has the fate that it has on one machine.

A row's lots depend on its number in the log, and a split by time depends on all rows' times.
So the team first takes a census of the shares.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feature_builder.errors import Disagreement
from input_fn.files.log_file import STANDARD_INPUT
from input_fn.jobs import Job, OnRows, Team, scratch_in
from input_fn.log import Log
from input_fn.portions import portions
from input_fn.source import Portion
from input_fn.split import Split
from input_fn.timeline import Stretch

Finding = TypeVar("Finding")

_TIMELINE = pa.schema({"positions": pa.float64(), "used": pa.bool_(), "groups": pa.int64()})


def divide(split: Split, team: Team, folder: Path, on_rows: OnRows) -> list[Split]:
    """Return a split for each of the team, in the log's order, or else the whole one alone."""
    logs = [log for log in (split.log, split.valid) if log]
    if team.size == 1 or not all(map(_is_in_files, logs)):
        return [split]
    split.learn_time_layout()
    own = [[_narrowed(log, part) for part in portions(log.source, team.size)] for log in logs]
    shares = [split.narrowed(*each) for each in zip(*own, strict=True)]
    with scratch_in(folder) as scratch:
        censuses = list(team.run([_TakeCensus(share) for share in shares], scratch, on_rows))
        rows = np.array([census.rows for census in censuses])
        try:
            habits = agreed(census.habits for census in censuses)
        except Disagreement:
            return [split]
        if not rows.sum(axis=0)[: len(logs)].all():
            return [split]  # which will say what is wrong with the log
        split.learn(habits, (each for census in censuses for each in census.timeline()))
    first_rows = (rows.cumsum(axis=0) - rows).tolist()
    return [
        split.narrowed(share.log, share.valid, first)
        for share, first in zip(shares, first_rows, strict=True)
    ]


def agreed(findings: Iterable[dict[str, Finding]]) -> dict[str, Finding]:
    """Join what the shares have found. None stands for nothing yet."""
    joined = dict[str, Finding]()
    for found in findings:
        for name, value in found.items():
            if value is not None and joined.setdefault(name, value) != value:
                raise Disagreement
    return joined


@dataclass
class _Census:
    file: Path  # of its timeline, with a row group for each block
    rows: list[int] = field(default_factory=lambda: [0, 0])  # of --data and of --valid
    habits: dict[str, object] = field(default_factory=dict)  # how it writes labels and times

    def timeline(self) -> Iterator[Stretch]:
        with pq.ParquetFile(self.file) as stored:
            for number in range(stored.num_row_groups):
                columns = stored.read_row_group(number).columns
                yield Stretch(*(column.to_numpy() for column in columns))


@dataclass(frozen=True)
class _TakeCensus(Job[_Census]):
    share: Split

    def run(self, folder: Path, on_rows: OnRows) -> _Census:
        share, census = self.share, _Census(folder / "timeline.parquet")
        with pq.ParquetWriter(census.file, _TIMELINE) as writer:
            for rows in share.labelled():
                census.rows[0] += rows.block.rows
                if rows.block.rows:
                    census.habits["non-click"] = rows.non_click
                    if share.reads_times:
                        stretch = share.stretch(rows)
                        if share.holds_out_the_latest:
                            writer.write_table(pa.table(list(stretch), schema=_TIMELINE))
                on_rows(rows.block.rows)
        for rows in share.valid.labelled() if share.valid else ():
            census.rows[1] += rows.block.rows
            if rows.block.rows:
                census.habits["non-click of --valid"] = rows.non_click
            on_rows(rows.block.rows)
        census.habits |= share.time_habits
        return census


def _is_in_files(log: Log) -> bool:
    return log.table is None and STANDARD_INPUT not in log.source.paths


def _narrowed(log: Log, portion: Portion) -> Log:
    return replace(log, source=replace(log.source, portion=portion))
