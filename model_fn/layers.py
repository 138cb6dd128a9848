"""Keras layers for a network of your own. They share their arithmetic with the `model_fn`s.

A layer takes one of:

- dense floats [B, N], in which column i is feature i;
- integer ids [B, S] below `input_dim`;
- the pair (ids, values), both [B, S], as `build_features` gives them.

It returns activation(bias + linear + interaction), [B, 1].
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from model_fn import ffm, fm
from model_fn.core.entries import Padded


class _Factorized(tf.keras.layers.Layer):
    def __init__(
        self,
        factor_dim: int = 4,
        input_dim: int | None = None,
        activation: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if factor_dim < 1:
            raise ValueError(f"factor_dim is {factor_dim}, expected 1 or more.")
        self.factor_dim, self.input_dim = factor_dim, input_dim
        self.activation = tf.keras.activations.get(activation)

    def build(self, input_shape: Any) -> None:
        is_pair = isinstance(input_shape[0], tf.TensorShape | tuple | list)
        slots = (input_shape[0] if is_pair else input_shape)[-1]
        size, start = self.input_dim or slots, tf.keras.initializers.RandomNormal(stddev=0.1)
        self.bias = self.add_weight("bias", [1], initializer="zeros")
        self.w = self.add_weight("w", [size], initializer="zeros")
        self.v = self.add_weight("v", [size, self._vector_width(slots)], initializer=start)

    def call(self, inputs: Any) -> tf.Tensor:
        if isinstance(inputs, tuple | list):
            ids, values = inputs
        elif self.input_dim and (inputs.dtype.is_integer or inputs.shape[-1] != self.input_dim):
            ids, values = inputs, tf.ones_like(inputs)
        else:
            ids, values = None, inputs
        if ids is None:
            ids = tf.range(values.shape[-1])[tf.newaxis]  # one row, which every row shares
        elif not self.input_dim:
            raise ValueError("ids need input_dim, the number of distinct ids.")
        ids, values = tf.cast(ids, tf.int32), tf.cast(values, self.compute_dtype)
        linear = tf.reduce_sum(tf.gather(self.w, ids) * values, axis=1)
        interaction = self._interaction(tf.gather(self.v, ids) * values[:, :, tf.newaxis])
        return self.activation((linear + interaction)[:, tf.newaxis] + self.bias)

    def get_config(self) -> dict[str, Any]:
        activation = tf.keras.activations.serialize(self.activation)
        own = {"factor_dim": self.factor_dim, "input_dim": self.input_dim, "activation": activation}
        return super().get_config() | own

    def _vector_width(self, slots: int) -> int:
        raise NotImplementedError

    def _interaction(self, vx: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError


@tf.keras.utils.register_keras_serializable("ctr_estimator")
class FM(_Factorized):
    """A factorization machine. Its weights are `bias` [1], `w` [N] and `v` [N, K]."""

    def _vector_width(self, slots: int) -> int:
        return self.factor_dim

    def _interaction(self, vx: tf.Tensor) -> tf.Tensor:
        return fm.interaction(vx)


@tf.keras.utils.register_keras_serializable("ctr_estimator")
class FFM(_Factorized):
    """A field-aware factorization machine. Its weights are `bias`, `w` [N] and `v` [N, F K].

    `fields` gives the field of each input column, counted from 0. By default each has its own.
    """

    def __init__(self, *args: Any, fields: Sequence[int] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fields = None if fields is None else [int(field) for field in fields]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"fields": self.fields and list(self.fields)}

    def _vector_width(self, slots: int) -> int:
        if self.fields and (len(self.fields) != slots or min(self.fields) < 0):
            raise ValueError(f"fields must give a number from 0 up for each of {slots} columns.")
        return (max(self.fields or [slots - 1]) + 1) * self.factor_dim

    def _interaction(self, vx: tf.Tensor) -> tf.Tensor:
        return ffm.interaction(vx, Padded(self.fields or range(vx.shape[1])))
