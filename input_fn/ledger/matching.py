"""Tell which of the rows that were just read are ones that the ledger has.

Equal rows are legitimate: two impressions may look alike. So a row is not old merely because the
ledger has its hash. First we decide which of the ledger's parts the files restate. Each row of
those parts then accounts for one equal row, and whatever is left over is new.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from feature_builder.ragged import spans
from input_fn.ledger import Ledger, Part
from input_fn.ledger.hashes import OUTCOME_BITS

_SHUFFLES = 8
_STANDARD_ERRORS = 5


@dataclass
class Found:
    """The rows of one period in one file, as it is now."""

    file: str
    day: int | None
    hashes: np.ndarray
    has_exact_times: bool = False  # so that equal rows are hardly ever two impressions
    has_late_labels: bool = False  # so that a row with another label is most likely restated
    # `match` fills these in.
    is_learned: np.ndarray = field(init=False)
    known_until: np.ndarray = field(init=False)  # as in `Part`, for each row, or NaN
    is_corrected: np.ndarray = field(init=False)  # the ledger has it with other labels
    set_aside: list[tuple[Part, np.ndarray]] = field(default_factory=list)  # each with its rows
    copy_of: str | None = None  # another file that holds or held just these rows
    is_too_old: bool = False  # they are taken for learned, though the ledger cannot be sure

    def __post_init__(self) -> None:
        self.is_learned, self.is_corrected = np.zeros((2, len(self.hashes)), bool)
        self.known_until = np.full(len(self.hashes) * self.has_late_labels, np.nan)

    @property
    def is_new(self) -> np.ndarray:
        return ~np.any([self.is_learned, *(rows for _, rows in self.set_aside)], axis=0)

    def mark_learned(self, rows: np.ndarray, known_until: float | None) -> None:
        self.is_learned |= rows
        if self.has_late_labels and known_until is not None:
            self.known_until[rows] = np.fmax(self.known_until[rows], known_until)

    def parts(self) -> list[Part]:
        """Return what the ledger should hold of these rows, the new ones aside."""
        parts, settled = [], self.is_learned.copy()
        for time in np.unique(self.known_until[np.isfinite(self.known_until)]).tolist():
            own = self.is_learned & (self.known_until == time)
            parts.append(Part.of(self.file, self.day, self.hashes[own]).changed(known_until=time))
            settled &= ~own
        parts.append(Part.of(self.file, self.day, self.hashes[settled]))
        for old, rows in self.set_aside:
            parts.append(_with_rows(old.changed(file=self.file, day=self.day), self.hashes[rows]))
        return [part for part in parts if part.rows]


def match(ledger: Ledger, found: Sequence[Found], replaced: Collection[str]) -> None:
    """Mark the rows that are not new, and take them out of the ledger's parts of `replaced` files.

    Those are the files that have changed or gone. What is left of their parts stays for a while,
    as the rows may turn up in another file.
    """
    parts_by_day, found_by_day = defaultdict(list), defaultdict(list)
    for part in ledger.parts:
        parts_by_day[part.day].append(part)
    for own in found:
        found_by_day[own.day].append(own)
    left: dict[int, Part] = {}
    for day, own_found in found_by_day.items():
        if day is not None and ledger.first_day is not None and day < ledger.first_day:
            for own in own_found:
                own.is_learned[:] = True
        else:
            left |= _match_period(parts_by_day[day], own_found, replaced, ledger.digests)

    parts = []
    for part in ledger.parts:
        rest = left.get(id(part), part)
        if part.file in replaced:
            rest = rest.changed(file=None, since=rest.since if rest.cause else ledger.updates)
        if rest.rows or rest.file:
            parts.append(rest)
    ledger.parts = parts


def _match_period(
    parts: list[Part], found: list[Found], replaced: Collection[str], digests: Collection[str]
) -> dict[int, Part]:
    """Return what is left of each lost part that was restated, by the part's `id`."""

    def is_lost(part: Part) -> bool:
        return part.file is None or part.file in replaced

    found, left = _without_copies(parts, found, is_lost, digests)
    if not found:
        return left
    hashes = np.concatenate([own.hashes for own in found])
    order = np.argsort(hashes, kind="stable")
    hashes, has_exact_times = hashes[order], all(own.has_exact_times for own in found)
    parts = [part for part in parts if id(part) not in left]
    are_late = found[0].has_late_labels
    restated = [
        part
        for part in parts
        if _is_restated(part, hashes, is_lost(part), has_exact_times)
        or (are_late and _has_new_labels(part, hashes))
    ]
    restated.sort(key=lambda part: -(part.known_until or 0))

    owners = np.full(len(hashes), -1)  # for each of the sorted rows, its place among `restated`
    for place, part in enumerate(restated):
        rest = _claim(part, hashes, owners, place, may_be_corrected=is_lost(part) or are_late)
        if is_lost(part):
            left[id(part)] = _with_rows(part, rest)
    in_files = np.empty_like(owners)
    in_files[order] = owners
    ends = np.cumsum([len(own.hashes) for own in found])
    for own, places in zip(found, np.split(in_files, ends[:-1]), strict=True):
        for place in np.unique(places[places >= 0]):
            _mark(own, restated[place], places == place)

    forgotten = [part for part in parts if part.hashes is None and is_lost(part) and not part.cause]
    return left | _match_forgotten(forgotten, found, hashes)


