"""The compiled trees against LightGBM's own `predict`."""

import lightgbm as lgb
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper
from scipy.special import expit

from feature_builder.forest import Combination, Forest, TreeInput, Trees
from feature_builder.ops import trees_onnx
from feature_builder.ops.nodes import OPSETS, Nodes
from feature_builder.ops.trees_tensorflow import walk

CATEGORICAL = [4, 5]
TINY = float(np.float32(1e-35))
ODD_VALUES = [
    *(np.nan, np.inf, -np.inf, 0.0, -0.0, 1e300, -1e300, 16777217.0),
    *(TINY, -TINY, np.nextafter(TINY, 1), np.nextafter(-TINY, -1), 1e-40),
    *(-1.0, -0.5, -1.5, 0.5, 3.7, 41.0, 999.0, 2.0**31 - 1, 2.0**31, 2.0**32 + 3),
]
KINDS = {
    "boosted": {},
    "zero as missing": {"zero_as_missing": True},
    "missing unused": {"use_missing": False},
    "steep": {"sigmoid": 2.0},
    "cross entropy": {"objective": "cross_entropy"},
    "dart": {"boosting": "dart"},
    "forest": {"boosting": "rf", "bagging_fraction": 0.6, "bagging_freq": 1},
    "single leaf": {"min_data_in_leaf": 10_000},
    "some single leaves": {"min_gain_to_split": 12.0, "feature_fraction": 0.2},
}


def some_rows(random, rows=600):
    x = np.column_stack(
        [
            random.normal(size=rows),  # never missing
            np.where(random.random(rows) < 0.3, np.nan, random.normal(size=rows)),
            random.integers(-2, 3, rows),
            2.0**24 + random.integers(0, 4, rows),  # float32 cannot tell these apart
            np.where(random.random(rows) < 0.1, np.nan, random.integers(0, 4, rows)),
            random.integers(0, 20, rows) * 2,
        ]
    )
    logits = x[:, 0] + 2 * np.isnan(x[:, 1]) - (x[:, 2] == 0) + x[:, 3] % 2 - (x[:, 4] == 0)
    return x, random.random(rows) < expit(logits - (x[:, 5] % 3 == 0))


def booster_of(x, labels, rounds=8, **parameters):
    quiet = {"objective": "binary", "verbosity": -1, "num_threads": 1}
    eager = {"min_data_in_leaf": 5, "min_data_per_group": 5, "cat_smooth": 1}
    rows = lgb.Dataset(x, labels, categorical_feature=CATEGORICAL)
    return lgb.train(quiet | eager | parameters, rows, rounds)


def awkward_rows(random, x, trees):
    """Rows with half their cells odd values, thresholds, or the floats next to thresholds."""
    x = np.tile(x, (2, 1))
    for column, cells in enumerate(x.T):
        cuts = trees.threshold[trees.column == column]
        odd = np.r_[ODD_VALUES, cuts, np.nextafter(cuts, np.inf), np.nextafter(cuts, -np.inf)]
        cells[:] = np.where(random.random(len(x)) < 0.5, random.choice(odd, len(x)), cells)
    return x


