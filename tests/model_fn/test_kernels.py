"""The C++ ops against a float64 loop over pairs, written from the definitions."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import tensorflow as tf

from model_fn import kernels

Arrays = dict[str, np.ndarray]

INSTRUCTION_SETS = [] if kernels.unavailable() else kernels.instruction_sets()
TRAINED = ["bias", "w", "v", "bias_acc", "w_acc", "v_acc"]
RATES = {"bias": 0.1, "w": 0.1, "v": 0.05}
PAIR_PENALTY = 0.03

needs_ops = pytest.mark.skipif(bool(kernels.unavailable()), reason=kernels.unavailable() or "")


@dataclasses.dataclass(frozen=True)
class Case:
    kind: str
    k: int  # factors, or twice MLR's regions, or POLY2's buckets
    slot_fields: tuple[int, ...]
    rows: int = 70
    batch_size: int = 16
    ids: int = 40  # few, so they repeat within rows and across fields
    padding: float = 0.2
    unpaired: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.kind}-k{self.k}-{len(self.slot_fields)}slots-batch{self.batch_size}"


SINGLE = tuple(range(7))
MULTI = (0, 1, 1, 1, 2, 4, 4, 5, 5, 5, 5)  # field 3 has no slot
WIDE = (*range(17), *[17] * 23)
SMALL_CASES = [
    Case("lr", 0, (0,)),
    Case("lr", 0, WIDE),
    Case("fm", 3, (0,)),
    *[Case("fm", k, MULTI) for k in (1, 5, 16, 37)],
    *[Case("mlr", k, MULTI) for k in (2, 24, 38)],
    Case("poly2", 1, (0,)),
    Case("poly2", 1, MULTI),
    Case("poly2", 50, MULTI, unpaired=(1, 2, 10)),
    Case("poly2", 20_011, tuple(range(90)), rows=20, padding=0.02),  # a row's pairs come in runs
    Case("ffm", 4, (0,)),
    Case("ffm", 4, (0, 0, 0)),
    Case("ffm", 4, tuple(range(8)), padding=0),
    Case("ffm", 4, (0, *[1] * 300, 2), padding=0.97),
    Case("ffm", 8, SINGLE, batch_size=1000),
    *[Case("ffm", k, MULTI) for k in (1, 3, 4, 8, 16, 21)],
]
# Small work runs on one thread whatever is asked for; these are large enough to be shared.
LARGE_CASES = [
    Case("lr", 0, WIDE, rows=2049, batch_size=1024, ids=140_001),
    Case("fm", 33, WIDE, rows=1100, batch_size=512, ids=3000),
    Case("mlr", 24, WIDE, rows=513, batch_size=256, ids=3000),
    Case("poly2", 70_001, WIDE, rows=513, batch_size=256, ids=3000),
    Case("ffm", 4, WIDE, rows=513, batch_size=256, ids=3000),
]


def make_arrays(case: Case) -> Arrays:
    random = np.random.default_rng(0)
    shape = (case.rows, len(case.slot_fields))
    width = case.k * (case.slot_fields[-1] + 1 if case.kind == "ffm" else 1)
    v_shape = (case.k,) if case.kind == "poly2" else (case.ids, width)
    values = random.normal(0, 0.5, shape) * (random.random(shape) >= case.padding)
    values[3:4] = 0
    floats = {
        "values": values,
        "labels": random.choice([0, 0.25, 1], case.rows),
        "weights": random.choice([0, 0.5, 1, 2], case.rows),
        "bias": np.array([-0.3]),
        "w": random.normal(0, 0.2, case.ids),
        "v": random.normal(0, 0.1, v_shape),
        "bias_acc": np.array([0.5]),
        "w_acc": random.uniform(0.1, 1, case.ids),
        "v_acc": random.uniform(0.1, 1, v_shape),
        "penalties": random.uniform(0, 0.05, (case.ids, 2)),
    }
    arrays: Arrays = {name: array.astype(np.float32) for name, array in floats.items()}
    arrays["ids"] = random.integers(0, case.ids, shape, dtype=np.int32)
    return arrays


def ragged(arrays: Arrays) -> Arrays:
    """Return the same rows by their entries. Some padding stays, as it may."""
    kept = (arrays["values"] != 0) | (arrays["ids"] % 5 == 0)
    kept[3:4] = False
    return {
        "ids": arrays["ids"][kept],
        "values": arrays["values"][kept],
        "slots": np.nonzero(kept)[1].astype(np.int32),
        "lengths": kept.sum(axis=1, dtype=np.int32),
    }


def pair_terms(
    case: Case, v: np.ndarray, ids: np.ndarray, x: np.ndarray, fields: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return one row's sum over pairs i < j, and its derivative by each slot's row of v."""
    if case.kind == "lr":
        return 0.0, np.zeros((len(ids), 0))
    towards = fields if case.kind == "ffm" else np.zeros_like(fields)
    blocks = v[ids].reshape(len(ids), v.shape[1] // case.k, case.k)
    i, j = np.triu_indices(len(ids), 1)
    left, right = blocks[i, towards[j]], blocks[j, towards[i]]
    products = (x[i] * x[j])[:, np.newaxis]
    derivative = np.zeros_like(blocks)
    np.add.at(derivative, (i, towards[j]), products * right)
    np.add.at(derivative, (j, towards[i]), products * left)
    return np.sum(products * left * right), derivative.reshape(len(ids), v.shape[1])


def mixture(v: np.ndarray, x: np.ndarray, linear: float) -> tuple[float, float, np.ndarray]:
    """Return MLR's logit less `linear`, and the logit's derivatives by `linear` and by v."""
    gates, own = np.split(x @ v, 2)
    shares, clicks = np.exp(gates) / np.exp(gates).sum(), 1 / (1 + np.exp(-own - linear))
    p = shares @ clicks
    by_gates, by_own = shares * np.array([clicks - p, clicks * (1 - clicks)]) / (p * (1 - p))
    return np.log(p / (1 - p)) - linear, by_own.sum(), np.outer(x, np.append(by_gates, by_own))


def hashed_pairs(ids: np.ndarray, x: np.ndarray, buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's bucket and value. Checkpoints depend on this very hash."""
    prime, ids = 2**31 - 1, ids.astype(np.int64) + 1
    scrambled = (ids * 48_271 % prime) * (ids * 69_621 % prime + 12_345) % prime
    i, j = np.triu_indices(len(ids), 1)
    return (scrambled[i] * scrambled[j] >> 16) % buckets, x[i] * x[j]


def reference(case: Case, arrays: Arrays, batch_size: int) -> Arrays:
    """Return the outputs, the final variables, and the last step's gradients."""
    state = {name: arrays[name].astype(np.float64) for name in TRAINED}
    outputs = np.zeros((3, case.rows))
    for start in range(0, case.rows, batch_size):
        gradients = {name: np.zeros_like(state[name]) for name in RATES}
        for r in range(start, min(start + batch_size, case.rows)):
            active = np.flatnonzero(arrays["values"][r])
            ids, x = arrays["ids"][r, active], arrays["values"][r, active].astype(np.float64)
            fields = np.array(case.slot_fields)[active]
            linear = state["w"][ids] @ x
            v_ids, v_l2, by_linear = ids, arrays["penalties"][ids, 1:], 1.0
            if case.kind == "mlr":
                interaction, by_linear, derivative = mixture(state["v"][ids], x, linear)
            elif case.kind == "poly2":
                paired = ~np.isin(active, case.unpaired)
                v_ids, derivative = hashed_pairs(ids[paired], x[paired], case.k)
                interaction, v_l2 = state["v"][v_ids] @ derivative, np.array(PAIR_PENALTY)
            else:
                interaction, derivative = pair_terms(case, state["v"], ids, x, fields)
            logit = state["bias"][0] + linear + interaction
            outputs[:, r] = linear, interaction, logit

            error = 1 / (1 + np.exp(-logit)) - arrays["labels"][r]
            weight, w_l2 = arrays["weights"][r], arrays["penalties"][ids, 0]
            gradients["bias"] += weight * error
            by_w = error * by_linear * x + w_l2 * state["w"][ids]
            by_v = error * derivative + v_l2 * state["v"][v_ids]
            np.add.at(gradients["w"], ids, weight * by_w)
            np.add.at(gradients["v"], v_ids, weight * by_v)
        for name, gradient in gradients.items():
            state[f"{name}_acc"] += gradient**2
            state[name] -= RATES[name] * gradient / np.sqrt(state[f"{name}_acc"])
            state[f"{name}_gradient"] = gradient
    return state | dict(zip(["linear", "interaction", "logits"], outputs, strict=True))


class Rig:
    """A session that holds the variables, in which to run either op."""

    def __init__(self, case: Case, arrays: Arrays) -> None:
        self.case = case
        self.arrays = arrays
        self.variables = {name: tf.Variable(arrays[name]) for name in [*TRAINED, "penalties"]}
        self.reads = {name: self.variables[name].read_value() for name in TRAINED}
        config = tf.compat.v1.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self.session = tf.compat.v1.Session(config=config)
        self.reset()

    def reset(self) -> None:
        self.session.run([variable.initializer for variable in self.variables.values()])

    def state(self) -> Arrays:
        return self.session.run(self.reads)

    def terms(self, **options: Any) -> Arrays:
        linear, interaction = kernels.terms(self.case.kind, **self._rows_and_model() | options)
        return self.session.run({"linear": linear, "interaction": interaction})

    def train_op(self, **options: Any) -> dict[str, tf.Tensor]:
        variables = self.variables
        v_accumulator = None if self.case.kind == "lr" else variables["v_acc"]
        settings = {
            "labels": self.arrays["labels"],
            "weights": self.arrays["weights"],
            "bias": variables["bias"],
            "accumulators": (variables["bias_acc"], variables["w_acc"], v_accumulator),
            "penalties": variables["penalties"],
            "pair_penalty": PAIR_PENALTY,
            "batch_size": self.case.batch_size,
            "linear_rate": RATES["w"],
            "factor_rate": tf.constant(RATES["v"]),
        }
        linear, interaction, logits = kernels.adagrad_steps(
            self.case.kind, **self._rows_and_model() | settings | options
        )
        return {"linear": linear, "interaction": interaction, "logits": logits}

    def train(self, **options: Any) -> Arrays:
        return self.session.run(self.train_op(**options)) | self.state()

    def gradients(self, **options: Any) -> Arrays:
        names = ["labels", "weights", "bias", "w", "penalties"]
        if self.case.kind != "lr":
            names.append("v")
        tensors = {name: self.arrays[name] for name in names}
        *scores, gradients = kernels.gradients(
            self.case.kind, **self._rows_and_model() | tensors | options
        )
        outputs = ["linear", "interaction", "logits", "bias_gradient", "w_gradient", "v_gradient"]
        return self.session.run(dict(zip(outputs, scores + gradients, strict=False)))

    def _rows_and_model(self) -> dict[str, Any]:
        v = None if self.case.kind == "lr" else self.variables["v"]
        unpaired = {"unpaired_slots": self.case.unpaired} if self.case.unpaired else {}
        return unpaired | {
            "ids": self.arrays["ids"],
            "values": self.arrays["values"],
            "w": self.variables["w"],
            "v": v,
            "slot_fields": self.case.slot_fields,
            "threads": 2,
        }


@pytest.fixture(autouse=True)
def graph_mode() -> Iterator[None]:
    with tf.Graph().as_default():
        yield


def assert_close(actual: Arrays, expected: Arrays, context: str = "") -> None:
    for name, array in actual.items():
        np.testing.assert_allclose(
            array, expected[name], rtol=1e-4, atol=1e-4, err_msg=f"{name} {context}"
        )


def assert_identical(actual: Arrays, expected: Arrays) -> None:
    for name, array in actual.items():
        np.testing.assert_array_equal(array, expected[name], err_msg=name)


@pytest.mark.skipif(not os.environ.get("CI"), reason="only CI is sure to have a compiler")
def test_ops_are_built() -> None:
    assert kernels.unavailable() is None


@pytest.mark.parametrize(("contents", "reason"), [(None, "not built"), (b"junk", "did not load")])
def test_unavailable_says_why(
    contents: bytes | None, reason: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    library = tmp_path / "ops.so"
    if contents:
        library.write_bytes(contents)
    monkeypatch.setattr(kernels.library, "PATH", library)
    monkeypatch.setattr(kernels.library, "load", kernels.library.load.__wrapped__)
    assert reason in str(kernels.unavailable())
    with pytest.raises(RuntimeError, match=reason):
        kernels.instruction_set()


@needs_ops
def test_instruction_sets_run_from_best_to_portable() -> None:
    assert kernels.instruction_set() == INSTRUCTION_SETS[0]
    assert " ".join(INSTRUCTION_SETS) in ("avx512 avx2 portable", "avx2 portable", "portable")


@needs_ops
@pytest.mark.parametrize("case", SMALL_CASES + LARGE_CASES, ids=str)
def test_ops_match_the_loop(case: Case) -> None:
    arrays = make_arrays(case)
    trained = reference(case, arrays, case.batch_size)
    untrained = reference(case, arrays, case.rows)
    rig = Rig(case, arrays)
    for instruction_set in INSTRUCTION_SETS:
        for threads in (1, 2, 3) if case in LARGE_CASES else (1,):
            options = {"instruction_set": instruction_set, "threads": threads}
            for rows in ({}, ragged(arrays)):
                context = f"{options} {list(rows)}"
                rig.reset()
                assert_close(rig.terms(**options | rows), untrained, context)
                if case.kind != "poly2":
                    assert_close(rig.gradients(**options | rows), untrained, context)
                assert_close(rig.train(**options | rows), trained, context)


@needs_ops
def test_mlr_keeps_logits_whose_probability_would_round_to_0_or_1() -> None:
    case = Case("mlr", 4, (0,), rows=2, ids=2)
    arrays = make_arrays(case)
    arrays["ids"][:, 0], arrays["values"][:], arrays["w"][:] = (0, 1), 1, (300, -300)
    arrays["v"][:] = 200, -200, 2, -5  # the first region has it all
    for instruction_set in INSTRUCTION_SETS:
        terms = Rig(case, arrays).terms(instruction_set=instruction_set)
        np.testing.assert_allclose(terms["interaction"], 2, atol=1e-3)


@needs_ops
@pytest.mark.parametrize("padding", [0, 0.3])
def test_one_row_of_values_serves_every_row(padding: float) -> None:
    case = Case("ffm", 4, MULTI, padding=padding)
    arrays = make_arrays(case)
    arrays["values"][:] = arrays["values"][0]
    rig = Rig(case, arrays)
    expected = rig.train()
    rig.reset()
    assert_identical(rig.train(values=arrays["values"][0]), expected)


@needs_ops
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [2, 2]}, "lengths add up to 4"),
        ({"lengths": [4, -1]}, r"lengths\[1\] = -1"),
        ({"lengths": [[2, 1]]}, "lengths has shape"),
        ({"lengths": None}, "both slots and lengths"),
        ({"slots": [0, 1]}, "slots has shape"),
        ({"slots": [1, 1, 0]}, "slots of row 0"),
        ({"slots": [-1, 1, 0]}, "slots of row 0"),
        ({"slots": [0, 1, 11]}, "slots of row 1"),
        ({"values": [1.0]}, "values has shape"),
        ({"ids": [1, 2, 40]}, r"ids\[2\] = 40"),
    ],
)
def test_bad_ragged_rows_are_errors(changes: dict[str, Any], message: str) -> None:
    case = Case("ffm", 4, MULTI, rows=2)
    arrays = make_arrays(case)
    rig = Rig(case, arrays)
    rows = {"ids": [1, 2, 3], "values": [1.0] * 3, "slots": [0, 10, 4], "lengths": [2, 1]}
    for run in (rig.terms, rig.train):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            run(**rows | changes)
    assert_identical(rig.state(), arrays)


