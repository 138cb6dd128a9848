"""An ad log with two labels, late purchases, positions and side tables, through every command.

The log is that of docs/ads.md, whose true rates are known.
"""

import io
import json
import pickle
import re
import shlex
import shutil
from pathlib import Path

import grpc
import httpx
import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet
import pytest
import tensorflow as tf
from scipy.special import expit, logit
from scipy.stats import spearmanr
from sklearn.metrics import log_loss
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from ctr_estimator import CTRModel, cli
from ctr_estimator.run.directory import RunDir
from examples.ad_log import POSITION_EFFECTS, make_tables

GUIDE = (Path(__file__).parents[2] / "docs/ads.md").read_text()
DAYS = 12
OUTPUTS = ["probability", "probability_click", "probability_buy", "probability_buy_given_click"]
TABLES = make_tables(days=DAYS + 2, rows_a_day=3000)


def block(language, place=0):
    return re.findall(rf"^```{language}\n(.*?)^```", GUIDE, flags=re.DOTALL | re.MULTILINE)[place]


def write(table, path):
    pyarrow.csv.write_csv(table, path)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The guide's files, and the run of its config."""
    folder = tmp_path_factory.mktemp("ads")
    write(TABLES.rows(0, DAYS, known_on=DAYS), folder / "impressions.csv")
    write(TABLES.rows(DAYS, DAYS + 2), folder / "tomorrow.csv")
    write(TABLES.ads, folder / "ads.csv")
    pyarrow.parquet.write_table(TABLES.users, folder / "users.parquet")
    (folder / "ads.toml").write_text(block("toml"))
    quick = ["--no-trials", "--epochs=2", "--hidden=8", "--counter=topic+age_group", "--threads=1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert cli.run([*shlex.split(block("sh", 1))[1:], *quick]) == 0
    return folder


@pytest.fixture
def run(folder, tmp_path):
    return shutil.copytree(folder / "runs/ads", tmp_path / "run")


def predictions(ctr, run, rows, tmp_path):
    rows.to_csv(file := tmp_path / "requests.csv", index=False)
    return pd.read_csv(io.StringIO(ctr("predict", "--model-dir", run, "--data", file).out))


def requests(folder):
    return pd.read_csv(folder / "tomorrow.csv")[["time", "user_id", "ad_id"]]


def test_requests_get_the_true_rates_at_the_top_position(folder, run, ctr, tmp_path):
    rows = requests(folder)
    scores = predictions(ctr, run, rows, tmp_path)
    assert list(scores) == ["probability", "class", *OUTPUTS[1:]]
    assert (scores["probability"] == scores["probability_click"]).all()
    assert (scores["probability_buy"] <= scores["probability_click"]).all()
    product = scores["probability_click"] * scores["probability_buy_given_click"]
    assert scores["probability_buy"].to_numpy() == pytest.approx(product.to_numpy(), rel=1e-4)

    click, buy = (x[-len(rows) :] for x in (TABLES.click_at_top, TABLES.buy_given_click))
    assert scores["probability"].mean() == pytest.approx(click.mean(), rel=0.06)
    assert scores["probability_buy"].mean() == pytest.approx((click * buy).mean(), rel=0.1)
    by_ad = scores.assign(true=click).groupby(rows["ad_id"]).mean()
    assert spearmanr(by_ad["probability"], by_ad["true"]).statistic > 0.9


def test_eval_uses_the_logged_positions_and_measures_each_label(folder, run, ctr, tmp_path):
    rows = pd.read_csv(folder / "tomorrow.csv").assign(position=1)
    mature = rows.iloc[[-1]].assign(time="2024-05-01 00:00:00", click=0, buy=0, bought_at=None)
    rows = pd.concat([rows, *[mature] * 10])
    scores = predictions(ctr, run, rows, tmp_path)
    at_top = ctr("eval", "--model-dir", run, "--data", tmp_path / "requests.csv", "--json").json
    for name, own in at_top["labels"].items():
        expected = log_loss(rows[name], scores[f"probability_{name}"])
        assert own["log_loss"] == pytest.approx(expected, rel=3e-3)
    logged = RunDir.open(run).published().test["labels"]
    assert at_top["calibration"] > 1.3
    assert logged["click"]["calibration"] == pytest.approx(1, abs=0.06)
    assert logged["buy"]["calibration"] == pytest.approx(1, abs=0.15)
    assert any((run / "eval_test/buy").glob("events.*"))


def test_every_runtime_scores_as_predict_does(folder, run, ctr, spawn, call_export, tmp_path):
    rows = requests(folder).head(50)
    rows.loc[0, "user_id"], rows.loc[1, "ad_id"] = "stranger", "a99"
    expected = predictions(ctr, run, rows, tmp_path)[OUTPUTS].to_numpy()
    in_export = call_export(run, rows, output="probability_buy")
    assert in_export == pytest.approx(expected[:, 2], abs=1e-5)
    in_python = pickle.loads(pickle.dumps(CTRModel.load(run))).probabilities(rows)
    assert np.transpose([in_python[name] for name in OUTPUTS]) == pytest.approx(expected, abs=1e-5)

    server = spawn("serve", "--model-dir", run, "--port=0", "--grpc-port=0")
    started = ""
    while "http://" not in started or "gRPC" not in started:
        started += next(server.stderr)
    url = re.search(r"http://\S+", started)[0].rstrip(".,") + ":predict"
    with httpx.Client(trust_env=False) as client:
        reply = client.post(url, json={"instances": rows.to_dict("records")}).json()
        body = json.loads(re.search(r"-d '(.*)'", block("sh", 2), flags=re.DOTALL)[1])
        assert set(OUTPUTS) < client.post(url, json=body).json()["predictions"][0].keys()
    assert pd.DataFrame(reply["predictions"])[OUTPUTS].to_numpy() == pytest.approx(
        expected, abs=1e-5
    )
    request = predict_pb2.PredictRequest(model_spec={"name": "ctr"})
    for name in rows:
        request.inputs[name].CopyFrom(tf.make_tensor_proto(rows[name].tolist()))
    address = re.search(r"gRPC\D*([\d.]+:\d+)", started)[1]
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        outputs = (
            prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request).outputs
        )
    assert tf.make_ndarray(outputs["probability_buy"]) == pytest.approx(expected[:, 2], abs=1e-5)
    server.kill()


