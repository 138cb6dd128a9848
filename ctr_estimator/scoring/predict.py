"""`predict`: one row of output for each input row, in order."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctr_estimator.scoring.drift import Drift
from ctr_estimator.scoring.log_scorer import LogScorer, Scores
from ctr_estimator.scoring.outputs import Output, escaped, is_formula
from ctr_estimator.system.console import Console
from feature_builder.errors import InputError
from feature_builder.labels import output_names
from input_fn.block_parser import Notes
from input_fn.lists import without_misaligned_rows
from input_fn.log import Log
from input_fn.readers.chunks import map_ahead
from input_fn.source import RawBatch


def write_predictions(
    scorer: LogScorer,
    log: Log,
    output: Output,
    console: Console,
    drift: Drift,
    *,
    threshold: float,
    spreadsheet: bool,
    replay: bool = False,
) -> int:
    """Return the number of rows written. A `replay` needs their labels."""
    outputs = output_names(scorer.schema.labels)
    names = [*log.source.keep, "probability", "class", *outputs]
    if output.is_delimited and spreadsheet:
        names = escaped(pa.array(names)).to_pylist()
    if not output.is_delimited and len(set(names)) < len(names):
        raise InputError(
            f'the output would have two columns named "{max(names, key=names.count)}", which only '
            "CSV allows. Leave it out of --keep."
        )
    rows, blocks = 0, scorer.enricher.replayed(log.labelled) if replay else log.batches()

    def score(block: RawBatch) -> tuple[RawBatch, Scores]:
        block = without_misaligned_rows(block, scorer.schema.columns)
        return block, scorer.score_block(block, log.decimal, drift) if block.rows else {}

    def tables() -> Iterator[pa.Table]:
        nonlocal rows
        for block, scores in map_ahead(score, blocks, threads=1):
            scorer.notes.skipped += block.skipped
            if not block.rows:
                continue
            if output.is_delimited:
                kept = [_cells(block, name, spreadsheet, scorer.notes) for name in log.source.keep]
            else:
                kept = [block.kept[name] for name in log.source.keep]
            probability = scores["probability"]
            chosen = (probability.astype(float) >= threshold).astype(np.int8)
            yield pa.table(
                [*kept, probability, chosen, *(scores[name] for name in outputs)], names=names
            )
            rows += block.rows
            advance(block.rows)

    with console.progress("predicting") as advance:
        output.write(tables())
    console.warn_each(scorer.notes.drain())
    return rows


def _cells(block: RawBatch, name: str, spreadsheet: bool, notes: Notes) -> pa.Array:
    """Return a kept column as the cells of delimited text."""
    column = block.kept[name]
    try:
        if pa.types.is_list(column.type):
            column = pc.binary_join(column.cast(pa.list_(pa.string())), " ")
        cells = column.cast(pa.string())
    except pa.ArrowException as error:
        raise InputError(
            f'--keep "{name}" holds {column.type}, which does not fit in a CSV cell. Give --output '
            "a name that ends in .parquet or .jsonl."
        ) from error
    if spreadsheet:
        return escaped(cells)
    what = "a spreadsheet would run the cell as a formula; --spreadsheet escapes it"
    notes.add(name, what, is_formula(cells), block.place)
    return cells
