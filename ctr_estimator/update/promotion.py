"""`promote`: publish another run's model as the next version of a live run."""

import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ctr_estimator.config import Publishing
from ctr_estimator.data.set_aside import hash_alike, name_of, without_hashes
from ctr_estimator.export.onnx import check_model
from ctr_estimator.export.publishing import delete_old_exports
from ctr_estimator.export.release import release
from ctr_estimator.export.saved_model import known_columns
from ctr_estimator.run import files
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.ledgers import counted_ledger, current_ledger
from ctr_estimator.run.migrations.prepared import load_prepared
from ctr_estimator.run.state import Training
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import Console
from ctr_estimator.update.counts import Counts
from ctr_estimator.update.outcome import Result
from ctr_estimator.update.promotion_gate import judge_promotion
from feature_builder.errors import InputError
from feature_builder.schema import Schema
from input_fn.files.links import link_or_copy
from input_fn.ledger import Ledger, Part


def promote_run(
    folder: Path,
    source: Path,
    valid: Sequence[str],
    options: dict[str, Any],
    console: Console,
    *,
    force: bool = False,
) -> Result:
    if folder.resolve() == source.resolve():
        raise InputError("--from names the run itself. Use `rollback` to go to another version.")
    with RunDir.writing(folder) as run, run.transaction(), run.scratch() as scratch:
        live, other = Scorer(Version.current(run)), Scorer.open(source)
        config, parent = run.state.config.replace(**options), live.version.number
        live_record = live.version.record
        if run.state.onnx:
            check_model(other.model)
        verdict = judge_promotion(live, other, valid, config, scratch, console)
        result = {"from": str(source), "parent": parent, "gate": verdict.model_dump()}
        if not verdict.passed and not force:
            refusal = {"published": False, "version": parent, "export": None}
            return result | refusal | {"likely_cause": verdict.reasons[0]}
        console.warn_each(f"published by --force, though {reason}" for reason in verdict.reasons)
        _warn_of_new_inputs(live.schema, other.schema, console)
        version, training = _copied(other.version, live.version, console)
        run.state.keep_versions = options.get("keep_versions") or run.state.keep_versions
        theirs = other.version.record
        record = release(
            version,
            made_by="promote",
            parent=live_record.lasting_number,
            training=training,
            gate=verdict,
            **theirs.model_dump(include={"updates", "files", "valid", "test"}),
        )
        delete_old_exports(run, config.keep_exports)
        export = str(run.path / record.export)
        return result | {"published": True, "version": record.number, "export": export}


def _warn_of_new_inputs(old: Schema, new: Schema, console: Console) -> None:
    if added := [f'"{name}"' for name in new.input_names() if name not in old.input_names()]:
        listed = ", ".join(added)
        console.warn(
            f"the model has new inputs, which are missing until clients send them: {listed}."
        )


def _copied(source: Version, live: Version, console: Console) -> tuple[Version, int]:
    """Copy a version into the live run, with its `train`. Return it, and that training's key."""
    run, state = live.run, live.run.state
    ledger = _merged_ledger(source, live, console)
    schema = source.model.schema.with_log_columns(known_columns(live))
    first = folder = _copy_prepared(source.trees_folder, run)
    if source.prepared != source.trees_folder:
        run.close_prepared_folder(first)
        folder = _copy_prepared(source.prepared, run)
    schema.save(folder)
    ledger.save(folder)
    source.sides.save(folder)
    if source.counts:
        counted = counted_ledger(source.run, source.record)
        counted.take_over(ledger, ledger.parts, hashes_alike=True)
        counted.first_day = ledger.first_day
        Counts(source.counts, counted).save(folder)
    run.close_prepared_folder(folder)

    checkpoint = run.path / f"checkpoints/model.ckpt-promoted{folder.name}"
    run.owned.claim_checkpoint(run.relative(checkpoint))
    for file in source.checkpoint.parent.glob(f"{source.checkpoint.name}.*"):
        link_or_copy(file, f"{checkpoint}{file.name.removeprefix(source.checkpoint.name)}")
    files.flush([*checkpoint.parent.glob(f"{checkpoint.name}.*"), checkpoint.parent])

    # The live run's thresholds and limits stay, and the rest comes with the model.
    kept = state.config.model_dump(include={*Publishing.model_fields, "model_dir"})
    theirs = source.run.state.training.model_copy(deep=True)
    for progress in (theirs.progress, *theirs.curves.values()):
        progress.latest = progress.best = None
    own: dict[str, Any] = {"config": theirs.config.replace(**kept), "prepared": run.relative(first)}
    key = 1 + state.last_number
    trainings: dict[int, Training] = {live.record.training: state.training}
    state.trainings = trainings | state.trainings | {key: theirs.model_copy(update=own)}
    state.follow(live.record.model_copy(update={"training": key}))
    model = dataclasses.replace(source.model, schema=schema)
    return Version(run, model, checkpoint, folder), key