def _with_rows(part: Part, hashes: np.ndarray) -> Part:
    return Part.of(part.file, part.day, hashes).changed(
        cause=part.cause, since=part.since, known_until=part.known_until
    )


def _mark(found: Found, part: Part, rows: np.ndarray) -> None:
    if part.cause:
        found.set_aside.append((part, rows))
    else:
        found.mark_learned(rows, part.known_until)
        if found.has_late_labels and part.hashes is not None:
            found.is_corrected[rows] = ~shared_rows(found.hashes[rows], part.hashes)


def _without_copies(
    parts: list[Part], found: list[Found], is_lost: Callable[[Part], bool], digests: Collection[str]
) -> tuple[list[Found], dict[int, Part]]:
    """Settle the files that hold just the rows of one part, or of another of these files."""
    known = {part.digest: part for part in parts}
    others, left, firsts = [], {}, dict[str, str]()
    for own in found:
        digest = Part.of(own.file, own.day, own.hashes).digest
        if part := known.get(digest):
            _mark(own, part, np.ones(len(own.hashes), bool))
            own.copy_of = part.file
            if is_lost(part):
                left[id(part)] = part.changed(rows=0)
        elif digest in digests or digest in firsts:
            own.is_learned[:], own.copy_of = True, firsts.get(digest)
        else:
            firsts[digest] = own.file
            others.append(own)
    return others, left


def _is_restated(part: Part, hashes: np.ndarray, is_lost: bool, has_exact_times: bool) -> bool:
    """Tell whether the sorted `hashes` repeat some of a part's rows, other than by chance."""
    if part.hashes is None or not part.rows:
        return False
    if is_lost and has_exact_times:
        return True
    must_be_whole = not (is_lost or has_exact_times)  # as when a compaction keeps the old files
    if must_be_whole and (part.rows > len(hashes) or not is_among(part.lowest, hashes).all()):
        return False
    own = np.sort(part.hashes)
    shared = np.count_nonzero(paired(own, hashes))
    # A file that went on an earlier night has probably expired, and any day's rows may look alike.
    if is_lost and shared == part.rows and (part.file or part.day is not None):
        return True
    # Without exact times, a part of the rows may well recur, as the rare keys of a summed log do.
    least = (
        part.rows if must_be_whole else 0 if has_exact_times else min(part.rows, len(hashes)) / 2
    )
    return shared >= max(least, 1) and shared > _most_shared_by_chance(own, hashes)


