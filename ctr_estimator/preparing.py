"""Prepare a run's data, or find it prepared already."""

import dataclasses
import os
import shutil
from pathlib import Path

from ctr_estimator import files, logs, runtime, synthetic
from ctr_estimator.changes import preparation_changes, run_changes
from ctr_estimator.config import Config
from ctr_estimator.console import Console
from ctr_estimator.defaults import default_settings
from ctr_estimator.run_dir import RunDir
from ctr_estimator.sizes import check_memory
from ctr_estimator.state import State, whole_if_near
from feature_builder.errors import InputError
from feature_builder.inference import Inferred
from input_fn.log import Log
from input_fn.preparation import Preparation
from input_fn.prepared import Prepared
from input_fn.split import Split
from model_fn import MODELS


def with_paths(run: RunDir, config: Config) -> Config:
    """Return a config that names its logs: without --data, the synthetic ones in the run."""
    if config.data:
        return config
    paths = synthetic.write_demo(run.path / "synthetic")
    return config.replace(data=paths["train"], valid=paths["valid"], test=paths["test"])


def prepare_run(
    run: RunDir,
    config: Config,
    console: Console,
    *,
    overwrite: bool = False,
    like: Path | None = None,
    readers: int = 1,
) -> Prepared:
    """Make `config` the run's own. The run in `like` lends its prepared data, if that fits."""
    if not config.data:
        console.say("No --data: using the built-in synthetic ad log.")
    located = with_paths(run, config)
    hashes = {"data": logs.fingerprints(located.data), "valid": logs.fingerprints(located.valid)}
    if run.state.prepared and not overwrite:
        if changes := run_changes(run.state, config, hashes):
            raise InputError(
                f"{run.path} holds another run: {'; '.join(changes)}. Use a new --model-dir, or "
                "pass --overwrite to start again in this one."
            )
        if not run.state.progress.latest and not run.state.exported and config != run.state.config:
            run.state.settings = None
        run.state.config = config
        run.commit()
        return Prepared.load(run.path / run.state.prepared)

    folder, data_format = (
        files.next_number(run.path / "prepared"),
        logs.format_in_use(located, located.data),
    )
    lender = RunDir.open(like) if like else None
    if lender and lender.state.prepared and not preparation_changes(lender.state, config, hashes):
        shutil.copytree(lender.path / lender.state.prepared, folder, copy_function=_link_or_copy)
        prepared = Prepared.load(folder)
    else:
        prepared = _prepare(located, data_format, folder, console, readers)
    files.flush([*folder.iterdir(), folder, folder.parent])
    # Only now, with the new data whole, does an overwritten run go.
    run.state = State(
        config=config, data_format=data_format, files=hashes, prepared=run.relative(folder)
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


def open_split(config: Config, valid: Log | None = None) -> Split:
    time_options = config.features.get(config.time or "")
    return Split(
        logs.open_log(config, config.data),
        valid,
        share=config.valid_share,
        time=config.time,
        time_format=time_options.format if time_options else None,
        seed=config.seed,
        sample_rate=config.sample_rate,
        window=config.window,
    )


def _prepare(
    config: Config, data_format: str, folder: Path, console: Console, readers: int
) -> Prepared:
    if data_format == "libsvm" and MODELS[config.model].module == "ffm":
        raise InputError(
            f"{config.model} needs each feature's field, and libsvm rows have none. Write them as "
            "field:feature:value for --format libffm, or use --model fm, poly2 or lr."
        )
    valid = None
    if config.valid:
        reading = config.replace(format=logs.later_format(config.valid, data_format))
        valid = logs.open_held_out(reading, config.valid, console)
    split = open_split(config, valid)
    threads = config.threads or runtime.default_threads()
    steps = Preparation(
        split, folder, config.schema_options(), config.negative_rate, config.seed, threads, readers
    )
    with console.progress("counting values") as advance:
        counted = dataclasses.replace(steps, on_rows=advance).count()
    inferred = steps.infer(counted, from_examples=data_format == "tfrecord")
    totals = counted.totals
    del counted  # the counts of rare values may be far larger than the vocabularies
    _show_columns(console, inferred)
    console.say(
        f"{totals.rows:,.0f} rows, {totals.positives / totals.rows:.2%} clicks, "
        f"{len(inferred.schema.counts):,} ids. {split.description}"
    )
    if totals.skipped:
        console.warn(f"skipped {totals.skipped:,} bad rows of --data.")
    layout = inferred.schema.layout()
    check_memory(
        config.model, layout, default_settings(config, layout, totals.train_lines), readers
    )
    if MODELS[config.model].trees:
        from ctr_estimator.trees import with_trees  # LightGBM is slow to import

        inferred = dataclasses.replace(
            inferred, schema=with_trees(inferred.schema, steps, totals, config, console)
        )
    with console.progress("encoding") as advance:
        prepared = dataclasses.replace(steps, on_rows=advance).write(inferred, totals)
    if not prepared.valid.rows or not prepared.train.rows:
        raise InputError("too few rows are left to both train and validate on. Give more data.")
    for note in prepared.manifest.notes:
        console.warn(note)
    return prepared


def _show_columns(console: Console, inferred: Inferred) -> None:
    rows = [
        (r.name, r.kind, f"{r.distinct:,}", f"{r.missing_share:.1%}", f"{r.ids:,}")
        for r in inferred.reports
    ]
    console.table(("column", "kind", "distinct", "missing", "ids"), rows, text_columns=2)
    for report in inferred.reports:
        for warning in report.warnings:
            console.warn(warning)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