def walked(trees, x):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = tf.compat.v1.placeholder(tf.float64, [None, x.shape[1]])
        return session.run(walk(trees, inputs), {inputs: x})


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**31 - 1), leaves=st.integers(2, 25))
@example(seed=0, leaves=40)  # too many for a word
def test_every_row_reaches_the_leaf_that_lightgbm_gives(kind, seed, leaves):
    random = np.random.default_rng(seed)
    x, labels = some_rows(random)
    booster = booster_of(x, labels, num_leaves=leaves, seed=seed, **KINDS[kind])
    trees = Trees.compile(booster.dump_model())
    x = awkward_rows(random, x, trees)
    reached, margin = walked(trees, x)
    np.testing.assert_array_equal(reached, booster.predict(x, pred_leaf=True, num_threads=1))
    np.testing.assert_allclose(expit(margin), booster.predict(x, num_threads=1), atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_the_onnx_operator_reaches_the_same_leaves(kind):
    random = np.random.default_rng(1)
    x, labels = some_rows(random)
    booster = booster_of(x, labels, num_leaves=12, **KINDS[kind])
    trees = Trees.compile(booster.dump_model())
    x = awkward_rows(random, x, trees)
    columns, column = trees_onnx.split_columns(trees, tf.constant(x))
    nodes = Nodes()
    output = trees_onnx.walk(nodes, "x", trees, column, len(trees.roots))
    ends = [("x", TensorProto.DOUBLE), (output, TensorProto.FLOAT)]
    graph = helper.make_graph(
        nodes.nodes, "trees", *([helper.make_tensor_value_info(*end, None)] for end in ends)
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid(*x) for x in OPSETS.items()]
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (found,) = session.run(None, {"x": columns.numpy()})
    expected = booster.predict(x, pred_leaf=True, num_threads=1)
    np.testing.assert_array_equal(found[:, 1:], expected.reshape(len(x), -1))
    np.testing.assert_allclose(expit(found[:, 0]), booster.predict(x, num_threads=1), atol=1e-6)


def test_of_two_boosters_both_give_leaves_and_the_last_the_margin():
    x, labels = some_rows(np.random.default_rng(0))
    boosters = booster_of(x, labels, 3, num_leaves=4), booster_of(x, labels, 5)
    reached, margin = walked(Trees.compile(*(booster.dump_model() for booster in boosters)), x)
    expected = [booster.predict(x, pred_leaf=True, num_threads=1) for booster in boosters]
    np.testing.assert_array_equal(reached, np.hstack(expected))
    np.testing.assert_allclose(expit(margin), boosters[1].predict(x, num_threads=1), atol=1e-6)


def test_no_rows_reach_no_leaves():
    x, labels = some_rows(np.random.default_rng(0))
    reached, margin = walked(Trees.compile(booster_of(x, labels, 3).dump_model()), x[:0])
    assert (reached.shape, margin.shape) == ((0, 3), (0,))


def test_the_graph_does_not_grow_with_the_splits():
    x, labels = some_rows(np.random.default_rng(0))

    def graph_size(rounds, leaves):
        trees = Trees.compile(booster_of(x, labels, rounds, num_leaves=leaves).dump_model())
        with tf.Graph().as_default() as graph:
            walk(trees, tf.compat.v1.placeholder(tf.float64, [None, x.shape[1]]))
        described = graph.as_graph_def()
        return len(described.node) + sum(len(f.node_def) for f in described.library.function)

    assert graph_size(50, 25) == graph_size(1, 2)  # by words
    assert graph_size(1, 35) == graph_size(50, 60)  # by descent


def test_a_forest_loads_as_it_was_saved(tmp_path):
    x, labels = some_rows(np.random.default_rng(0))
    pair = Combination("user", "ad", (5, 7), np.array([16, 30]))
    triple = Combination(pair, "site", (4, 3), np.array([8, 11]))
    inputs = (
        TreeInput("user", "count", np.arange(5.0)),
        TreeInput("user × ad × site", "count", np.arange(4.0), triple),
        TreeInput("user × ad × site", "rate", np.full(4, 0.25), triple),
    )
    forest = Forest(inputs, Trees.compile(booster_of(x, labels).dump_model()))
    forest.save(tmp_path)
    loaded = Forest.load(tmp_path)
    np.testing.assert_equal(vars(loaded.trees), vars(forest.trees))
    for item, saved in zip(loaded.inputs, inputs, strict=True):
        np.testing.assert_equal(*(vars(each) | {"combination": None} for each in (item, saved)))
    assert loaded.inputs[0].combination is None
    assert loaded.inputs[1].combination is loaded.inputs[2].combination
    np.testing.assert_equal(
        *(
            [(part.fields, part.sizes, part.keys) for part in each.chain]
            for each in (loaded.inputs[1].combination, triple)
        )
    )
