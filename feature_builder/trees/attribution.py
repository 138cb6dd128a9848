"""What LightGBM's own model says of each field."""

from pathlib import Path

import lightgbm as lgb
import numpy as np

from feature_builder.errors import Damaged, stored
from feature_builder.forest import Forest


def split_gain(forest: Forest, file: Path) -> list[dict]:
    """Return each field's fraction of the fall in loss over all splits, the largest first."""
    gains = _by_field(forest, _booster(file).feature_importance("gain"))
    total, ranked = sum(gains.values()) or 1, sorted(gains, key=lambda name: -gains[name])
    fractions = [gains[name] / total for name in ranked]
    return [
        {"field": name, "share": fraction, "cumulative": cumulative}
        for name, fraction, cumulative in zip(
            ranked, fractions, np.cumsum(fractions).tolist(), strict=True
        )
    ]


def shap_fractions(forest: Forest, file: Path, inputs: np.ndarray) -> dict[str, float]:
    """Return each field's TreeSHAP value for one row [1, C], as a fraction of the row's margin."""
    values = np.asarray(_booster(file).predict(inputs, pred_contrib=True))[0]
    return _by_field(forest, values[:-1] / (values.sum() or 1))


def _booster(file: Path) -> lgb.Booster:
    with stored(file):
        text = file.read_text()
        if "end of parameters" not in text:  # LightGBM would read past the end
            raise Damaged(file)
        return lgb.Booster(model_str=text)


def _by_field(forest: Forest, by_input: np.ndarray) -> dict[str, float]:
    names = [item.field for item in forest.inputs for _ in range(item.width)]
    sums: dict[str, float] = dict.fromkeys(names, 0.0)
    for name, amount in zip(names, by_input.tolist(), strict=True):
        sums[name] += amount
    return sums
