"""What LightGBM's own model says of each column."""

import lightgbm as lgb
import numpy as np

from ctr_estimator.loop.probe import Probe
from feature_builder.features import build_features
from feature_builder.numbers import Decimal
from input_fn.feed import Encoder, Notes
from input_fn.source import Block


def split_gain(probe: Probe) -> list[dict]:
    """Return each field's share of the fall in loss over all splits, the largest first."""
    gains = _by_field(probe, _booster(probe).feature_importance("gain"))
    total, ranked = sum(gains.values()) or 1, sorted(gains, key=lambda name: -gains[name])
    shares = [gains[name] / total for name in ranked]
    return [
        {"field": name, "share": share, "cumulative": cumulative}
        for name, share, cumulative in zip(ranked, shares, np.cumsum(shares).tolist(), strict=True)
    ]


def shap_values(probe: Probe, row: Block, decimal: Decimal | None) -> dict[str, float]:
    """Return how far each field moves one row's margin from the trees' mean (TreeSHAP)."""
    forest, features, booster = probe.schema.forest, build_features(probe.schema), _booster(probe)
    assert forest
    with Encoder(
        probe.schema, Notes(), lambda raw: features.tree_inputs(raw, forest.inputs)
    ) as run:
        ((_, inputs),) = run.run(row, decimal)
    values = np.asarray(booster.predict(inputs, pred_contrib=True))[0]
    # These are sums of raw leaves, which a forest averages and `sigmoid` steepens.
    whole, margin = values.sum(), probe.encode(row, decimal)["margin"].item()
    return _by_field(probe, values[:-1] * (margin / whole if whole else 1))


def _booster(probe: Probe) -> lgb.Booster:
    return lgb.Booster(model_str=(probe.prepared_folder / "lightgbm.txt").read_text())


def _by_field(probe: Probe, by_input: np.ndarray) -> dict[str, float]:
    assert probe.schema.forest
    names = [item.field for item in probe.schema.forest.inputs for _ in range(item.width)]
    sums: dict[str, float] = dict.fromkeys(names, 0.0)
    for name, amount in zip(names, by_input.tolist(), strict=True):
        sums[name] += amount
    return sums