def test_refresh_takes_a_newer_side_table(folder, run, ctr, call_export, tmp_path):
    rows = requests(folder).head(200).assign(ad_id="new")
    before = predictions(ctr, run, rows, tmp_path)["probability_buy"]
    ads = pd.read_csv(folder / "ads.csv")
    ads.loc[len(ads)] = "new", "games", 5
    ads.to_csv(newer := tmp_path / "ads.csv", index=False)
    assert ctr("refresh", "--model-dir", run, "--join", f"ad_id={newer}", "--json").json[
        "published"
    ]
    after = predictions(ctr, run, rows, tmp_path)["probability_buy"].to_numpy()
    assert after.mean() > 1.1 * before.mean()  # as it is the cheapest
    assert call_export(run, rows, output="probability_buy") == pytest.approx(after, abs=1e-5)
    assert not ctr("refresh", "--model-dir", run, "--join", f"ad_id={newer}", "--json").json[
        "published"
    ]
    ads.head(3).to_csv(newer, index=False)
    assert (
        "lacks 93%" in ctr("refresh", "--model-dir", run, "--join", f"ad_id={newer}", status=2).err
    )


def test_explain_and_report_work_on_the_blend(folder, run, ctr, tmp_path):
    data = ["--model-dir", run, "--data", folder / "tomorrow.csv", "--json"]
    row = ctr("explain", *data, "--row=3").json
    assert sum(part["logit"] for part in row["contributions"]) == pytest.approx(
        row["logit"], abs=1e-4
    )
    ctr("report", *data, "--sample=500", "--output", page := tmp_path / "report.html")
    assert "Predictions of &quot;buy&quot;" in page.read_text()
    assert "buy/gbdt" in page.read_text()


@pytest.fixture(scope="module")
def plain_run(folder):
    """One quick model with a counter, and the first days of the log."""
    log = write(TABLES.rows(0, 9, known_on=9), folder / "log.csv")
    labels = {"buy": {"given": "click", "time": "bought_at", "window": "7d"}}
    (folder / "late.toml").write_text(
        'label = ["click", "buy"]\n[labels.buy]\n'
        + "".join(f'{k} = "{v}"\n' for k, v in labels["buy"].items())
    )
    flags = ["--model=lr", "--no-trials", "--epochs=2", "--counter=ad_id", "--threads=1"]
    flags += [
        f"--config={folder / 'late.toml'}",
        f"--data={log}",
        f"--model-dir={folder / 'plain'}",
    ]
    assert cli.run(["train", *flags]) == 0
    return folder / "plain"


def purchases(first_day, end_day, known_on):
    return TABLES.rows(first_day, end_day, known_on)["buy"].to_numpy().sum()


@pytest.mark.parametrize("restates", ["every row", "only purchases"])
def test_update_learns_late_purchases_once(plain_run, folder, restates, ctr, tmp_path):
    run, log = shutil.copytree(plain_run, tmp_path / "run"), TABLES.rows(0, 10, known_on=10)
    if restates == "only purchases":
        rows = log.to_pandas()
        is_new = (rows["time"] >= "2024-03-10") | (rows["bought_at"] >= "2024-03-10")
        log = log.filter(is_new.to_numpy())
    night = ["--model-dir", run, "--data", write(log, tmp_path / "night.csv"), "--json"]
    result = ctr("update", "--new-only", *night).json
    assert result["data"]["rows"] == TABLES.rows(9, 10).num_rows
    assert result["late_labels"] == purchases(0, 9, 10) - purchases(0, 9, 9)
    assert result["gate"]["compared"]["new"]["candidate"]["labels"].keys() == {"click", "buy"}
    (tmp_path / "night.csv").touch()
    assert not ctr("update", "--new-only", *night).json["published"]
    rows = pd.read_csv(folder / "tomorrow.csv")
    at_top, buy = (x[-len(rows) :] for x in (TABLES.click_at_top, TABLES.buy_given_click))
    true = expit(logit(at_top) + POSITION_EFFECTS[rows["position"] - 1]) * buy
    scores = predictions(ctr, run, rows, tmp_path)["probability_buy"]
    assert scores.mean() == pytest.approx(true.mean(), rel=0.15)


