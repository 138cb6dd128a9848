"""Hold a uniform sample of held-out rows in memory, however long their log is."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from ctr_estimator.data.held_out import HeldOut
from ctr_estimator.explain import SAMPLE_ROWS
from ctr_estimator.scoring.scorer import Scorer
from feature_builder.batch import EncodedBatch
from feature_builder.parsing.numbers import Decimal
from feature_builder.parsing.vectors import vectors_of
from feature_builder.sampling import Sampler, random_rows, uniform
from feature_builder.schema import Schema
from input_fn.block_parser import Notes
from input_fn.readers import match_names
from input_fn.readers.text_lists import with_parsed_lists
from input_fn.source import RawBatch
from input_fn.stacking import stacked, without_dictionaries

_MOST_CELLS = 20_000_000


@dataclass(frozen=True)
class Sample:
    name: str
    total: int  # the rows that it was drawn from
    rows: EncodedBatch  # padded
    raw: RawBatch | None  # the same rows before encoding, unless only the encoded ones are left
    decimal: Decimal | None = None

    @property
    def size(self) -> int:
        return self.rows.size

    @property
    def description(self) -> str:
        if self.size == self.total:
            return f"{self.name} ({self.total:,})"
        return f"a random {self.size:,} of {self.name} ({self.total:,})"

    def thinned(self, most: int) -> "Sample":
        if self.size <= most:
            return self
        chosen = np.sort(np.argsort(uniform(np.arange(self.size), seed=1))[:most])
        return replace(self, rows=self.rows.taken(chosen), raw=self.raw and self.raw.taken(chosen))


def draw(scorer: Scorer, held_out: HeldOut, most: int = SAMPLE_ROWS) -> Sample:
    most = min(most, _MOST_CELLS // len(scorer.model.layout.slot_fields))
    if held_out.parts is None:
        rows = random_rows(scorer.batches(held_out), most)
        return Sample(held_out.name, scorer.version.data.valid.rows, rows.padded(), None)

    sampler, total = Sampler[RawBatch].for_at_least(most), 0
    for part in scorer.enriched(held_out).usable_parts(Notes()):
        used = np.flatnonzero(part.weights)
        keys = uniform(total + np.arange(len(used)), seed=0)
        total += len(used)
        keys, used = keys[keys < sampler.fraction], used[keys < sampler.fraction]
        if used.size:
            taken = scorer.enricher.added_to(part.taken(used))
            batch = _with_plain_vectors(taken, scorer.schema, held_out.decimal)
            sampler.add(_detached(batch), keys)
    batches, chosen = sampler.batches, np.sort(sampler.lowest(most))
    columns = {name: own.take(chosen) for name, own in stacked(batches, held_out.name).items()}
    raw = RawBatch(columns, len(chosen), held_out.name, _sampled_row, batches[-1].sparse)
    # Its columns are to be shuffled, so it must not be joined again.
    raw = replace(raw, unmatched=np.zeros((raw.rows, len(scorer.schema.joins)), np.int8))
    targets = EncodedBatch.joined(map(scorer.targets, batches))
    rows = scorer.encode(raw, held_out.decimal) | targets.taken(chosen)
    return Sample(held_out.name, total, rows.padded(), raw, held_out.decimal)


def _sampled_row(row: int) -> str:
    return f"sampled row {row + 1}"


def _with_plain_vectors(block: RawBatch, schema: Schema, decimal: Decimal | None) -> RawBatch:
    """Blocks may hold vectors in unlike types, and only they know a faulty one's place."""
    columns = dict(with_parsed_lists(block, schema.columns).columns)
    for name, spelt in match_names([c.name for c in schema.columns], columns).items():
        if field := schema.vector_fields.get(name):
            vectors = vectors_of(name, columns[spelt], field.slots, decimal, block.place)
            offsets = np.arange(block.rows + 1, dtype=np.int32) * field.slots
            columns[spelt] = pa.ListArray.from_arrays(offsets, vectors.ravel())
    return replace(block, columns=columns)


def _detached(batch: RawBatch) -> RawBatch:
    """Decode dictionaries, or a few rows would keep all of their batch's tokens alive."""
    columns = without_dictionaries(batch.columns)
    return replace(batch, columns=columns, place=_sampled_row, kept={}, importance=None)
