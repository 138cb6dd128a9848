"""Which counters a model has: their keys, their statistics, and when a row may see them.

`input_fn.enrich` counts a log into a table, and works out every statistic. A graph only looks
them up, and adds the table's age. B rows, F features.
"""

import zlib
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel

from feature_builder.labels import Label
from feature_builder.ops import Tensor
from feature_builder.parsing.zones import DAY

AGE = "table age"  # the first feature: the seconds from the table's latest row to this one
SEPARATOR = "\x1f"  # between the values of a key's columns

Measure = Literal["shows", "share", "clicks", "rate", "first seen", "last seen"]

_HALF_LIVES = (600, 3600, 6 * 3600, 2 * DAY, 30 * DAY)
_DECAYED: tuple[Measure, ...] = ("shows", "share", "clicks", "rate")
_OLDEST_TABLE = 5 * DAY
_UNITS = {"d": DAY, "h": 3600, "m": 60}


class Statistic(BaseModel, frozen=True):
    measure: Measure
    half_life: int | None = None  # in seconds, of the measures that decay

    @property
    def name(self) -> str:
        return f"{self.measure} {duration_name(self.half_life)}" if self.half_life else self.measure


class Counter(BaseModel, frozen=True):
    key: tuple[str, ...]  # its columns
    statistics: tuple[Statistic, ...]
    label: str | None = None  # the key of the one that it counts, if the model has `labels`

    @property
    def name(self) -> str:
        return "+".join(self.key) + (f" for {self.label}" if self.label else "")

    @property
    def description(self) -> str:
        """Such as "rate 1h 2d, last seen"."""
        words: dict[str, list[str]] = {}
        for each in self.statistics:
            own = words.setdefault(each.measure, [each.measure])
            own += [duration_name(each.half_life)] if each.half_life else []
        return ", ".join(map(" ".join, words.values()))

    @property
    def feature_names(self) -> list[str]:
        return [f"{self.name}: {statistic.name}" for statistic in self.statistics]


class RequestTime(BaseModel, frozen=True):
    """The inputs that say when a request is made: a timestamp, or numbers that count the days."""

    column: str
    year: str | None = None
    month: str | None = None
    hour: str | None = None
    offset: int = 0  # of the clock's zone, at whose midnight a day begins


class Counters(BaseModel, frozen=True):
    """All of a model's counters. No update and no refresh changes this."""

    time: RequestTime
    refresh: int  # seconds
    half_lives: tuple[int, ...]
    click_rates: dict[str, float]  # by label's key, or under "". Every rate starts from its own
    each: tuple[Counter, ...] = ()

    @classmethod
    def of_log(cls, time: RequestTime, refresh: int, click_rates: dict[str, float]) -> Self:
        """Return a definition with no counter yet."""
        # A sum that fades long before the next refresh tells nothing of the rows that see it.
        half_lives = tuple(each for each in _HALF_LIVES if each >= refresh / 8) or _HALF_LIVES[-1:]
        return cls(
            time=time,
            refresh=refresh,
            half_lives=half_lives,
            click_rates=click_rates,
        )

    def with_every_statistic(self, key: tuple[str, ...], label: str | None = None) -> Counter:
        decayed = [Statistic(measure=m, half_life=h) for m in _DECAYED for h in self.half_lives]
        seen = Statistic(measure="first seen"), Statistic(measure="last seen")
        return Counter(key=key, statistics=(*decayed, *seen), label=label)

    def prior(self, counter: Counter) -> tuple[float, float]:
        """Return the shows and the clicks from which a counter's rates start."""
        rate = self.click_rates[counter.label or ""]
        shows = max(3, 0.25 / min(rate, 1 - rate))
        return shows, shows * rate

    def features_for(self, label: Label | None) -> list[str]:
        """Return the names of those that count this label."""
        own = [each for each in self.each if each.label == (label.key if label else None)]
        return [AGE, *(name for counter in own for name in counter.feature_names)]

    @property
    def feature_names(self) -> list[str]:
        return [AGE, *(name for counter in self.each for name in counter.feature_names)]

    @property
    def key_columns(self) -> list[str]:
        return list(dict.fromkeys(name for counter in self.each for name in counter.key))

    @property
    def column(self) -> str:
        """Where a batch holds its features [B, F]. Another model's counters have another name."""
        return f"<counters {zlib.crc32(self.model_dump_json().encode()):08x}>"

    @property
    def oldest_age(self) -> int:
        """Training meets tables up to this age, and no row is shown an older one."""
        return max(_OLDEST_TABLE, 3 * self.refresh)

    def periods(self, times: np.ndarray) -> np.ndarray:
        """Number the spans between refreshes."""
        return ((times + self.time.offset) // self.refresh).astype(np.int64)

    def may_see(self, ages: Tensor) -> Tensor:
        """Take ages [B], in NumPy or in a graph, to whether each row may see its table.

        A row that is no later than the table might find its own label there, and one with no
        time cannot tell. All features of such rows are missing, as they are in some of training's.
        """
        return (ages > 0) & (ages <= self.oldest_age)


def duration_name(seconds: int) -> str:
    whole = (f"{seconds // size}{unit}" for unit, size in _UNITS.items() if seconds % size == 0)
    return next(whole, f"{seconds}s")


def table_name(place: int | None) -> str:
    """What an export calls a counter's features or, with no place, the table's time."""
    return "counters-time" if place is None else f"counters-{place}"
