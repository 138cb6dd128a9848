"""Write a version as a SavedModel, with the files that tell a server how to use it."""

import os
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

from ctr_estimator.export import onnx
from ctr_estimator.export.columns import (
    COLUMNS_FILE,
    ExportedColumn,
    ExportedColumns,
    ExportedInput,
)
from ctr_estimator.export.tables import write_assets
from ctr_estimator.run import files, names
from ctr_estimator.run.description import click_label
from ctr_estimator.run.version import Version
from feature_builder.batch import MISSING, RARE
from feature_builder.features import watched_slots
from feature_builder.kinds import Form
from feature_builder.parsing.cells import VALUES_SUFFIX
from feature_builder.receiver import IDS, missing_row, serving_input_receiver
from feature_builder.schema import Schema

_WARMUP = "tf_serving_warmup_requests"


def export_version(version: Version, folder: Path, with_onnx: bool) -> Path:
    """Write to a folder outside the run. A server that watches it sees only a whole version."""
    names.check_folder_name(folder, "--output")
    names.refuse_run_file(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".draft", dir=folder) as draft:
        saved = write_saved_model(version, Path(draft), with_onnx)
        numbered = saved.rename(files.next_number(folder))
    files.flush([folder])
    return numbered


def write_saved_model(version: Version, draft: Path, with_onnx: bool) -> Path:
    """Return the SavedModel's folder, which is inside the empty folder `draft`."""
    model = version.model.with_settings(fused=False)
    write_warmup(draft / _WARMUP, missing_row(model.schema))
    write_assets(draft, version.tables.keyed)
    columns = _describe_columns(version)
    (draft / COLUMNS_FILE).write_text(columns.model_dump_json(indent=1), encoding="utf-8")
    written = model.estimator(draft).export_saved_model(
        str(draft),
        lambda: serving_input_receiver(model.schema, model.layout.is_mostly_padding, draft),
        assets_extra={name: str(draft / name) for name in (_WARMUP, COLUMNS_FILE)},
        checkpoint_path=str(version.checkpoint),
    )
    saved = Path(os.fsdecode(written))
    if with_onnx:
        onnx.add_to(saved, version)
    files.flush([*saved.rglob("*"), saved])
    return saved


def write_warmup(path: Path, inputs: dict[str, np.ndarray]) -> None:
    """Write the one request that TF Serving replays before a version takes traffic."""
    log = PredictionLog()
    log.predict_log.request.model_spec.signature_name = "serving_default"
    for name, array in inputs.items():
        log.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(array))
    with tf.io.TFRecordWriter(str(path)) as writer:
        writer.write(log.SerializeToString(deterministic=True))


def known_columns(version: Version) -> list[str]:
    """Return what a request may hold: the columns of the version's logs, used or not.

    The options name some of them even in a run that was stored without `log_columns`.
    """
    schema, config = version.model.schema, version.run.state.config
    roles = (
        *config.label_columns,
        config.weight,
        config.impressions,
        config.group,
        config.time or None,
    )
    named = [*(config.names or ()), *config.ignore, *filter(None, roles)]
    inputs = schema.input_names()
    return list(dict.fromkeys([*inputs, *inputs.values(), *schema.log_columns, *named]))


def describe_inputs(schema: Schema) -> dict[str, ExportedInput]:
    inputs = {}
    for column in schema.input_columns:
        inputs[column.input_name] = ExportedInput(
            kind=column.kind,
            form=column.form.value,
            column=column.name,
            length=column.slots if column.form is Form.VECTOR else None,
            aligned_with=column.list_format.aligned_with,
            example_type=column.example_type,
            text_to_parse=column.text_to_parse,
            definition=column.model_dump(mode="json"),
        )
        if column.has_values:
            inputs[column.input_name + VALUES_SUFFIX] = ExportedInput(
                kind=column.kind,
                form="values",
                column=column.name + VALUES_SUFFIX,
                values_of=column.input_name,
                example_type="float32",
            )
    return inputs


def _describe_columns(version: Version) -> ExportedColumns:
    schema, profile = version.model.schema, version.profile
    slots = watched_slots(schema, schema.layout().is_mostly_padding)
    watched = {
        column: ExportedColumn(
            slots=(slots[field.name].start, slots[field.name].stop),
            missing_id=field.ids[MISSING],
            unseen_id=None if field.vocabulary is None else field.ids[RARE],
            expected_missing=profile[field.name].training.missing,
            expected_unseen=profile[field.name].unseen,
        )
        for column, field in schema.column_fields.items()
    }
    inputs = describe_inputs(schema)
    used = {*inputs, *(each.column for each in inputs.values())}
    unused = [name for name in known_columns(version) if name not in used]
    return ExportedColumns(
        inputs=inputs,
        columns=watched,
        unused=unused,
        click=click_label(version.run),
        counted_until=version.counts.dated if version.counts else None,
        ids_tensor=f"{IDS}:0",
    )
