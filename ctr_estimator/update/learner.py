"""Take new periods through the gate: learn and publish the good ones, and set the others aside."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from ctr_estimator.ensemble.missing_shifts import with_missing_shifts
from ctr_estimator.export.publishing import delete_old_exports
from ctr_estimator.export.release import release
from ctr_estimator.run.ledgers import save_ledger
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.scoring.summaries import validate
from ctr_estimator.train.epochs import Diverged
from ctr_estimator.update.candidate import Candidate, make_candidate
from ctr_estimator.update.counts import Counts
from ctr_estimator.update.held_out import Division, Validation, divide, divide_held_out
from ctr_estimator.update.inspection import Inspection, Inspector, inspect_periods
from ctr_estimator.update.new_rows import NewPeriod, NewRows
from ctr_estimator.update.outcome import Attempt, Outcome, Refusal
from ctr_estimator.update.reading import Reader
from ctr_estimator.update.restated import count_late_labels
from feature_builder.errors import InputError
from input_fn.enrich.table import LEARNED
from input_fn.ledger import with_period
from input_fn.ledger.recording import held_out_rows, store_held_out
from input_fn.stored_rows import StoredRows

_Inspected = Sequence[tuple[NewPeriod, Inspection]]


@dataclass
class Learner:
    new: NewRows
    reader: Reader
    valid: Validation | None
    force: bool
    outcome: Outcome
    export: bool = True
    _current: Scorer | None = field(default=None, init=False)

    @property
    def current(self) -> Scorer:
        if not self._current:
            self._current = Scorer(Version.current(self.reader.run, self.reader.config.threads))
        return self._current

    def learn(self, periods: Sequence[NewPeriod]) -> None:
        ledger, inspected = self.new.ledger, self._inspect(periods)
        good = [(period, found) for period, found in inspected if self.force or not found.faults]
        if (
            inspected and not good
        ):  # this candidate only shows what the refused rows would have done
            with contextlib.suppress(InputError):
                self._attempt(inspected, with_restated=False)
        for period, found in inspected:
            if found.faults and not self.force:
                self._set_aside(period, found.faults[0], since=ledger.updates + bool(good))
        if good and (cause := self._attempt(good)):
            if len(good) == 1 and not (ledger.holds_out_the_latest or self.new.restated):
                self._set_aside(good[0][0], cause, since=ledger.updates)
            else:
                self._learn_one_at_a_time([period for period, _ in good])
        if self.new.restated and (cause := self._attempt([])):
            self.outcome.refusals.append(Refusal("the late labels", len(self.new.restated), cause))

    def learn_held_out(self) -> None:
        """Learn the latest rows of `train`, which it held out, on a night with nothing new."""
        version, ledger = self.current.version, self.new.ledger
        held, inspector = held_out_rows(version.prepared), self._inspector(periods=1)
        found = inspector.inspect(held, ledger.periods[-1].day)
        rows = divide_held_out(version, held, self.valid)
        candidate = self._candidate(rows, [found], files=[])
        if candidate.verdict.passed or self.force:
            self._publish(candidate, rows, [])
            return
        ledger.owes_held_out = ledger.holds_out_the_latest = False
        save_ledger(self.reader.run, self.new.ledger_now())
        self.outcome.refusals.append(Refusal("what `train` held out", len(held), candidate.cause))

    def _learn_one_at_a_time(self, periods: Sequence[NewPeriod]) -> None:
        """Any one of them may be at fault, and so may the latest rows of `train`."""
        ledger = self.new.ledger
        for period in periods:
            leaves_those_out = ledger.holds_out_the_latest
            inspected = self._inspect([period])
            if cause := self._attempt(inspected, owes=not leaves_those_out, with_restated=False):
                self._set_aside(period, cause, since=ledger.updates)
            elif leaves_those_out:
                self.reader.console.warn(
                    "the rows that `train` held out are not learned, as the gate refused the "
                    "candidate that had them."
                )

    def _inspector(self, periods: int) -> Inspector:
        return Inspector(self.current, self.new.ledger.periods, self.reader.config, periods)

    def _inspect(self, periods: Sequence[NewPeriod]) -> _Inspected:
        found = inspect_periods(self._inspector(len(periods)), periods, self.reader)
        return list(zip(periods, found, strict=True))

    def _attempt(
        self, inspected: _Inspected, owes: bool = True, with_restated: bool = True
    ) -> str | None:
        """Publish a candidate that has learned these periods, or return why not."""
        periods, owes = [period for period, _ in inspected], owes and self.new.ledger.owes_held_out
        restated = self.new.restated if with_restated else StoredRows()
        rows = divide(self.current.version, self.reader, periods, self.valid, owes, restated)
        files = dict.fromkeys(address for period in periods for address in period.addresses)
        try:
            candidate = self._candidate(rows, [found for _, found in inspected], list(files))
        except Diverged:
            return "learning them made the loss infinite. Look for huge values or weights."
        if not (candidate.verdict.passed or self.force):
            return candidate.cause
        if restated:
            self.outcome.attempts[-1].details["late_labels"] = count_late_labels(restated)
            self.new.mark_restated_learned()
        self._publish(candidate, rows, inspected)
        return None

    def _candidate(
        self, rows: Division, periods: Sequence[Inspection], files: list[str]
    ) -> Candidate:
        candidate = make_candidate(self.current, self.reader, rows, periods)
        details = candidate.update.model_dump(exclude={"rows"})
        details |= {"valid": None, "drift": candidate.drift, "gate": candidate.verdict.model_dump()}
        clicks = sum(found.period.clicks for found in periods)
        self.outcome.attempts.append(Attempt(files, candidate.update.rows, clicks, details))
        return candidate

    def _publish(self, candidate: Candidate, rows: Division, inspected: _Inspected) -> None:
        run, console, parent = self.reader.run, self.reader.console, self.current.version.record
        console.warn_each(f"published by --force, though {x}" for x in candidate.verdict.reasons)
        self._save_what_was_learned(candidate.version, rows, inspected)
        version = with_missing_shifts(candidate.version)
        version.data.drop_training_rows()
        run.close_prepared_folder(version.prepared)
        if keep := self.reader.overrides.get("keep_versions"):
            run.state.keep_versions = keep
        attempt = self.outcome.attempts[-1]
        record = release(
            version,
            self.export,
            made_by="update",
            parent=parent.lasting_number,
            training=parent.training,
            updates=parent.updates + 1,
            files=attempt.files,
            valid=validate(version, console) if self.valid else None,
            update=candidate.update,
            gate=candidate.verdict,
        )
        delete_old_exports(run, self.reader.config.keep_exports)
        export = str(run.path / record.export)
        attempt.published = {"version": record.number, "valid": record.valid, "export": export}
        self.outcome.is_ledger_saved, self._current = True, None

    def _save_what_was_learned(
        self, version: Version, rows: Division, inspected: _Inspected
    ) -> None:
        """Put the counters' tables, the ledger and the held-out rows in the version's folder."""
        folder, ledger, current = version.prepared, self.new.ledger, self.current
        self.reader.has_newer_tables = False
        if rows.table:
            rows.table.save(folder / LEARNED)
            served = Counts.of(version.run, current.version.record, current.schema)
            periods = [period for period, _ in inspected]
            served.with_periods(self.new, periods, self.reader).save(folder)
        for period, found in inspected:
            period.mark_learned(self.new.known_until)
            accepted = found.period.model_copy(update={"was_forced": bool(found.faults)})
            ledger.periods = with_period(ledger.periods, accepted)
        ledger.updates += 1
        if rows.uncounted:  # or else only late labels were learned, and no row that it held out
            ledger.owes_held_out, ledger.holds_out_the_latest = bool(rows.fresh), False
        self.new.ledger_now().save(folder)
        store_held_out(folder, (rows.uncounted and rows.to_judge_on) or rows.spare)

    def _set_aside(self, period: NewPeriod, cause: str, since: int) -> None:
        self.outcome.refusals.append(Refusal.of(period, cause))
        period.set_aside(cause, since)
        self.outcome.is_ledger_saved = False
