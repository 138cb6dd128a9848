"""Ids that expire. An id keeps its number while it lives, and a new value then takes it over.

Until one does, the id's place in the vocabulary is null. Whenever an id changes hands, its
generation goes up by one, and from that whatever holds ids knows what to reset.
"""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.batch import FIRST_VALUE
from feature_builder.kinds import Field
from feature_builder.kinds.cross import Cross
from feature_builder.ops import tf
from feature_builder.schema import Schema

# So few values cost nothing to keep, and may be a month, a week of the year or a holiday.
_CLOSED_SET = 64
_PAIRS_TO_FILL_A_BUCKET = 8  # with so many for each bucket, hardly one is missed

ByLocalId = dict[str, np.ndarray]  # by field


def with_turnover(
    schema: Schema,
    grown: list[Field],
    met: Mapping[str, pa.StringArray],
    days: float,
    expire_after: float | None,
) -> Schema:
    """Let some days pass, and give the values that `grown` appends the numbers of expired ones.

    `met` has the values of those days, for each field whose ids may expire.
    """
    lifetime = np.inf if expire_after is None else expire_after
    fields, idle, reset = [], ByLocalId(), ByLocalId()
    for field in grown:
        if field.name in met:
            name = field.name
            idle[name] = _idle_values(schema, schema.field(name), met[name], days)
            is_closed = field.size - FIRST_VALUE <= _CLOSED_SET
            is_expired = (idle[name] > 0) & (idle[name] >= lifetime) & (not is_closed)
            field, reset[name] = _refilled(field, is_expired)
        fields.append(field)
    for cross in schema.crosses:
        # A bucket that only an expired value reached has been idle as long. One that a living
        # pair still uses is that pair's, and a new value collides with it as with any other.
        idle[cross.name] = schema.ages.idle_of(cross.name, cross.size) + days
        is_stale = (idle[cross.name] >= lifetime) & (schema.counts[cross.ids] > 0)
        reset[cross.name] = np.flatnonzero(is_stale & _is_reached(schema, cross, reset))
    return _with_reset(schema.with_fields(fields), idle, reset)


def _idle_values(schema: Schema, field: Field, met: pa.StringArray, days: float) -> np.ndarray:
    """Return the days since each local id was seen, in any column that shares the vocabulary."""
    owner = owner_of(schema, field)
    sharers = [owner, *(c.name for own in schema.histories for c in own if c.history_of == owner)]
    idle = np.min([schema.ages.idle_of(name, field.size) for name in sharers], axis=0)
    if len(met):  # a column that is empty says nothing of its values
        is_met = pc.is_in(field.vocabulary, met).to_numpy(zero_copy_only=False)
        idle[FIRST_VALUE:] = np.where(is_met, 0, idle[FIRST_VALUE:] + days)
    return idle


def _is_reached(schema: Schema, cross: Cross, reset: ByLocalId) -> np.ndarray:
    """Mark the local ids of a cross into which any of the reset ids is hashed."""
    from feature_builder.ops.tensorflow import TensorFlowOps, session_config

    is_reached = np.zeros(cross.size, bool)
    every_id = {name: np.arange(schema.field(name).size) for name in cross.sources}
    for source in (name for name in cross.sources if len(reset.get(name, ()))):
        axes = every_id | {source: reset[source]}
        if math.prod(map(len, axes.values())) > _PAIRS_TO_FILL_A_BUCKET * cross.size:
            return np.ones(cross.size, bool)
        grids = zip(axes, np.meshgrid(*axes.values()), strict=True)
        with tf.Graph().as_default(), tf.compat.v1.Session(config=session_config()) as session:
            local = {name: tf.constant(grid.ravel()) for name, grid in grids}
            is_reached[session.run(cross.encode(local, TensorFlowOps()))] = True
    return is_reached


def owner_of(schema: Schema, field: Field) -> str:
    """Return the column whose vocabulary a field has. A history has that of another."""
    column = schema.column(field.sources[0])
    return column.history_of or column.name


def _refilled(grown: Field, is_expired: np.ndarray) -> tuple[Field, np.ndarray]:
    """Move the appended values into free places. Also return the local ids that changed hands."""
    assert grown.vocabulary is not None
    tokens, old = grown.vocabulary, len(is_expired) - FIRST_VALUE
    was_free = tokens[:old].is_null().to_numpy(zero_copy_only=False)
    free = np.flatnonzero(was_free | is_expired[FIRST_VALUE:])
    taken, left = np.split(free, [len(tokens) - old])
    places = np.r_[:old, old + len(taken) : len(tokens)]
    places[taken], places[left] = old + np.arange(len(taken)), -1
    vocabulary = tokens.take(pa.array(places, mask=places < 0))
    field = grown.model_copy(update={"size": FIRST_VALUE + len(places), "vocabulary": vocabulary})
    return field, FIRST_VALUE + np.union1d(taken, left[~was_free[left]])


def _with_reset(schema: Schema, idle: ByLocalId, reset: ByLocalId) -> Schema:
    counts, generations = schema.counts.copy(), dict(schema.ages.generations)
    for name, local in reset.items():
        field = schema.field(name)
        generations[name] = schema.ages.generations_of(name, field.size)
        generations[name][local] += 1
        counts[field.ids[local]] = idle[name][local] = 0
    ages = dataclasses.replace(schema.ages, idle={**schema.ages.idle, **idle})
    padded = {name: ages.idle_of(name, schema.field(name).size) for name in ages.idle}
    ages = dataclasses.replace(ages, idle=padded, generations=generations)
    forest = schema.forest and schema.forest.forgetting(reset)
    forests = {key: own.forgetting(reset) for key, own in schema.forests.items()}
    return dataclasses.replace(schema, counts=counts, ages=ages, forest=forest, forests=forests)
