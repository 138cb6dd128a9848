"""Each row is new once, whatever becomes of its file. The oracle gives each row a serial number."""

import itertools
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from deltalake import DeltaTable, write_deltalake

from ctr_estimator.config import make_config
from ctr_estimator.run.directory import RunDir
from ctr_estimator.system.console import Console
from ctr_estimator.train import train
from ctr_estimator.update.new_rows import find_new_rows
from ctr_estimator.update.reading import Reader
from input_fn import ledger as ledgers
from input_fn.ledger import Ledger

START = 1_714_521_600  # of a day


def rows_of(day, count=300, users=10**6):
    """With few `users`, most rows have many equals."""
    random = np.random.default_rng([day + 9, count])
    return pd.DataFrame(
        {
            "ts": START + 86400 * day + random.integers(86400, size=count),
            "user_id": random.integers(users, size=count),
            "price": random.integers(3, size=count) + 0.5,
            "paid": random.random(count) < 0.5,
            "tags": [["a", "b"][:n] for n in random.integers(1, 3, size=count)],
            "label": 1 * (random.random(count) < 0.3),
        }
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    pd.concat([rows_of(-2), rows_of(-1)]).to_parquet(folder / "log.parquet", index=False)
    for name, options in {
        "clock": {"counters": False},
        "no clock": {"time": False, "ignore": "ts"},
    }.items():
        paths = {"data": folder / "log.parquet", "model_dir": folder / name}
        config = make_config({"model": "lr", "trials": False, "epochs": 1} | paths | options)
        train(config, Console(), export=False)
    return folder


class Job:
    """The ledger's part of a nightly job, in which the periods named as bad are refused."""

    def __init__(self, run, folder):
        self.logs, self.console = folder / "logs", Console()
        self._run, self._folder, self._numbers = RunDir.open(run), folder, itertools.count()
        self.ledger = Ledger()
        self.logs.mkdir()

    def write(self, name, rows):
        file = self.logs / name
        rows.to_parquet(file, index=False) if file.suffix == ".parquet" else rows.to_csv(
            file, index=False
        )
        os.utime(file, ns=(0, next(self._numbers)))

    def replace_all(self, files):
        shutil.rmtree(self.logs)
        self.logs.mkdir()
        for name, rows in files.items():
            self.write(name, rows)

    def night(self, is_bad=False, force=False):
        """Return the number of new rows."""
        scratch = self._folder / f"night{next(self._numbers)}"
        scratch.mkdir()
        self.reader = Reader(self._run, {}, scratch, self.console)
        self.new = find_new_rows(
            self.ledger, [str(self.logs)], self.reader, "skip", force, self.console
        )
        count = sum(len(period.rows) for period in self.new.periods)
        for period in self.new.periods:
            period.set_aside("bad", self.ledger.updates) if is_bad else period.mark_learned(None)
        self.new.ledger.updates += bool(count) and not is_bad
        self.new.ledger_now().save(scratch / "ledger")
        self.ledger = Ledger.load(scratch / "ledger")
        return count


@pytest.fixture(params=["clock", "no clock"])
def job(runs, request, tmp_path):
    return Job(runs / request.param, tmp_path)


@pytest.mark.parametrize("users", [10**6, 4])
def test_whatever_becomes_of_the_files_each_row_is_new_once(job, users):
    random, files = np.random.default_rng(users), {}
    for night in range(24):
        new, names = rows_of(night // 2, 200 + night, users), list(files)
        name = f"{night}.{random.choice(['csv', 'parquet', 'csv.gz'])}"
        change = random.choice(["grow", "compact", "rename", "shuffle", "expire"]) if files else ""
        if change == "grow":
            name, new_rows = names[-1], pd.concat([files[names[-1]], new])
        elif change == "compact":  # into two files, with tonight's rows among the others
            everything = pd.concat([*files.values(), new]).sample(frac=1, random_state=night)
            files, new_rows = {f"c{night}.parquet": everything[:150]}, everything[150:]
        else:
            new_rows = new
        if change == "rename":
            files[f"r{night}.csv"] = files.pop(names[0])
        elif change == "shuffle":
            files[names[0]] = files[names[0]].sample(frac=1, random_state=night)
        elif change == "expire":
            del files[names[0]]
        before, files = {file.name for file in job.logs.iterdir()}, files | {name: new_rows}
        for gone in before - files.keys():
            (job.logs / gone).unlink()
        for each in files.keys() - before | {name, *(names[:1] if change == "shuffle" else ())}:
            job.write(each, files[each])
        assert job.night() == len(new), (night, change)


def test_a_night_with_nothing_new_reads_no_file(job):
    job.write("a.csv", rows_of(0))
    assert (job.night(), job.night(), job.reader.files) == (300, 0, [])


def test_equal_rows_count_but_a_copy_of_a_file_does_not(job):
    rows = rows_of(0)
    job.write("a.csv", pd.concat([rows, rows[:5]]))
    assert job.night() == 305
    job.write("a.csv", pd.concat([rows, rows[:5], rows[:7]]))
    assert job.night() == 7
    shutil.copy(job.logs / "a.csv", job.logs / "copy.csv")
    assert job.night() == 0


def test_a_restatement_that_drops_rows_and_corrects_labels_has_only_its_late_rows(job):
    rows = rows_of(0)
    job.write("a.csv", rows)
    job.night()
    corrected = rows.assign(label=rows.label | (rows.index < 20), loaded_at="later")[:280]
    job.replace_all({"b.parquet": pd.concat([corrected, rows_of(0, 11)])})
    assert job.night() == 11


def test_exports_that_overlap_in_time(runs, tmp_path):
    job, rows = Job(runs / "clock", tmp_path), rows_of(0, 1000).sort_values("ts")
    job.write("first.csv", rows[:600])
    job.night()
    job.write("second.csv", rows[500:])
    assert job.night() == 400


def test_a_delta_table_that_is_optimised_and_loses_rows(job):
    for day in range(3):
        write_deltalake(job.logs, rows_of(day), mode="append")
        assert job.night() == 300
    DeltaTable(job.logs).optimize.compact()
    DeltaTable(job.logs).delete("user_id < 100000")
    write_deltalake(job.logs, rows_of(3, 50), mode="append")
    assert job.night() == 50


def test_refused_rows_stay_aside_through_a_compaction_until_mended_or_forced(job):
    good, bad, worse = rows_of(0), rows_of(1), rows_of(3)
    job.write("1.csv", bad.assign(label=0))
    assert (job.night(is_bad=True), job.night()) == (300, 0)
    job.replace_all({"all.parquet": pd.concat([good, bad.assign(label=0)])})
    assert (job.night(), [part.rows for part in job.ledger.set_aside]) == (300, [300])
    job.write("3.csv", worse)
    job.night(is_bad=True)
    job.write("4.csv", rows_of(4, 10))
    assert job.night(force=True) == 310  # but not the day that later updates have passed by
    job.write("all.parquet", pd.concat([good, bad]))
    assert (job.night(), job.ledger.set_aside) == (300, [])


def test_a_file_that_cannot_be_read_is_set_aside_until_it_changes(job):
    job.write("good.csv", rows_of(0))
    job.write("cut.parquet", rows_of(1))
    os.truncate(job.logs / "cut.parquet", 999)
    assert job.night() == 300 and "cut short" in job.new.unreadable[str(job.logs / "cut.parquet")]
    assert (job.night(), job.new.unreadable, len(job.ledger.set_aside)) == (0, {}, 1)
    job.write("cut.parquet", rows_of(1))
    assert (job.night(), job.ledger.set_aside) == (300, [])


def test_rows_whose_hashes_are_forgotten_are_still_not_new(job, monkeypatch):
    monkeypatch.setattr(ledgers, "MOST_HASHES", 700)
    days = [rows_of(day) for day in range(4)]
    for day, rows in enumerate(days):
        job.write(f"{day}.csv", rows)
        job.night()
    assert sum(part.rows for part in job.ledger.parts if part.hashes is not None) == 600
    job.write("late.csv", rows_of(0, 9))
    assert job.night() == 9
    job.replace_all({"old.csv": pd.concat([*days, rows_of(0, 9)]), "new.csv": rows_of(4, 20)})
    assert (job.night(), job.console.warnings) == (20, [])
    job.write("old.csv", pd.concat([*days, rows_of(0, 9), rows_of(1, 5)]))
    assert job.night() == 0 and "too old" in job.console.warnings[0]