@needs_ops
@pytest.mark.parametrize("case", LARGE_CASES, ids=str)
def test_repeats_give_the_same_bits(case: Case) -> None:
    rig = Rig(case, make_arrays(case))
    train_op = rig.train_op()  # one op, so later runs meet the scratch memory of earlier ones
    first = rig.session.run(train_op) | rig.state()
    for _ in range(5):
        rig.reset()
        assert_identical(rig.session.run(train_op) | rig.state(), first)


@needs_ops
@pytest.mark.parametrize("case", LARGE_CASES, ids=str)
def test_large_cases_are_really_shared(case: Case) -> None:
    """Two threads sum in another order than one, which shows in the last bits."""
    rig = Rig(case, make_arrays(case))
    alone = rig.train(threads=1)
    rig.reset()
    assert not np.array_equal(rig.train(threads=2)["w_acc"], alone["w_acc"])


@needs_ops
def test_more_threads_than_cores() -> None:
    case = LARGE_CASES[-1]
    rig = Rig(case, make_arrays(case))
    alone = rig.train(threads=1)
    rig.reset()
    assert_close(rig.train(threads=64), alone)


@needs_ops
def test_an_earlier_read_keeps_its_values() -> None:
    case = Case("ffm", 4, MULTI)
    arrays = make_arrays(case)
    rig = Rig(case, arrays)
    rig.train()
    before = rig.variables["v"].read_value()
    expected = rig.state()["v"].copy()
    with tf.control_dependencies([before]):
        train_op = rig.train_op()
    np.testing.assert_array_equal(rig.session.run([before, train_op])[0], expected)


