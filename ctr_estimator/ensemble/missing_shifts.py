"""Keep the level of the scores when a request lacks a column that training always had.

Such a column's missing id has learned nothing, so leaving it out takes the column's average part
of the logit away. A shift for that id gives it back. It needs no labels, and works for any model.
A row that may not see the counters' table gets such a shift too, since the table tells the level.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import scipy  # which loads `optimize` only if it is used
import tensorflow as tf
from scipy.special import expit

from ctr_estimator.ensemble.calibration import with_fitted_output
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import Console
from feature_builder.batch import FIRST_VALUE, MISSING, EncodedBatch
from feature_builder.counters import AGE
from feature_builder.decoding import Request, decoded
from feature_builder.kinds import Field
from feature_builder.kinds.numeric import Bins
from feature_builder.ops.tensorflow import session_config
from feature_builder.receiver import serving_input_receiver
from feature_builder.schema import Schema
from input_fn.manifest import Prepared
from model_fn.output import Output

_ROWS_TO_LEARN_FROM = 50  # a missing id that has had fewer gets a shift
_FEWEST_ROWS = 1000  # with fewer, the level itself is uncertain by more than a shift would mend
_FEWEST_ROWS_OF_A_LABEL = 50  # in the sample, of which a funnel leaves only some
_SAMPLE_ROWS = 200, 4000  # at least, and at most
_MOST_CELLS = 8_000_000  # over all the columns that are left out in turn
_ROWS_TO_SAMPLE_FROM = 500_000
_REACH = 20.0  # logits
_HARMLESS = 0.01  # a smaller move of the mean score is not worth an op in the export

_Variants = Iterator[EncodedBatch]  # the rows as they are, and then without each column


def with_all_fitted(version: Version, console: Console) -> Version:
    """Fit the whole output of a model that has just been trained."""
    return with_missing_shifts(with_fitted_output(version, version.data, console))


def with_missing_shifts(version: Version) -> Version:
    """Fit the shifts on some of its rows, once the rest of the output is fitted."""
    if version.labels:
        labels = {
            key: with_missing_shifts(own).model.settings for key, own in version.labels.items()
        }
        return dataclasses.replace(version, model=version.model.with_settings(labels=labels))
    prepared = version.data
    model, marks = version.model, _missing_marks(version.model.schema)
    if (
        not (marks or model.schema.counters)
        or prepared.valid.rows + prepared.train.rows < _FEWEST_ROWS
    ):
        return version
    # A joined column is left out as any other, so here a request carries it.
    schema, output = dataclasses.replace(model.schema, joins=()), model.settings.output
    width = max(
        len(model.layout.slot_fields), len(schema.forest.trees.roots) if schema.forest else 0
    )
    size = int(np.clip(_MOST_CELLS // (max(len(marks), 1) * width), *_SAMPLE_ROWS))
    rows, is_valid = _sample(prepared, size)
    if rows.size < _FEWEST_ROWS_OF_A_LABEL:
        return version
    is_plain = not (schema.forest or schema.crosses or schema.valued_fields)
    variants = (_with_ids_replaced if is_plain else _encoded_again)(schema, rows, list(marks))

    no_table = _mark_of(schema, schema.field(AGE)) if schema.counters else None
    kept = [each for each in output.unseen_shifts if each[:2] not in (*marks.values(), no_table)]
    output, scorer = output.model_copy(update={"unseen_shifts": tuple(kept)}), Scorer(version)

    def mean_score(own: EncodedBatch, weights: np.ndarray) -> Callable[[float], float]:
        return _mean_score(output, own | scorer.score(own), weights, model.settings.sampling_shift)

    whole, weights = next(variants), rows["weights"]
    level = mean_score(whole, weights)(0)
    shifts = {
        mark: _restoring_shift(mean_score(lacking, weights), level)
        for mark, lacking in zip(marks.values(), variants, strict=True)
    }
    if no_table:
        # The level that counts is the latest. Rows that are encoded again have met no table.
        latest = weights * is_valid if is_valid.sum() >= _SAMPLE_ROWS[0] else weights
        lacking = _with_missing_ids(schema, rows, schema.counted_fields) if is_plain else whole
        level = mean_score(rows, latest)(0)
        shifts[no_table] = _restoring_shift(mean_score(lacking, latest), level)
    kept += [(*mark, shift) for mark, shift in shifts.items() if shift]
    output = output.model_copy(update={"unseen_shifts": tuple(kept)})
    return dataclasses.replace(version, model=model.with_settings(output=output))


def _missing_marks(schema: Schema) -> dict[str, tuple[int, int]]:
    """Return the slot and the id that show a column to be missing, if training hardly met that.

    In aligned histories that id also stands for single entries, so they are passed over.
    """
    aligned = {column.name for group in schema.histories if len(group) > 1 for column in group}
    marks = {
        name: _mark_of(schema, field)
        for name, field in schema.column_fields.items()
        if name not in aligned
    }
    return {name: own for name, own in marks.items() if schema.counts[own[1]] < _ROWS_TO_LEARN_FROM}


def _mark_of(schema: Schema, field: Field) -> tuple[int, int]:
    return schema.slots[field.name].start, int(field.ids_of(np.array(MISSING)))


def _sample(prepared: Prepared, size: int) -> tuple[EncodedBatch, np.ndarray]:
    """Take validation rows evenly, and training rows if those are too few. Mark the former."""
    parts, is_valid = list[EncodedBatch](), list[bool]()
    for records in (prepared.valid, prepared.train):
        if records.rows and (wanted := size - len(is_valid)) > size / 2:
            some = records.partition(0, math.ceil(records.rows / _ROWS_TO_SAMPLE_FROM))
            every = slice(None, None, math.ceil(some.rows / wanted))
            for rows in some.batches():
                parts.append(EncodedBatch({n: rows[n][every] for n in rows if n != "groups"}))
                is_valid += [records is prepared.valid] * parts[-1].size
    return EncodedBatch.joined(parts or [{"ids": np.zeros(0)}]), np.array(is_valid)


def _typical_request(schema: Schema, rows: EncodedBatch) -> Request:
    """A decoded number lies at an end of its bin, and trees tell that from the bin's usual one."""
    request = decoded(schema, rows)
    for field in schema.fields:
        if isinstance(field, Bins) and field.medians:
            local = schema.local_ids[rows["ids"][:, schema.slots[field.name].start]]
            medians = np.append(np.full(FIRST_VALUE, np.nan), field.medians)
            request[schema.column(field.name).input_name] = medians[local]
    return request


