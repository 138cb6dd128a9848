"""Several trained models as one. Each member reads the same rows, under a scope of its own."""

import tensorflow as tf

from model_fn.core import head
from model_fn.core.batch import Batch, Features, Params
from model_fn.registry import spec_of


def model_fn(
    features: Features, labels: tf.Tensor, mode: str, params: Params
) -> tf.estimator.EstimatorSpec:
    """Its terms are the members' logits, which `Settings.output` weighs by their names."""
    batch = Batch(features, labels, mode, params)
    if batch.is_training:
        raise ValueError("a blend does not train. Train each member by its own model_fn.")
    logits = {}
    for name in batch.settings.members:
        own = {"settings": batch.settings.part(name), "scope": f"{batch.scope}{name}/"}
        spec = spec_of(name).load()(features, labels, mode, params | own | {"is_measured": False})
        logits[name] = spec.predictions["learned"]
        batch.attention |= head.attention_of(spec.predictions)
    return head.finish(batch, logits, tf.add_n(list(logits.values())) / len(logits))
