"""Read the files of a later log once, into stored rows with their hashes, period by period."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ctr_estimator.config import Reading
from ctr_estimator.data import logs
from ctr_estimator.data.joins import newer_tables
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.migrations.prepared import load_schema, stored_clock
from ctr_estimator.system.console import Console
from input_fn.block_parser import Notes, Parser
from input_fn.files import LogFile
from input_fn.ledger.files import key_of, rows_by_day
from input_fn.ledger.hashes import row_hashes
from input_fn.ledger.matching import Found
from input_fn.ledger.recording import columns_to_store
from input_fn.lists import without_misaligned_rows
from input_fn.log import Log
from input_fn.manifest import Manifest
from input_fn.side_table import SideTables
from input_fn.source import FileRanges, RawBatch, Source
from input_fn.stored_rows import StoredRows, append_rows


@dataclass(kw_only=True)
class FileRows(Found):
    address: str  # as the user gave it
    rows: StoredRows

    def unmarked(self) -> "FileRows":
        return replace(self, set_aside=[])


@dataclass
class Reader:
    """Reads logs as a run's current version does, into a `scratch` folder."""

    run: RunDir
    overrides: dict[str, Any]  # the command's own options
    scratch: Path
    console: Console
    force: bool = False  # whether to take a side table that has lost most of its keys
    on_rows: Callable[[int], None] = lambda rows: None
    skipped: int = 0  # bad rows
    files: list[LogFile] = field(default_factory=list)  # that it has read
    columns: dict[str, None] = field(default_factory=dict)  # all that the files had

    def __post_init__(self) -> None:
        folder, config = self.run.path / str(self.run.published().prepared), self.run.state.config
        self.schema, self.clock = load_schema(folder), stored_clock(folder, config)
        self.config = logs.with_overrides(
            config, {"skip_bad_rows": False, "decimal": None} | self.overrides
        )
        current = SideTables.load(self.run.path / self.run.published().table_folder, self.schema)
        given = self.config.joins if "join" in self.overrides else {}
        self.sides = newer_tables(current, given, self.force)
        self.has_newer_tables = self.sides is not current
        self._has_light_weights = (
            Manifest.load(self.run.path / str(self.run.state.prepared)).weight_scale != 1
        )

    @property
    def options(self) -> str:
        """A short name for the options of reading."""
        given = self.config.model_dump_json(include=set(Reading.model_fields))
        return f"{zlib.crc32(given.encode()):08x}"

    def read(self, file: LogFile, is_alone: bool = True) -> list[FileRows]:
        """A column that one file of several lacks is missing in its rows."""
        self.files.append(file)
        trained_on = self.run.state.data_format or "csv"
        format_name = self.overrides.get("format") or logs.later_format(file, trained_on)
        declared = [] if is_alone else [column.name for column in self.schema.input_columns]
        ranges = FileRanges([(file, format_name)], declared)
        log = logs.open_later_log(self.config, ranges, self.console, self.clock)
        log = log.with_full_weights() if self._has_light_weights else log
        log = replace(log, side_tables=self.sides)
        return self._by_day(log.labelled(), file.address, log.weight_scale)

    def _by_day(
        self, batches: Iterable[RawBatch], address: str, weight_scale: float
    ) -> list[FileRows]:
        hashes, rows = defaultdict(list), defaultdict(list)
        parser = Parser(self.schema, Notes())  # preparation tells of them, for the rows it learns
        has_exact_times, names = False, columns_to_store(self.schema)
        for batch in batches:
            batch = without_misaligned_rows(batch, self.schema.columns)
            self.on_rows(batch.rows)
            self.skipped += batch.skipped
            self.columns |= dict.fromkeys(batch.columns)
            if not batch.weights.any():
                continue
            own = row_hashes(parser.parse(batch, self.config.decimal), weight_scale)
            for day, places in rows_by_day(batch, self.clock):
                hashes[day].append(own[places])
                rows[day].append(append_rows(self.scratch / "rows", batch, names, places))
            has_exact_times |= batch.times is not None and bool((batch.times % 3600).any())
        return [
            FileRows(
                key_of(address),
                day,
                np.concatenate(hashes[day]),
                has_exact_times and day is not None,
                any(label.delay for label in self.schema.labels),
                address=address,
                rows=StoredRows.joined(rows[day]),
            )
            for day in hashes
        ]

    def store(self, batches: Iterable[RawBatch]) -> StoredRows:
        file, names = self.scratch / "rows", columns_to_store(self.schema)
        return StoredRows.joined(
            append_rows(file, batch, names, np.arange(batch.rows)) for batch in batches
        )

    def log_of(self, rows: StoredRows) -> Log:
        config = self.config
        return Log(
            Source(paths=(), label=config.label),
            decimal=config.decimal,
            group=config.group,
            clock=self.clock,
            stored=rows.batches,
        )

    def period_name(self, day: int | None, address: str) -> str:
        return address if day is None or not self.clock else self.clock.day_name(day)
