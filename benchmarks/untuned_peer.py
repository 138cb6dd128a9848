"""Train a peer with its defaults on a log with no clock, and print its test NE.

python benchmarks/untuned_peer.py catboost|autogluon|lightgbm|xlearn FOLDER THREADS

Each stops early on the validation rows. The script writes its files in the working directory.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
FEWEST_ROWS = 10  # of a value that gets an id in xLearn


def read(folder: Path) -> list[pd.DataFrame]:
    """Return the training, validation and test rows, with their categories as text."""
    options = {"sep": "\t", "names": CRITEO} if folder.name == "criteo" else {}
    parts = [pd.read_csv(next(folder.glob(f"{x}*")), **options) for x in ("train", "valid", "test")]
    names = parts[0].select_dtypes(exclude="number").columns
    if folder.name == "amazon":  # whose numbers are all codes
        names = parts[0].columns.drop("label")
    return [part.assign(**{n: part[n].fillna("").astype(str) for n in names}) for part in parts]


def categories(rows: pd.DataFrame) -> list[str]:
    return list(rows.select_dtypes(exclude="number"))


def catboost(parts: list[pd.DataFrame], threads: int) -> np.ndarray:
    from catboost import CatBoostClassifier, Pool

    train, valid, test = (Pool(x.drop(columns="label"), x["label"], categories(x)) for x in parts)
    model = CatBoostClassifier(thread_count=threads, verbose=False).fit(train, eval_set=valid)
    return model.predict_proba(test)[:, 1]


def autogluon(parts: list[pd.DataFrame], threads: int) -> np.ndarray:
    from autogluon.tabular import TabularPredictor

    predictor = TabularPredictor("label", eval_metric="log_loss", verbosity=0)
    networks = ["NN_TORCH", "FASTAI"]
    predictor.fit(*parts[:2], time_limit=300, num_cpus=threads, excluded_model_types=networks)
    return predictor.predict_proba(parts[2])[1].to_numpy()


def lightgbm(parts: list[pd.DataFrame], threads: int) -> np.ndarray:
    import lightgbm as lgb

    types = {name: pd.CategoricalDtype(parts[0][name].unique()) for name in categories(parts[0])}
    x = [part.drop(columns="label").astype(types) for part in parts]
    train, valid = (lgb.Dataset(x[n], parts[n]["label"]) for n in (0, 1))
    given = {"objective": "binary", "num_threads": threads, "early_stopping_round": 30}
    return lgb.train(given | {"verbosity": -1}, train, 1000, [valid]).predict(x[2])


def xlearn(parts: list[pd.DataFrame], threads: int) -> np.ndarray:
    """FFM, with numbers binned by the square of their logarithm, as for Criteo's challenge."""
    import xlearn as xl

    rows, first_id = pd.concat(parts, ignore_index=True), 0
    lines = rows.pop("label").astype(str)
    for field, (name, cells) in enumerate(rows.items()):
        if name not in categories(rows):
            cells = cells.where(cells <= 2, np.floor(np.log(cells.clip(lower=2)) ** 2) + 3)
        counts = cells[: len(parts[0])].value_counts(dropna=False)
        known = counts.index[counts >= FEWEST_ROWS]
        ids = pd.Series(first_id + 1 + known.get_indexer(cells))
        lines, first_id = lines + f" {field}:" + ids.astype(str) + ":1", first_id + 1 + len(known)
    ends = np.cumsum([len(part) for part in parts])
    for file, own in zip(
        ("train", "valid", "test"), np.split(lines.to_numpy(), ends), strict=False
    ):
        Path(file).write_text("\n".join(own) + "\n")
    model = xl.create_ffm()
    model.setTrain("train"), model.setValidate("valid"), model.setTest("test"), model.setSigmoid()
    model.fit({"task": "binary", "epoch": 50, "nthread": threads}, "model")
    model.predict("model", "scores")
    return np.loadtxt("scores")


def main() -> None:
    peers = {peer.__name__: peer for peer in (catboost, autogluon, lightgbm, xlearn)}
    parts = read(Path(sys.argv[2]))
    p, rate = peers[sys.argv[1]](parts, int(sys.argv[3])), parts[0]["label"].mean()
    loss = -np.mean(np.log(np.where(parts[2]["label"], p, 1 - p).clip(1e-15)))
    print("\n", loss / -(rate * np.log(rate) + (1 - rate) * np.log1p(-rate)))


if __name__ == "__main__":
    main()
