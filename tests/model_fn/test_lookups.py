"""The C++ lookups against NumPy."""

import numpy as np
import pytest
import tensorflow as tf

from model_fn import kernels
from model_fn.kernels import lookups

pytestmark = pytest.mark.skipif(bool(kernels.unavailable()), reason="the C++ ops are not built")

N, ROWS, FIELDS = 200, 30, (0, 1, 1, 1, 3)
RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(N, size=(ROWS, len(FIELDS)), dtype=np.int32)
IDS[0] = 0, 63, 64, N - 1, 63
VALUES = np.float32(RANDOM.normal(size=IDS.shape) * (RANDOM.random(IDS.shape) > 0.3))
WEIGHTS = np.float32(RANDOM.uniform(0, 2, ROWS))
KEPT = VALUES != 0
FORMS = {
    "padded": {"ids": IDS, "values": VALUES},
    "same values": {"ids": IDS, "values": np.float32([1, 0, 2, -1, 0.5])},
    "ragged": {
        "ids": IDS[KEPT],
        "values": VALUES[KEPT],
        "slots": np.int32(np.nonzero(KEPT)[1]),
        "lengths": np.int32(KEPT.sum(axis=1)),
    },
}


def padded_values(form):
    return VALUES if form == "ragged" else np.broadcast_to(FORMS[form]["values"], IDS.shape)


@pytest.mark.parametrize("form", FORMS)
def test_distinct_ids_rise_and_carry_their_rows_weights(form):
    rows = FORMS[form]
    for shift in (0, 1):  # the op keeps its memory between calls
        ids = (rows["ids"] + shift) % N
        found, index, mass = lookups.distinct(
            **rows | {"ids": ids}, weights=WEIGHTS, limit=N, slot_fields=FIELDS
        )
        np.testing.assert_array_equal(found, np.unique(ids))
        np.testing.assert_array_equal(found.numpy()[index], ids)
        held = WEIGHTS[:, np.newaxis] * (padded_values(form) != 0)
        expected = np.bincount((IDS.ravel() + shift) % N, held.ravel(), N)
        np.testing.assert_allclose(mass, expected[found], rtol=1e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", [(N,), (N, 7)])
def test_pooling_and_its_gradient_are_those_of_a_matrix_product(form, shape):
    random, holds = np.random.default_rng(1), np.zeros((ROWS, 4, N))
    np.add.at(holds, (np.arange(ROWS)[:, np.newaxis], FIELDS, IDS), padded_values(form))
    table = tf.constant(random.normal(size=shape), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(table)
        sums = lookups.pool(table, **FORMS[form], slot_fields=FIELDS)
    np.testing.assert_allclose(sums, holds @ table.numpy().reshape(N, -1), atol=1e-5)
    by_sums = np.float32(random.normal(size=sums.shape))
    expected = np.einsum("bfn,bfk->nk", holds, by_sums).reshape(shape)
    np.testing.assert_allclose(tape.gradient(sums, table, by_sums), expected, atol=1e-5)


@pytest.mark.parametrize("row_shape", [(), (7,)])
def test_adagrad_moves_only_the_given_rows(row_shape):
    random, ids = np.random.default_rng(2), np.unique(IDS)
    start = np.float32(random.normal(size=(N, *row_shape)))
    gradients = np.float32(random.normal(size=(len(ids), *row_shape)))
    l2 = np.float32(random.random(len(ids)))
    table, squares = tf.Variable(start), tf.Variable(np.ones_like(start))
    lookups.adagrad_rows(table, squares, ids, gradients, l2, 0.1)
    whole = np.zeros(start.shape)
    whole[ids] = gradients + (l2 * start[ids].T).T
    np.testing.assert_allclose(squares, 1 + whole**2, rtol=1e-5)
    np.testing.assert_allclose(table, start - 0.1 * whole / np.sqrt(1 + whole**2), atol=1e-6)


def test_bad_inputs_are_errors():
    table, squares = tf.Variable(np.ones((N - 1, 2), "f")), tf.Variable(np.ones((N - 1, 2), "f"))
    rows, one = FORMS["padded"] | {"slot_fields": FIELDS}, np.ones((1, 2), "f")
    mistakes = [
        (lambda: lookups.distinct(**rows, weights=WEIGHTS, limit=N - 1), "is not in"),
        (lambda: lookups.distinct(**rows, weights=WEIGHTS[1:], limit=N), "weights has shape"),
        (lambda: lookups.pool(table, **rows), "is not in"),
        (lambda: lookups.pool(tf.ones([N, 1, 1]), **rows), "the table has shape"),
        (lambda: lookups.adagrad_rows(table, squares, [N - 1], one, [0], 1), "is not in"),
        (lambda: lookups.adagrad_rows(table, squares, [0], one.T, [0], 1), "gradients has shape"),
        (lambda: lookups.adagrad_rows(table, squares, [0], one, [0, 0], 1), "l2 has shape"),
        (lambda: lookups.adagrad_rows(table, tf.Variable(one), [0], one, [0], 1), "accumulator"),
    ]
    for call, message in mistakes:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            call()
    assert (table.numpy() == 1).all()
