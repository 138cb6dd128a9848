"""What each of a field's ids stands for, in words."""

import itertools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.schema import FIRST_VALUE, Field, Schema

_WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_NUMBERED = {"hash": "bucket ", "cross": "bucket ", "leaf": "leaf ", "hour": "", "vector": "entry "}


def value_names(schema: Schema, field: Field, ids: np.ndarray) -> pa.StringArray:
    """Return the names of some local ids."""
    special = pa.array(["<missing>", "<rare>"])
    if field.encoding in _NUMBERED:  # which may have millions
        numbers = pa.array(ids - FIRST_VALUE).cast(pa.string())
        names = pc.binary_join_element_wise(_NUMBERED[field.encoding], numbers, "")
        return pc.if_else(ids < FIRST_VALUE, special.take(np.minimum(ids, FIRST_VALUE - 1)), names)
    if field.encoding == "vocabulary":
        names = schema.vocabularies[field.name]
    elif field.encoding == "bins":
        edges = ["-inf", *(f"{edge:.10g}" for edge in field.edges), "inf"]
        names = [f"[{low}, {high})" for low, high in itertools.pairwise(edges)]
    else:
        names = _WEEKDAYS if field.encoding == "weekday" else ["<number>"]
    return pa.concat_arrays([special, pa.array(names, pa.string())]).take(ids)