def test_the_gate_names_the_label_that_is_lost(plain_run, ctr, tmp_path):
    run, day = shutil.copytree(plain_run, tmp_path / "run"), TABLES.rows(9, 12, known_on=12)
    day.to_pandas().assign(buy=0, bought_at=None).to_csv(file := tmp_path / "day.csv", index=False)
    refused = ctr("refresh", "--model-dir", run, "--data", file, "--json", status=3).json
    assert refused["likely_cause"].startswith('for the label "buy", no new row')


def test_no_score_depends_on_a_purchase_that_had_not_arrived(plain_run, ctr, tmp_path):
    def replayed(known_on):
        file = write(TABLES.rows(9, 12, known_on), tmp_path / "rows.csv")
        out = ctr("predict", "--model-dir", plain_run, "--data", file, "--replay").out
        return pd.read_csv(io.StringIO(out))["probability_buy"].to_numpy()

    whole, cut, first_days = replayed(np.inf), replayed(10), TABLES.rows(9, 11).num_rows
    assert (whole[:first_days] == cut[:first_days]).all()  # whose table is of day 10 at the latest
    assert (whole[first_days:] != cut[first_days:]).any()


def test_backtest_gives_each_labels_figures(plain_run, folder, ctr, tmp_path):
    flags = ["--config", folder / "late.toml", "--model=lr", "--no-trials", "--epochs=2"]
    flags += [
        "--data",
        write(TABLES.rows(0, 10), tmp_path / "log.csv"),
        "--model-dir",
        tmp_path / "b",
    ]
    result = ctr("backtest", *flags, "--no-counters", "--first-days=8", "--json").json
    assert all(period["accepted"] for period in result["periods"])
    assert result["labels"]["buy"]["positives"] == purchases(8, 10, np.inf)
    assert result["labels"]["buy"]["updated"]["calibration"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ('label = "click,sale"', 'no column "sale"'),
        ('label = "click,Click"', "names a label twice"),
        (
            'label = "click,buy"\n[labels.bay]\ngiven = "click"',
            "[labels.bay] is none of the labels",
        ),
        ('label = "click,buy"\n[labels.buy]\ngiven = "clik"', 'given "clik" is none of'),
        ('label = "click,buy"\n[labels.buy]\ngiven = "buy"', "would need itself"),
        ('label = "click,buy"\n[labels.click]\ngiven = "buy"', 'but it needs "buy"'),
        ('label = "buy"\n[labels.buy]\ntime = "bought_at"', "needs both time and window"),
        ('label = "buy"\n[labels.buy]\ntime = "bought"\nwindow = "7d"', 'no column "bought"'),
        ('label = "buy"\n[labels.buy]\ntime = "bought_at"\nwindow = 7', "labels.buy.window"),
        ('label = "buy"\ntime = false\n[labels.buy]\ntime = "bought_at"\nwindow = "7d"', "--time"),
        ('label = "buy"\n[labels.buy]\nwindo = "7d"', 'unknown key "labels.buy.windo"'),
        ('label = "click"\ntrain_only = "position"', "as in position=1"),
        ('label = "click"\ntrain_only = "place=1"', 'no column "place"'),
        ('label = "click"\ntrain_only = "position=0"', 'no training row has "0"'),
        ('label = "click"\njoin = "user=users.parquet"', 'no column "user"'),
        ('label = "click"\njoin = "ad_id=users.parquet"', 'users.parquet has no column "ad_id"'),
        ('label = "click"\njoin = "ad_id=lost.csv"', "lost.csv"),
    ],
)
def test_a_mistake_in_the_settings_is_named(options, message, ctr, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(TABLES.rows(0, 1).slice(0, 600), "log.csv")
    pyarrow.parquet.write_table(TABLES.users, "users.parquet")
    Path("ads.toml").write_text(options)
    assert message in ctr("train", "--config=ads.toml", "--data=log.csv", status=2).err


def test_a_label_whose_name_has_a_comma_is_one_label(fit):
    rows = TABLES.rows(0, 1).to_pandas()[["ad_id", "click"]].rename(columns={"click": "a,b"})
    _, result = fit(rows, "--label=a,b")
    assert result.json["data"]["positives"] == rows["a,b"].sum()


def test_fit_takes_several_labels_with_fewer_non_clicks():
    rows = TABLES.rows(0, 4).to_pandas()[["ad_id", "click", "buy"]]
    model = CTRModel("gbdt_lr", trials=False, epochs=2, negative_rate=0.3, threads=1)
    scores = model.fit(rows, ["click", "buy"]).probabilities(rows[["ad_id"]])
    assert list(model.feature_names_in_) == ["ad_id"]
    for name in ("click", "buy"):
        assert scores[f"probability_{name}"].mean() == pytest.approx(rows[name].mean(), rel=0.1)