@needs_ops
def test_no_rows_change_nothing() -> None:
    case = Case("ffm", 4, MULTI, rows=0)
    arrays = make_arrays(case)
    rig = Rig(case, arrays)
    assert rig.terms()["linear"].shape == rig.train()["logits"].shape == (0,)
    assert_identical(rig.state(), arrays)


@needs_ops
@pytest.mark.parametrize(
    "case", [Case("lr", 0, MULTI), *(Case(kind, 4, MULTI) for kind in ("fm", "ffm", "mlr"))]
)
def test_nan_spreads_from_values_but_not_from_padding(case: Case) -> None:
    arrays = make_arrays(case)
    arrays["ids"] = np.where(arrays["values"] == 0, 0, arrays["ids"].clip(1)).astype(np.int32)
    arrays["w"][0] = arrays["v"][0] = np.nan
    arrays["values"][-2:, 0] = np.nan, np.inf
    arrays["ids"][-2:, 0] = 1
    for instruction_set in INSTRUCTION_SETS:
        result = Rig(case, arrays).train(instruction_set=instruction_set)
        assert np.isfinite(result["logits"][:-2]).all()
        assert not np.isfinite(result["logits"][-2:]).any()
        assert np.isnan(result["bias"])


@needs_ops
@pytest.mark.parametrize("bad_id", [-1, 40, 2**31 - 1, -(2**31)])
def test_an_id_out_of_range_is_an_error_before_any_step(bad_id: int) -> None:
    case = Case("ffm", 4, MULTI)
    arrays = make_arrays(case)
    arrays["ids"][69, 2] = bad_id
    rig = Rig(case, arrays)
    for run in (rig.terms, rig.train):
        with pytest.raises(tf.errors.InvalidArgumentError, match=rf"ids\[69,2\] = {bad_id} is not"):
            run()
    assert_identical(rig.state(), arrays)


