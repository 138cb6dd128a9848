"""`backtest`: train on a log's first days, then score each later day before it is learned.

The days go through the nightly job's own code, gate and all, in a run that is then deleted.
"""

import json
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from ctr_estimator.config import Config
from ctr_estimator.data import logs
from ctr_estimator.data.held_out import HeldOut
from ctr_estimator.run import files, names
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.ledgers import current_ledger
from ctr_estimator.run.placement import check_outside
from ctr_estimator.run.state import whole_if_near
from ctr_estimator.scoring.losses import Losses
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system import drawing
from ctr_estimator.system.console import Console, number
from ctr_estimator.system.views import Lines, Result, Series, Table
from ctr_estimator.train import train
from ctr_estimator.update.learner import Learner
from ctr_estimator.update.new_rows import find_new_rows
from ctr_estimator.update.outcome import Outcome
from ctr_estimator.update.reading import Reader
from feature_builder.errors import InputError, plural
from input_fn.ledger.files import rows_by_day
from input_fn.stored_rows import StoredRows
from model_fn.core.scale import entropy

_MODELS = ("frozen", "updated")
_FEWEST_REPLAYED = 2  # on the first of them, the two models are still the same
_FIRST_FRACTION = 1 / 3
_HEADER = (
    *("day", "gate", "rows", "frozen NE", "updated NE", "change"),
    *("frozen calibration", "updated calibration"),
)


@dataclass(frozen=True)
class _Sums:
    """Of one model on some rows. Those of several days add up."""

    rows: float = 0
    clicks: float = 0
    predicted: float = 0
    loss: float = 0  # in units of the entropy of the first days, as NE is

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(*np.add(astuple(self), astuple(other)).tolist())

    def metrics(self) -> Result:
        calibration = self.predicted / self.clicks if self.clicks else None
        return {"ne": self.loss / self.rows, "calibration": calibration}


@dataclass(frozen=True)
class _Day:
    name: str
    sums: dict[str, list[_Sums]]  # by model, for each label
    cause: str | None  # why the gate refused it
    warnings: list[str]


def backtest(config: Config, first_days: int | None, console: Console) -> Result:
    folder = config.directory
    _check_folder(folder, config.data)
    config = logs.with_labels_of_log(config)
    rows, ends = _rows_by_day(config, console)
    first, later = _divided(rows, first_days)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=folder) as scratch:
        config = config.replace(model_dir=scratch, without_days=later)
        if any(own.time for own in config.labels.values()):
            config = config.replace(known_until=ends[first[-1]])
        train(config, console, export=False)
        days = _replay(config, ends, console)

    accepted = [day for day in days if not day.cause]
    result: Result = {
        "model": config.model,
        "first_days": len(first),
        "periods": [
            {"period": day.name, "accepted": not day.cause, "cause": day.cause}
            | _figures([day])
            | {"warnings": day.warnings}
            for day in days
        ],
        "total": _figures(days),
        "accepted": _figures(accepted) if accepted else None,
        "plot": str(folder / "backtest.png"),
    }
    if config.more_labels:
        result["labels"] = {
            name: _figures(days, place) for place, name in enumerate(config.label_names)
        }
    with files.replacing(folder / "backtest.png") as draft:
        draft.write_bytes(drawing.png(_charts(result["periods"])))
    files.write_text(folder / "backtest.json", json.dumps(result, indent=1, allow_nan=False))
    return result


def _check_folder(folder: Path, data: Sequence[str]) -> None:
    names.check_folder_name(folder)
    check_outside(folder, data, holds_runs=True)
    if folder.is_file() or (folder / "run.json").exists():
        raise InputError(
            f"--model-dir {folder} is a file or a run, and backtest trains a model of its own. "
            "Name a new folder for its results."
        )


def _rows_by_day(config: Config, console: Console) -> tuple[Counter[int], dict[int, float]]:
    """Also return the time of each day's last row."""
    log = logs.open_training_log(config, Console())  # `train` will say which clock it is
    if not (log.clock and log.clock.has_days):
        lacks = f'"{log.clock.column}" holds no dates' if log.clock else "the log has no clock"
        raise InputError(
            f"backtest replays a log day by day, but {lacks}. Name a column of dates or times "
            "with --time, or put each day in a folder such as day=2024-05-01."
        )
    counts, ends = Counter[int](), dict[int, float]()
    with console.progress("finding the days") as advance:
        for batch in log.labelled():
            for day, rows in rows_by_day(batch, log.clock):
                if day is not None and batch.times is not None:
                    counts[day] += len(rows)
                    ends[day] = batch.times[rows].max(initial=ends.get(day, -np.inf))
            advance(batch.rows)
    return counts, ends


def _divided(rows_by_day: Counter[int], first_days: int | None) -> tuple[list[int], list[int]]:
    """Return the days to train on, and those to replay."""
    days = sorted(rows_by_day)
    if (most := len(days) - _FEWEST_REPLAYED) < (first_days or 1):
        remedy = f"Pass --first-days {most} or less." if most > 0 else "Give a longer log."
        raise InputError(
            f"the log has {plural(len(days), 'day')}, and backtest needs {first_days or 1} to "
            f"train on and {_FEWEST_REPLAYED} more to replay. {remedy}"
        )
    if not first_days:
        rows = np.cumsum([rows_by_day[day] for day in days])
        first_days = min(int(np.searchsorted(rows, _FIRST_FRACTION * rows[-1])) + 1, most)
    return days[:first_days], days[first_days:]


