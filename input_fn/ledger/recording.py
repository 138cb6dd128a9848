"""Start a ledger from the log that `train` reads, and keep the rows that it holds out."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from feature_builder.batch import EncodedBatch
from feature_builder.labels import Label
from feature_builder.schema import Schema
from input_fn.block_parser import ParsedBlock
from input_fn.files import list_files
from input_fn.labels.arrays import label_arrays
from input_fn.ledger import MOST_HASHES, Ledger, Part, Period, joined_parts
from input_fn.ledger.files import key_of, rows_by_day, stamp_of
from input_fn.ledger.hashes import row_hashes
from input_fn.log import Log
from input_fn.split import Split
from input_fn.stored_rows import StoredRows, append_rows

HELD_OUT = "held_out-{}.arrows"
OF_VALID = "valid-ledger.json"  # of the rows of a validation log


class Recording:
    """Of some consecutive rows of a split."""

    def __init__(self, folder: Path) -> None:
        self._data, self._valid = _Hashes(), _Hashes()
        self._held_out = [folder / HELD_OUT.format(0)]

    def add(self, parsed: ParsedBlock, split: Split, schema: Schema) -> None:
        if (held_out := np.flatnonzero(parsed.block.valid)).size:
            append_rows(self._held_out[0], parsed.block, columns_to_store(schema), held_out)
        if not (split.valid and held_out.size):
            self._data.add(parsed, split.log, schema)
        elif schema.counters:  # whose table has counted them
            self._valid.add(parsed, split.valid, schema)

    def merge(self, later: "Recording") -> None:
        self._data.merge(later._data)
        self._valid.merge(later._valid)
        self._held_out += later._held_out

    def save(self, folder: Path, split: Split, stamps: dict[str, str]) -> None:
        for number, file in enumerate(filter(Path.exists, self._held_out)):
            file.replace(folder / HELD_OUT.format(number))
        ledger = self._data.ledger(stamps)
        ledger.owes_held_out = not split.valid
        ledger.holds_out_the_latest = split.holds_out_the_latest
        ledger.save(folder)
        if (valid := self._valid.ledger({})).parts:
            valid.save(folder, OF_VALID)


class _Hashes:
    """Of the rows of one log."""

    def __init__(self) -> None:
        self._ledger, self._unthinned = Ledger(), 0
        self._periods: dict[int | None, Period] = {}  # by day

    def add(self, parsed: ParsedBlock, log: Log, schema: Schema) -> None:
        batch, hashes = parsed.block, row_hashes(parsed, log.weight_scale)
        arrays = label_arrays(batch, schema.labels, batch.weights)
        for day, rows in rows_by_day(batch, log.clock):
            paths, files = batch.files
            for file in np.unique(files[rows]):
                part = Part.of(paths[file], day, hashes[rows[files[rows] == file]])
                self._add([part.changed(known_until=log.known_until)])
            self._add_period(_period_of(arrays.taken(rows), day, schema.labels))

    def merge(self, later: "_Hashes") -> None:
        self._add(later._ledger.parts)
        for period in later._periods.values():
            self._add_period(period)

    def ledger(self, stamps: dict[str, str]) -> Ledger:
        parts = joined_parts(self._ledger.parts)
        for part in parts:
            part.file = key_of(str(part.file))
        periods = sorted(self._periods.values(), key=lambda period: period.day or 0)
        return Ledger(parts=parts, stamps=stamps, periods=periods)

    def _add_period(self, period: Period) -> None:
        earlier = self._periods.get(period.day)
        self._periods[period.day] = earlier.followed_by(period) if earlier else period

    def _add(self, parts: list[Part]) -> None:
        self._ledger.parts += parts
        self._unthinned += sum(part.rows for part in parts)
        if self._unthinned > MOST_HASHES // 4:
            self._ledger.forget_old_rows()
            self._unthinned = 0


def _period_of(rows: EncodedBatch, day: int | None, labels: Sequence[Label] = ()) -> Period:
    learned = {label.key: rows.of_label(label.key).as_learned() for label in labels}
    own = {key: _period_of(each, day) for key, each in learned.items() if each["weights"].any()}
    return Period(day=day, weight=rows["weights"].sum(), clicks=rows.clicks.sum(), labels=own)


def columns_to_store(schema: Schema) -> list[str]:
    """Rows keep the features that the counters gave them, since the table moves on."""
    positions = {name: None for label in schema.labels for name in label.effects}
    counters = [schema.counters.column] if schema.counters else []
    return [*schema.fields_by_column, *positions, *counters]


def held_out_rows(folder: Path) -> StoredRows:
    """Return the rows that a prepared folder's model has not learned, and may be judged on."""
    return StoredRows.open(sorted(folder.glob(HELD_OUT.format("*"))))


def store_held_out(folder: Path, rows: StoredRows) -> None:
    for batch in rows.read():
        append_rows(folder / HELD_OUT.format(0), batch, batch.columns, np.arange(batch.rows))


def stamps_of(split: Split) -> dict[str, str]:
    """Take them before the rows are read, so that a file which grows meanwhile is read again."""
    return {key_of(file.address): stamp_of(file) for file in list_files(split.log.source.paths)}
