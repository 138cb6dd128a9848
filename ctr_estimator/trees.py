"""Grow a tree model's forest on a sample of the log, and add its leaves to the schema."""

import dataclasses

import numpy as np

from ctr_estimator.config import Config
from ctr_estimator.console import Console
from feature_builder.boosting import Matrix, checked_parameters, grow
from feature_builder.features import build_features
from feature_builder.forest import Forest, TreeInput, Trees
from feature_builder.schema import FIRST_VALUE, Field, Schema
from input_fn.counting import Totals
from input_fn.feed import Encoder, Notes
from input_fn.preparation import Preparation


def with_trees(
    schema: Schema, steps: Preparation, totals: Totals, config: Config, console: Console
) -> Schema:
    given = checked_parameters(config.lightgbm)
    inputs = plain_inputs(schema)
    train, valid = sample(schema, inputs, steps)
    starts = np.cumsum([0] + [item.width for item in inputs])
    categorical = [int(s) for s, item in zip(starts, inputs) if item.view == "category"]
    ours = {
        "num_leaves": 12,
        "num_iterations": 300,
        "early_stopping_round": 20,
        "num_threads": steps.threads,
        "seed": steps.seed,
    }
    booster = grow(train, valid if len(valid.labels) else None, categorical, ours | given)
    booster.save_model(steps.folder / "lightgbm.txt")
    trees = Trees.compile(booster.dump_model())
    count = {"gbdt": 0, "gbdt_lr": 100, "gbdt_ffm": 10}[config.model]
    leaves = [
        Field(name=f"tree {place}", encoding="leaf", sources=(), size=FIRST_VALUE + size, scale=0.1)
        for place, size in enumerate(trees.leaf_counts[:count].tolist())
    ]
    return dataclasses.replace(schema.with_fields(leaves), forest=Forest(tuple(inputs), trees))


def plain_inputs(schema: Schema) -> list[TreeInput]:
    lists = {column.name for column in schema.columns if column.multi_valued}
    return [
        TreeInput(f.name, "number", np.zeros(0))
        if f.encoding in ("bins", "scaled")
        else TreeInput(f.name, "bag", np.arange(min(f.size, 200)))
        if f.name in lists
        else TreeInput(f.name, "category", np.arange(f.size, dtype=float))
        for f in schema.fields
    ]


def sample(schema: Schema, inputs: list[TreeInput], steps: Preparation) -> tuple[Matrix, Matrix]:
    features, rate = build_features(schema), steps.negative_rate
    train, valid = [], []
    with Encoder(schema, Notes(), lambda raw: features.tree_inputs(raw, inputs)) as encoder:
        for part in steps.split.all_parts():
            share = part.labels + rate * (1 - part.labels)
            uses = (
                (train, *part.down_sampled(rate, steps.seed)),
                (valid, part.labels / share, part.valid * share),
            )
            for run, x in encoder.run(part.block, steps.split.log.decimal):
                for rows, labels, weights in uses:
                    used = weights[run] > 0
                    rows.append((x[used], labels[run][used], weights[run][used]))
    return tuple(Matrix(*map(np.concatenate, zip(*rows))) for rows in (train, valid))
