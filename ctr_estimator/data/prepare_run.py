"""Prepare a run's data, or find it prepared already.

Nothing here imports TensorFlow before the encoding, so that its import can overlap the counting.
"""

import dataclasses
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from ctr_estimator.config import Config
from ctr_estimator.data import logs, synthetic
from ctr_estimator.data.counters import counting, with_counters
from ctr_estimator.data.fingerprints import fingerprints, learned_files
from ctr_estimator.data.joins import with_joins, with_side_tables
from ctr_estimator.data.labels import with_labels
from ctr_estimator.data.set_aside import SetAside
from ctr_estimator.run.changes import preparation_changes, run_changes
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.migrations.prepared import load_prepared, load_schema
from ctr_estimator.run.state import State, whole_if_near
from ctr_estimator.system import runtime
from ctr_estimator.system.console import Console
from ctr_estimator.system.memory import check_memory
from feature_builder.deadline import NO_DEADLINE, Deadline
from feature_builder.errors import InputError
from feature_builder.inference.extend import counting_options
from feature_builder.inference.infer import COLUMN_HEADINGS, Inferred
from feature_builder.kinds.timestamp import Timestamp
from feature_builder.schema import Schema
from input_fn.files import list_files
from input_fn.files.links import link_or_copy
from input_fn.log import Log
from input_fn.manifest import Prepared
from input_fn.preparation import Preparation
from input_fn.prepare import dask_cluster
from input_fn.prepare.count import Totals
from input_fn.prepare.executor import Workers, scratch_in
from input_fn.prepare.partitions import partition
from input_fn.readers import format_of
from input_fn.split import Split
from model_fn.settings import Settings

if TYPE_CHECKING:
    from ctr_estimator.data.warm_start import WarmStart

_Hashes = dict[str, list[tuple[str, str]]]

# Of what is left of a time limit, by whether weights are to be learned afterwards.
_TIME_FOR_TREES = {False: 0.7, True: 0.35}


def with_paths(run: RunDir, config: Config) -> Config:
    """Return a config that names its logs: without --data, the synthetic ones in the run."""
    if config.data:
        return config
    paths = synthetic.write_demo(run.path / "synthetic", config.needs_clock)
    return config.replace(data=paths["train"], valid=paths["valid"], test=paths["test"])


def prepare_run(
    run: RunDir,
    config: Config,
    console: Console,
    *,
    overwrite: bool = False,
    like: Path | None = None,
    trainers: int = 1,
    deadline: Deadline = NO_DEADLINE,
) -> Prepared:
    """Make `config` the run's own. The prepared data of the run in `like` is reused, if it fits.

    New shards divide evenly among so many `trainers`.
    """
    if not config.data:
        console.say("No --data: using the built-in synthetic ad log.")
    config = logs.with_labels_of_log(config)
    located = with_paths(run, config)
    if run.state.prepared and not overwrite:
        return _resume(run, config, _hashes(run, located), run.path / run.state.prepared)

    if aside := SetAside.find(config, console):
        config, located = aside.left_out_of(config), aside.left_out_of(located)
    source = None
    if config.warm_start:
        from ctr_estimator.data.warm_start import WarmStart

        source = WarmStart.open(Path(config.warm_start), config.schema_options())
    cluster = dask_cluster.connect(config.dask, config.cluster_timeout) if config.dask else None
    with cluster or nullcontext(Workers()) as workers:  # before the hashing's long wait
        hashes, folder = _hashes(run, located), run.new_prepared_folder()
        data_format = located.format or format_of(list_files(located.data)[0])
        other = RunDir.open(like) if like else None
        if other and other.state.prepared and not preparation_changes(other.state, config, hashes):
            reused = other.path / other.state.prepared
            shutil.copytree(reused, folder, copy_function=link_or_copy)
            prepared, learned = Prepared.load(folder, load_schema(reused)), other.state.learned
        else:
            steps = _preparation(located, data_format, folder, trainers, source, console)
            steps = dataclasses.replace(steps, deadline=deadline)
            with _partitioned(steps, workers, console) as steps:
                prepared = _prepare(steps, located, data_format, source, console)
            learned = learned_files(located.data, hashes["data"])
            learned = [file for file in learned if file.path not in config.without_files]
            if source:
                source.pass_on_ledger(folder, bool(config.valid), console)
            if aside:
                aside.pass_on_ledger(prepared)
    run.close_prepared_folder(folder)
    # Only now, with the new data whole, does an overwritten run go.
    run.state = State(
        config=config,
        data_format=data_format,
        files=hashes,
        learned=learned,
        warm_start_version=source.version.number if source else None,
        prepared=run.relative(folder),
        last_number=run.state.last_number,
        keep_versions=config.keep_versions or run.state.keep_versions,
    )
    run.commit()
    run.point_at(None)
    run.forget_curves()
    run.sweep()
    return prepared


