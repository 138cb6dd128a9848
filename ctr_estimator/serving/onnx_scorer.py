"""Score a small log with a version's ONNX file, in less time than TensorFlow takes to import."""

import importlib.util
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from ctr_estimator.export.columns import ONNX_FILE
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.log_scorer import LogScorer, Scores
from ctr_estimator.serving.errors import RequestError
from ctr_estimator.serving.model import Model
from ctr_estimator.serving.runtimes import DEFAULT_SIGNATURE
from feature_builder.batch import EncodedBatch
from feature_builder.errors import InputError
from feature_builder.kinds import Column, Form
from feature_builder.parsing.cells import VALUES_SUFFIX
from feature_builder.parsing.numbers import Decimal
from input_fn.block_parser import ParsedBlock, Parser
from input_fn.files import list_files
from input_fn.source import RawBatch

_LARGEST_LOG = 8 << 20  # bytes; beyond them, TensorFlow's speed makes up for its import
_CELLS_AT_ONCE = 1_000_000


class OnnxScorer(LogScorer):
    """The file encodes and scores in one call, so encoded rows have their scores already."""

    def __init__(self, version: Version, served: Model) -> None:
        super().__init__(version)
        self._signature = served.signature(DEFAULT_SIGNATURE)
        self._parser = Parser(self.schema, self.notes)

    @classmethod
    def if_quicker(
        cls, folder: Path, number: int | None, threads: int | None, data: Sequence[str]
    ) -> Self | None:
        """Return None where the checkpoint has to score the log, or would do so sooner."""
        if "tensorflow" in sys.modules or not importlib.util.find_spec("onnxruntime"):
            return None
        run = RunDir.open(folder)
        export = run.path / run.published(number).export
        try:
            if not (export / ONNX_FILE).exists() or not _is_small(data):
                return None
            version = Version.without_weights(run, number, threads).loaded()
            # A request gives neither logged positions nor the older entries of side tables.
            if version.model.schema.labels or version.model.schema.joins:
                return None
            served = Model(export, version.number, threads, "onnx")
        except Exception:  # the other scorer outlasts an update, and names what is damaged
            return None
        return cls(version, served) if served.gives_ids else None

    def score(self, rows: EncodedBatch) -> Scores:
        return {name: rows[name] for name in ("probability", "logit")}

    def _encoded(
        self, block: RawBatch, decimal: Decimal | None
    ) -> Iterator[tuple[slice, EncodedBatch]]:
        if not block.rows:
            return
        # The file has the counters too, but only the enricher says which rows get none.
        parsed = self._parser.parse(self.enricher.added_to(block), decimal)
        entries = len(self.model.layout.slot_fields)
        entries += sum(_longest(parsed, column, slice(None)) for column in self.schema.columns)
        step = max(_CELLS_AT_ONCE // entries, 1)
        for start in range(0, block.rows, step):
            run, request = slice(start, min(start + step, block.rows)), dict[str, np.ndarray]()
            for column in self.schema.columns:
                request |= _inputs(parsed, column, run)
            yield run, self._scored([request[name] for name in self._signature.columns.names])

    def _scored(self, request: list[np.ndarray]) -> EncodedBatch:
        try:
            outputs, ids = self._signature.runner(request)
        except RequestError as error:
            raise InputError(str(error)) from error
        return EncodedBatch(outputs, ids=ids)


def _is_small(data: Sequence[str]) -> bool:
    """Standard input may be of any size, and with no files the rows are the run's own."""
    if not data or "-" in data:
        return False
    sizes = (file.path.stat().st_size for file in list_files(data))
    return all(total <= _LARGEST_LOG for total in itertools.accumulate(sizes))


def _longest(parsed: ParsedBlock, column: Column, rows: slice) -> int:
    cells = parsed.cells.get(column.name)
    return 1 if cells is None or cells.lengths is None else int(cells.lengths[rows].max(initial=1))


def _inputs(parsed: ParsedBlock, column: Column, rows: slice) -> dict[str, np.ndarray]:
    """Return one column as a request would carry it."""
    name = column.input_name
    if column.form is Form.VECTOR:
        return {name: parsed.vectors[column.name][rows]}
    cells, distinct = parsed.cells[column.name], np.asarray(parsed.distinct[column.name])
    if not column.holds_lists:
        return {name: distinct[cells.first_entries[rows]]}
    index, values = cells.padded(rows, _longest(parsed, column, rows))
    return {name: distinct[index]} | ({name + VALUES_SUFFIX: values} if column.has_values else {})