def _with_ids_replaced(schema: Schema, rows: EncodedBatch, columns: list[str]) -> _Variants:
    yield rows
    for name in columns:
        yield _with_missing_ids(schema, rows, schema.fields_by_column[name])


def _with_missing_ids(schema: Schema, rows: EncodedBatch, fields: Iterable[Field]) -> EncodedBatch:
    ids = rows["ids"].copy()
    for field in fields:
        ids[:, schema.slots[field.name]] = field.ids_of(np.array(MISSING))
    return rows | {"ids": ids}


def _encoded_again(schema: Schema, rows: EncodedBatch, columns: list[str]) -> _Variants:
    """Trees, crosses and values follow from a column too, so its cells must pass the encoder."""
    with tf.Graph().as_default(), tf.device("/cpu:0"):
        receiver = serving_input_receiver(schema, ragged=bool(schema.list_fields))
        session = tf.compat.v1.Session(config=session_config())
        session.run(tf.compat.v1.tables_initializer())
    request = _typical_request(schema, rows.padded())
    padding = np.array(schema.layout().padding_ids, np.int32)

    def encoded(request: Request) -> EncodedBatch:
        feed = {receiver.receiver_tensors[name]: cells for name, cells in request.items()}
        return EncodedBatch.from_arrays(session.run(receiver.features, feed), padding)

    yield encoded(request)
    for name in columns:
        cells = request[own := schema.column(name).input_name]
        yield encoded(request | {own: np.full_like(cells, "" if cells.dtype == object else np.nan)})


def _mean_score(
    output: Output, scored: EncodedBatch, weights: np.ndarray, sampling_shift: float
) -> Callable[[float], float]:
    """Return the rows' mean score, as a function of one more shift for all of them."""
    holds = functools.cache(lambda slot, id_: scored["ids"][:, slot] == id_)

    def shifted(by: float) -> float:
        parts = output.parts(scored, holds, sampling_shift + by)
        return float(np.average(expit(sum(parts.values())), weights=weights))

    return shifted


def _restoring_shift(mean_score: Callable[[float], float], level: float) -> float:
    is_reachable = mean_score(-_REACH) < level < mean_score(_REACH)
    if not is_reachable or abs(mean_score(0) - level) <= _HARMLESS * level:
        return 0.0
    return scipy.optimize.brentq(lambda by: mean_score(by) - level, -_REACH, _REACH, xtol=1e-4)
