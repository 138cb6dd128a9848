"""The inputs by which a request says when it is made, for counters and for side tables."""

import dataclasses

import numpy as np

from ctr_estimator.config import Config
from feature_builder.counters import RequestTime
from feature_builder.kinds.numeric import Bins, Numeric
from feature_builder.kinds.timestamp import Timestamp
from feature_builder.parsing.zones import offsets_of
from feature_builder.schema import Schema
from input_fn.clock import Clock
from input_fn.readers import match_names


class NoRequestTime(Exception):
    """Its text says why not."""


def with_time_inputs(
    schema: Schema, clock: Clock, config: Config, now: float
) -> tuple[Schema, RequestTime]:
    """A request must say when it is made. A column that only counts the days returns for that."""
    spelt = match_names(clock.columns, schema.log_columns)
    for name in (spelt.get(name, name) for name in clock.columns):
        is_unwanted = match_names([name], config.ignore) or (
            config.columns and not match_names([name], config.columns)
        )
        if is_unwanted:
            raise NoRequestTime(f'"{name}" is left out, so a request would not carry its time')
        is_a_date = name == spelt.get(clock.column) and clock.has_dates and not clock.month
        if name not in schema.fields_by_column and not is_a_date:
            silent = Bins.of(name, name, ()).model_copy(update={"scale": 0.0})
            schema = dataclasses.replace(schema, columns=(*schema.columns, Numeric(name=name)))
            schema = schema.with_fields([silent])
        kind = Timestamp if is_a_date else Numeric
        if name not in schema.fields_by_column or not isinstance(schema.column(name), kind):
            raise NoRequestTime(
                f'"{name}" is not read as a {kind.kind}, so gives a request no time'
            )
    parts = clock.model_dump(include=set(RequestTime.model_fields), exclude_none=True)
    offset = int(offsets_of(clock.zone).at(np.array([now]))[0])
    return schema, RequestTime(**{part: spelt[name] for part, name in parts.items()}, offset=offset)
