"""The ONNX export. This file imports none of the optional packages, so that it can ask for them."""

import importlib
from pathlib import Path

from ctr_estimator.config import Config
from ctr_estimator.estimator import Model
from ctr_estimator.export.columns import ONNX_FILE
from ctr_estimator.run.version import Version
from feature_builder.errors import InputError, needing_extra
from feature_builder.labels import output_names
from feature_builder.receiver import IDS
from feature_builder.schema import Schema

_OUTPUTS = ("probability", "logit", IDS)


def add_to(saved_model: Path, version: Version) -> None:
    """Put the ONNX file in a SavedModel's folder, and check that the two score alike."""
    _check_schema(version.model.schema)
    from ctr_estimator.export.onnx.check import check_scores
    from ctr_estimator.export.onnx.model import write_onnx

    write_onnx(version.model, version.checkpoint, saved_model / ONNX_FILE, version.tables.keyed)
    check_scores(version, saved_model)


def check_options(config: Config) -> None:
    """Refuse what can be known before the log is read."""
    _check_packages()
    from feature_builder.ops.onnx import cannot_hash

    for name, given in config.features.items():
        if given.hash_buckets and not given.cross:
            raise cannot_hash(name)


def check_model(model: Model) -> None:
    """Refuse before training whatever else `add_to` could not convert."""
    _check_schema(model.schema)
    from ctr_estimator.export.onnx.check import opened
    from ctr_estimator.export.onnx.model import graph_of

    opened(graph_of(model).SerializeToString())


def _check_schema(schema: Schema) -> None:
    _check_packages()
    for column, name in schema.input_names().items():
        if name in (*_OUTPUTS, *output_names(schema.labels)):
            raise InputError(
                f'column "{column}" has the name of an output, which ONNX does not allow. Rename '
                "the column, or pass --no-onnx."
            )


def _check_packages() -> None:
    with needing_extra("onnx", "--onnx"):
        for package in ("onnx", "onnxruntime", "tf2onnx"):
            importlib.import_module(package)
