"""`update`: learn the new rows of a log, period by period, and publish what the gate allows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.ledgers import current_ledger, save_ledger
from ctr_estimator.run.placement import check_outside
from ctr_estimator.system.console import Console
from ctr_estimator.update.new_rows import IfLearned, NewRows, find_new_rows, known_until_of
from ctr_estimator.update.outcome import Outcome, Result
from ctr_estimator.update.reading import Reader
from ctr_estimator.update.refresh import publish_side_tables
from feature_builder.errors import InputError
from input_fn.files import list_files
from input_fn.files.log_file import STANDARD_INPUT
from input_fn.stored_rows import StoredRows


def update_run(
    folder: Path,
    data: Sequence[str],
    valid: Sequence[str],
    options: dict[str, Any],
    console: Console,
    *,
    if_learned: IfLearned = "refuse",
    force: bool = False,
) -> Result:
    """A failure changes nothing, and a refusal only the ledger."""
    if STANDARD_INPUT in (*data, *valid):
        raise InputError("update cannot read standard input (-). Save the log to a file first.")
    check_outside(folder, [*data, *valid])
    with RunDir.writing(folder) as run, run.transaction(), run.scratch() as scratch:
        console.warn_each(run.disagreements())
        reader, ledger = Reader(run, options, scratch, console, force), current_ledger(run)
        with console.progress("reading") as reader.on_rows:
            new = find_new_rows(ledger, data, reader, if_learned, force, console)
        outcome = Outcome.at_first(run.published().number, new, reader.skipped)
        if new.periods or new.restated or (ledger.holds_out_the_latest and if_learned == "skip"):
            _learn(new, reader, valid, force, outcome)
        if new.stamps and not outcome.is_ledger_saved:
            save_ledger(run, new.ledger_now())
        if reader.has_newer_tables:  # and no rows were learned, with which they would have gone
            return outcome.result() | publish_side_tables(reader)
        return outcome.result()


def _learn(
    new: NewRows, reader: Reader, valid: Sequence[str], force: bool, outcome: Outcome
) -> None:
    """A night with nothing new does not get here, and so does without TensorFlow."""
    from ctr_estimator.update.gate import most_rows
    from ctr_estimator.update.held_out import Validation
    from ctr_estimator.update.learner import Learner

    validation = None
    if valid:
        files = [own for file in list_files(valid) for own in reader.read(file)]
        if (known_until := known_until_of(files)) is not None:
            for own in files:
                own.rows = own.rows.with_labels_known_until(known_until)
        if not (rows := StoredRows.joined(own.rows for own in files)):
            raise InputError("--valid has no usable row. Give another log, or leave it out.")
        unlearned = new.unlearned(files)
        validation = Validation(rows, unlearned.sample(most_rows(reader.schema.layout())))
        if learned := len(rows) - len(unlearned):
            reader.console.warn(
                f"{learned:,} of the {len(rows):,} rows of --valid are learned, so its metrics "
                "flatter the model. The gate leaves them out."
            )
    learner = Learner(new, reader, validation, force, outcome)
    if new.periods or new.restated:
        learner.learn(new.periods)
    else:
        learner.learn_held_out()