def _copy_prepared(source: Path, run: RunDir) -> Path:
    folder = run.new_prepared_folder()
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("train-*", "spare-*", "hashes-*"))
    load_prepared(folder).drop_training_rows()
    return folder


def _merged_ledger(source: Version, live: Version, console: Console) -> Ledger:
    """Return the source's ledger, with what the live run had dealt with before the source's log.

    What the live run has learned since is new to the source's model, so the next update learns it.
    """
    own, earlier = current_ledger(source.run), current_ledger(live.run)
    are_alike = hash_alike(source.data, live.data)
    if days := [part.day for part in own.parts if part.day is not None and not part.cause]:
        own.first_day = min(days)
    for period, cause in {name_of(p, live.data): p.cause for p in _spoiled(own, earlier)}.items():
        console.warn(
            f"the model has learned {period}, which this run had set aside: {cause} To leave such "
            f"rows out, train with --skip-set-aside {live.run.path}."
        )
    aside = [part if are_alike else without_hashes(part) for part in _still_aside(own, earlier)]
    own.take_over(earlier, list(_before(own, earlier)), are_alike)
    _set_aside_instead(own, earlier, aside)
    if any(period.auc for period in earlier.periods) and are_alike:
        own.periods = earlier.periods
    return own


def _before(own: Ledger, earlier: Ledger) -> Iterator[Part]:
    """Yield the earlier ledger's learned parts in the files that are older than its own last."""
    digests = {part.digest for part in own.parts}
    shared = own.stamps.keys() | {part.file for part in earlier.parts if part.digest in digests}
    order = {file: place for place, file in enumerate(earlier.stamps)}
    last = max((place for file, place in order.items() if file in shared), default=len(order))
    later = {file for file, place in order.items() if place > last}
    if own.first_day is not None and any(part.day is not None for part in earlier.parts):
        recent = (part for part in earlier.parts if (part.day or 0) >= own.first_day)
        later = {str(part.file) for part in recent if not part.cause}
    for part in earlier.parts:
        if part.file and part.file not in later and not part.cause:
            yield part


def _spoiled(own: Ledger, earlier: Ledger) -> list[Part]:
    """Return the parts that the earlier ledger has set aside, and its own model has learned."""
    learned = [part for part in own.parts if not part.cause]
    unchanged = dict(own.stamps.items() & earlier.stamps.items())
    digests = {part.digest for part in learned}
    places = {(part.file, part.day) for part in learned if part.file in unchanged}
    return [p for p in earlier.set_aside if p.digest in digests or (p.file, p.day) in places]


def _still_aside(own: Ledger, earlier: Ledger) -> list[Part]:
    """Return those of them that its own model has not learned, as they were or mended."""
    learned = [part for part in own.parts if not part.cause]
    digests, places = {p.digest for p in learned}, {(p.file, p.day) for p in learned}
    return [p for p in earlier.set_aside if not (p.digest in digests or (p.file, p.day) in places)]


def _set_aside_instead(own: Ledger, earlier: Ledger, aside: Sequence[Part]) -> None:
    """The live run knows better, as it may have forced some rows in since the source was trained.

    A file on which the two disagree is read again, unless all of it is set aside.
    """
    ours, theirs = ({(p.file, p.digest) for p in parts} for parts in (own.set_aside, aside))
    in_doubt = {file for file, _ in ours - theirs}
    own.stamps = {file: stamp for file, stamp in own.stamps.items() if file not in in_doubt}
    whole = {part.file for part in aside} - {p.file for p in earlier.parts if not p.cause}
    own.stamps |= {file: stamp for file, stamp in earlier.stamps.items() if file in whole}
    own.parts = [part for part in own.parts if not part.cause]
    own.parts += [part.changed(since=own.updates - 1) for part in aside]
