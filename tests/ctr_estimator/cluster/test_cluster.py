"""Clusters of real processes on loopback. They are slow to start, so each test does a lot."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from ctr_estimator.cluster.heartbeats import ChiefHeartbeats, MemberHeartbeats, wait_until
from ctr_estimator.cluster.tasks import Cluster, Task
from ctr_estimator.cluster.validation import ClusterValidator
from ctr_estimator.config import Config
from ctr_estimator.run.directory import RunDir
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import Console
from feature_builder.batch import EncodedBatch
from input_fn.dataset import input_fn
from input_fn.manifest import Prepared
from input_fn.records import RecordWriter
from model_fn import kernels

PATIENCE = 600  # seconds; only a failing test waits that long
CHIEF, WORKER = ("chief", 0), ("worker", 0)
PS, SECOND_PS = ("ps", 0), ("ps", 1)
# For a chief that would otherwise wait 10 or 15 seconds for a task which is known to be gone.
IMPATIENT = {
    "ctr_estimator.cluster.heartbeats._SILENT_SECONDS": 2,
    "ctr_estimator.cluster.server._GRACE_SECONDS": 0.5,
}


def tf_config(cluster, role="chief", index=0):
    return json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})


@pytest.fixture
def logs(small_log):
    return [f"--data={small_log}/train.csv", f"--valid={small_log}/valid.csv"]


def run_with_a_kill_during_the_export(job):
    job.start(CHIEF, WORKER, PS)
    worker = job.processes.pop(WORKER)  # which may end before the export, and is not restarted
    job.wait_for((job.directory / "export").exists)
    job.kill(CHIEF)
    assert not RunDir.open(job.directory).current
    job.start(CHIEF, more=["--cluster-timeout=20"], constants=IMPATIENT)
    assert job.statuses() == {0}, job.errors()
    assert worker.wait(PATIENCE) == 0


def test_a_task_that_never_arrives_is_named_and_the_others_end(new_job, logs):
    job = new_job([CHIEF, WORKER, PS], *logs)
    job.start(PS)
    job.wait_for_ports()
    job.start(CHIEF, more=["--cluster-timeout=3"], constants=IMPATIENT)
    assert job.statuses() == {2}
    for task in (CHIEF, PS):
        assert f"worker 0 ({job.addresses[WORKER]})" in job.err(task)
        assert "did not arrive in 3 s" in job.err(task)
        assert "Traceback" not in job.err(task)


def test_dense_weights_live_on_the_parameter_servers(new_job, logs, example_package, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(example_package))
    ranked = ["--group=device", "--categorical=device", "--metric=gauc"]
    job = new_job([CHIEF, WORKER, PS, SECOND_PS], *logs, *ranked, "--model=nfm", "--epochs=3")
    job.start(CHIEF, WORKER, PS, SECOND_PS)
    assert job.statuses() == {0}, job.errors()
    summary = json.loads(job.out(CHIEF))
    assert summary["valid"]["ne"] < 0.97
    assert summary["valid"]["gauc"] > 0.55
    # The worker scored half of the rows in training, and the chief all of them for the export.
    assert "its part" not in job.err(CHIEF)
    assert summary["valid"] == pytest.approx(summary["epochs"][summary["best_epoch"] - 1]["valid"])
    checkpoint = (
        job.directory / json.loads((job.directory / "run.json").read_text())["progress"]["best"]
    )
    assert len(list(checkpoint.parent.glob(f"{checkpoint.name}.data-*"))) == 2  # none of the chief
    saved = tf.train.load_checkpoint(str(checkpoint))
    assert saved.get_tensor("model/sequential/dense/kernel_2").any()  # which starts at 0
    # Adam has counted the steps of both trainers.
    steps = np.log(saved.get_tensor("beta2_power")) / np.log(0.999)
    assert steps == pytest.approx(saved.get_tensor("global_step"), rel=0.1)


def test_a_cluster_outlives_kills_and_matches_one_machine(new_job, ctr, logs, small_log, tmp_path):
    options = [*logs, "--no-early-stop", "--batch-size=64", "--factor-dim=8"]
    job = new_job([CHIEF, WORKER, PS, SECOND_PS], *options)
    job.start(CHIEF, WORKER, PS, SECOND_PS, more=["--epochs=5"])
    for victim in (WORKER, SECOND_PS):
        job.wait_for_epochs(1)
        job.kill(victim)
        job.start(victim, more=["--epochs=5"])
    assert job.statuses() == {0}, job.errors()

    summary = json.loads(job.out(CHIEF))
    assert [epoch["rows"] for epoch in summary["epochs"]] == [6000] * 5
    assert [version.name for version in (job.directory / "export").iterdir()] == ["1"]
    assert "Going on from the last checkpoint" in job.err(CHIEF)
    assert "trains on 3,000 rows" in job.err(WORKER)
    assert summary["kernel"] == ("stock" if kernels.unavailable() else "fused")
    assert all("no authentication" in job.err(task) for task in job.addresses)
    assert not any(job.out(task) for task in job.processes if task != CHIEF)

    # Each server wrote its own half of the vectors.
    checkpoint = (
        job.directory / json.loads((job.directory / "run.json").read_text())["progress"]["best"]
    )
    sizes = [part.stat().st_size for part in checkpoint.parent.glob(f"{checkpoint.name}.data-*")]
    vectors = tf.train.load_variable(str(checkpoint), "v")
    assert len(sizes) == 2 and min(sizes) > 0.9 * vectors.nbytes  # half, and half an accumulator

    alone = ctr(
        "train", f"--model-dir={tmp_path}/alone", "--no-trials", "--json", "--epochs=5", *options
    )
    assert summary["valid"]["ne"] == pytest.approx(alone.json["valid"]["ne"], rel=0.015)

    where = f"--model-dir={job.directory}"
    scored = ctr("eval", where, f"--data={small_log}/valid.csv", "--json").json
    assert scored["ne"] == pytest.approx(summary["valid"]["ne"], rel=1e-5)
    ctr("export", where)
    resumed = ctr("train", *job.options, "--epochs=6").json["epochs"]
    assert resumed[:5] == summary["epochs"]
    assert resumed[5]["train_ne"] < resumed[2]["train_ne"]


def test_a_small_chief_that_is_killed_exports_what_a_large_worker_learned(new_job, ctr, tmp_path):
    # Each ad is always clicked or never, and is in the rows of one trainer only.
    ads = [f"chief{n % 2}" for n in range(100)] + [f"worker{n // 100}" for n in range(10_000)]
    lines = [f"{int(ad[-1]) % 2},{ad}\n" for ad in ads]
    log = tmp_path / "log.csv"
    log.write_text("label,ad\n" + "".join(lines))
    options = ["--model=lr", f"--data={log}", f"--valid={log}", "--batch-size=50", "--epochs=1"]
    job = new_job([CHIEF, WORKER, PS], *options)
    ctr("prepare", *job.options)
    prepared = Prepared.load(job.directory / "prepared/1")
    in_order = input_fn(prepared.valid, batch_size=len(ads), shuffle=False)
    features, labels = next(in_order.as_numpy_iterator())
    rows = features | {"labels": labels}
    shards = []
    for name, part in (("chief", slice(100)), ("worker", slice(100, None))):
        writer = RecordWriter(prepared.folder / name, prepared.train.slots, None, None, 0)
        writer.add(EncodedBatch({key: rows[key][part] for key in prepared.train.arrays}))
        shards.extend(writer.close().files)
    train = prepared.train.model_copy(update={"files": shards, "file_rows": (100, 10_000)})
    manifest = prepared.manifest.model_copy(update={"train": train})
    Prepared(prepared.schema, manifest, prepared.folder).save()

    run_with_a_kill_during_the_export(job)
    assert "trains on 10,000 rows" in job.err(WORKER)
    summary = json.loads(job.out(CHIEF))
    assert [epoch["rows"] for epoch in summary["epochs"]] == [10_100]
    export = tf.saved_model.load(summary["export"])
    served = export.signatures["serving_default"](ad=tf.constant(ads))["probability"]
    assert np.abs(served - labels).max() < 0.4  # an ad that it had not learned would be near 0.5

    # Again: the end marker of the first time must not end those that come before the chief.
    job.processes.clear()
    job.start(WORKER, PS)
    job.wait_for_ports()
    job.start(CHIEF)
    assert job.statuses() == {0}, job.errors()
    assert json.loads(job.out(CHIEF)) == summary | {"warnings": []}


def test_a_run_moves_to_a_cluster_loses_its_worker_and_is_interrupted(new_job, ctr, logs):
    job = new_job([CHIEF, WORKER, PS], *logs, "--model=fm", "--no-early-stop", "--batch-size=256")
    first = ctr("train", *job.options, "--epochs=2").json["epochs"]
    prepared = Prepared.load(job.directory / "prepared/1")
    # One machine writes one shard. With a copy, the worker has rows too.
    (shard,) = prepared.train.files
    files = (shard, shutil.copy(shard, shard.with_stem("copy")))
    train = prepared.train.model_copy(update={"files": files, "file_rows": (6000, 6000)})
    manifest = prepared.manifest.model_copy(update={"train": train})
    Prepared(prepared.schema, manifest, prepared.folder).save()

    job.start(CHIEF, WORKER, PS, more=["--epochs=100000"])
    job.wait_for_epochs(1)
    worker = job.processes.pop(WORKER)
    worker.terminate()
    assert worker.wait(PATIENCE) == 143
    job.wait_for_epochs(2)
    job.processes[CHIEF].terminate()
    assert job.statuses() == {143}, job.errors()
    assert "worker 0 is gone" in job.err(CHIEF)

    done = job.epochs()
    epochs = ctr("train", *job.options, f"--epochs={done + 1}").json["epochs"]
    assert epochs[:2] == first
    assert [epoch["rows"] for epoch in epochs[2:]] == [12_000] * (done - 1)
    assert max(epoch["train_ne"] for epoch in epochs[2:]) < first[1]["train_ne"]


def test_a_parameter_server_that_stays_dead_is_named(new_job, logs):
    job = new_job([CHIEF, PS], *logs, "--model=lr", "--columns=ad", "--no-early-stop")
    job.start(PS)
    job.wait_for_ports()
    job.start(CHIEF, more=["--epochs=100000", "--cluster-timeout=5"], constants=IMPATIENT)
    job.wait_for_epochs(1)
    job.kill(PS)
    assert job.statuses() == {2}
    assert f"ps 0 ({job.addresses[PS]}) was not heard from" in job.err(CHIEF)


def test_a_chief_that_overwrites_finishes_too_if_killed_during_the_export(new_job, logs):
    options = ["--model=lr", "--epochs=1", "--columns=ad", "--overwrite"]
    job = new_job([CHIEF, WORKER, PS], *logs, *options)
    run_with_a_kill_during_the_export(job)
    summary = json.loads(job.out(CHIEF))
    assert [epoch["rows"] for epoch in summary["epochs"]] == [6000]
    assert tf.saved_model.contains_saved_model(summary["export"])


def test_the_chief_validates_for_a_worker_that_is_alive_but_stalls(trained, tmp_path):
    scorer, console, worker = Scorer.open(trained("lr")), Console(), Task(*WORKER)
    addresses = {Task(*CHIEF): "", worker: ""}  # no port is opened
    config = Config(model_dir=str(tmp_path / "run"))
    with (
        ChiefHeartbeats(config.directory, Cluster(addresses, Task(*CHIEF)), 0.1) as heartbeats,
        MemberHeartbeats(config.directory, Cluster(addresses, worker), PATIENCE),
        RunDir.writing(config.directory, create=config) as run,
    ):
        wait_until(lambda: heartbeats.has_arrived(worker))
        validator = ClusterValidator(heartbeats, 2, run, lambda: None, console)
        valid = scorer.version.data.valid
        metrics = validator.metrics(scorer, scorer.meter, valid)
    assert console.warnings == ["worker 0 is too slow to validate, so the chief does its part."]
    alone = scorer.meter.over(scorer.scored(valid.batches()))
    assert (metrics["rows"], metrics["ne"]) == pytest.approx((alone["rows"], alone["ne"]), rel=1e-5)


NOBODY = {"chief": ["127.0.0.1:1"], "ps": ["127.0.0.1:2"]}  # refused before any is used


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{chief}", "invalid JSON"),
        ("[]", "should be an object"),
        (json.dumps({"cluster": NOBODY}), 'add a "task"'),
        (tf_config(NOBODY, "ps", 1), "ps 1"),
        (tf_config(NOBODY, "boss"), "task.type"),
        (tf_config(NOBODY | {"master": ["127.0.0.1:3"]}), "both"),
        (tf_config(NOBODY | {"boss": ["127.0.0.1:3"]}), "cluster.boss"),
        (tf_config(NOBODY | {"worker": ["127.0.0.1"]}), "host:port"),
        (tf_config(NOBODY | {"worker": NOBODY["ps"]}), "one address"),
        (tf_config({"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}), '"ps"'),
        (tf_config({"worker": ["127.0.0.1:1"], "ps": ["127.0.0.1:2"]}, "ps"), '"chief"'),
    ],
)
def test_a_bad_tf_config_is_one_line(ctr, monkeypatch, tmp_path, text, words):
    monkeypatch.setenv("TF_CONFIG", text)
    (line,) = ctr("train", f"--model-dir={tmp_path}/run", status=2).err.splitlines()
    assert line.startswith("error: TF_CONFIG") and words in line
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "text",
    ["", "{}", *(tf_config({role: ["127.0.0.1:1"]}, role) for role in ("chief", "master"))],
)
def test_a_tf_config_with_no_other_task_is_one_machine(monkeypatch, text):
    monkeypatch.setenv("TF_CONFIG", text)
    assert Cluster.from_environment() is None


def test_other_commands_ignore_tf_config(ctr, trained, small_log, monkeypatch, tmp_path):
    where, log = f"--model-dir={trained('lr')}", f"--data={small_log}/test.csv"
    monkeypatch.setenv("TF_CONFIG", "{any RunConfig that read this would raise}")
    assert ctr("eval", where, log, "--json").json["rows"] == 1003
    assert len(ctr("predict", where, log).out.splitlines()) == 1004
    ctr("export", where, f"--output={tmp_path}")
