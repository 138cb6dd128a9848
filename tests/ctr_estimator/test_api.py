import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tensorflow as tf

from ctr_estimator import CTRModel, InputError


@pytest.fixture(scope="module")
def frames(small_log):
    return {part: pd.read_csv(small_log / f"{part}.csv") for part in ("train", "valid", "test")}


def test_fit_on_a_frame_is_train_on_its_file(ctr, predict, trained, frames, small_log, tmp_path):
    model = CTRModel("ffm", trials=False, epochs=6).fit(
        frames["train"], label="label", valid=frames["valid"]
    )
    scores = model.predict_proba(frames["test"].drop(columns="label"))
    np.testing.assert_allclose(
        scores[:, 1], predict(trained("ffm"), small_log / "test.csv"), atol=1e-6
    )
    np.testing.assert_allclose(scores.sum(axis=1), 1)
    from_file = ctr(
        "eval", "--model-dir", trained("ffm"), "--data", small_log / "test.csv", "--json"
    )
    assert model.evaluate(frames["test"]) == pytest.approx(from_file.json)
    assert (model.export(tmp_path) / "saved_model.pb").exists()


def test_labels_may_come_apart_and_the_index_is_no_feature(frames, tmp_path):
    rows = frames["train"].sample(frac=0.3, random_state=0).astype({"device": "category"})
    x, y = rows.drop(columns="label"), rows["label"] == 1
    model = CTRModel("lr", tmp_path / "run", trials=False, epochs=2).fit(x, y)
    assert model.evaluate(x, y)["auc"] > 0.7
    assert (CTRModel.load(tmp_path / "run").predict(x) == model.predict(x)).all()


def test_a_loaded_model_scores_small_frames_on_one_graph(trained, frames):
    model, rows = CTRModel.load(trained("fm")), frames["test"].head(40)
    whole = model.predict_proba(pa.table(rows))
    (graph,) = {x.index.graph for x in model._trained.scorer._feed.raw.values()}
    one_by_one = [model.predict_proba(rows[n : n + 1]) for n in range(40)]
    np.testing.assert_allclose(np.concatenate(one_by_one), whole, atol=1e-6)
    assert graph.finalized
    assert model._trained.scorer._feed.raw["ad"].index.graph is graph
    assert tf.executing_eagerly()
    assert model.predict_proba(rows[:0]).shape == (0, 2)
    with pytest.raises(InputError, match='"site"'):
        model.predict_proba(rows.drop(columns="site"))
    with pytest.warns(UserWarning, match="read as missing"):
        assert len(model.predict_proba(rows.assign(age="old"))) == 40


def test_mistakes_are_input_errors(frames):
    with pytest.raises(InputError, match='Did you mean "factor_dim"'):
        CTRModel("fm", factor_dims=8)
    with pytest.raises(InputError, match="not fitted"):
        CTRModel().predict_proba(frames["test"])
    with pytest.raises(InputError, match="cannot be read as a table"):
        CTRModel().fit(pd.DataFrame({"x": [1, "a"], "label": [0, 1]}))
