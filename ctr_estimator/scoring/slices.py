"""`eval --by`: the metrics of each value of a column, or of each range of a numeric one."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ctr_estimator.data.held_out import HeldOut
from ctr_estimator.data.logs import columns_named
from ctr_estimator.scoring.evaluate import plain_metrics
from ctr_estimator.scoring.groups import ScoredGroups
from ctr_estimator.scoring.log_scorer import LogScorer
from ctr_estimator.system.console import Console
from feature_builder.bins import Histogram, log_loss_sum
from feature_builder.counts import Counts, Weights
from feature_builder.inference.infer import infer_kind
from feature_builder.inference.tally import Tally
from feature_builder.kinds.numeric import Bins, Numeric
from feature_builder.parsing.cells import Cells, missing_cells
from feature_builder.parsing.numbers import Decimal, parse_numbers
from input_fn.block_parser import Notes
from input_fn.log import column_of, no_such_column
from input_fn.readers import match_names
from input_fn.source import RawBatch

MAX_SLICES = 10_000  # that are listed, the largest first; the ranking metrics take in every group

_FEW_VALUES = 32  # such as the hours or the days of the month, each of which keeps its slice
_RANGES = 10
_TOKENS_IN_MEMORY = 2_000_000
_FREQUENT = 10  # rows; of very many values, the rarer ones are only sampled


def evaluate_slices(
    scorer: LogScorer, rows: HeldOut, by: Sequence[str], group: str | None, console: Console
) -> list[dict[str, Any]]:
    """Return each column's slices, and the ranking within them. `group` holds ids, not amounts."""
    breakdowns = []
    for column in dict.fromkeys(
        columns_named(by, next(scorer.enriched(rows).usable_parts(Notes())))
    ):
        is_group = group and match_names([group], [column])
        ranges = None if is_group else _ranges_of(scorer, rows, column)
        breakdowns.append(_slices_by(scorer, rows, column, ranges, console))
    return breakdowns


def _slices_by(
    scorer: LogScorer, rows: HeldOut, by: str, ranges: Bins | None, console: Console
) -> dict[str, Any]:
    with ScoredGroups(scorer.model.settings.threads) as groups, console.progress("slicing") as step:
        for part, cells in _with_cells(scorer.usable_parts(rows), by):
            keys = _range_names(ranges, cells.tokens, rows.decimal) if ranges else cells.tokens
            own = scorer.score_labelled(part, rows.decimal)
            groups.add(keys.take(cells.index), own["logit"], own["labels"], own["weights"])
            step(part.rows)
        ranking, largest = groups.rank(scorer.model.entropy), groups.largest(MAX_SLICES)
        whole = _own_ne(**groups.totals())
    slices = {
        row["key"]: plain_metrics(row)
        | {"own_ne": _own_ne(row["rows"], row["all_clicks"], row["log_loss"])}
        for row in largest
    }
    if ranges:
        slices = {key: slices[key] for key in (*ranges.all_value_names(), "") if key in slices}
    return {"by": by, "binned": bool(ranges), "own_ne": whole, **ranking, "slices": slices}


def _own_ne(rows: float, clicks: float, log_loss: float) -> float | None:
    """Return NE against the rows' own click rate, which is undefined for a single outcome."""
    unaided = float(log_loss_sum(np.array(rows), np.array(clicks)))
    return log_loss * rows / unaided if 0 < clicks < rows and unaided > 0 else None


def _with_cells(parts: Iterator[RawBatch], by: str) -> Iterator[tuple[RawBatch, Cells]]:
    was_found = False
    for part in parts:
        cells = missing_cells(part.rows)
        if not part.sparse or match_names([by], part.columns):
            cells, was_found = column_of(part, by, "--by"), True
        yield part, cells
    if not was_found:
        raise no_such_column(part, by, "--by")


def _ranges_of(scorer: LogScorer, rows: HeldOut, by: str) -> Bins | None:
    """A feature is a number if the model reads it so. Another column is judged as `train` would."""
    known = match_names([by], [column.name for column in scorer.schema.columns])
    if known and not isinstance(scorer.schema.column(known[by]), Numeric):
        return None
    counts = _counts_of(rows, by)
    if counts.distinct <= _FEW_VALUES:
        return None
    if not (known or issubclass(infer_kind(by, counts, rows.decimal)[0], Numeric)):
        return None
    weights, is_rare = counts.rows.copy(), counts.seen < _FREQUENT
    if not counts.is_whole and is_rare.any():  # the sampled values stand for all the rare ones
        weights[is_rare] *= (counts.filled - weights[~is_rare].sum()) / weights[is_rare].sum()
    numbers = parse_numbers(counts.tokens, by, rows.decimal).values
    histogram = Histogram.of(numbers, weights, counts.clicks)
    return Bins.of(by, by, _even_edges(histogram)) if len(histogram.values) > _FEW_VALUES else None


def _counts_of(rows: HeldOut, by: str) -> Counts:
    with tempfile.TemporaryDirectory() as scratch:
        tally = Tally(Path(scratch), _TOKENS_IN_MEMORY)
        for part in rows.usable_parts(Notes()):
            weights = Weights(part.weights, part.weights * part.labels, part.first_row)
            if found := match_names([by], part.columns):
                column_of(part, by, "--by")  # which refuses lists
                tally.add_column(by, {by: part.columns[found[by]]}, weights)
            else:
                tally.add(missing_cells(part.rows), weights)
        return tally.counts(_FREQUENT)


def _even_edges(histogram: Histogram) -> np.ndarray:
    """Cut at the deciles, with no more digits than it takes. A very common value stands alone."""
    values, ends = histogram.values, np.cumsum(histogram.rows) / histogram.rows.sum()
    deciles = np.searchsorted(ends, np.arange(1, _RANGES) / _RANGES - 1e-9)
    common = np.flatnonzero(histogram.rows / histogram.rows.sum() > 1 / _RANGES)
    starts = np.union1d(deciles + 1, common)
    edges = values[starts[(starts > 0) & (starts < len(values))]]
    gaps = np.diff([values[0], *edges, np.inf])
    digits = 1 - np.floor(np.log10(np.minimum(gaps[:-1], gaps[1:]))).astype(int)
    rounded = np.array([round(x, n) for x, n in zip(edges.tolist(), digits.tolist(), strict=True)])
    return np.where(np.isin(edges, values[common]), edges, rounded)


def _range_names(ranges: Bins, tokens: pa.StringArray, decimal: Decimal | None) -> pa.StringArray:
    numbers, names = parse_numbers(tokens, ranges.name, decimal).values, ranges.all_value_names()
    places = np.where(
        np.isnan(numbers), len(names), np.searchsorted(ranges.edges, numbers, "right")
    )
    return pa.array([*names, ""]).take(places)
