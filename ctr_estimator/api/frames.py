"""The rows that a caller passes, as an Arrow table: a frame, an array or a sparse matrix.

pandas and Polars are not dependencies, so their objects are told by their package's name.
"""

import numbers
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse
from pydantic import BaseModel

from ctr_estimator.api import forks
from feature_builder.errors import InputError
from feature_builder.parsing.cells import VALUES_SUFFIX
from input_fn.readers import match_names
from input_fn.readers.limits import check_columns
from input_fn.readers.names import column_names

Array: TypeAlias = pa.Array | pa.ChunkedArray
# "numbered" is a frame whose names are not all text. scikit-learn counts it as nameless.
Kind = Literal["named", "numbered", "array", "sparse"]

_ARROW_ERRORS = (pa.ArrowException, TypeError, ValueError, OverflowError)


@dataclass(frozen=True)
class Frame:
    """Columns that are not converted yet, since those that a model does not use need not be."""

    kind: Kind
    names: tuple[str, ...]
    columns: Sequence[Any]
    shape: tuple[int, int]  # a sparse matrix has two columns, whatever its width

    @property
    def header(self) -> list[str]:
        """The names as a log has them: trimmed, and known to be distinct."""
        return column_names(self.names, "the frame")

    def used(self, features: Iterable[str], named: Iterable[str]) -> set[str]:
        """Return the columns that are read: the features, and those that options name."""
        header = self.header
        found = {*match_names(features, header).values(), *match_names(named, header).values()}
        return found | {name + VALUES_SUFFIX for name in found}

    def table(self, used: Collection[str]) -> pa.Table:
        """Convert the `used` columns. The others keep their names, and are empty."""
        arrays = {name: pa.nulls(self.shape[0]) for name in self.header}
        for name, column in zip(self.header, self.columns, strict=True):
            if name in used:
                remedy = f', or leave it out with --ignore "{name}"'
                arrays[name] = as_array(column, f'column "{name}"', remedy)
        try:
            return pa.table(arrays)
        except pa.ArrowInvalid as error:  # a dict of columns of unlike lengths
            raise InputError(f"the frame cannot be read as a table: {error}.") from error


class Inputs(BaseModel, frozen=True):
    """The columns that a model was fitted on, to which those of later rows are matched."""

    kind: Kind
    names: tuple[str, ...]
    width: int

    @classmethod
    def of(cls, frame: Frame, label_columns: Sequence[str] = ()) -> Self:
        labels = match_names(label_columns, frame.names).values()
        names = tuple(name for name in frame.names if name not in labels)
        return cls(kind=frame.kind, names=names, width=frame.shape[1] - len(labels))

    def matched(self, rows: Any) -> Frame:
        """Go by name where both sides have names, and otherwise by position."""
        if self.kind == "sparse":
            return self._as_sparse(rows)
        if scipy.sparse.issparse(rows):
            self._check_width(rows.shape[-1])
            rows = rows.toarray()
        frame = frame_of(rows)
        has_other_names = self.kind == "array" and set(self.names).isdisjoint(frame.names)
        if frame.kind != "array" and not has_other_names:
            return frame
        self._check_width(frame.shape[1])
        if "named" in (self.kind, frame.kind):
            warnings.warn(
                "only one of these rows and the training rows has column names, so the columns "
                "are matched by position.",
                stacklevel=2,
            )
        return replace(frame, names=self.names)

    def _as_sparse(self, rows: Any) -> Frame:
        if scipy.sparse.issparse(rows):
            frame = of_sparse(rows)
        elif (frame := frame_of(rows)).kind == "array":
            frame = of_sparse(np.asarray(rows))
        else:
            return frame  # it may have the two columns that a sparse matrix becomes
        self._check_width(frame.shape[1])
        return frame

    def _check_width(self, width: int) -> None:
        if width != self.width:  # in the words that scikit-learn's checks look for
            raise InputError(
                f"X has {width} features, but CTRModel is expecting {self.width} features as input."
            )


def frame_of(rows: Any) -> Frame:
    if scipy.sparse.issparse(rows):
        return of_sparse(rows)
    if _is_from("polars", rows) and hasattr(rows, "collect"):
        if forks.has_lost_threads("polars"):
            raise InputError("Polars may hang in a forked process. Call collect() before the fork.")
        rows = rows.collect()
    if _is_from("polars", rows) and hasattr(rows, "get_columns"):
        return _of_named(rows.columns, rows.get_columns())
    if _is_from("pandas", rows) and rows.ndim == 2:
        return _of_named(list(rows.columns), [column for _, column in rows.items()])
    if isinstance(rows, Mapping):
        return _of_named(list(rows), list(rows.values()))
    if isinstance(rows, np.ndarray) and rows.dtype.names:
        return _of_named(rows.dtype.names, [rows[name] for name in rows.dtype.names])
    is_arrow = hasattr(rows, "__arrow_c_stream__") or hasattr(rows, "__arrow_c_array__")
    if is_arrow and getattr(rows, "ndim", 2) == 2:
        try:
            table = pa.table(rows)
        except _ARROW_ERRORS as error:
            raise InputError(f"the frame cannot be read as a table: {error}.") from error
        return _of_named(table.column_names, table.columns)
    return _of_array(rows)


