"""A group of runs, side by side in one folder. Each is an ordinary run, and resumes as one."""

import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ctr_estimator.config import Config
from ctr_estimator.data import held_out, synthetic
from ctr_estimator.data.held_out import TEST_ROWS, HeldOut
from ctr_estimator.data.logs import with_labels_of_log
from ctr_estimator.data.prepare_run import prepare_run
from ctr_estimator.run import files, names
from ctr_estimator.run.changes import preparation_changes
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.placement import check_outside
from ctr_estimator.run.state import Metrics
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.losses import Losses, paired_intervals
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import METRIC_HEADINGS, Console, number
from ctr_estimator.system.views import Result
from ctr_estimator.train import train
from feature_builder.errors import InputError
from input_fn.files import list_files
from input_fn.manifest import Prepared
from model_fn.registry import spec_of

NO_TREES = {"forest": False, "leaves_only": False, "lightgbm": {}}


@dataclass(frozen=True)
class Outcome:
    name: str
    run: RunDir
    seconds: float

    @property
    def valid(self) -> Metrics:
        return self.run.published().valid or {}

    @property
    def valid_ne(self) -> float:
        return self.valid.get("ne") or 0.0

    @property
    def training_rows(self) -> int:
        progress = next(iter(self.run.state.curves.values()))
        return sum(each.rows for each in progress.epochs if each.epoch <= 1)

    def scorer(self) -> Scorer:
        return Scorer(Version.current(self.run, self.run.state.config.threads))


@dataclass(frozen=True)
class Judged:
    """A trial on held-out rows, beside a reference on the same rows."""

    ne: float
    valid_ne: float
    calibration: float | None
    difference: float  # of NE
    interval: list[float]


class RunGroup:
    def __init__(self, config: Config, console: Console, overwrite: bool = False) -> None:
        self.folder, self.console, self.overwrite = config.directory, console, overwrite
        logs = [*config.data, *config.valid, *config.test]
        check_outside(self.folder, logs, holds_runs=True)
        list_files(logs)
        names.check_folder_name(self.folder)
        if self.folder.is_file() or (self.folder / "run.json").exists():
            raise InputError(f"--model-dir {self.folder} is a file or one run. Name a new folder.")
        self.config, self.is_synthetic = with_labels_of_log(config), not config.data
        self.quiet = _QuietConsole(console)
        self.failures: dict[str, str] = {}
        self._prepared_runs: list[RunDir] = []
        self._done: dict[str, Outcome] = {}

    def configure(self, name: str, **changes: Any) -> Config:
        """Return a trial's config: the group's own, with these changes."""
        if not self.config.data:
            self.console.say("No --data: using the built-in synthetic ad log.")
            paths = synthetic.write_demo(self.folder / "synthetic", self.config.needs_clock)
            self.config = self.config.replace(data=paths.pop("train"), **paths)
        if not spec_of(changes.get("model", self.config.model)).trees:
            changes |= NO_TREES
        return self.config.replace(model_dir=self.folder / name, **changes)

    @contextmanager
    def prepared(self, config: Config) -> Iterator[tuple[RunDir, Prepared]]:
        """Hold a trial's directory, with an earlier trial's prepared data where that fits."""
        fitting = (
            run.path
            for run in self._prepared_runs
            if not preparation_changes(run.state, config, run.state.files)
        )
        # What was inferred about the columns is shown once.
        console = self.quiet if self._prepared_runs else self.console
        with RunDir.writing(config.directory, create=config) as run:
            like = next(fitting, None)
            prepared = prepare_run(run, config, console, overwrite=self.overwrite, like=like)
            self._prepared_runs.append(run)
            yield run, prepared

    def train(self, name: str, in_full: bool = False, **changes: Any) -> Outcome:
        """Only a trial `in_full` shows its epochs, and is exported and tested, which takes long."""
        if name in self._done:
            return self._done[name]
        config, started = self.configure(name, **changes), time.perf_counter()
        config = config if in_full else config.replace(test=())
        with self.prepared(config) as (run, _):
            earlier = run.current
        if not config.spec.trees:
            started = time.perf_counter()  # preparation is shared, unless trees grow in it
        train(config, _IndentedConsole(self) if in_full else self.quiet, export=in_full)
        run, clock = RunDir.open(config.directory), config.directory / "seconds.txt"
        seconds = float(clock.read_text()) if earlier and clock.exists() else 0.0
        if run.current != earlier:
            seconds += time.perf_counter() - started
            files.write_text(clock, f"{seconds}\n")
        outcome = self._done[name] = Outcome(name, run, seconds)
        value = number(outcome.valid[config.metric])
        self.console.say(f"{name}: valid {METRIC_HEADINGS[config.metric]} {value}")
        return outcome

    def attempt(self, name: str, in_full: bool = False, **changes: Any) -> Outcome | None:
        """Train a trial that may well diverge or run out of clicks, without ending the others."""
        try:
            return self.train(name, in_full, **changes)
        except InputError as error:
            self.failures[name] = error.with_flags
            self.console.warn(f"{name} is left out: {error.with_flags}")
            return None

    @contextmanager
    def scratch(self) -> Iterator["RunGroup"]:
        """Yield a silent group for trials that are not kept."""
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=self.folder) as folder:
            group = RunGroup(self.config.replace(model_dir=folder), self.quiet)
            group._prepared_runs += self._prepared_runs
            yield group

    def judge(
        self, outcomes: Sequence[Outcome], reference: Outcome, rows: HeldOut | None = None
    ) -> tuple[str, dict[str, Judged]]:
        """Score on `rows`, or else on test or validation rows. Return their name, and the scores.

        NE divides by the reference's entropy throughout, as samples differ in their click rates.
        """
        if rows is None and self.config.test:
            rows = held_out.of_own_log(reference.run, TEST_ROWS, self.config.test, self.quiet)
        rows, losses, entropies = rows or held_out.VALIDATION, {}, {}
        for outcome in outcomes:
            scorer = outcome.scorer()
            losses[outcome.name] = Losses(scorer.scored(scorer.batches(rows)))
            entropies[outcome.name] = scorer.model.entropy
        entropy, base = entropies[reference.name], losses[reference.name]
        intervals = paired_intervals(list(losses.values()), base) / entropy
        return rows.name, {
            outcome.name: Judged(
                ne=own.mean / entropy,
                valid_ne=outcome.valid_ne * entropies[outcome.name] / entropy,
                calibration=own.calibration,
                difference=(own.mean - base.mean) / entropy,
                interval=ends,
            )
            for outcome, own, ends in zip(
                outcomes, losses.values(), intervals.tolist(), strict=True
            )
        }

    def save(self, name: str, result: Result) -> Result:
        result = result | {"synthetic": self.is_synthetic, "failed": self.failures}
        files.write_text(self.folder / name, json.dumps(result, indent=1, allow_nan=False))
        return result


class _QuietConsole(Console):
    """Passes on a trial's progress bars, and each warning once, but not its epochs."""

    def __init__(self, outer: Console) -> None:
        super().__init__()
        self.progress = outer.progress  # type: ignore[method-assign]
        self._outer, self._warned = outer, set[str]()

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self._outer.warn(text)


class _IndentedConsole(Console):
    """Shows what a trial says too, under the group's own lines."""

    def __init__(self, group: RunGroup) -> None:
        super().__init__(warn=group.quiet.warn)
        self.progress = group.console.progress  # type: ignore[method-assign]
        self._outer = group.console

    def say(self, text: str = "") -> None:
        self._outer.say(f"  {text}")
