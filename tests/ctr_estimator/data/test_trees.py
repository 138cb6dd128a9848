"""The tree models: from a log to an export, their options, and what their trees see."""

import dataclasses
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import OneHotEncoder

from ctr_estimator.config import make_config
from ctr_estimator.data import logs, trees
from ctr_estimator.system import memory
from ctr_estimator.system.console import Console
from feature_builder.batch import FIRST_VALUE
from feature_builder.errors import InputError
from feature_builder.features import build_features
from feature_builder.forest import combinations_of
from feature_builder.schema import Schema
from input_fn.block_encoder import Encoder
from input_fn.block_parser import Notes
from input_fn.preparation import Preparation
from input_fn.split import Split

TEXTBOOK = Path(__file__).parents[3] / "examples/textbook_gbdt_lr.toml"
FEW_TREES = {"num_iterations": 5}


def tastes(rows, seed=0):
    """Each user likes some genres, so neither column says anything alone. Dear things sell less."""
    random = np.random.default_rng(seed)
    likes = np.random.default_rng(7).permuted(np.tile([-1.5, 1.5], (60, 2)), axis=1)
    user, genre = random.integers(60, size=rows), random.integers(4, size=rows)
    price = random.normal(size=rows).round(3)
    return pd.DataFrame(
        {
            "label": (random.random(rows) < expit(likes[user, genre] - price - 1)).astype(int),
            "user": [f"u{n}" for n in user],
            "genre": [f"g{n}" for n in genre],
            "price": np.where(random.random(rows) < 0.1, np.nan, price),
        }
    )


def moods(rows, seed=0):
    """A user's liking for a genre has a part that depends on the device too."""
    random, truth = np.random.default_rng(seed), np.random.default_rng(7)
    likes = truth.normal(size=(40, 6, 1)) + 1.5 * truth.choice([-1, 1], size=(40, 6, 3))
    user, genre, device = (random.integers(size, size=rows) for size in likes.shape)
    columns = {"user": user, "genre": genre, "device": device}
    frame = pd.DataFrame({name: [f"{name}{n}" for n in own] for name, own in columns.items()})
    return frame.assign(label=(random.random(rows) < expit(likes[user, genre, device])).astype(int))


@dataclasses.dataclass
class Grown:
    schema: Schema
    steps: Preparation

    def booster(self, name="lightgbm.txt"):
        return lgb.Booster(model_file=self.steps.folder / name)

    def encoded_valid(self):
        """The validation rows' `ids`, `values` and `margin`, and the trees' `inputs`."""
        features, inputs = build_features(self.schema), self.schema.forest.inputs

        def encode(raw):
            return features.encode(raw) | {"inputs": features.tree_inputs(raw, inputs)}

        *_, part = self.steps.split.all_batches()
        encoder = Encoder(self.schema, Notes(), encode)
        ((_, encoded),) = encoder.run(part, None)
        return encoded

    def probabilities(self):
        return expit(self.encoded_valid()["margin"])


@pytest.fixture
def grow(tmp_path_factory):
    """Run `with_trees` alone, which is much quicker than a whole training."""

    def run(train, valid, **options):
        folder = tmp_path_factory.mktemp("grown")
        config = make_config({"model": "gbdt", "trials": False} | options)
        for name, frame in {"train": train, "valid": valid}.items():
            frame.to_csv(folder / f"{name}.csv", index=False)
        split = Split(*(logs.open_log(config, [f"{folder}/{n}.csv"]) for n in ("train", "valid")))
        steps = Preparation(split, folder, config.schema_options(), config.negative_rate)
        counted = steps.count()
        schema = steps.infer(counted).schema
        return Grown(trees.with_trees(schema, steps, config, Console()), steps)

    return run


@pytest.mark.parametrize("model", ["gbdt", "gbdt_ffm"])
def test_the_export_scores_raw_rows_as_predict_does(model, fit, predict, call_export):
    # Trials bring in a pair of fields, and are quick only where there is no second stage.
    flags = ["--trials", "--onnx"] * (model == "gbdt")
    folder, result = fit(tastes(3000), "--threads=1", "--negative-rate=0.3", *flags, model=model)
    rows = tastes(4000, seed=1)
    rows.loc[:9, "user"], rows.loc[5:14, "genre"], rows.loc[15, "price"] = "new", None, 1e30
    scores = predict(folder, rows)
    np.testing.assert_allclose(call_export(folder, rows), scores, atol=1e-6)
    assert scores.mean() == pytest.approx(rows["label"].mean(), rel=0.1)
    assert result.json["valid"]["ne"] < 0.97
    assert list(folder.glob("prepared/*/lightgbm.txt"))
    graph = (folder / "export/1/saved_model.pb").read_bytes()
    assert b"PyFunc" not in graph
    assert b"lightgbm" not in graph.lower()


