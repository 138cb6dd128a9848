"""Judge another run's model against a live one, on rows that neither has learned.

Such rows are scarce, since a retrained model has usually read the very log that the live one has.
So its validation rows are put to the latest live version that had not yet learned them.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ctr_estimator.config import Config
from ctr_estimator.data import held_out
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.ledgers import ledger_of
from ctr_estimator.run.migrations.prepared import load_schema, stored_clock
from ctr_estimator.run.state import Published, Verdict
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import Console
from ctr_estimator.update import gate
from ctr_estimator.update.checks import no_known_rows
from ctr_estimator.update.inspection import Inspector
from feature_builder.errors import InputError
from feature_builder.sampling import Sampler, uniform
from input_fn.counter_column import with_features
from input_fn.ledger.files import key_of
from input_fn.ledger.hashes import OUTCOME_BITS, identities_of
from input_fn.ledger.matching import shared_rows
from input_fn.ledger.recording import held_out_rows
from input_fn.readers import match_names
from input_fn.source import RawBatch
from input_fn.stored_rows import StoredRows, append_rows

_NEARLY_ALL = 0.95  # a version that has learned more of the rows knows later days than its rival
_SEED = 1 << 34  # far from the seeds of a split


def judge_promotion(
    live: Scorer,
    other: Scorer,
    valid: Sequence[str],
    config: Config,
    scratch: Path,
    console: Console,
) -> Verdict:
    def stored(batches: Iterable[RawBatch]) -> StoredRows:
        return _sample(batches, (live, other), scratch / "rows")

    def unlearned_by_other(rows: StoredRows) -> StoredRows:
        return rows.where(_is_unlearned(rows, other.version.run, other.version.record))

    if valid:
        log = held_out.of_data(other.version.run, valid, {}, console)
        theirs = unlearned_by_other(stored(log.usable_parts(other.notes)))
    else:
        theirs = stored(_held_out_by(other, live, console))
    rivals, faults, is_settled = dict[str, dict[str, gate.Rivals]](), list[str](), False
    if theirs:
        usual = ledger_of(live.version.run, live.version.record).periods
        inspector = Inspector(live, usual, config, periods=1)
        faults += inspector.checks.label_faults(inspector.scored_by_label(theirs), no_known_rows)
        scorer, rows = _latest_that_has_not_learned(theirs, live, console)
        if rows:
            rivals["valid"] = _rivals(scorer, other, rows, config)
        # The live run has accepted these rows since, so they can be trusted. Its own held-out
        # rows would favour it: it has learned the rest of their day, and the other model has not.
        is_settled = scorer is not live and len(rows) >= len(theirs) / 2
    if not is_settled and (rows := unlearned_by_other(stored(_held_out_by(live, other, console)))):
        rivals["new"] = _rivals(live, other, rows, config)
    if not rivals and not faults:
        faults.append(
            "there are no rows that both models can read and neither has learned. To compare "
            "them, pass a later log as --valid."
        )
    scorers = _by_label(live, other)[0]
    by_label = {key: {n: own[key] for n, own in rivals.items() if key in own} for key in scorers}
    return gate.judge(scorers, by_label, faults, config)


def _held_out_by(holder: Scorer, reader: Scorer, console: Console) -> Iterator[RawBatch]:
    """A version stores its own columns alone, so those of another model come from the log."""
    version, rows = holder.version, held_out_rows(holder.version.prepared)
    if not rows:
        logged = held_out.of_run(version.run, console, use_test=False)
        yield from logged.parts() if logged.parts and not version.record.updates else ()
    elif _can_read(reader, next(rows.read())):
        yield from rows.read()
    else:
        wanted = _identities(rows.read(), version.run, version.record)
        for path in dict.fromkeys(path for batch in rows.read() for path in batch.files[0]):
            with contextlib.suppress(InputError):  # the file has gone
                for batch in held_out.of_data(version.run, [path], {}, console).usable_parts(
                    holder.notes
                ):
                    found = _identities([batch], version.run, version.record)
                    yield batch.taken(np.flatnonzero(shared_rows(found, wanted)))


def _sample(batches: Iterable[RawBatch], scorers: Sequence[Scorer], file: Path) -> StoredRows:
    """Keep some of the rows that all of the models can read."""
    sampler, seen = Sampler[RawBatch](min(gate.most_rows(s.model.layout) for s in scorers)), 0
    for batch in batches:
        if all(_can_read(scorer, batch) for scorer in scorers):
            keys, seen = uniform(seen + np.arange(batch.rows), _SEED), seen + batch.rows
            sampler.add(batch, np.where(batch.weights > 0, keys, 1))
    kept = (_on_equal_terms(batch, scorers) for batch in sampler.batches if batch.rows)
    return StoredRows.joined(
        append_rows(file, own, own.columns, np.arange(own.rows)) for own in kept
    )


def _on_equal_terms(batch: RawBatch, scorers: Sequence[Scorer]) -> RawBatch:
    """Only one model's counters are known as of these rows. If both have some, neither's count."""
    definitions = [each.schema.counters for each in scorers if each.schema.counters]
    for counters in definitions if len(definitions) == len(scorers) else ():
        unknown = np.full((batch.rows, len(counters.feature_names)), np.nan)
        batch = with_features(batch, counters, unknown)
    return batch


def _can_read(scorer: Scorer, batch: RawBatch) -> bool:
    names = [column.name for column in scorer.schema.input_columns]
    return batch.sparse or len(match_names(names, batch.columns)) == len(names)


def _latest_that_has_not_learned(
    rows: StoredRows, live: Scorer, console: Console
) -> tuple[Scorer, StoredRows]:
    """Return that version and those rows, or else the version that leaves the most of them."""
    run, found = live.version.run, list[tuple[Published, StoredRows]]()
    record: Published | None = live.version.record
    while record and record.checkpoint and record.training == live.version.record.training:
        found.append((record, rows.where(_is_unlearned(rows, run, record))))
        if len(found[-1][1]) >= _NEARLY_ALL * len(rows):
            break
        record = run.state.version(record.parent)
    record, unlearned = max(found, key=lambda pair: len(pair[1]))
    if record.checkpoint == live.version.record.checkpoint:
        return live, unlearned
    console.say(
        f"Version {live.version.number} has learned the validation rows, so version "
        f"{record.number} stands in for it on those."
    )
    return Scorer(Version.of(run, record.number)), unlearned


def _is_unlearned(rows: StoredRows, run: RunDir, version: Published) -> np.ndarray:
    """Mark those that a version has held out, has no equal of, or is older than the file of."""
    ledger, hashes = ledger_of(run, version), _identities(rows.read(), run, version)
    is_learned, without_hashes = np.zeros(len(hashes), bool), set()
    for part in (part for part in ledger.parts if not part.cause):
        if part.hashes is None:
            without_hashes.add(part.file)
        else:
            is_learned |= np.isin(hashes, part.hashes >> OUTCOME_BITS)
    if version.sha256s:
        earlier = (each for each in run.history() if each.number <= version.number)
        without_hashes |= {key_of(file) for each in earlier for file in each.files}
    later = ledger_of(run, run.published()).stamps.keys() - ledger.stamps.keys()
    by_batch = (batch.files for batch in rows.read())
    files = [key_of(paths[place]) for paths, places in by_batch for place in places]
    is_learned |= np.array([file in without_hashes for file in files], bool)
    is_learned &= np.array([file not in later for file in files], bool)
    held = held_out_rows(run.path / str(version.prepared)).read()
    return ~is_learned | shared_rows(hashes, _identities(held, run, version))


def _identities(batches: Iterable[RawBatch], run: RunDir, version: Published) -> np.ndarray:
    """Return them as that version's ledger has them, by its own columns and clock."""
    folder = run.path / str(version.prepared)
    clock = stored_clock(folder, run.state.config)

    def timed(batch: RawBatch) -> RawBatch:
        times = clock.read(batch) if clock else None
        return batch if clock and times is None else replace(batch, times=times)

    return identities_of(map(timed, batches), load_schema(folder), run.state.config.decimal)


def _by_label(live: Scorer, other: Scorer) -> list[dict[str, Scorer]]:
    """Models of different labels are compared on the first alone."""
    kinds = [[(x.key, x.given) for x in each.schema.labels] for each in (live, other)]
    return [each.by_label if kinds[0] == kinds[1] else {"": each} for each in (live, other)]


def _rivals(
    live: Scorer, other: Scorer, rows: StoredRows, config: Config
) -> dict[str, gate.Rivals]:
    ours, theirs = _by_label(live, other)
    rivals = {}
    for key in ours:
        first, second = (gate.scored(each[key], rows, config.decimal) for each in (ours, theirs))
        if first:  # with the same weights, though the two may differ on a label's delay
            rivals[key] = gate.Rivals(first, first | {"logit": second["logit"]})
    return rivals