def _replay(config: Config, ends: dict[int, float], console: Console) -> list[_Day]:
    """A day is scored on all of its late labels, and learned with those that came by its end."""
    warnings = list[str]()
    quiet = Console(warn=warnings.append)
    with RunDir.writing(config.directory) as run, run.scratch() as scratch:
        as_trained = config.model_dump(include={"skip_bad_rows", "decimal"})
        reader, ledger = Reader(run, as_trained, scratch, quiet), current_ledger(run)
        ledger.stamps = {}  # `train` has read every file, but not for its later days
        with console.progress("reading") as reader.on_rows:
            new = find_new_rows(ledger, config.data, reader, "skip", False, console)
        console.warn_each(f"{cause} It is left out." for cause in new.unreadable.values())

        outcome = Outcome(run.published().number, reader.skipped)
        learner = Learner(new, reader, None, False, outcome, export=False)
        frozen, days, known_until = learner.current, [], new.known_until
        periods = [period for period in new.periods if period.day in config.without_days]
        with console.progress("replaying", sum(len(each.rows) for each in periods)) as advance:
            for period in periods:
                rows = period.rows
                if known_until is not None and period.day is not None:
                    rows = rows.with_labels_known_until(known_until)
                    new.know_labels_until(ends[period.day], reader)
                scorers = zip(_MODELS, (frozen, learner.current), strict=True)
                sums = {model: _score(scorer, rows, config) for model, scorer in scorers}
                advance(len(period.rows))
                warnings.clear()
                outcome.refusals.clear()
                learner.learn([period])
                cause = next((refusal.cause for refusal in outcome.refusals), None)
                days.append(_Day(period.name, sums, cause, [*warnings]))
    return days


def _score(scorer: Scorer, rows: StoredRows, config: Config) -> list[_Sums]:
    rates = {label.key: label.rate for label in scorer.schema.labels} or {
        "": scorer.schema.click_rate
    }
    losses = {key: Losses() for key in rates}
    day = HeldOut("the day's rows", rows.read, config.decimal, is_replayed=True)
    for scored in scorer.scored(scorer.batches(day)):
        for key, own in losses.items():
            own.add(scored.of_label(key))
    scorer.notes.drain()  # the update tells of the same
    sums = []
    for key, own in losses.items():
        loss, weight = own.by_bucket.sum(axis=1).tolist()
        sums.append(_Sums(weight, own.clicks, own.predicted, loss / entropy(rates[key])))
    return sums


def _figures(days: Sequence[_Day], label: int = 0) -> Result:
    frozen, updated = (sum((day.sums[model][label] for day in days), _Sums()) for model in _MODELS)
    return {
        "rows": whole_if_near(frozen.rows),
        "positives": whole_if_near(frozen.clicks),
        "frozen": frozen.metrics(),
        "updated": updated.metrics(),
        "change": updated.loss / frozen.loss - 1,
    }


def tables(result: Result) -> list[Table]:
    def row(name: str, verdict: str, figures: Result) -> tuple[str, ...]:
        return (
            name,
            verdict,
            f"{figures['rows']:,.0f}",
            *(number(figures[model]["ne"]) for model in _MODELS),
            f"{figures['change']:+.2%}",
            *(number(figures[model]["calibration"], 3) for model in _MODELS),
        )

    periods = result["periods"]
    rows = [row(p["period"], "passed" if p["accepted"] else "refused", p) for p in periods]
    rows.append(row("total", "", result["total"]))
    rows += [row("total", name, own) for name, own in result.get("labels", {}).items()]
    if result["accepted"] and not all(period["accepted"] for period in periods):
        rows.append(row("total", "passed", result["accepted"]))
    title = (
        f"{result['model']}, trained on the first {plural(result['first_days'], 'day')}. "
        "Each later day is scored before it is learned."
    )
    alerts = [
        (period["period"], alert)
        for period in periods
        for alert in filter(None, [period["cause"], *period["warnings"]])
    ]
    found = [Table(title, _HEADER, rows, text_columns=2)]
    if alerts:
        found.append(Table("What `update` would have said", ("day", "alert"), alerts, "", 2))
    return found


def _charts(periods: Sequence[Result]) -> list[Lines]:
    """A refused day's labels are in doubt, and its figures would dwarf the others."""
    shown = {place: each for place, each in enumerate(periods, start=1) if each["accepted"]}
    x_label = f"day, from {periods[0]['period']}"
    if shown and len(shown) < len(periods):
        x_label += f", without {len(periods) - len(shown)} that the gate refused"
    shown = shown or dict(enumerate(periods, start=1))

    def series(model: str, metric: str) -> Series:
        points = {x: y for x, each in shown.items() if (y := each[model][metric]) is not None}
        return Series(model, [*points], [*points.values()])

    ne, calibration = ([series(model, key) for model in _MODELS] for key in ("ne", "calibration"))
    return [
        Lines("NE", x_label, "lower is better", ne),
        Lines("Calibration", x_label, "predicted clicks / clicks", calibration),
    ]
