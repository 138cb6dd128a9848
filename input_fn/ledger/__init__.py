"""The ledger: which rows a version has learned, and which were set aside.

It knows rows and not files, because warehouses compact, restate and append to their files. A file's
stamp is only a cache, which saves reading it again.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, Field

from feature_builder.errors import stored
from input_fn.files.links import link_or_copy

FILE = "ledger.json"
MOST_HASHES = 50_000_000
RECENT = 31  # the days whose hashes are kept, and the updates for which a lost file's are

_LOWEST = 4
_MOST_PERIODS = 15
_WITHOUT_HASHES: dict[str, object] = {"hashes": None, "stored_at": None, "lowest": []}


class Part(BaseModel, arbitrary_types_allowed=True):
    """The rows of one period in one file: all learned, or all set aside."""

    file: str | None  # None once the file no longer holds them
    day: int | None  # None without a clock
    rows: int
    total: int  # of their hashes, modulo 2^64, which no order or file boundary changes
    lowest: list[int]  # a few of the hashes, which are kept when the others are not
    hashes: np.ndarray | None = Field(default=None, exclude=True)
    stored_at: tuple[str, int] | None = None  # the file of hashes, and the place of the first
    cause: str | None = None  # why they are set aside
    since: int = 0  # `Ledger.updates` when they were set aside, or else when their file was lost
    known_until: float | None = None  # up to when their late labels have been learned

    @classmethod
    def of(cls, file: str | None, day: int | None, hashes: np.ndarray) -> Self:
        lowest = np.partition(hashes, _LOWEST)[:_LOWEST] if len(hashes) > _LOWEST else hashes
        few, total = sorted(lowest.tolist()), int(hashes.sum())
        return cls(file=file, day=day, rows=len(hashes), total=total, lowest=few, hashes=hashes)

    @classmethod
    def joined(cls, parts: Sequence["Part"]) -> "Part":
        hashes = [part.hashes for part in parts if part.hashes is not None]
        return parts[0].changed(
            rows=sum(part.rows for part in parts),
            total=sum(part.total for part in parts) % 2**64,
            lowest=sorted(each for part in parts for each in part.lowest)[:_LOWEST],
            hashes=np.concatenate(hashes) if len(hashes) == len(parts) else None,
            stored_at=None,
        )

    def changed(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    @property
    def digest(self) -> str:
        return f"{self.rows}:{self.total:016x}"


class Period(BaseModel):
    """What an accepted day or file was like. The gate holds a new one against the latest."""

    day: int | None = None
    weight: float
    clicks: float
    auc: float | None = None  # of a version that had not learned it
    missing: dict[str, float] = {}  # by column, a fraction of the rows
    was_forced: bool = False
    labels: dict[str, "Period"] = {}  # by key, the rows that each label's model learns from

    def of_label(self, key: str) -> "Period | None":
        """The only label of a plain model has the key ""."""
        own = self.labels.get(key) if key else self
        return own and own.model_copy(update={"day": self.day, "was_forced": self.was_forced})

    def followed_by(self, later: "Period") -> "Period":
        """Add more rows of the same day."""
        larger = max(self, later, key=lambda each: (bool(each.missing), each.weight))
        sums = {"weight": self.weight + later.weight, "clicks": self.clicks + later.clicks}
        both = self.labels.keys() & later.labels.keys()
        labels = self.labels | later.labels
        labels |= {key: self.labels[key].followed_by(later.labels[key]) for key in both}
        return larger.model_copy(update=sums | {"was_forced": self.was_forced, "labels": labels})


class Ledger(BaseModel):
    parts: list[Part] = []
    stamps: dict[str, str] = {}  # by file, in the order in which they were first read
    # Files that were learned whole, and of which only a `Part.digest` or a SHA-256 is left.
    digests: set[str] = set()
    sha256s: set[str] = set()
    first_day: int | None = None  # earlier rows are not new, as an earlier model had them
    periods: list[Period] = []  # the latest ones, the oldest first
    updates: int = 0  # that were published
    owes_held_out: bool = False  # whether the version's held-out rows are still to be learned
    holds_out_the_latest: bool = False  # as `train` does, so they are worth an update of their own
    folders: dict[str, Path] = Field(default={}, exclude=True)  # where each file of hashes lies

    @classmethod
    def load(cls, folder: Path, own_name: str = FILE) -> Self:
        with stored(folder / own_name) as file:
            ledger = cls.model_validate_json(file.read_bytes())
        arrays = {}
        for part in ledger.parts:
            if part.stored_at:
                name, first = part.stored_at
                if name not in arrays:
                    with stored(folder / name) as file:
                        arrays[name], ledger.folders[name] = np.load(file, mmap_mode="r"), folder
                part.hashes = arrays[name][first : first + part.rows]
        return ledger

    def save(self, folder: Path, own_name: str = FILE) -> None:
        """Hashes that are on disk already are linked, so a night writes only its own."""
        self.forget_old_rows()
        self.periods = self.periods[-_MOST_PERIODS:]
        folder.mkdir(parents=True, exist_ok=True)
        for name in {part.stored_at[0] for part in self.parts if part.stored_at}:
            if not (folder / name).exists():
                link_or_copy(self.folders[name] / name, folder / name)
            self.folders[name] = folder
        unstored = [part for part in self.parts if part.hashes is not None and not part.stored_at]
        if any(part.rows for part in unstored):
            hashes = np.concatenate([part.hashes for part in unstored])
            name, first = f"hashes-{_checksum(hashes):016x}.npy", 0
            if not (folder / name).exists():
                np.save(folder / name, hashes)
            for part in unstored:
                part.stored_at, first = (name, first), first + part.rows
            self.folders[name] = folder
        (folder / own_name).write_text(
            self.model_dump_json(exclude_defaults=True), encoding="utf-8"
        )

    def copied(self) -> Self:
        """Return a copy to change. Only the hashes, which never change, are shared."""
        own = {name: value.copy() for name, value in self if isinstance(value, list | dict | set)}
        return self.model_copy(update=own | {"parts": [part.changed() for part in self.parts]})

    @property
    def set_aside(self) -> list[Part]:
        return [part for part in self.parts if part.cause]

    def forget_old_rows(self) -> None:
        """Keep the hashes of the recent days, so far as they fit, and nothing of lost old files."""
        horizon, room, kept = self._horizon(), MOST_HASHES, []
        for part in sorted(self.parts, key=lambda part: part.day or 0)[::-1]:
            is_old = part.day is not None and part.day < horizon
            if part.hashes is not None and not is_old:
                room -= part.rows
            if is_old or room < 0:
                part.hashes = part.stored_at = None
            if part.file or self.updates - part.since <= RECENT:
                kept.append(part)
            elif not part.cause:
                self.digests.add(part.digest)
        self.parts = kept[::-1]

    def _horizon(self) -> float:
        """A few rows with a wrong time, far in the future, make no recent day."""
        rows = Counter[int]()
        for part in self.parts:
            if part.day is not None:
                rows[part.day] += part.rows
        least = max(rows.values(), default=0) / 1000
        days = sorted(day for day, count in rows.items() if count >= least)
        return days[-RECENT] if len(days) >= RECENT else -np.inf

    def take_over(self, other: "Ledger", parts: Iterable[Part], hashes_alike: bool) -> None:
        """Add some of another model's parts, but for those of the files that this ledger has read.

        Hashes are alike if the two models read the same columns in the same way.
        """
        taken = [part for part in parts if part.file not in self.stamps]
        files = {part.file for part in taken}
        self.stamps = {
            name: own for name, own in other.stamps.items() if name in files
        } | self.stamps
        self.folders |= other.folders
        self.sha256s |= other.sha256s
        self.digests |= other.digests if hashes_alike else set()
        incomparable = {} if hashes_alike else _WITHOUT_HASHES
        self.parts[:0] = [part.changed(since=self.updates - 1, **incomparable) for part in taken]


def with_period(periods: Sequence[Period], period: Period) -> list[Period]:
    """Add one in its place by time. More rows of a day are added to that day."""
    if period.day is None:
        return [*periods, period]
    for earlier in periods:
        if earlier.day == period.day and not period.was_forced:
            period = earlier.followed_by(period)
    others = [each for each in periods if each.day != period.day]
    return sorted([*others, period], key=lambda each: each.day or 0)


def joined_parts(parts: Iterable[Part]) -> list[Part]:
    """Return one part for each file and day."""
    alike = defaultdict(list)
    for part in parts:
        alike[part.file, part.day].append(part)
    return [Part.joined(own) for own in alike.values()]


def _checksum(hashes: np.ndarray) -> int:
    return int(hashes @ (2 * np.arange(len(hashes), dtype=np.uint64) + np.uint64(1)))