def _has_new_labels(part: Part, hashes: np.ndarray) -> bool:
    """Tell whether some of the sorted `hashes` are a part's rows, but for their outcomes."""
    if part.hashes is None or part.cause or not part.rows:
        return False
    own, theirs = np.sort(part.hashes) >> OUTCOME_BITS, hashes >> OUTCOME_BITS
    shared = np.count_nonzero(paired(own, theirs))
    return shared == len(theirs) or shared > max(_most_shared_by_chance(own, theirs), 0)


def _most_shared_by_chance(first: np.ndarray, second: np.ndarray) -> float:
    """Deal the rows of both sides at random, as if they were two samples of the same traffic."""
    _, counts = np.unique(np.concatenate([first, second]), return_counts=True)
    counts, fraction = counts[counts > 1], len(first) / (len(first) + len(second))
    dealt = np.random.default_rng(0).binomial(counts, fraction, (_SHUFFLES, len(counts)))
    shared = np.minimum(dealt, counts - dealt)
    return shared.sum(axis=1).mean() + _STANDARD_ERRORS * np.sqrt(shared.var(axis=0, ddof=1).sum())


def _claim(
    part: Part, hashes: np.ndarray, owners: np.ndarray, place: int, may_be_corrected: bool
) -> np.ndarray:
    """Give each of a part's rows an equal one that has no owner yet, and return the others.

    Rows that were set aside stay so only if all of them are there unchanged. Otherwise their
    period has been mended, and they are new again.
    """
    assert part.hashes is not None
    rest = np.sort(part.hashes)
    for ignored in (np.uint64(0), OUTCOME_BITS) if may_be_corrected else (np.uint64(0),):
        # Looking only where the part has a key keeps a night of many small parts quick.
        keys = np.unique(rest >> ignored) << ignored
        starts = np.searchsorted(hashes, keys)
        ends = np.searchsorted(hashes, keys | np.uint64((1 << int(ignored)) - 1), "right")
        free = spans(starts, ends - starts)
        free = free[owners[free] < 0]
        theirs, own = hashes[free] >> ignored, rest >> ignored
        is_there = paired(own, theirs)
        if part.cause and not is_there.all():
            return rest[:0]
        owners[free[paired(theirs, own)]] = place
        rest = rest[~is_there]
    return rest


def _match_forgotten(parts: list[Part], found: list[Found], hashes: np.ndarray) -> dict[int, Part]:
    """Without their hashes, the rows of old parts cannot be told from new ones in the same files.

    It is better to lose a few late rows than to learn many again.
    """
    if not (parts := [part for part in parts if is_among(part.lowest, hashes).any()]):
        return {}
    lowest = np.array([each for part in parts for each in part.lowest], np.uint64)
    holders = [own for own in found if own.day is not None or np.isin(own.hashes, lowest).any()]
    has_more = sum(own.is_new.sum() for own in holders) > sum(part.rows for part in parts)
    for own in holders:
        own.is_learned |= own.is_new
        own.is_too_old = has_more
    return {id(part): part.changed(rows=0) for part in parts}


def paired(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Mark the entries of one sorted array that each have an equal of their own in another."""
    repeats = np.arange(len(first)) - np.searchsorted(first, first)
    return repeats < np.searchsorted(second, first, "right") - np.searchsorted(second, first)


def shared_rows(hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """As `paired`, for arrays in any order."""
    order, marked = np.argsort(hashes, kind="stable"), np.empty(len(hashes), bool)
    marked[order] = paired(hashes[order], np.sort(others))
    return marked


def is_among(wanted: Sequence[int], sorted_hashes: np.ndarray) -> np.ndarray:
    keys = np.array(wanted, np.uint64)
    return np.searchsorted(sorted_hashes, keys, "right") > np.searchsorted(sorted_hashes, keys)
