"""`--baseline`: a model against a column of scores, such as those of the system in production."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.special import logit

from ctr_estimator.data.held_out import HeldOut
from ctr_estimator.run.migrations.prepared import stored_clock
from ctr_estimator.scoring.evaluate import plain_metrics
from ctr_estimator.scoring.log_scorer import LogScorer
from ctr_estimator.scoring.losses import Losses, paired_intervals
from ctr_estimator.system.console import Console
from feature_builder.batch import EncodedBatch
from feature_builder.errors import InputError, plural
from feature_builder.parsing.numbers import Decimal, parse_numbers
from input_fn.clock import Clock
from input_fn.log import column_of
from input_fn.readers import match_names
from input_fn.source import RawBatch

_SUREST = 1e-7  # a score that was rounded to 0 or 1 would make the loss infinite
_SECONDS = {"6-hour period": 6 * 3600, "hour": 3600, "10-minute period": 600, "minute": 60}
# Of equal size. A week with a quiet weekend is enough days.
_FEWEST_PERIODS = 6


def compare_with_baseline(
    scorer: LogScorer, rows: HeldOut, column: str, console: Console
) -> dict[str, Any]:
    """Return the column's metrics, and the model's NE less the column's with a 95% interval."""
    if rows.parts is None:
        raise InputError("the run's logs are gone, and --baseline needs one. Pass --data.")
    clock = stored_clock(scorer.version.prepared, scorer.version.run.state.config)
    paired, checks = PairedLosses(), _Checks(column)

    def batches() -> Iterator[EncodedBatch]:
        for part in scorer.usable_parts(rows):
            part = part.taken(np.flatnonzero(part.weights))
            scores = baseline_scores(part, column, rows.decimal)
            checks.add(scores, part.labels)
            logits = logit(np.clip(scores, _SUREST, 1 - _SUREST))
            ours = scorer.score_labelled(part, rows.decimal)
            theirs = EncodedBatch(logit=logits, labels=ours["labels"], weights=ours["weights"])
            paired.add(ours, theirs, _units(part, clock))
            yield theirs if part.groups is None else theirs | {"groups": part.groups}
            advance(part.rows)

    with console.progress("comparing") as advance:
        metrics = plain_metrics(scorer.meter.over(batches()))
    scorer.notes.drain()  # which the model's own evaluation reports
    checks.report(console)
    if is_feature := bool(match_names([column], [each.name for each in scorer.schema.columns])):
        console.warn(
            f'the baseline "{column}" is also a feature of the model, which therefore adds to that '
            f'system and cannot replace it. For a fair race, train with --ignore "{column}".'
        )
    unit, ours, theirs = paired.best_unit()
    if unit == "row" and (clock or scorer.version.run.state.config.group):
        console.warn(
            f"{rows.name} have too few groups or periods to resample, so the interval takes the "
            "rows to be independent, and may be too narrow."
        )
    (interval,) = paired_intervals([ours], theirs) / scorer.model.entropy
    return metrics | {
        "column": column,
        "is_feature": is_feature,
        "difference": (ours.mean - theirs.mean) / scorer.model.entropy,
        "interval": interval.tolist() if ours.rows > 1 else None,
        "resampled_by": unit,
    }


def verdict(compared: dict[str, Any]) -> str:
    text = f'NE of the model less that of "{compared["column"]}": {compared["difference"]:+.4f}'
    if not compared["interval"]:
        return f"{text}."
    low, high = compared["interval"]
    outcome = "The model is better." if high < 0 else "Chance could explain that."
    outcome = "The baseline is better." if low > 0 else outcome
    return (
        f"{text}, with a 95% interval of {low:+.4f} to {high:+.4f}, resampled by "
        f"{compared['resampled_by']}. {outcome}"
    )


def baseline_scores(part: RawBatch, column: str, decimal: Decimal | None) -> np.ndarray:
    """No row may be skipped, or the two would be judged on different rows."""
    cells = column_of(part, column, "--baseline")
    scores = parse_numbers(cells.tokens, column, decimal).values[cells.index]
    if (is_bad := ~((scores >= 0) & (scores <= 1))).any():
        row = int(is_bad.argmax())
        found = f'{part.place(row)}: --baseline "{column}" is'
        if not (token := cells.tokens[cells.index[row]].as_py()):
            raise InputError(f"{found} empty. Keep only the rows that its system has scored.")
        raise InputError(
            f'{found} "{token}", expected a probability from 0 to 1. Convert a logit or a '
            "percentage first."
        )
    return scores


class PairedLosses:
    """Two models' losses on the same rows, by each unit that might be resampled."""

    def __init__(self) -> None:
        self._by_unit: dict[str, tuple[Losses, Losses]] = {}

    def add(self, ours: EncodedBatch, theirs: EncodedBatch, units: dict[str, np.ndarray]) -> None:
        """`units` has each row's key in each unit, the preferred first. All rows must have one."""
        keys = {unit: {"groups": own} for unit, own in units.items()}
        keys["row"] = {}
        so_far = self._by_unit or {unit: (Losses(), Losses()) for unit in keys}
        self._by_unit = {unit: both for unit, both in so_far.items() if unit in keys}
        for unit, both in self._by_unit.items():
            for losses, rows in zip(both, (ours, theirs), strict=True):
                losses.add(rows | keys[unit])

    def best_unit(self) -> tuple[str, Losses, Losses]:
        """A few groups give a wide interval. A few periods can be cut into shorter ones instead."""
        fewest = {"group": 2, "row": 0}
        return next(
            (unit, ours, theirs)
            for unit, (ours, theirs) in self._by_unit.items()
            if round(ours.effective_buckets) >= fewest.get(unit, _FEWEST_PERIODS)
        )


def _units(part: RawBatch, clock: Clock | None) -> dict[str, np.ndarray]:
    units = {} if part.groups is None else {"group": part.groups}
    if clock and clock.has_days and (times := clock.read(part)) is not None:
        times = np.nan_to_num(times)  # the rows with no time are one period
        units["day"] = clock.days(times)
        units |= {name: (times // length).astype(np.int64) for name, length in _SECONDS.items()}
    return units


class _Checks:
    """Finds scores of exactly 0 or 1."""

    def __init__(self, column: str) -> None:
        self._column, self._all_are_sure, self._sure_and_wrong = column, True, 0

    def add(self, scores: np.ndarray, labels: np.ndarray) -> None:
        is_sure = np.isin(scores, (0, 1))
        self._all_are_sure &= bool(is_sure.all())
        self._sure_and_wrong += int(np.count_nonzero(is_sure & (scores != labels)))

    def report(self, console: Console) -> None:
        if self._all_are_sure:
            raise InputError(
                f'--baseline "{self._column}" holds only 0 and 1, as classes do. Name a column of '
                "probabilities."
            )
        if self._sure_and_wrong:
            console.warn(
                f'"{self._column}" is exactly 0 or 1, and wrong, in '
                f"{plural(self._sure_and_wrong, 'row')}. Each counts as a chance of {_SUREST:g}, "
                "which weighs heavily on its NE. If the scores were rounded, log more digits."
            )
