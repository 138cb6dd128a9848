"""Choose the rows on which a model is judged."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ctr_estimator import logs
from ctr_estimator.config import Config
from ctr_estimator.console import Console
from ctr_estimator.preparing import open_split, with_paths
from ctr_estimator.run_dir import RunDir
from ctr_estimator.trained import Trained
from feature_builder.errors import InputError
from feature_builder.numbers import Decimal
from input_fn.log import Labelled, Log
from input_fn.readers import list_files


@dataclass(frozen=True)
class HeldOut:
    name: str
    parts: Callable[[], Iterable[Labelled]] | None  # None for a run's encoded validation rows
    decimal: Decimal | None = None

    @classmethod
    def of_log(cls, name: str, log: Log) -> "HeldOut":
        return cls(name, log.labelled, log.decimal)


VALIDATION = HeldOut("the validation rows", None)


def recorded_logs(run: RunDir) -> dict[str, tuple[str, ...]]:
    """Return those of the run's test, validation and training logs that are still there."""
    config = with_paths(run, run.state.config)
    paths = {part: getattr(config, part) for part in ("test", "valid", "data")}
    return {part: files for part, files in paths.items() if _exist(files)}


def of_data(log: Log) -> HeldOut:
    return HeldOut.of_log(f"the rows of {', '.join(log.source.paths)}", log)


def of_run(trained: Trained, console: Console, use_test: bool = True) -> HeldOut:
    """Return the run's test rows or else its validation rows, as raw as they can be had."""
    config, found = trained.run.state.config, recorded_logs(trained.run)
    if use_test and "test" in found:
        return HeldOut.of_log("the test rows", reopen(trained, found["test"], console))
    if "valid" in found:
        return HeldOut.of_log(VALIDATION.name, reopen(trained, found["valid"], console))
    if "data" in found and not config.valid and _is_unchanged(trained.run, found["data"]):
        return HeldOut(VALIDATION.name, lambda: _split_off(config), config.decimal)
    return VALIDATION


def reopen(trained: Trained, paths: Sequence[str], console: Console) -> Log:
    """Open one of the run's own logs as `train` did."""
    as_trained = trained.run.state.config.model_dump(include={"skip_bad_rows", "decimal"})
    return logs.open_held_out(trained.reading(paths, as_trained), paths, console)


def _split_off(config: Config) -> Iterator[Labelled]:
    for part in open_split(config).training_log():
        yield Labelled(part.block, part.labels, part.valid, part.skipped)


def _is_unchanged(run: RunDir, data: Sequence[str]) -> bool:
    """In another log, the same split would hold out rows that the model was trained on."""
    return dict(logs.fingerprints(data)).keys() == dict(run.state.files["data"]).keys()


def _exist(paths: Sequence[str]) -> bool:
    try:
        return bool(paths and list_files(paths))
    except InputError:
        return False
