"""Test NE of every model with no tuning flags, beside peers that were tuned on validation rows.

python benchmarks/quality.py DATA_DIR [--models lr,fm] [--sets census]

DATA_DIR holds a folder for each set, with its train, valid and test files or folders.
"""

import argparse
import json
import tempfile
from pathlib import Path

from measure import logs_in, ours, print_header, print_row

MODELS = "lr,poly2,fm,mf,ffm,mlr,gbdt,gbdt_lr,gbdt_ffm,fwfm,deepfm,dcn,din"
# Test NE, recorded once: each peer had a small grid search and early stopping on `valid`.
PEERS = {
    "scikit-learn LR": {"criteo": 0.8545, "census": 0.5313, "amazon": 0.7728},
    "xLearn FM": {"criteo": 0.8544, "census": 0.5320, "amazon": 0.7589},
    "xLearn FFM": {"criteo": 0.8510, "census": 0.5259, "amazon": 0.7421},
    "LightGBM": {"criteo": 0.8554, "census": 0.4978, "amazon": 0.7596, "news": 0.8425},
    "DeepCTR-Torch DeepFM": {"beauty": 0.8271},
}
PEER_OF = {
    "lr": "scikit-learn LR",
    "fm": "xLearn FM",
    "ffm": "xLearn FFM",
    "gbdt": "LightGBM",
}
READING = {
    "criteo": ["--format=criteo"],
    "news": ["--ignore=impression_id", "--no-counters"],
    "beauty": ["--history=item_history=item_id", "--history=category_history=category_id"],
}
DEEP_MODELS = ("fwfm", "deepfm", "dcn", "din")
MF_COLUMNS = {"amazon": "MGR_ID,RESOURCE"}  # only a set with a user and an item suits `mf`


def test_metrics(folder: Path, model: str) -> dict[str, float]:
    flags = logs_in(folder) + READING.get(folder.name, [])
    if folder.name == "news" and model in DEEP_MODELS:
        flags.append("--history=history=article_id")
    if model == "mf":
        flags.append(f"--columns={MF_COLUMNS[folder.name]}")
    with tempfile.TemporaryDirectory() as run:
        process = ours("train", f"--model={model}", f"--model-dir={run}", *flags)
    return json.loads(process.out)["test"] | {"seconds": process.seconds}


def against_peer(name: str, model: str, ne: float) -> str:
    peers = {peer: by_set[name] for peer, by_set in PEERS.items() if name in by_set}
    if not peers:
        return ""
    peer_ne = peers[PEER_OF[model]] if PEER_OF.get(model) in peers else min(peers.values())
    return f"{ne / peer_ne - 1:+.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--models", default=MODELS)
    parser.add_argument("--sets", default="criteo,census,amazon,news,beauty")
    arguments = parser.parse_args()
    measured = ("test NE", "AUC", "calibration", "seconds")
    print_header("set", "model", *measured, "against the peer")
    for name in arguments.sets.split(","):
        for model in arguments.models.split(","):
            if model == "mf" and name not in MF_COLUMNS:
                continue
            if model == "din" and name not in ("news", "beauty"):
                continue
            test = test_metrics(arguments.data_dir / name, model)
            layouts = {"ne": ".4f", "auc": ".4f", "calibration": ".3f", "seconds": ".0f"}
            own = [format(test[key], layout) for key, layout in layouts.items()]
            print_row(name, f"`{model}`", *own, against_peer(name, model, test["ne"]))


if __name__ == "__main__":
    main()
