"""The counters' table that a version serves, with a ledger of the rows that it has counted."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.ledgers import COUNTED, counted_ledger
from ctr_estimator.run.state import Published
from ctr_estimator.update.new_rows import NewPeriod, NewRows
from ctr_estimator.update.reading import Reader
from feature_builder.schema import Schema
from input_fn.enrich.replay import counted, replay
from input_fn.enrich.table import SERVED, Table
from input_fn.ledger import Ledger
from input_fn.stored_rows import StoredRows


@dataclass(frozen=True)
class Counts:
    table: Table
    ledger: Ledger

    @classmethod
    def of(cls, run: RunDir, version: Published, schema: Schema) -> Self:
        table = Table.load(run.path / version.table_folder / SERVED, schema)
        return cls(table, counted_ledger(run, version))

    def save(self, folder: Path) -> None:
        self.ledger.save(folder, COUNTED)
        self.table.save(folder / SERVED)

    def with_periods(self, new: NewRows, periods: Sequence[NewPeriod], reader: Reader) -> "Counts":
        """Count the rows that an update is about to learn, but for those that a refresh has."""
        own = NewRows(self.ledger.copied(), new.stamps, [file.unmarked() for file in new.files])
        own.match(new.replaced)
        own.know_labels_until(new.known_until, reader)
        accepted, rows = {id(file) for period in periods for file in period.files}, own.restated
        own.mark_restated_learned()
        for theirs, file in zip(new.files, own.files, strict=True):
            if id(theirs) in accepted:  # even if a refresh has refused them
                file.set_aside = [(part, mask & ~theirs.is_new) for part, mask in file.set_aside]
                rows += file.rows.where(theirs.is_new & ~file.is_learned)
                file.mark_learned(theirs.is_new, new.known_until)
        own.ledger.updates += 1
        table = counted(self.table, rows.read(), reader.scratch) if rows else self.table
        return Counts(table, own.ledger_now())


def with_counters(
    table: Table | None, rows: StoredRows, reader: Reader, seed: int | None = None
) -> tuple[StoredRows, Table | None]:
    """Return the rows with their counters' features, and the table once it has counted them.

    With a seed they are to be learned from, so some of them see an old table.
    """
    if not (table and rows):
        return rows, table
    replayed = replay(table, rows.read(), reader.scratch, seed)
    return reader.store(map(replayed.added_to, rows.read())), replayed.table