def as_array(column: Any, what: str, remedy: str = "") -> Array:
    """`what` is the column, as an error should call it."""
    try:
        if isinstance(column, Array):
            return column
        if _is_from("pandas", column):
            return _of_pandas(column)
        if _is_from("polars", column):
            return _of_polars(column)
        return _of_values(column)
    except _ARROW_ERRORS as error:
        reason = str(error).rstrip(".")
        raise InputError(
            f"{what} cannot be read: {reason}. Give it one plain type, such as text or "
            f"numbers{remedy}."
        ) from error


def write_parquet(table: pa.Table, path: Path) -> Path:
    try:
        pq.write_table(table, path)
    except pa.ArrowException:
        for name in table.column_names:  # Arrow's error does not say which column it is
            try:
                pq.write_table(table.select([name]), pa.MockOutputStream())
            except pa.ArrowException as error:
                raise InputError(
                    f'column "{name}" holds {table[name].type}, which cannot be trained on. '
                    f'Convert it, or pass --ignore "{name}".'
                ) from error
        raise
    return path


def _is_from(package: str, value: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def of_sparse(matrix: Any, first_index: int = 0) -> Frame:
    """Make each row a list of its columns' numbers with their values, as a libsvm file has it."""
    _check_shape(matrix.shape, matrix)
    if matrix.dtype.kind == "c":
        raise InputError("the sparse matrix cannot be read: Complex data not supported.")
    try:
        rows = scipy.sparse.csr_array(matrix.astype(np.float32))
    except (TypeError, ValueError) as error:
        raise InputError(f"the rows cannot be read as a sparse matrix: {error}.") from error
    rows.sum_duplicates()
    rows.eliminate_zeros()
    entries = (rows.indices + first_index, rows.data)
    lists = [pa.LargeListArray.from_arrays(rows.indptr, each) for each in entries]
    return Frame("sparse", ("features", "features_values"), lists, rows.shape)


def _of_named(names: Sequence[Any], columns: Sequence[Any]) -> Frame:
    if not columns:
        raise InputError("the frame has no columns.")
    for name, column in zip(names, columns, strict=True):
        if isinstance(column, str | bytes) or not hasattr(column, "__len__"):
            raise InputError(f'column "{name}" is {column!r}, expected a value for each row.')
    kind: Kind = "named" if all(isinstance(name, str) for name in names) else "numbered"
    return Frame(kind, tuple(map(_as_text, names)), columns, (len(columns[0]), len(columns)))


def _as_text(name: Any) -> str:
    """Spell a column's name as `pyarrow.table` does."""
    if isinstance(name, tuple):
        return str(tuple(map(_as_text, name)))
    return name.decode() if isinstance(name, bytes) else str(name)


def _of_array(rows: Any) -> Frame:
    if isinstance(rows, list | tuple):
        array = np.array(rows, object)  # or one column of text would make text of them all
    else:
        array = rows if np.ma.isMaskedArray(rows) else np.asarray(rows)
    _check_shape(array.shape, rows)
    check_columns(array.shape[1], "the array")
    names = tuple(f"x{place}" for place in range(array.shape[1]))
    return Frame("array", names, list(array.T), (len(array), len(names)))


def _check_shape(shape: tuple[int, ...], rows: Any) -> None:
    """scikit-learn's checks look for these words."""
    if len(shape) != 2:
        raise InputError(
            f"expected a frame or a 2-D array, but got a {type(rows).__name__} of shape {shape}. "
            "Reshape your data to [rows, columns]."
        )
    if not shape[1]:
        raise InputError(f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")


def _of_pandas(column: Any) -> Array:
    if hasattr(column, "sparse"):
        column = column.sparse.to_dense()
    dtype = column.cat.categories.dtype if hasattr(column, "cat") else column.dtype
    if dtype.name.startswith(("period", "interval")):
        # As `to_csv` writes them. Arrow would keep a period's ordinal, and an interval's ends.
        return pa.array(column.astype(str).to_numpy(object), pa.string(), column.isna().to_numpy())
    return _of_values(column)


def _of_polars(column: Any) -> Array:
    if column.dtype.is_object():  # Arrow would be given the objects' addresses
        return _of_values(column.to_list())
    return column.to_arrow()


def _of_values(values: Any) -> Array:
    kind = getattr(getattr(values, "dtype", None), "kind", "O")
    if kind == "c":
        raise TypeError("Complex data not supported")
    array = pa.array(values, from_pandas=True)  # NaN is missing, among text too
    if kind == "O" and pa.types.is_temporal(array.type):
        # Arrow gives every value the first one's type, and would misread these in silence.
        if any(map(_is_number, values)):
            raise TypeError("it mixes times with numbers")
        if pa.types.is_date(array.type) and any(map(_has_time_of_day, values)):
            raise TypeError("it mixes dates with times")
    return array


def _has_time_of_day(value: Any) -> bool:
    return isinstance(value, datetime) and bool(value.hour > 0 or value.minute > 0)


def _is_number(value: Any) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, np.timedelta64)
    return is_number and value == value  # NaN is not equal to itself
