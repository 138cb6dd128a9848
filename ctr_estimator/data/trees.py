"""Grow a tree model's forest on a sample of the log, and add its leaves to the schema."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from ctr_estimator.config import Config
from ctr_estimator.system.console import Console
from feature_builder.batch import FIRST_VALUE, EncodedBatch
from feature_builder.errors import plural
from feature_builder.features import build_features
from feature_builder.forest import Forest, Trees, lightgbm_file
from feature_builder.kinds.cross import Leaf
from feature_builder.labels import Label
from feature_builder.ops import Raw
from feature_builder.ragged import Ragged
from feature_builder.sampling import SampleByOutcome
from feature_builder.schema import Schema
from feature_builder.trees.boosting import checked_parameters
from feature_builder.trees.inputs import Sample, plain_inputs
from feature_builder.trees.search import Grower, Grown, Recipe, best_trees
from input_fn.block_encoder import Encoder
from input_fn.block_parser import Notes
from input_fn.labels.arrays import label_arrays
from input_fn.lists import without_misaligned_rows
from input_fn.preparation import Preparation
from input_fn.source import RawBatch

_SAMPLE_CELLS = 16_000_000  # of rows with clicks, and as many of rows without
_SAMPLE_ROWS = 400_000


def with_trees(schema: Schema, steps: Preparation, config: Config, console: Console) -> Schema:
    """Return the schema with its forest, or with one for each of its labels."""
    if not schema.labels:
        return _with_forest(schema, steps, config, console)
    forests = {}
    for place, label in enumerate(schema.labels):
        deadline = steps.deadline.after_fraction(1 / (len(schema.labels) - place))
        own = dataclasses.replace(steps, deadline=deadline)
        if forest := _with_forest(schema.of_label(label), own, config, console).forest:
            forests[label.key] = forest
    return dataclasses.replace(schema, forests=forests)


def _with_forest(schema: Schema, steps: Preparation, config: Config, console: Console) -> Schema:
    """A stacked model also gets a field for each leaf tree, unless labels share its fields."""
    given, label = checked_parameters(config.lightgbm), schema.label
    with console.progress("sampling") as advance:
        sample = _sample(schema, dataclasses.replace(steps, on_rows=advance))
    stacked = None if label else config.spec.leaf_trees
    leaves_only = bool(stacked) and config.leaves_only
    with console.progress("growing trees") as advance:
        shared = {"seed": steps.seed, "num_threads": steps.threads}
        grower = Grower(
            sample,
            given,
            shared,
            config.forest,
            use_labels=not leaves_only,
            on_start=lambda recipe: advance(sample.train.size, f"growing trees: {recipe}"),
            deadline=steps.deadline,
        )
        grown, trials = best_trees(grower, config.trials)
        boosters = {lightgbm_file(steps.folder, label.key if label else ""): grown.booster}
        if stacked and not leaves_only:
            # A click rate would carry each training row's own label into its leaves, so these
            # come from other trees, which see none.
            unlabelled = dataclasses.replace(grower, use_labels=False)
            leaf_trees = unlabelled.grow(
                Recipe(stacked.leaves, rate=stacked.rate, rounds=stacked.rounds)
            ).booster
            boosters = {steps.folder / "lightgbm_leaves.txt": leaf_trees} | boosters
    console.say(_summary(grown, sample.train.size, trials, label))
    for file, booster in boosters.items():
        file.write_text(booster.model_to_string(), encoding="utf-8")

    dumps = [booster.dump_model() for booster in boosters.values()]
    schema = dataclasses.replace(schema, forest=Forest(grown.inputs, Trees.compile(*dumps)))
    if stacked:
        sizes = [tree["num_leaves"] for tree in dumps[0]["tree_info"]]
        schema = _with_leaf_fields(schema, sizes[: stacked.most_trees], leaves_only)
    return schema


def _sample(schema: Schema, steps: Preparation) -> Sample:
    counts = _rows_by_id(schema, steps) if schema.list_fields else [schema.counts] * 2
    features, inputs = build_features(schema), plain_inputs(schema, *counts)
    limit = min(_SAMPLE_CELLS // sum(item.width for item in inputs), _SAMPLE_ROWS)
    train, valid = sample_rows(schema, steps, lambda raw: features.tree_inputs(raw, inputs), limit)
    return Sample(inputs, train, valid, steps.seed, has_clock=bool(steps.split.log.clock))


def sample_rows(
    schema: Schema, steps: Preparation, function: Callable[[Raw], tf.Tensor], limit: int
) -> tuple[EncodedBatch, EncodedBatch]:
    """Return training and validation rows at the down-sampled click rate, as `inputs` [B, C].

    At most `limit` training rows with clicks are kept, and as many without; a third of that
    for validation. Rows come in time order, if the log has a clock, or else in the log's.
    """
    train, valid = SampleByOutcome(limit, steps.seed), SampleByOutcome(limit // 3, steps.seed)
    encoder = Encoder(schema, Notes(), function)
    for batch in steps.split.all_batches():
        batch = without_misaligned_rows(batch, schema.columns)
        uses = dict(zip((train, valid), _targets(batch, schema, steps), strict=True))
        times = np.zeros(batch.rows) if batch.times is None else batch.times
        for run, cells in encoder.run(batch, steps.split.log.decimal):
            rows = EncodedBatch(inputs=cells.astype(float), times=times[run])
            for sample, targets in uses.items():
                sample.add(rows | targets.taken(run), batch.first_row + run.start)
        steps.on_rows(batch.rows)
    return _in_time_order(train.rows()), _in_time_order(valid.rows())


def _targets(batch: RawBatch, schema: Schema, steps: Preparation) -> list[EncodedBatch]:
    """Return the rows' labels and weights, for training and for validation."""
    if schema.label:
        uses = (label_arrays(batch, schema.labels, own) for own in (batch.train, batch.valid))
        return [schema.labelled(rows) for rows in uses]
    labels, weights = batch.down_sampled(steps.negative_rate, steps.seed)
    # Validation rows are too dear to drop, so their non-clicks weigh less instead.
    left = batch.labels + steps.negative_rate * (1 - batch.labels)
    valid = EncodedBatch(labels=batch.labels / left, weights=batch.valid * left)
    return [EncodedBatch(labels=labels, weights=weights), valid]