def data_summary(prepared: Prepared) -> dict[str, int | float]:
    totals = prepared.manifest.totals
    return {
        "rows": whole_if_near(totals.rows),
        "positives": whole_if_near(totals.positives),
        "skipped": totals.skipped,
    }


def split_of(config: Config, log: Log, valid: Log | None = None) -> Split:
    needs_times = bool(config.time and not (valid or config.window))
    return Split(
        dataclasses.replace(log, needs_times=needs_times, without_days=config.without_days),
        valid,
        fraction=config.valid_share,
        seed=config.seed,
        sample_rate=config.sample_rate,
        negative_rate=config.negative_rates.of_split,
        window=config.window,
    )


def _hashes(run: RunDir, config: Config) -> _Hashes:
    return {
        "data": fingerprints(config.data, known=run.state.learned),
        "valid": fingerprints(config.valid),
    } | ({"join": fingerprints(list(config.joins.values()))} if config.joins else {})


def _resume(run: RunDir, config: Config, hashes: _Hashes, folder: Path) -> Prepared:
    if config.skip_set_aside or config.warm_start:  # whatever that run has set aside since
        left_out = run.state.config.model_dump(include={"without_files", "without_days"})
        config = config.replace(**left_out)
    if changes := run_changes(run.state, config, hashes):
        raise InputError(
            f"{run.path} holds another run: {'; '.join(changes)}. Use a new --model-dir, or "
            "pass --overwrite to start again in this one."
        )
    has_changed = config.model_dump() != run.state.config.model_dump()  # which leaves out --dask
    if has_changed and not run.state.has_checkpoint and not run.current:
        run.state.settings, run.state.members = None, {}
    run.state.config = config
    run.state.keep_versions = config.keep_versions or run.state.keep_versions
    run.commit()
    prepared = load_prepared(folder)
    if not run.state.was_updated:
        prepared.train.check()
    return prepared


@contextmanager
def _partitioned(steps: Preparation, workers: Workers, console: Console) -> Iterator[Preparation]:
    if not workers.executor:
        yield steps
        return
    with scratch_in(steps.folder) as scratch:
        with console.progress("dividing the log") as advance:
            partitions = partition(steps.split, workers, scratch, advance)
        if not partitions:
            console.warn(
                "--dask is not used, since this log must be read in order. It is not in files, or "
                "its later rows write their column names in a new way."
            )
        yield dataclasses.replace(steps, partitions=partitions)


def _preparation(
    config: Config,
    data_format: str,
    folder: Path,
    trainers: int,
    source: "WarmStart | None",
    console: Console,
) -> Preparation:
    if data_format == "libsvm" and config.spec.needs_fields:
        raise InputError(
            f"{config.model} needs each feature's field, and libsvm rows have none. Write them as "
            "field:feature:value for --format libffm, or use --model fm, poly2 or lr."
        )
    log, valid = logs.open_training_log(config, console), None
    if config.joins:
        log = with_side_tables(log, config, console)
    if config.valid:
        reading = config.replace(format=logs.later_format(list_files(config.valid)[0], data_format))
        valid = logs.open_held_out(reading, config.valid, console, log.clock).with_full_weights()
        valid = dataclasses.replace(valid, side_tables=log.side_tables)
        if config.group and not valid.group:
            raise InputError(f'--valid must have the column of --group "{config.group}" too.')
    split = split_of(config, log, valid)
    threads = config.threads or runtime.default_threads()
    options = config.schema_options()
    if source:
        options = counting_options(source.version.model.schema, options)
    rate = config.negative_rates.of_models
    return Preparation(split, folder, options, rate, config.seed, threads, trainers)


