"""Choose the rows on which a model is judged."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from ctr_estimator.config import Config
from ctr_estimator.data import logs
from ctr_estimator.data.fingerprints import fingerprints
from ctr_estimator.data.prepare_run import split_of, with_paths
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.migrations.prepared import stored_clock
from ctr_estimator.system.console import Console
from feature_builder.errors import InputError
from feature_builder.parsing.numbers import Decimal
from input_fn.block_parser import Notes
from input_fn.files import list_files
from input_fn.labels.delays import with_known_until
from input_fn.ledger.recording import held_out_rows
from input_fn.log import Log
from input_fn.manifest import Manifest
from input_fn.source import RawBatch


@dataclass(frozen=True)
class HeldOut:
    name: str
    parts: Callable[[], Iterable[RawBatch]] | None  # None for a run's encoded validation rows
    decimal: Decimal | None = None
    is_replayed: bool = False  # whether counters are refreshed as its time passes

    def usable_parts(self, notes: Notes) -> Iterator[RawBatch]:
        """Yield the parts in which some row has weight."""
        found = False
        for part in self.parts() if self.parts else ():
            notes.skipped += part.skipped
            if part.weights.any():
                found = True
                yield part
        if not found:
            raise InputError(f"there is no usable row among {self.name}.")


VALIDATION = HeldOut("the validation rows", None)
TEST_ROWS, HELD_OUT_ROWS = "the test rows", "the held-out rows of the latest update"


def recorded_logs(run: RunDir) -> dict[str, tuple[str, ...]]:
    """Return those of the run's test, validation and training logs that are still there."""
    config = with_paths(run, run.state.config)
    paths = {part: getattr(config, part) for part in ("test", "valid", "data")}
    return {part: files for part, files in paths.items() if _exist(files)}


def of_data(
    run: RunDir, data: Sequence[str] | pa.Table, overrides: dict[str, Any], console: Console
) -> HeldOut:
    """With no files, return the run's own rows."""
    if not isinstance(data, pa.Table) and not data:
        return of_run(run, console)
    log = open_for(run, logs.reading(run.state, data, overrides), data, console)
    name = f"the rows of {log.source.description}"
    return HeldOut(name, log.labelled, log.decimal)


def open_for(run: RunDir, reading: Config, data: Sequence[str] | pa.Table, console: Console) -> Log:
    """Open a labelled log. Only late labels need the run's clock."""
    is_late = any(own.time for own in reading.labels.values())
    folder = run.path / str((run.current or run.state).prepared)
    return logs.open_held_out(
        reading, data, console, stored_clock(folder, reading) if is_late else None
    )


def of_own_log(run: RunDir, name: str, paths: Sequence[str], console: Console) -> HeldOut:
    """Read one of the run's own logs as `train` did."""
    as_trained = run.state.config.model_dump(include={"skip_bad_rows", "decimal"})
    return replace(of_data(run, paths, as_trained, console), name=name, is_replayed=True)


def of_run(run: RunDir, console: Console, use_test: bool = True) -> HeldOut:
    """Return the run's test rows or else its validation rows, as raw as they can be had."""
    config, found = run.state.config, recorded_logs(run)
    if use_test and "test" in found:
        return of_own_log(run, TEST_ROWS, found["test"], console)
    current = run.current
    if current and current.updates and (rows := held_out_rows(run.path / str(current.prepared))):
        return HeldOut(HELD_OUT_ROWS, rows.read, config.decimal)  # it has learned those of `train`
    if "valid" in found:
        return of_own_log(run, VALIDATION.name, found["valid"], console)
    if "data" in found and not config.valid and _is_unchanged(run, found["data"]):
        folder = run.path / str(run.state.prepared)
        log = logs.open_log(config, config.data, clock=stored_clock(folder, config))
        log = replace(log, weight_scale=Manifest.load(folder).weight_scale)
        return of_split(VALIDATION.name, config, with_known_until(log, config.known_until))
    return VALIDATION


def of_split(name: str, config: Config, log: Log, with_training: bool = False) -> HeldOut:
    """Return the rows of --data that the config holds out, or all those that it uses."""

    def parts() -> Iterator[RawBatch]:
        for part in split_of(config, log).training_log():
            weights = part.train + part.valid if with_training else part.valid
            yield replace(part, weights=weights)

    return HeldOut(name, parts, config.decimal, is_replayed=True)


def _is_unchanged(run: RunDir, data: Sequence[str]) -> bool:
    """In another log, the same split would hold out rows that the model was trained on."""
    hashes = fingerprints(data, known=run.state.learned)
    return dict(hashes).keys() == dict(run.state.files["data"]).keys()


def _exist(paths: Sequence[str]) -> bool:
    try:
        return bool(paths and list_files(paths))
    except InputError:
        return False
