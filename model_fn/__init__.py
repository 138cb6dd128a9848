"""One `model_fn` a model, on one shared head."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple


class Model(NamedTuple):
    module: str  # holds its `model_fn`
    trees: bool = False  # whether its data is prepared with a forest


MODELS = {
    "lr": Model("lr"),
    "poly2": Model("poly2"),
    "fm": Model("fm"),
    "mf": Model("fm"),
    "ffm": Model("ffm"),
    "gbdt": Model("gbdt", trees=True),
    "gbdt_lr": Model("lr", trees=True),
    "gbdt_ffm": Model("ffm", trees=True),
    "mlr": Model("mlr"),
}


def model_fn_of(name: str) -> Callable[..., Any]:
    """Import a model only when it is wanted, as that imports TensorFlow."""
    return importlib.import_module(f"model_fn.{MODELS[name].module}").model_fn