def _prepare(
    steps: Preparation,
    config: Config,
    data_format: str,
    source: "WarmStart | None",
    console: Console,
) -> Prepared:
    with runtime.importing_tensorflow(), console.progress("counting values") as advance:
        counted = dataclasses.replace(steps, on_rows=advance).count()
    _check_groups(config, counted.totals)
    if source:
        steps.check_labels(counted.totals)
        inferred = source.inherited_schema(counted)
    else:
        inferred = steps.infer(counted, from_examples=data_format == "tfrecord")
    totals = counted.totals
    del counted  # the counts of rare values may be far larger than the vocabularies
    console.table(COLUMN_HEADINGS, [report.cells() for report in inferred.reports], text_columns=2)
    for report in inferred.reports:
        console.warn_each(report.warnings)
    console.say(
        f"{totals.rows:,.0f} rows, {totals.positives / totals.rows:.2%} clicks, "
        f"{len(inferred.schema.counts):,} ids. {steps.split.description}"
    )
    for column in inferred.schema.columns:
        if isinstance(column, Timestamp) and column.remark:
            console.say(column.remark)
    _check_least_memory(config, inferred.schema, steps.readers)
    schema = dataclasses.replace(inferred.schema, joins=())
    schema, sides = with_joins(schema, steps.split.log, config, totals.last_time or 0)
    sides.save(steps.folder)
    schema = with_labels(schema, steps.split, config, console)
    if source:
        source.check_labels(schema)
    else:
        schema = with_counters(schema, steps, totals, config, console)
    inferred = dataclasses.replace(inferred, schema=schema)
    earlier = source.version.learned_counts if source else None
    with counting(inferred.schema, steps, earlier, console) as steps:
        prepared = _encode(steps, inferred, totals, config, console)
    if not prepared.valid.rows or not prepared.train.rows:
        raise InputError("too few rows are left to both train and validate on. Give more data.")
    for label in schema.labels:
        if next(prepared.of_label(label).valid.batches(), None) is None:
            raise InputError(
                f'no validation row has the label that "{label.name}" needs. Give more data.'
            )
    console.warn_each(prepared.manifest.notes)
    _show_turnover(prepared, console)
    return prepared


def _encode(
    steps: Preparation, inferred: Inferred, totals: Totals, config: Config, console: Console
) -> Prepared:
    """Grow any trees, and write the rows."""
    started = time.perf_counter()
    if config.spec.trees:
        from ctr_estimator.data.trees import with_trees

        deadline = steps.deadline.after_fraction(_TIME_FOR_TREES[config.spec.has_weights])
        schema = with_trees(
            inferred.schema, dataclasses.replace(steps, deadline=deadline), config, console
        )
        _check_least_memory(config, schema, steps.readers)
        inferred = dataclasses.replace(inferred, schema=schema)
    seconds_for_trees = time.perf_counter() - started
    with console.progress("encoding") as advance:
        prepared = dataclasses.replace(steps, on_rows=advance).write(inferred, totals)
    prepared.seconds_for_trees = seconds_for_trees
    return prepared


def _check_groups(config: Config, totals: Totals) -> None:
    """A few large groups may all fall on one side of the split."""
    if config.group and not config.valid and totals.rows and totals.train_rows in (0, totals.rows):
        raise InputError(
            f'--group "{config.group}" has too few groups to both train and validate on. Name a '
            "column with more values, or pass --valid."
        )


def _show_turnover(prepared: Prepared, console: Console) -> None:
    turning = {name: own for name, own in (prepared.manifest.profile or {}).items() if own.turnover}
    if unseen := [f"{name} {own.unseen:.0%}" for name, own in turning.items()]:
        console.say(
            "Ids turn over, so training will meet unseen ones too. "
            f"Unseen in validation: {', '.join(unseen)}."
        )
    for name, own in turning.items():
        if own.unseen == 1 and own.chance < 0.5:
            console.warn(
                f'column "{name}": 100% unseen in the validation rows, so it cannot help. Check '
                f'that both logs spell it alike, or leave it out with --ignore "{name}".'
            )


def _check_least_memory(config: Config, schema: Schema, machines: int) -> None:
    """Refuse before the encoding what could never be trained. Training checks again, in full."""
    least = Settings(**{"batch_size": 1, **config.spec.defaults, **config.given_settings()})
    check_memory(config.model, schema.layout(), least, machines)
