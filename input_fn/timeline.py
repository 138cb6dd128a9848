"""The times of a log's rows, and the time from which a split holds rows out."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from feature_builder.errors import InputError
from input_fn.groups import latest_groups

_TIME_SAMPLE = 1_000_000


class Stretch(NamedTuple):
    """One block's part of a timeline."""

    positions: np.ndarray  # [B] times or row numbers; NaN in a bad row
    used: np.ndarray  # [B] which rows have any weight
    groups: np.ndarray  # [B] keys; all 0 in a log with no groups


class Cut(NamedTuple):
    time: float
    groups: np.ndarray | None = None  # the sorted keys of those that start from then on


def sample_of(timeline: Iterable[Stretch]) -> np.ndarray:
    """Return the positions of evenly spaced rows, in bounded memory, and the highest one."""
    sample, stride, first_row, highest = np.zeros(0), 1, 0, -np.inf
    for own, _, _ in timeline:
        spaced = own[-first_row % stride :: stride]
        sample = np.concatenate([sample, spaced[~np.isnan(spaced)]])
        first_row, highest = first_row + len(own), np.nanmax(own, initial=highest)
        if len(sample) > _TIME_SAMPLE:
            sample, stride = sample[::2], stride * 2
    return sample if stride == 1 else np.append(sample, highest)


def cut_between_rows(timeline: Iterable[Stretch], share: float, time: str) -> Cut:
    sample = sample_of(timeline)
    if not sample.size:
        raise InputError(f'--time "{time}" holds no date or number. Name another column.')
    later = sample[sample > sample.min()]
    if not later.size:
        raise InputError(f'--time "{time}" has one value, so no row is later. Pass --valid.')
    return Cut(float(max(np.quantile(sample, 1 - share, method="higher"), later.min())))


def cut_between_groups(timeline: Iterable[Stretch], share: float, time: str, group: str) -> Cut:
    blocks = ((groups[used], positions[used]) for positions, used, groups in timeline)
    latest, start = latest_groups(blocks, share)
    if not latest.size:
        raise InputError(
            f'no group of "{group}" starts later than the others by --time "{time}". '
            "Name another column, or pass --valid."
        )
    return Cut(start, latest)
