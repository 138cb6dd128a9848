"""One row's served logit, as a sum of named parts."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ctr_estimator.estimator import Model
from ctr_estimator.explain.pairs import PairTerms
from ctr_estimator.scoring.scorer import Scorer
from feature_builder.batch import MISSING, EncodedBatch
from feature_builder.errors import InputError
from feature_builder.features import build_features
from feature_builder.parsing.cells import cells_of
from feature_builder.parsing.numbers import Decimal
from input_fn.block_encoder import Encoder
from input_fn.block_parser import Notes
from input_fn.counter_column import features_of
from input_fn.log import Log
from input_fn.readers import match_names
from input_fn.source import RawBatch
from model_fn.core.head import NOT_TERMS

_ORDERS = 100  # of the fields, for a term that is no sum of theirs


class Part(NamedTuple):
    kind: str
    fields: tuple[str, ...]
    logit: float


def explain_row(scorer: Scorer, log: Log, number: int) -> dict:
    """`number` counts the log's rows from 1. Of several labels, it explains the first."""
    block = scorer.enricher.added_to(_row(log, number))
    served = {name: float(x[0]) for name, x in scorer.score_block(block, log.decimal).items()}
    scorer = next(iter(scorer.by_label.values()))
    row = scorer.encode(block, log.decimal).padded()
    scores = {name: float(x[0]) for name, x in scorer.score(row).items()}
    settings, members = scorer.model.settings, scorer.version.members
    last_steps = settings.output.parts(
        row | scores, lambda slot, id_: row["ids"][0, slot] == id_, settings.sampling_shift
    )

    sums, of_trees = defaultdict[tuple[str, tuple[str, ...]], float](float), 0.0
    for name, weight in settings.output.weights.items():
        logit = np.asarray(last_steps.pop(name)).item()
        if name == "margin" or not members.get(name, scorer.version).model.spec.has_weights:
            of_trees += logit
            continue
        for part in _learned_parts(Scorer(members[name]) if members else scorer, row):
            sums[part.kind, part.fields] += weight * part.logit
    parts = [Part(kind, fields, logit) for (kind, fields), logit in sums.items()]
    if of_trees:
        parts += _tree_parts(scorer, block, log.decimal, of_trees)
    parts += [Part(name, (), np.asarray(logit).item()) for name, logit in last_steps.items()]
    if (label := scorer.schema.label) and label.given:
        parts.append(Part(f"needing {label.given}", (), served["logit"] - scores["logit"]))
    parts.sort(key=lambda part: (bool(part.fields), -abs(part.logit)))
    return {
        "row": number,
        "place": block.place(0),
        "values": _values(scorer, block),
        "contributions": [part._asdict() for part in parts],
        "attention": _attention(scorer, row),
        "logit": served["logit"],
        "probability": served["probability"],
    }


def _learned_parts(scorer: Scorer, row: EncodedBatch) -> Iterator[Part]:
    model, parts = scorer.model, list[Part]()
    scores = {name: float(x[0]) for name, x in scorer.score(row).items()}
    terms = [name for name in scores if name not in NOT_TERMS]
    for term in terms:
        if term == "interaction" and model.spec.pair_term:
            pairs = PairTerms(scorer.version, row)
            parts += [
                Part("pair", (first, second), pairs.between(first, second).item())
                for first, second in itertools.combinations_with_replacement(model.slots, 2)
                if first != second or _has_inner_pairs(model, first)
            ]
        else:
            parts += _shapley_parts(scorer, row, term)
    rest = sum(scores[term] for term in terms) - sum(part.logit for part in parts)
    bias = scorer.version.table("bias").item()
    if model.layout.leaf_ids:
        yield from (Part("bias", (), bias), Part("tree leaves", (), rest), *parts)
    else:  # the rest is what the terms give an empty row, such as a network's own biases
        yield from (Part("bias", (), bias + rest), *parts)


def _has_inner_pairs(model: Model, field: str) -> bool:
    slots = model.slots[field]
    return slots.stop - slots.start > 1 and field not in model.shared_histories


def _attention(scorer: Scorer, row: EncodedBatch) -> dict[str, list[dict]]:
    """Return each history's entries, the oldest first, with their weights."""
    schema, found = scorer.schema, dict[str, list[dict]]()
    attention = scorer.attention(row)
    for field in schema.list_fields:
        if (weights := attention.get(field.name)) is not None:
            ids = schema.local_ids[row["ids"][0, schema.slots[field.name]]]
            entries = zip(field.value_names(ids).to_pylist(), weights.tolist(), strict=True)
            found[field.name] = [
                {"position": place + 1, "value": value, "weight": weight}
                for place, (value, weight) in enumerate(entries)
                if ids[place] != MISSING
            ]
    return found


def _shapley_parts(scorer: Scorer, row: EncodedBatch, term: str) -> Iterator[Part]:
    """Add the fields one by one in random orders, and average each one's step in the term.

    That estimates their Shapley values. Each order's steps sum to the whole, and so does the mean.
    """
    names, layout, random = scorer.model.slots, scorer.model.layout, np.random.default_rng(0)
    orders = 1 if term == "linear" else _ORDERS  # in a sum, the order does not matter
    copies, shapley = row.taken(np.zeros(len(names) + 1, int)), np.zeros(len(names))
    for _ in range(orders):
        turns = np.arange(layout.field_count)  # a leaf's turn never comes
        turns[: len(names)] = random.permutation(len(names))
        present = turns[list(layout.slot_fields)] < np.arange(len(names) + 1)[:, np.newaxis]
        values = scorer.score(copies | {"values": copies["values"] * present})[term]
        shapley += np.diff(values.astype(float))[turns[: len(names)]] / orders
    for name, value in zip(names, shapley.tolist(), strict=True):
        yield Part(term, (name,), value)


def _tree_parts(scorer: Scorer, row: RawBatch, decimal: Decimal | None, whole: float) -> list[Part]:
    from feature_builder.trees.attribution import shap_fractions  # LightGBM is slow to import

    forest, features = scorer.schema.forest, build_features(scorer.schema)
    assert forest
    encoder = Encoder(scorer.schema, Notes(), lambda raw: features.tree_inputs(raw, forest.inputs))
    ((_, inputs),) = encoder.run(row, decimal)
    fractions = shap_fractions(forest, scorer.version.lightgbm_file, inputs)
    mean = Part("trees' mean", (), whole * (1 - sum(fractions.values())))
    return [mean, *(Part("trees", (name,), whole * part) for name, part in fractions.items())]


def _row(log: Log, number: int) -> RawBatch:
    seen = 0
    for block in log.batches():
        if (index := number - 1 - seen) < block.rows:
            return block.taken([index])
        seen += block.rows
    raise InputError(f"--row is {number:,}, but {log.source.description} has {seen:,} rows.")


def _values(scorer: Scorer, row: RawBatch) -> dict[str, str]:
    values = {}
    for name, spelt in match_names([c.name for c in scorer.schema.columns], row.columns).items():
        cells = cells_of(spelt, row.columns)
        values[name] = " ".join(cells.tokens.take(cells.index).to_pylist())
    if counters := scorer.schema.counters:
        features = zip(counters.feature_names, features_of(row, counters)[0], strict=True)
        values |= {name: "" if np.isnan(x) else f"{x:.4g}" for name, x in features}
    return values
