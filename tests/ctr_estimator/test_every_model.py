"""Every model is trained, explained, exported and served.

The other commands tell only families apart: the models with a kernel, those with a network, and
those with trees. Those commands' own tests use LR, FM or FFM, so here they get the rest.
"""

import json
import shutil
import time

import httpx
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

from ctr_estimator.config import make_config
from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.version import Version
from ctr_estimator.system.console import Console
from ctr_estimator.train import train
from input_fn.dataset import input_fn
from model_fn.registry import BUILT_IN

CHIEF, PS = ("chief", 0), ("ps", 0)
MODELS_OF = {
    "compare": ("mf", "dcn", "gbdt"),
    "tune": ("deepfm", "gbdt_lr"),
    "update": ("poly2", "mlr", "dcn", "gbdt_lr"),
    "gate": ("dcn", "gbdt_lr"),
    "report": ("ffm", "fwfm", "gbdt"),
    "plain Estimator": ("din", "gbdt_lr"),
    "cluster": ("din", "gbdt_ffm"),
}
# A second history, aligned with the first, makes each graph much larger.
WITH_TWO_HISTORIES = ("din", "gbdt")


@pytest.fixture(scope="module")
def logs(history_rows, tmp_path_factory):
    """Histories, a number and a vector. The later rows have unseen and missing values too."""
    folder = tmp_path_factory.mktemp("logs")
    for seed, (name, count) in enumerate({"train": 2400, "valid": 600, "day": 1200}.items()):
        rows, random = history_rows(count, seed, items=12, longest=3), np.random.default_rng(seed)
        rows["label"] |= rows["item"] == "i0"
        rows["price"] = (rows["label"] + random.normal(size=count)).round(1)
        rows["look"] = list(random.normal(size=(count, 2)) + rows[["label"]].to_numpy() / 2)
        rows.to_parquet(folder / f"{name}.parquet")
    rows.assign(label=1 - rows["label"]).to_parquet(folder / "flipped.parquet")
    rows.loc[:2, "item"], rows.loc[3, "price"] = ["unseen", "広告", None], np.nan
    rows.at[4, "items"], rows.at[4, "kinds"] = ["é", "i1", "i2", "i3"], ["k0", None, "k1", "k1"]
    rows.head(100).to_parquet(folder / "later.parquet")
    return folder


@pytest.fixture(scope="module")
def serve(spawn, tmp_path_factory):
    """A server of each runtime takes every export as its next version, and scores the rows."""
    folder, urls = tmp_path_factory.mktemp("served"), {}
    client = httpx.Client(trust_env=False, timeout=60)

    def scores(export, rows):
        number = 1 + len(list(folder.iterdir()))
        shutil.copytree(export, folder / "arriving").rename(folder / str(number))
        for runtime in ("onnx", "tensorflow"):
            if runtime not in urls:
                server = spawn("serve", "--model-dir", folder, "--port=0", "--runtime", runtime)
                urls[runtime] = next(x for x in server.stderr if "http://" in x).split()[-1]
            url, body = f"{urls[runtime]}/versions/{number}:predict", {"instances": rows}
            for _ in range(1200):
                reply = client.post(url, json=body)
                if reply.status_code != 404:
                    break
                time.sleep(0.05)
            yield [row["probability"] for row in reply.json()["predictions"]]

    with client:
        yield scores


def write_config(name, logs, file):
    spec = BUILT_IN[name]
    options = {"data": str(logs / "train.parquet"), "valid": str(logs / "valid.parquet")}
    options |= {"trials": False, "batch_size": 64, "hidden": "16", "regions": 2}
    options |= {"negative_rate": 0.8, "calibrate": "global"}
    if spec.id_columns:
        options["columns"] = "item,kind"
    elif name in WITH_TWO_HISTORIES:
        options["history"] = "items=item,kinds=kind"
    else:
        options |= {"history": "kinds=kind", "ignore": "items"}
    if spec.trees:
        options["lightgbm.num_iterations"] = 6
    file.write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in options.items()))
    return file


