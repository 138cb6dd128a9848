"""Cut a log into consecutive periods of about equal size."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from ctr_estimator import files, synthetic
from ctr_estimator.config import Config
from ctr_estimator.loop.held_out import HeldOut
from ctr_estimator.preparing import open_split
from feature_builder.errors import InputError
from input_fn.log import Labelled

Window = tuple[float, float]

_MOST_POSITIONS = 1_000_000
_DRIFT = 0.12  # radians a day
_ROWS_A_DAY = 40_000


def windows(config: Config, count: int) -> list[Window]:
    """Rows of one time stay together, so a log of few distinct times has fewer periods."""
    split, positions, stride, last = (
        open_split(config.replace(window=(0, 0))),
        np.zeros(0),
        1,
        -np.inf,
    )
    for part in split.training_log():
        own = split.positions(part.block, part.first_row)
        positions = np.append(positions, own[-part.first_row % stride :: stride])
        last = own.max(initial=last)
        if len(positions) > _MOST_POSITIONS:
            positions, stride = positions[::2], stride * 2
    starts = np.unique(positions)
    if len(starts) > count:
        starts = np.unique(np.sort(positions)[np.arange(count) * len(positions) // count])
    if len(starts) < 3:
        raise InputError(
            f"the log has {len(starts)} distinct times or rows, and this takes 3 or more."
        )
    return list(itertools.pairwise([*starts.tolist(), float(np.nextafter(last, np.inf))]))


def rows_in(config: Config, window: Window) -> HeldOut:
    def parts() -> Iterator[Labelled]:
        for part in open_split(config.replace(window=window, sample_rate=1)).training_log():
            yield Labelled(part.block, part.labels, part.train + part.valid, part.skipped)

    return HeldOut("the last period", parts, config.decimal)


def write_drifting_log(folder: Path, days: int) -> Path:
    """The usual synthetic log never changes, so nothing trained on it would ever go stale."""
    path = folder / f"drifting-{days}.csv"
    if not path.exists():
        logs = (synthetic.generate(_ROWS_A_DAY, day, drift=_DRIFT * day) for day in range(days))
        with files.replacing(path) as draft:
            pyarrow.csv.write_csv(pa.concat_tables(log.table for log in logs), draft)
    return path
