"""Open a log as the options describe it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ctr_estimator.config import Config, LogOptions, split_names
from ctr_estimator.data.targets import targets_of, with_split_labels
from ctr_estimator.run.state import State
from ctr_estimator.system.console import Console
from feature_builder.errors import InputError
from input_fn.clock import Clock
from input_fn.clock_inference import find_clock, named_clock, with_arrivals
from input_fn.files import LogFile, list_files
from input_fn.labels.delays import with_known_until
from input_fn.log import Log
from input_fn.readers import match_names
from input_fn.readers.formats import evident_format
from input_fn.source import FileRanges, RawBatch, Source

_ALWAYS_EVIDENT = ("parquet", "orc", "jsonl")  # by their first bytes


def open_log(
    options: LogOptions,
    data: Sequence[str] | pa.Table | FileRanges,
    keep: Sequence[str] = (),
    clock: Clock | None = None,
) -> Log:
    """Open files or a table. A path that does not exist is refused here, before any work."""
    table = data if isinstance(data, pa.Table) else None
    ranges = data if isinstance(data, FileRanges) else None
    paths = tuple(data) if isinstance(data, Sequence) else ()
    list_files(paths)
    source = Source(
        paths=tuple(file.address for file, _ in ranges.files) if ranges else paths,
        format=options.format,
        names=options.names or None,
        label=options.label,
        keep=tuple(keep),
        skip_bad_rows=options.skip_bad_rows,
        without_files=options.without_files if paths == options.data else (),
        ranges=ranges,
    )
    targets = options.positive, options.weight, options.impressions
    log = Log(source, *targets, options.decimal, table, options.group, clock)
    return dataclasses.replace(log, targets=targets_of(options))


def with_labels_of_log(config: Config) -> Config:
    """Return the config with its labels apart, and refuse any mistake in their options."""
    if "," in config.label and config.data:
        log = open_log(config.replace(labels={}), config.data).with_head_apart()
        config = with_split_labels(config, next(log.batches()).columns)
    targets_of(config)
    return config


def open_training_log(options: LogOptions, console: Console) -> Log:
    """Open --data with its clock and with full weights, and say what was chosen."""
    log = with_arrivals(_with_clock(options, console), options.features)
    return with_known_until(log, options.known_until)


def _with_clock(options: LogOptions, console: Console) -> Log:
    log = open_log(options, options.data).with_full_weights()
    if log.weight_scale != 1:
        console.say(
            f"The rows' weights have a mean of {1 / log.weight_scale:.3g}, and are "
            "scaled up to a mean of 1."
        )
    if options.time:
        named = named_clock(log, options.time, options.features)
        return dataclasses.replace(log, clock=named.in_own_numbers() if options.window else named)
    if options.time is False or options.window:  # which is then between two row numbers
        return log
    clock, doubt = find_clock(log, options.features)
    if clock:
        names = ", ".join(f'"{name}"' for name in clock.columns)
        console.say(f"The clock is {names}. Name another with --time, or pass --no-time.")
    elif doubt:
        console.say(f"The log has no clock, since {doubt}. Name one with --time.")
    return dataclasses.replace(log, clock=clock)


def open_held_out(
    options: LogOptions,
    data: Sequence[str] | pa.Table | FileRanges,
    console: Console,
    clock: Clock | None = None,
) -> Log:
    """Open a log to score a model on. It may lack the weights, the groups and the clock.

    With late labels it needs the clock, and is read once more, to find up to when it knows them.
    """
    return with_known_until(open_later_log(options, data, console, clock))


def open_later_log(
    options: LogOptions,
    data: Sequence[str] | pa.Table | FileRanges,
    console: Console,
    clock: Clock | None,
) -> Log:
    log = open_log(options, data, clock=clock)
    wanted = [name for name in (log.weight, log.impressions, log.group) if name]
    first = next(log.batches(), None) if wanted else None
    if first is None or len(present := match_names(wanted, first.columns)) == len(wanted):
        return log
    for name in set(wanted) - set(present):
        so = "its rows are not grouped" if name == log.group else "it is taken to be 1 in every row"
        console.warn(f'{first.path} has no column "{name}", so {so}.')
    weight, impressions, group = (
        present.get(name or "") for name in (log.weight, log.impressions, log.group)
    )
    return dataclasses.replace(log, weight=weight, impressions=impressions, group=group)


def open_unlabelled(options: LogOptions, paths: Sequence[str], keep: Sequence[str] = ()) -> Log:
    """Open a log to predict on. If it has no header, it may lack the label among `--names`."""
    targets = (*options.label_columns, options.weight, options.impressions)
    features = tuple(name for name in options.names or () if name not in targets)
    if features and not _starts_well(options, paths):
        without_targets = options.model_copy(update={"names": features})
        options = without_targets if _starts_well(without_targets, paths) else options
    if any("," in name for name in keep):
        keep = columns_named(keep, next(open_log(options, paths).batches()))
    return open_log(options, paths, keep)


def _starts_well(options: LogOptions, paths: Sequence[str]) -> bool:
    strict = options.model_copy(update={"skip_bad_rows": False})
    try:
        return bool(next(open_log(strict, paths).batches()))
    except InputError:
        return False


def columns_named(given: Sequence[str], block: RawBatch) -> list[str]:
    """Split `a,b` into two columns, unless the log has one of that very name."""
    whole, names = match_names(given, block.columns), []
    for each in given:
        names += split_names(each) if "," in each and each not in whole else [each]
    return names


def reading(state: State, data: Sequence[str] | pa.Table, overrides: dict[str, Any]) -> Config:
    """Return a run's config for reading a later log: as in training, unless overridden."""
    remembered: dict[str, Any] = {"skip_bad_rows": False, "decimal": None}
    if not isinstance(data, pa.Table):
        remembered["format"] = later_format(list_files(data)[0], state.data_format or "csv")
    return with_overrides(state.config, remembered | overrides)


def with_overrides(config: Config, overrides: dict[str, Any]) -> Config:
    """A later log may have another name for the first label."""
    label = str(overrides.get("label", config.label))
    if config.has_label_models and label != config.label:
        first, *others = split_names(label) if config.more_labels else [label]
        if others and others != list(config.more_labels):
            raise InputError(
                f'--label "{label}" differs from the run\'s, which is '
                f'"{",".join(config.label_names)}". Leave it out.'
            )

        def renamed(name: str | None) -> str | None:
            return first if name and match_names([name], [config.label]) else name

        labels = {
            renamed(name): own.model_copy(update={"given": renamed(own.given)})
            for name, own in config.labels.items()
        }
        overrides = overrides | {"label": first, "labels": labels}
    return config.replace(**overrides)


def later_format(file: LogFile, trained_on: str) -> str:
    """Return a later log's format: that of training, unless the file plainly has another."""
    evident = evident_format(file)
    if evident is None:
        return "csv" if trained_on in _ALWAYS_EVIDENT else trained_on
    # Criteo, libffm, libsvm and VW files often go by .txt, .tsv or .csv.
    if evident == "csv" and trained_on not in (*_ALWAYS_EVIDENT, "tfrecord"):
        return trained_on
    return evident