def test_the_textbook_recipe_matches_lightgbm_and_scikit_learn(fit, predict, tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(4000, 3)).round(4)
    frame = pd.DataFrame(x, columns=list("abc"))
    frame["label"] = labels = (random.random(4000) < expit(x[:, 0] * x[:, 1] - 1)).astype(int)
    frame[2000:].to_csv(tmp_path / "valid.csv", index=False)
    flags = "--config", TEXTBOOK, "--valid", tmp_path / "valid.csv", "--epochs=30", "--threads=1"
    folder, _ = fit(frame[:2000], *flags, model="gbdt_lr")

    booster = lgb.Booster(model_file=next(folder.glob("prepared/*/lightgbm.txt")))
    leaves = OneHotEncoder().fit_transform(booster.predict(x, pred_leaf=True, num_threads=1))
    theirs = LogisticRegression(C=0.05).fit(leaves[:2000], labels[:2000])
    expected = log_loss(labels[2000:], theirs.predict_proba(leaves[2000:]))
    assert booster.num_trees() == 100
    assert log_loss(labels[2000:], predict(folder, frame[2000:])) == pytest.approx(expected, 0.01)


def test_trials_find_a_pair_of_fields_and_repeat_themselves(grow):
    train, valid = tastes(4000), tastes(1500, seed=1)
    plain, tried = grow(train, valid), grow(train, valid, trials=True)
    assert not combinations_of(plain.schema.forest.inputs)
    assert ("user", "genre") in [c.fields for c in combinations_of(tried.schema.forest.inputs)]
    losses = [log_loss(valid["label"], grown.probabilities()) for grown in (plain, tried)]
    assert losses[1] < 0.93 * losses[0]
    again = grow(train, valid, trials=True)
    assert again.booster().model_to_string() == tried.booster().model_to_string()


def test_a_pair_grows_into_a_triple_whose_counts_and_rates_are_those_of_the_log(grow):
    train, valid = moods(6000), moods(1500, seed=1)
    valid.loc[0, "user"] = "new"
    grown = grow(train, valid, trials=True)
    combined = [(n, i) for n, i in enumerate(grown.schema.forest.inputs) if i.combination]
    assert {len(item.combination.fields) for _, item in combined} == {2, 3}
    cells = grown.encoded_valid()["inputs"]
    for place, item in combined:
        fields = list(item.combination.fields)
        sums = train.groupby(fields)["label"].agg(["size", "sum"])
        rows, clicks = valid[fields].join(sums, on=fields).fillna(0)[["size", "sum"]].T.to_numpy()
        rates = [(clicks + n * train["label"].mean()) / (rows + n) for n in (2, 6, 20, 60, 200)]
        expected = [rows] if item.view == "count" else rates
        assert any(np.allclose(cells[:, place], each, rtol=1e-6) for each in expected)


def test_no_combination_seems_to_help_where_the_labels_are_noise(grow):
    rows = moods(7500).assign(label=np.random.default_rng(1).integers(2, size=7500))
    train, valid = rows[:6000], rows[6000:]
    grown = grow(train, valid, trials=True)
    assert not combinations_of(grown.schema.forest.inputs)
    assert log_loss(valid["label"], grown.probabilities()) == pytest.approx(np.log(2), rel=0.005)


def test_values_added_to_a_vocabulary_later_stay_rare_to_the_trees(grow):
    grown = grow(tastes(4000), tastes(1500, seed=1).replace({"u1": "late"}), trials=True)
    schema, before = grown.schema, grown.probabilities()
    (user,) = (field for field in schema.fields if field.name == "user")
    longer = {"size": user.size + 1, "vocabulary": pa.array([*user.vocabulary.to_pylist(), "late"])}
    grown.schema = schema.with_fields([user.model_copy(update=longer)])
    np.testing.assert_array_equal(grown.probabilities(), before)


