"""What a version adds to a row that no request carries: side tables' columns, and counters."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from feature_builder.keyed import Keyed
from feature_builder.schema import Schema
from input_fn.enrich.table import SERVED, Table
from input_fn.side_table import SIDE_TABLES, SideTables


@dataclass(frozen=True)
class Tables:
    """A refresh replaces these, and nothing else."""

    schema: Schema
    counts: Table | None
    sides: SideTables

    @cached_property
    def keyed(self) -> dict[str, Keyed]:
        """What an export holds, by name."""
        return (self.counts.keyed if self.counts else {}) | self.sides.keyed(self.schema)


def table_files(folder: Path) -> list[Path]:
    return [*folder.glob(SERVED), *folder.glob(SIDE_TABLES)]