@needs_ops
@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("ids", (70,), "ids has shape"),
        ("ids", (70, 10), "ids has shape"),
        ("values", (69, 11), "values has shape"),
        ("labels", (69,), "labels has shape"),
        ("weights", (70, 1), "weights has shape"),
        ("bias", (0,), "bias has shape"),
        ("w", (40, 1), "w has shape"),
        ("v", (39, 24), "v has shape"),
        ("v", (40, 25), "v has shape"),
        ("v", (40, 0), "v has shape"),
        ("v", (40,), "v has shape"),
        ("bias_acc", (2,), "bias's accumulator has shape"),
        ("w_acc", (39,), "w's accumulator has shape"),
        ("v_acc", (40, 12), "v's accumulator has shape"),
        ("penalties", (40,), "penalties has shape"),
    ],
)
def test_a_wrong_shape_is_an_error(name: str, shape: tuple[int, ...], message: str) -> None:
    case = Case("ffm", 4, MULTI)
    arrays = make_arrays(case)
    arrays[name] = np.ones(shape, arrays[name].dtype)
    rig = Rig(case, arrays)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        rig.train()
    assert_identical(rig.state(), arrays)


@needs_ops
def test_wrong_arguments_are_errors() -> None:
    case = Case("fm", 4, (0, 1))
    arrays = make_arrays(case)
    rig = Rig(case, arrays)
    bias, w, v = (rig.variables[name] for name in ("bias", "w", "v"))
    doubles = tf.Variable(arrays["w"], dtype=tf.float64)
    rig.session.run(doubles.initializer)
    mistakes: list[tuple[dict[str, Any], str]] = [
        ({"slot_fields": (1, 0)}, "non-decreasing"),
        ({"slot_fields": (-1, 0)}, "non-decreasing"),
        ({"instruction_set": "mmx"}, "no instruction set"),
        ({"linear_rate": [0.1, 0.2]}, "linear_rate has shape"),
        ({"v": None, "accumulators": (bias, w, None)}, "fm takes w and v"),
        ({"accumulators": (bias, w, v)}, "passed twice"),
        ({"w": doubles}, "must be float32"),
        ({"w": tf.Variable(arrays["w"])}, "does not exist|not initialized"),
    ]
    for options, message in mistakes:
        with pytest.raises(tf.errors.OpError, match=message):
            rig.train(**options)
    assert_identical(rig.state(), arrays)
