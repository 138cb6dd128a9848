"""Find the rows of a log that a run has not learned, and keep track of what becomes of them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Literal

import numpy as np

from ctr_estimator.data.fingerprints import is_one_of
from ctr_estimator.system.console import Console
from ctr_estimator.update.reading import FileRows, Reader
from ctr_estimator.update.restated import restated_rows
from feature_builder.errors import InputError
from input_fn.files import LogFile, NoFiles, list_files
from input_fn.files.stores import is_remote
from input_fn.labels.delays import last_event
from input_fn.ledger import RECENT, Ledger, Part
from input_fn.ledger.files import key_of, stamp_of
from input_fn.ledger.matching import match
from input_fn.stored_rows import StoredRows

IfLearned = Literal["refuse", "skip", "again"]


@dataclass
class NewPeriod:
    """The new rows of one day or, where there is no clock, of one file."""

    name: str
    day: int | None
    files: list[FileRows]  # which may also hold rows of it that are not new

    @property
    def rows(self) -> StoredRows:
        return StoredRows.joined(own.rows.where(own.is_new) for own in self.files)

    @property
    def rows_set_aside(self) -> StoredRows:
        marked = ((own, rows) for own in self.files for _, rows in own.set_aside)
        return StoredRows.joined(own.rows.where(rows) for own, rows in marked)

    @property
    def hashes(self) -> np.ndarray:
        return np.concatenate([own.hashes[own.is_new] for own in self.files])

    @property
    def addresses(self) -> list[str]:
        return [own.address for own in self.files if own.is_new.any()]

    def take_back(self) -> None:
        """Make the rows that were set aside new again."""
        for own in self.files:
            own.set_aside = []

    def mark_learned(self, known_until: float | None) -> None:
        for own in self.files:
            own.mark_learned(own.is_new, known_until)

    def set_aside(self, cause: str, since: int) -> None:
        for own in self.files:
            part = Part.of(own.file, own.day, own.hashes[:0]).changed(cause=cause, since=since)
            own.set_aside.append((part, own.is_new))


@dataclass
class NewRows:
    ledger: Ledger  # without the rows of the files that were read
    stamps: dict[str, str] = field(default_factory=dict)  # of those files
    files: list[FileRows] = field(default_factory=list)
    periods: list[NewPeriod] = field(default_factory=list)  # the oldest first
    unreadable: dict[str, str] = field(default_factory=dict)  # by address, the reason
    replaced: Collection[str] = ()
    known_until: float | None = None  # up to when the files hold their late labels
    restated: StoredRows = field(default_factory=StoredRows)  # until `mark_restated_learned`

    def know_labels_until(self, time: float | None, reader: Reader) -> None:
        """Call it once the rows are matched. It does nothing unless labels are late."""
        if time is not None:
            for own in self.files:
                own.rows = own.rows.with_labels_known_until(time)
            self.known_until, self.restated = time, restated_rows(self.files, time, reader)

    def mark_restated_learned(self) -> None:
        for own in self.files if self.restated else ():
            own.mark_learned(own.is_learned, self.known_until)
            own.is_corrected[:] = False
        self.restated = StoredRows()

    def match(self, replaced: Collection[str]) -> None:
        """Mark the rows that the ledger has. The `replaced` files have changed or gone."""
        match(self.ledger, self.files, replaced)
        stamps, self.replaced = self.ledger.stamps.items(), replaced
        self.ledger.stamps = {key: stamp for key, stamp in stamps if key not in replaced}

    def ledger_now(self) -> Ledger:
        """A file is read again next time unless all of its rows are learned or set aside."""
        ledger = self.ledger.copied()
        unsettled = {own.file for own in self.files if own.is_new.any() or self.restated}
        ledger.stamps |= {key: own for key, own in self.stamps.items() if key not in unsettled}
        ledger.parts += [part for own in self.files for part in own.parts()]
        for address, cause in self.unreadable.items():
            none = Part.of(key_of(address), None, np.zeros(0, np.uint64))
            ledger.parts.append(none.changed(cause=cause, since=ledger.updates))
        return ledger

    def unlearned(self, others: Sequence[FileRows]) -> StoredRows:
        """Return those of some other rows that are neither learned nor among the new ones."""
        ledger = self.ledger.copied()
        ledger.parts += [Part.of(own.file, own.day, own.hashes) for own in self.files]
        return unlearned_rows(ledger, others)


def known_until_of(files: Sequence[FileRows]) -> float | None:
    rows = StoredRows.joined(own.rows for own in files if own.has_late_labels)
    return last_event(rows.read()) if rows else None


def unlearned_rows(ledger: Ledger, files: Sequence[FileRows]) -> StoredRows:
    files = [own.unmarked() for own in files]
    match(ledger.copied(), files, replaced=())
    return StoredRows.joined(own.rows.where(~own.is_learned) for own in files)


def find_new_rows(
    ledger: Ledger,
    data: Sequence[str],
    reader: Reader,
    if_learned: IfLearned,
    force: bool,
    console: Console,
) -> NewRows:
    """Only the files whose stamps have changed are read, and those that may be taken back."""
    listed = {key_of(file.address): file for file in _listed(data, if_learned == "skip")}
    stamps = {key: stamp_of(file) for key, file in listed.items()}
    # A file that could not be read is tried again once the options change.
    failed = {key: f"{stamp} {reader.options}" for key, stamp in stamps.items()}
    changed = [key for key in listed if ledger.stamps.get(key) not in (stamps[key], failed[key])]
    new, aside = NewRows(ledger.copied()), [p for p in ledger.set_aside if p.file in listed]

    def read(keys: Iterable[str]) -> None:
        for key in [key for key in dict.fromkeys(keys) if key not in new.stamps]:
            try:
                new.files += reader.read(listed[key], is_alone=len(listed) == 1)
                new.stamps[key] = stamps[key]
            except InputError as error:
                if if_learned != "skip" or force:
                    raise
                new.unreadable[listed[key].address], new.stamps[key] = error.with_flags, failed[key]

    if if_learned == "refuse":
        unchanged = listed.keys() - changed - {part.file for part in aside}
        _refuse_learned(listed[key].address for key in listed if key in unchanged)
    read(listed if if_learned == "again" else changed)
    days = {own.day for own in new.files} - {None}
    takes_back = if_learned != "skip" or force
    read(str(p.file) for p in aside if p.day in days or (takes_back and (p.rows or not force)))
    if not new.stamps:
        return new

    new.match({*new.stamps, *_lost_files(ledger, listed, data)})
    _mark_known_files(new, listed)
    if if_learned == "again":
        new.files = [own.unmarked() for own in new.files]
    periods = _periods(new.files, reader)
    if takes_back:
        _take_back(periods, ledger.updates if if_learned == "skip" else None)
    new.know_labels_until(known_until_of(new.files), reader)
    if if_learned == "refuse" and not new.restated:
        _refuse_copies(new.files)
    new.periods = [period for period in periods if period.addresses]
    for address in dict.fromkeys(own.address for own in new.files if own.is_too_old):
        console.warn(
            f"{address} restates rows that are too old to be told from new ones, so none of them "
            f"is learned. Late rows are learned from a file of their own, or within {RECENT} days."
        )
    return new


def _listed(data: Sequence[str], may_be_empty: bool) -> list[LogFile]:
    files = []
    for path in data:
        try:
            files += list_files([path])
        except NoFiles:
            if not may_be_empty:
                raise
    return files


def _lost_files(ledger: Ledger, listed: dict[str, LogFile], data: Sequence[str]) -> list[str]:
    """A table may no longer list a file that is still on the disk."""
    folders = tuple(key_of(path).rstrip("/") + "/" for path in data)
    known = {*ledger.stamps, *(part.file for part in ledger.parts if part.file)}
    return [
        key
        for key in known - listed.keys()
        if key.startswith(folders) or not (is_remote(key) or Path(key).exists())
    ]


def _mark_known_files(new: NewRows, listed: dict[str, LogFile]) -> None:
    keys = {own.file for own in new.files if own.is_new.any()}
    known = {key for key in keys if is_one_of(listed[key], new.ledger.sha256s)}
    for own in new.files:
        own.is_learned |= own.file in known


def _periods(files: Sequence[FileRows], reader: Reader) -> list[NewPeriod]:
    by_period = defaultdict[int | str, list[FileRows]](list)
    for own in files:
        by_period[own.address if own.day is None else own.day].append(own)
    periods = [
        NewPeriod(reader.period_name(own[0].day, own[0].address), own[0].day, own)
        for own in by_period.values()
    ]
    return sorted(periods, key=lambda period: np.inf if period.day is None else period.day)


def _take_back(periods: Sequence[NewPeriod], updates: int | None) -> None:
    """Given the ledger's `updates`, take only the refusals that no later update has followed.

    A nightly job's folder may hold bad days from long ago, which `--force` is not meant for. If
    that leaves nothing to learn, take the latest refusal.
    """
    files = [own for period in periods for own in period.files]
    least = updates or 0
    if updates is not None and not any(own.is_new.any() for own in files):
        least = max((part.since for own in files for part, _ in own.set_aside), default=0)
    for own in files:
        own.set_aside = [(part, rows) for part, rows in own.set_aside if part.since < least]


def _refuse_copies(files: Sequence[FileRows]) -> None:
    with_new_rows = {own.file for own in files if own.is_new.any()}
    for own in (own for own in files if own.file not in with_new_rows):
        name = PurePosixPath(own.copy_of or own.file).name
        alias = f" (as {name})" if name != PurePosixPath(own.file).name else ""
        _refuse_learned([own.address], alias)


def _refuse_learned(addresses: Iterable[str], alias: str = "") -> None:
    for address in addresses:
        raise InputError(
            f"{address} has been learned already{alias}. Leave it out, or pass --new-only "
            "or --again."
        )