@pytest.mark.parametrize("name", [name for name in BUILT_IN if name != "auto"])  # see test_auto.py
def test_a_model_is_a_whole_citizen(name, logs, ctr, predict, serve, new_job, tmp_path):
    spec, run = BUILT_IN[name], tmp_path / "alone" / name
    config = write_config(name, logs, tmp_path / "config.toml")
    options = [f"--config={config}", "--json"]
    extra = {command for command, models in MODELS_OF.items() if name in models}
    if "cluster" in extra:
        job = new_job([CHIEF, PS], f"--model={name}", *options, "--epochs=2")
        job.start(CHIEF, PS)  # which trains while the rest goes on

    if "compare" in extra:  # which trains an epoch, and `train` resumes that run
        ctr("compare", f"--models={name}", *options, "--epochs=1", "--model-dir", run.parent)
    flags = {"model": name, "epochs": 2, "model_dir": run}
    trained = train(make_config(flags, config), Console(), export=False)
    assert trained["epochs"][-1]["epoch"] == (2 if spec.has_weights else 1)
    assert trained["valid"]["ne"] < 0.98
    assert trained["valid"]["calibration"] == pytest.approx(1, abs=0.01)
    if "tune" in extra:
        flags = ["--epochs=1", "--trials=1", "--model-dir", tmp_path / "tune"]
        assert ctr("tune", f"--model={name}", *options, *flags).json["trials"][0]["valid_ne"] < 1
    if "plain Estimator" in extra:
        check_plain_estimator(Version.current(RunDir.open(run)), tmp_path)

    if "gate" in extra:
        ctr("update", "--model-dir", run, "--data", logs / "flipped.parquet", status=3)
    if "update" in extra:
        ctr("update", "--model-dir", run, "--data", logs / "day.parquet")
    export = ctr("export", "--model-dir", run, "--onnx", "--json").json["export"]
    version = Version.current(RunDir.open(run))
    check_explanations(ctr, version)
    if "report" in extra:
        check_report(ctr, run, spec)

    later = pd.read_parquet(logs / "later.parquet")[[c.name for c in version.model.schema.columns]]
    if "price" in later:
        edges = version.model.schema.column_fields["price"].edges
        later.loc[10 : 9 + len(edges), "price"] = edges
    later.to_parquet(tmp_path / "later.parquet")
    expected = predict(run, tmp_path / "later.parquet")
    for served in serve(export, pq.read_table(tmp_path / "later.parquet").to_pylist()):
        np.testing.assert_allclose(served, expected, atol=2e-6)

    if "cluster" in extra:
        assert job.statuses() == {0}, job.errors()
        on_cluster = json.loads(job.out(CHIEF))["valid"]["ne"]
        assert on_cluster == pytest.approx(trained["valid"]["ne"], abs=0.03)


def check_report(ctr, run, spec):
    explained = ctr("report", "--model-dir", run, "--sample=200", "--json").json["explained"]
    assert explained["importance"][0]["ne_increase"] > 0
    assert ("pairs of fields" in (run / "report.html").read_text()) == bool(spec.field_weights)


def check_explanations(ctr, version):
    run, spec = version.run.path, version.model.spec
    row = ctr("explain", "--model-dir", run, "--row=7", "--json").json
    assert sum(part["logit"] for part in row["contributions"]) == pytest.approx(
        row["logit"], abs=1e-4
    )
    if spec.embedding_width(version.model.layout, version.model.settings):
        assert ctr("embeddings", "--model-dir", run, "--near=item=i1", "--json").json["neighbours"]


def check_plain_estimator(version, folder):
    data = version.data
    settings = version.model.settings.model_copy(update={"averaged": False})
    params = {"layout": data.schema.layout(), "settings": settings}
    estimator = tf.estimator.Estimator(version.model.spec.load(), folder / "plain", params=params)
    estimator.train(lambda: input_fn(data.train, batch_size=64, epochs=2))
    assert estimator.evaluate(lambda: input_fn(data.valid, shuffle=False))["auc"] > 0.55
