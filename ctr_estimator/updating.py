"""`update`: go on learning from a new log, scoring each batch before learning from it."""

import dataclasses
import functools
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from ctr_estimator import files, logs, runtime
from ctr_estimator.config import Config
from ctr_estimator.console import Console
from ctr_estimator.engine import Engine
from ctr_estimator.epochs import CountingHook, Diverged, run_estimator, save_checkpoint
from ctr_estimator.growing import write_grown_checkpoint
from ctr_estimator.publishing import publish
from ctr_estimator.run_dir import RunDir
from ctr_estimator.sizes import check_memory
from ctr_estimator.state import Update, whole_if_near
from ctr_estimator.trained import Trained
from feature_builder.errors import InputError
from feature_builder.growth import grow_schema
from feature_builder.inference import Inferred
from feature_builder.options import SchemaOptions
from input_fn.dataset import input_fn
from input_fn.preparation import Preparation
from input_fn.prepared import Prepared
from input_fn.readers import match_names
from input_fn.split import Split


class _OnePass(CountingHook):
    checkpoint = ""

    def __init__(self, run: RunDir, advance: Callable[[int], None]) -> None:
        super().__init__()
        self._run, self._advance = run, advance

    def after_step(self, context: tf.estimator.SessionRunContext, rows: int) -> None:
        self._advance(rows)

    def end(self, session: tf.compat.v1.Session) -> None:
        self.checkpoint = save_checkpoint(
            self._run, session, f"update{len(self._run.state.updates) + 1}-"
        )


def update(
    folder: Path,
    data: Sequence[str],
    valid: Sequence[str],
    reading: dict[str, Any],
    console: Console,
    *,
    again: bool = False,
) -> dict[str, Any]:
    """Nothing is committed until the new version is exported, so a failure keeps the old model."""
    with RunDir.writing(folder) as run:
        trained, hashes = Trained(run), logs.fingerprints(data)
        if trained.engine.model == "gbdt":
            raise InputError("gbdt has only trees, and an update leaves trees fixed. Use gbdt_lr.")
        if not again:
            _refuse_learned_files(run, hashes)
        try:
            prepared = _prepare(trained, data, valid, reading, console)
            engine = dataclasses.replace(trained.engine, schema=prepared.schema)
            engine = engine.with_settings(averaged=False)
            check_memory(engine.model, engine.layout, engine.settings)
            checkpoint, progressive_ne = _learn(trained, engine, prepared, console)
            if engine.settings.output.knots and not valid:
                console.warn(
                    "the calibration is dropped, as the weights moved. --valid fits it again."
                )
                engine = engine.with_settings(
                    output=engine.settings.output.model_copy(update={"knots": ()})
                )
            exported = publish(run, engine, prepared, checkpoint, console)
        except BaseException:
            run.sweep()
            raise
        totals, new_ids = prepared.manifest.totals, engine.layout.size - trained.engine.layout.size
        record = Update(
            files=hashes,
            rows=whole_if_near(totals.rows),
            new_ids=new_ids,
            progressive_ne=progressive_ne,
        )
        run.state.exported, run.state.test = exported, None
        run.state.updates.append(record)
        run.commit()
        run.point_at(checkpoint)
        run.sweep()
    return {
        "data": {
            "rows": record.rows,
            "positives": whole_if_near(totals.positives),
            "skipped": totals.skipped,
        },
        "new_ids": new_ids,
        "progressive_ne": progressive_ne,
        "valid": exported.valid,
        "export": str(folder / exported.export),
    }


def _refuse_learned_files(run: RunDir, hashes: list[tuple[str, str]]) -> None:
    learned = dict(run.state.files["data"])
    for earlier in run.state.updates:
        learned |= earlier.files
    for digest, name in hashes:
        if digest in learned:
            alias = f" (as {learned[digest]})" if learned[digest] != name else ""
            raise InputError(
                f"{name} has been learned already{alias}. Leave it out, or pass --again."
            )
        learned[digest] = name


def _prepare(
    trained: Trained,
    data: Sequence[str],
    valid: Sequence[str],
    reading: dict[str, Any],
    console: Console,
) -> Prepared:
    config: Config = trained.reading(data, reading)
    held_out = (
        logs.open_held_out(trained.reading(valid, reading), valid, console) if valid else None
    )
    old, own_min_counts = trained.engine.schema, [f.min_count for f in config.features.values()]
    steps = Preparation(
        Split(logs.open_held_out(config, data, console), held_out, share=0),
        files.next_number(trained.run.path / "prepared"),
        SchemaOptions(min_count=min(filter(None, [old.min_count, *own_min_counts]))),
        config.negative_rate,
        seed=config.seed + len(trained.run.state.updates) + 1,
        threads=runtime.default_threads(),
    )
    with console.progress("preparing") as advance:
        steps = dataclasses.replace(steps, on_rows=advance)
        counted = steps.count()
        totals, spelt = counted.totals, match_names(old.vocabularies, counted.counts)
        counts = {name: counted.counts[found] for name, found in spelt.items()}
        schema = grow_schema(old, counts, config.schema_options(), totals.rows, totals.positives)
        prepared = steps.write(Inferred(schema, []), totals, in_order=True)
    for note in prepared.manifest.notes:
        console.warn(note)
    if totals.skipped:
        console.warn(f"skipped {totals.skipped:,} bad rows.")
    if not prepared.train.rows:
        raise InputError(f"{', '.join(data)} has no row to learn from.")
    if not 0 < totals.positives < totals.rows:
        console.warn(
            f"{'every' if totals.positives else 'no'} new row is a click. Check the labels."
        )
    files.flush([*prepared.folder.iterdir(), prepared.folder])
    return prepared


def _learn(
    trained: Trained, engine: Engine, prepared: Prepared, console: Console
) -> tuple[str, float]:
    """Take one pass, in the log's own order. Return the checkpoint and the progressive NE."""
    run = trained.run
    with (
        tempfile.TemporaryDirectory(prefix=".", suffix=".draft", dir=run.path) as draft,
        console.progress("learning", prepared.train.rows) as advance,
    ):
        write_grown_checkpoint(
            trained.checkpoint,
            trained.engine.schema,
            engine.schema,
            engine.settings.accumulator,
            Path(draft),
        )
        hook = _OnePass(run, advance)
        batches = functools.partial(
            input_fn, prepared.train, batch_size=engine.rows_per_call, shuffle=False
        )
        run_estimator(engine.estimator(Path(draft)), batches, hook)
    if not math.isfinite(hook.loss):
        raise Diverged
    return hook.checkpoint, hook.ne(engine)
