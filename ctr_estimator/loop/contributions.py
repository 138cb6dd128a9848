"""One row's served logit, as a sum of named parts."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ctr_estimator.loop.pairs import PairTerms, has_pairs
from ctr_estimator.loop.probe import Probe, taken
from feature_builder.cells import cells_of
from feature_builder.errors import InputError
from input_fn.log import Log
from input_fn.readers import match_names
from input_fn.records import Rows
from input_fn.source import Block

_ORDERS = 100  # of a mixture's fields


class Part(NamedTuple):
    kind: str
    fields: tuple[str, ...]
    logit: float


def explain_row(probe: Probe, log: Log, number: int) -> dict:
    """`number` counts the log's rows from 1."""
    block = _row(log, number)
    row = probe.encode(block, log.decimal)
    scores = {name: float(value[0]) for name, value in probe.score(row).items()}
    settings, output = probe.engine.settings, probe.engine.settings.output

    parts, margin_weight = [], output.margin_weight
    if probe.engine.model == "gbdt":
        margin_weight += output.model_weight
    else:
        learned = _learned_parts(probe, row, scores)
        parts += [part._replace(logit=part.logit * output.model_weight) for part in learned]
    if probe.schema.forest and margin_weight:
        from ctr_estimator.loop.forests import shap_values  # LightGBM is slow to import

        shares = shap_values(probe, block, log.decimal)
        parts.append(
            Part("trees' mean", (), margin_weight * (row["margin"].item() - sum(shares.values())))
        )
        parts += [Part("trees", (name,), margin_weight * x) for name, x in shares.items()]
    if output.shift:
        parts.append(Part("shift", (), output.shift))
    if settings.negative_rate < 1:
        parts.append(Part("down-sampling", (), math.log(settings.negative_rate)))
    if output.knots:
        (x, y), z = np.transpose(output.knots), sum(part.logit for part in parts)
        parts.append(Part("calibration", (), float(np.interp(z, x, y - x))))

    parts.sort(key=lambda part: (bool(part.fields), -abs(part.logit)))
    return {
        "row": number,
        "place": block.place(0),
        "values": _values(probe, block),
        "contributions": [part._asdict() for part in parts],
        "logit": scores["logit"],
        "probability": scores["probability"],
    }


def _learned_parts(probe: Probe, row: Rows, scores: dict[str, float]) -> Iterator[Part]:
    yield Part("bias", (), probe.table("bias").item())
    if "mixture" in scores:
        yield from _mixture_parts(probe, row)
        return
    by_slot = probe.table("w")[row["ids"][0]] * row["values"][0].astype(float)
    linear = [Part("linear", (name,), by_slot[slots].sum()) for name, slots in probe.slots.items()]
    pairs = []
    if has_pairs(probe):
        terms = PairTerms(probe, row)
        pairs = [
            Part("pair", (first, second), terms.between(first, second).item())
            for first, second in itertools.combinations_with_replacement(probe.slots, 2)
            if first != second or len(probe.slots[first]) > 1
        ]
    yield from linear + pairs
    if probe.engine.layout.leaf_ids:
        whole = scores["linear"] + scores.get("interaction", 0)
        yield Part("tree leaves", (), whole - sum(part.logit for part in linear + pairs))


def _mixture_parts(probe: Probe, row: Rows) -> Iterator[Part]:
    """A mixture is no sum, so add its fields one by one in random orders, and average the steps.

    That estimates their Shapley values. Each order's steps sum to the whole, and so does the mean.
    """
    random, fields = np.random.default_rng(0), len(probe.slots)
    copies, shares = taken(row, np.zeros(fields + 1, int)), np.zeros(fields)
    for _ in range(_ORDERS):
        turns = random.permutation(fields)
        present = turns[probe.slot_fields] < np.arange(fields + 1)[:, np.newaxis]
        mixture = probe.score(copies | {"values": copies["values"] * present})["mixture"]
        shares += np.diff(mixture.astype(float))[turns] / _ORDERS
    for name, share in zip(probe.slots, shares.tolist(), strict=True):
        yield Part("mixture", (name,), share)


def _row(log: Log, number: int) -> Block:
    seen = 0
    for block in log.blocks():
        if (index := number - 1 - seen) < block.rows:
            columns = {name: column.slice(index, 1) for name, column in block.columns.items()}
            place = block.place(index)
            return dataclasses.replace(block, columns=columns, rows=1, place=lambda _: place)  # noqa: B023
        seen += block.rows
    raise InputError(f"--row is {number:,}, but {', '.join(log.source.paths)} has {seen:,} rows.")


def _values(probe: Probe, row: Block) -> dict[str, str]:
    values = {}
    for name, spelt in match_names([c.name for c in probe.schema.columns], row.columns).items():
        cells = cells_of(spelt, row.columns)
        values[name] = " ".join(cells.tokens.take(cells.index).to_pylist())
    return values