def _rows_by_id(schema: Schema, steps: Preparation) -> np.ndarray:
    """Return [2, N]: how often each id occurs in the training rows, and in the validation rows."""
    counts, encoder = np.zeros((2, len(schema.counts))), Encoder.of_rows(schema, Notes())
    for batch in steps.split.all_batches():
        batch = without_misaligned_rows(batch, schema.columns)
        _, train = batch.down_sampled(steps.negative_rate, steps.seed)
        for run, rows in encoder.run(batch, steps.split.log.decimal):
            ids = Ragged.of(rows["ids"])
            for own, weights in zip(counts, (train, batch.valid), strict=True):
                own += np.bincount(ids.entries, ids.each_entry(weights[run] > 0), len(own))
        steps.on_rows(batch.rows)
    return counts


def _in_time_order(rows: EncodedBatch) -> EncodedBatch:
    return rows.taken(np.argsort(rows.pop("times"), kind="stable"))


def _with_leaf_fields(schema: Schema, sizes: list[int], leaves_only: bool) -> Schema:
    """A leaf weighs no more than a raw field, and all leaves no more than all raw fields."""
    scale = max(len(sizes), 0 if leaves_only else len(schema.fields)) ** -0.5
    taken, prefix = {field.name for field in schema.fields}, "tree "
    while any(name.startswith(prefix) for name in taken):
        prefix = "_" + prefix
    leaves = [
        Leaf(name=f"{prefix}{n}", size=FIRST_VALUE + size, scale=scale)
        for n, size in enumerate(sizes)
    ]
    silenced = [field.model_copy(update={"scale": 0.0}) for field in schema.fields if leaves_only]
    return schema.with_fields([*silenced, *leaves])


def _summary(grown: Grown, rows: int, trials: int, label: Label | None) -> str:
    trees, leaves = grown.booster.num_trees(), grown.booster.params["num_leaves"]
    whose = f' for "{label.name}"' if label else ""
    text = f"Grew {plural(trees, 'tree')}{whose} of up to {leaves} leaves on {rows:,} rows"
    if combinations := len(grown.recipe.combinations):
        text += f", with {plural(combinations, 'combination')} of fields"
    if trials > 1:
        text += f", after {trials} short trials"
    return text + "."
