"""A run directory of format 4 keeps working. runs/README.md describes it."""

import io
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

STORED = Path(__file__).parent / "runs/format-4-auto-ads"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


def scores(ctr, run, data, *flags):
    return pd.read_csv(io.StringIO(ctr("predict", "--model-dir", run, "--data", data, *flags).out))


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_gives_the_same_scores(ctr, run, version):
    found = scores(ctr, run, run / "rows.csv", f"--model-version={version}")
    for label in ("click", "buy"):
        expected = pd.read_csv(run / "rows.csv")[f"expected_{label}_{version}"]
        np.testing.assert_allclose(found[f"probability_{label}"], expected, atol=1e-6)


def test_it_refreshes_and_then_updates_with_a_newer_side_table(ctr, run, tmp_path):
    rows, later = pd.read_csv(run / "rows.csv"), ("--model-dir", run, "--data", run / "rows.csv")
    assert ctr("refresh", *later, "--json").json["data"]["rows"] == len(rows)

    ads = pd.read_csv(run / "ads.csv")
    ads.loc[len(ads)], ads.loc[len(ads)] = ("cheap", "games", 5), ("dear", "games", 99)
    ads.to_csv(newer := tmp_path / "ads.csv", index=False)
    result = ctr("update", *later, "--join", f"ad_id={newer}", "--new-only", "--json").json
    assert result["published"]
    assert result["data"]["rows"] == len(rows)
    rows.head(2).assign(ad_id=["cheap", "dear"]).to_csv(new := tmp_path / "new.csv", index=False)
    assert "side table" not in ctr("predict", "--model-dir", run, "--data", new).err
    assert (
        "side table" in ctr("predict", "--model-dir", run, "--data", new, "--model-version=2").err
    )