def test_a_rows_own_label_reaches_neither_its_rate_nor_its_leaves(grow):
    """Ids seen twice each, and labels that are noise: a leak would look like a strong signal."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"id": [f"i{n // 2}" for n in range(3000)]})
    frame["label"] = random.integers(2, size=3000)
    grown = grow(frame, frame, model="gbdt_lr", lightgbm={"num_iterations": 30})
    assert "rate" in [item.view for item in grown.schema.forest.inputs]
    assert log_loss(frame["label"], grown.probabilities()) > 0.6
    assert len(np.unique(grown.encoded_valid()["ids"][:, 1:], axis=0)) == 1


@pytest.mark.parametrize(("model", "fields"), [("gbdt", 0), ("gbdt_lr", 35), ("gbdt_ffm", 30)])
def test_leaf_fields_and_margin_are_those_of_the_kept_model_files(grow, model, fields):
    grown = grow(tastes(1500), tastes(300, seed=1), model=model, lightgbm={"n_estimators": 35})
    encoded, leaves = grown.encoded_valid(), grown.schema.fields[3:]
    expected = grown.booster().predict(encoded["inputs"], raw_score=True, num_threads=1)
    np.testing.assert_allclose(encoded["margin"], expected, atol=1e-6)
    assert len(leaves) == fields
    if leaves:
        booster = grown.booster("lightgbm_leaves.txt")
        inputs = encoded["inputs"][:, : booster.num_feature()]
        np.testing.assert_array_equal(
            encoded["ids"][:, 3:] - [field.ids[FIRST_VALUE] for field in leaves],
            booster.predict(inputs, pred_leaf=True, num_threads=1)[:, :fields],
        )


def test_every_kind_of_field_reaches_the_trees(grow):
    random = np.random.default_rng(0)
    tag, site, hour, a, b = (random.integers(n, size=3000) for n in (5, 50, 24, 2, 2))
    frame = pd.DataFrame(
        {
            "label": ((tag == 0) | (site < 5) | (hour == 3) | (a > b)).astype(int),
            "tags": [f"t{n}|x{row % 400}" for row, n in enumerate(tag)],
            "site": [f"s{n}" for n in site],
            "when": [f"2024-03-0{1 + row % 7}T{n:02}:00:00" for row, n in enumerate(hour)],
            "a": [f"a{n}" for n in a],
            "b": [f"b{n}" for n in b],
        }
    )
    features = {
        "tags": {"separator": "|"},
        "site": {"hash_buckets": 5000},
        "ab": {"cross": ["a", "b"]},
    }
    grown = grow(frame[:2500], frame[2500:], features=features)
    np.testing.assert_array_equal(grown.probabilities() > 0.5, frame["label"][2500:])


def test_trees_split_on_the_values_of_a_sparse_file(fit, tmp_path):
    x = np.random.default_rng(0).random((1000, 2))
    log = tmp_path / "log.libsvm"
    log.write_text("".join(f"{int(a > 0.7)} 3:{a:.3f} {5 + int(b * 9)}:1\n" for a, b in x))
    _, result = fit(log, "--threads=1", model="gbdt")
    assert result.json["valid"]["ne"] < 0.2


def test_leaves_only_gives_the_raw_fields_no_value(grow):
    train, valid = (tastes(500, seed).assign(tags="a|b") for seed in (0, 1))
    valid.loc[0, "tags"] = ""
    options = {"leaves_only": True, "features": {"tags": {"separator": "|"}}}
    grown = grow(train, valid, model="gbdt_lr", lightgbm={"num_iterations": 4}, **options)
    values = grown.encoded_valid()["values"]
    np.testing.assert_array_equal(values, np.tile([0] * 5 + [0.5] * 4, (500, 1)))


def test_leaves_only_with_a_list_sees_no_turnover(fit, tmp_path):
    tastes(2000).assign(tags=[["a", "b"]] * 2000).to_parquet(tmp_path / "log.parquet")
    (tmp_path / "few.toml").write_text("lightgbm.num_iterations = 4")
    flags = ("--leaves-only", "--config", tmp_path / "few.toml")
    assert "unseen" not in fit(tmp_path / "log.parquet", *flags, model="gbdt_lr")[1].err.lower()


def test_a_random_forest_averages_its_trees(grow):
    valid = tastes(500, seed=1)
    grown = grow(tastes(2000), valid, forest=True)
    assert grown.booster().dump_model()["average_output"]
    constant = log_loss(valid["label"], np.full(500, valid["label"].mean()))
    assert log_loss(valid["label"], grown.probabilities()) < 0.97 * constant


def test_summed_rows_count_by_their_impressions(grow):
    frame = pd.DataFrame({"ad": list("abcd"), "label": [10, 100, 500, 0], "shown": 1000})
    grown = grow(frame, frame, impressions="shown")
    np.testing.assert_allclose(grown.probabilities(), [0.01, 0.1, 0.5, 0], atol=0.01)


@pytest.mark.parametrize("valid_rows", [1, 200])
def test_validation_rows_without_clicks_leave_the_trees_to_rules_of_thumb(grow, valid_rows):
    train, valid = tastes(2000), tastes(valid_rows, seed=1).assign(label=0)
    grown = grow(train, valid, trials=True)
    assert grown.booster().num_trees() > 20
    assert np.isfinite(grown.probabilities()).all()


def test_a_log_with_nothing_to_split_on_gets_its_click_rate(grow):
    frame = pd.DataFrame({"ad": "a", "label": [0, 0, 0, 1] * 15})
    grown = grow(frame, frame, model="gbdt_lr", trials=True)
    np.testing.assert_allclose(grown.probabilities(), 0.25, atol=1e-6)


def test_a_bounded_sample_keeps_the_scarce_clicks_and_the_click_rate(grow):
    frame = tastes(8000).assign(label=lambda rows: (rows.index % 50 == 0).astype(int))
    grown = grow(frame, frame, lightgbm=FEW_TREES)
    features = build_features(grown.schema)
    train, _ = trees.sample_rows(
        grown.schema, grown.steps, lambda raw: features.encode(raw)["ids"], 1000
    )
    assert train.clicks.sum() == 160
    assert 700 < np.count_nonzero(train["labels"] == 0) <= 1000
    assert train["weights"].sum() == pytest.approx(8000, rel=0.1)


def test_lightgbm_parameters_win_under_any_of_their_names(grow, capfd):
    given = {"max_leaves": 3, "eta": 0.5, "num_round": 7, "reg_lambda": 0, "verbose": 2}
    booster = grow(tastes(1500), tastes(500, seed=1), trials=True, lightgbm=given).booster()
    assert [tree["num_leaves"] for tree in booster.dump_model()["tree_info"]] == [3] * 7
    assert (booster.params["learning_rate"], booster.params["lambda_l2"]) == (0.5, 0)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"num_leafs": 8}, 'unknown key "num_leafs". Did you mean "num_lea'),
        ({"eta": 0.1, "learning_rate": 0.2}, "second time"),
        ({"linear_trees": True}, "one number in each leaf"),
        ({"objective": "regression"}, 'need "binary"'),
        ({"num_iterations": "many"}, "whole number"),
        ({"num_iterations": 0}, "greater than 0"),
        ({"num_leaves": 1}, "num_leaves"),
        ({"learning_rate": "quick"}, "quick"),
        ({"boosting": "magic"}, "magic"),
        ({"monotone_constraints": [1]}, "by position"),
        ({"unbalanced_sets": True}, "unbalanced_sets cannot be set.*negative_rate"),
        ({"scale_pos_weight": 4}, "probabilities wrong"),
        ({"neg_subsample": 0.2}, "probabilities wrong"),
    ],
)
def test_a_bad_lightgbm_parameter_is_one_line(grow, capfd, given, message):
    with pytest.raises(InputError, match=message) as error:
        grow(tastes(100), tastes(100, seed=1), lightgbm=given)
    assert "\n" not in str(error.value)
    assert capfd.readouterr() == ("", "")


def test_the_memory_check_counts_the_leaf_fields(fit, monkeypatch):
    free = iter([1 << 40, 0])  # enough for the raw fields, and then none
    monkeypatch.setattr(memory, "memory_at_hand", lambda: next(free))
    _, refusal = fit(tastes(500), model="gbdt_ffm", status=2)
    assert "9 fields" in refusal.err
