"""The models of several labels as one. Each reads the same rows, under a scope of its own."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from feature_builder.labels import Label, output_names
from model_fn.core import head
from model_fn.core.batch import Batch, Features, Params


def model_fn(
    features: Features, labels: tf.Tensor, mode: str, params: Params
) -> tf.estimator.EstimatorSpec:
    """`params["labels"]` holds each `Label` with its `model_fn` and that one's own params.

    The usual predictions are those of the first label.
    """
    batch = Batch(features, labels, mode, params)
    if batch.is_training:
        raise ValueError("this model does not train. Train each label's by its own model_fn.")
    known = [label for label, _, _ in params["labels"]]
    logits = {}
    for label, own_fn, own_params in params["labels"]:
        margin = {"margin": features.get(label.array("margin"))}
        scoped = own_params | {"scope": f"{label.key}/", "is_measured": False}
        logit = own_fn(features | margin, labels, mode, scoped).predictions["logit"]
        if (offset := features.get(label.array("offset"))) is not None:
            logit += offset
        logits[label.array("given logit")] = logit
    for label in known:
        logits[label.array("logit")] = _for_each_impression(label, known, logits)
    first = logits[known[0].array("logit")]
    return head.finish(batch, logits, first, outputs=probabilities(known, logits, tf.sigmoid))


def probabilities(
    labels: Sequence[Label], logits: head.Terms, sigmoid: Callable[[tf.Tensor], tf.Tensor]
) -> head.Terms:
    """Return the outputs beside the usual ones."""
    by_key = {label.key: label for label in labels}

    def probability(label: Label) -> tf.Tensor:
        own = sigmoid(logits[label.array("logit")])
        # Rounding must not lift it above the label that it needs.
        return tf.minimum(own, probability(by_key[label.given])) if label.given else own

    outputs = {label.output: probability(label) for label in labels}
    outputs |= {x.given_output: sigmoid(logits[x.array("given logit")]) for x in labels if x.given}
    return {name: outputs[name] for name in output_names(labels)}


def _for_each_impression(label: Label, labels: Sequence[Label], logits: head.Terms) -> tf.Tensor:
    """logit(sigmoid(a) sigmoid(b)) = -log(exp(-a) + exp(-b) + exp(-a - b))"""
    b = logits[label.array("given logit")]
    if not label.given:
        return b
    a = _for_each_impression(next(x for x in labels if x.key == label.given), labels, logits)
    least = tf.minimum(tf.minimum(a, b), a + b)
    return least - tf.math.log(tf.exp(least - a) + tf.exp(least - b) + tf.exp(least - a - b))
