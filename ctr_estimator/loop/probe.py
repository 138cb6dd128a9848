"""A run's exported model, opened so that rows can be changed between encoding and scoring."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cached_property
from typing import Self

import numpy as np
import tensorflow as tf

from ctr_estimator.loop.held_out import HeldOut
from ctr_estimator.scoring import Scores
from ctr_estimator.trained import Trained
from feature_builder.errors import InputError
from feature_builder.features import build_features
from feature_builder.numbers import Decimal
from input_fn.dataset import input_fn
from input_fn.feed import Encoder, Notes, session_config
from input_fn.prepared import Prepared
from input_fn.records import Records, Rows
from input_fn.source import Block
from model_fn import model_fn_of
from model_fn.metrics import entropy


class Probe:
    def __init__(self, trained: Trained) -> None:
        self.trained, self.engine, self.schema = trained, trained.engine, trained.engine.schema
        self.entropy, self.notes = entropy(self.engine.layout.click_rate), Notes()
        self.prepared_folder = trained.run.path / trained.run.finished_model().prepared
        self._open = ExitStack()
        with tf.Graph().as_default():
            placeholder, shape = tf.compat.v1.placeholder, [None, len(self.slot_fields)]
            self._inputs = {
                "ids": placeholder(tf.int32, shape),
                "values": placeholder(tf.float32, shape),
            }
            if self.schema.forest:
                self._inputs["margin"] = placeholder(tf.float32, [None])
            params = {"layout": self.engine.layout, "settings": self.engine.settings}
            mode = tf.estimator.ModeKeys.PREDICT
            spec = model_fn_of(self.engine.model)(self._inputs, None, mode, params)
            self._outputs = spec.predictions
            self._session = tf.compat.v1.Session(config=session_config())
            self._open.callback(self._session.close)
            saver = tf.compat.v1.train.Saver(allow_empty=True)
            saver.restore(self._session, str(trained.checkpoint))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    @cached_property
    def slot_fields(self) -> np.ndarray:
        return np.array(self.engine.layout.slot_fields)

    @cached_property
    def slots(self) -> dict[str, np.ndarray]:
        """The slots of each field, tree leaves aside."""
        return {
            field.name: np.flatnonzero(self.slot_fields == place)
            for place, field in enumerate(self.schema.fields)
            if field.encoding != "leaf"
        }

    @cached_property
    def validation_records(self) -> Records:
        records = Prepared.load(self.prepared_folder).valid
        if not records.rows:
            raise InputError(f"{self.trained.run.path} keeps no validation rows. Pass --data.")
        return records

    def table(self, name: str) -> np.ndarray:
        return tf.train.load_variable(str(self.trained.checkpoint), name)

    def encode(self, block: Block, decimal: Decimal | None) -> Rows:
        return joined(encoded for _, encoded in self._encoder.run(block, decimal))

    def score(self, rows: Rows) -> Scores:
        """Return the served logit, the learned one, and the model's named terms."""
        step = self.engine.rows_at_once
        feeds = (
            {tensor: rows[name][start : start + step] for name, tensor in self._inputs.items()}
            for start in range(0, len(rows["ids"]), step)
        )
        return joined(self._session.run(self._outputs, feed) for feed in feeds)

    def batches(self, held_out: HeldOut) -> Iterator[Rows]:
        """Yield all of the rows, in order, with their labels and weights."""
        if held_out.parts is None:
            size = self.engine.rows_at_once
            dataset = input_fn(self.validation_records, batch_size=size, shuffle=False)
            for features, labels in dataset.as_numpy_iterator():
                yield features | {"labels": labels}
            return
        for part in held_out.parts():
            if not part.weights.any():
                continue
            for run, encoded in self._encoder.run(part.block, held_out.decimal):
                rows = encoded | {"labels": part.labels[run], "weights": part.weights[run]}
                if (used := part.weights[run] > 0).any():
                    yield taken(rows, used)

    @cached_property
    def _encoder(self) -> Encoder:
        encode = build_features(self.schema).encode
        return self._open.enter_context(Encoder(self.schema, self.notes, encode))


def joined(parts: Iterable[Rows]) -> Rows:
    listed = list(parts)
    return {name: np.concatenate([part[name] for part in listed]) for name in listed[0]}


def taken(rows: Rows, chosen: np.ndarray) -> Rows:
    return {name: array[chosen] for name, array in rows.items()}


def log_losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    logits = logits.astype(float)
    return np.logaddexp(0, logits) - labels * logits
