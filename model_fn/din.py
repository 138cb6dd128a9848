"""Deep Interest Network (Zhou et al., KDD 2018). L is the length of a history.

The head's lazy L2 is the paper's mini-batch-aware regularisation.
"""

import numpy as np
import tensorflow as tf

from model_fn import fm
from model_fn.core import head, networks
from model_fn.core.batch import Batch
from model_fn.core.entries import Entries

ATTENTION_UNITS = 16


def terms(batch: Batch) -> head.Terms:
    """logit = linear + FM(e) + MLP(e, each pooled history * its candidate).

    A history's e is pooled by attention. An MLP is slow to learn a dot product, so it is given
    the products, and the FM term has them too.
    """
    layout, factors = batch.layout, batch.settings.factor_dim
    names = layout.field_names
    e = dict(zip(names, tf.unstack(batch.field_embeddings(factors), axis=1), strict=True))
    for group in layout.histories:
        lists = {}
        for name in group:  # which are aligned, and so arranged alike
            history, lists[name] = batch.embeddings_within(names.index(name), factors)
        entries = _end_to_end(*lists.values())
        candidate = _end_to_end(*(e[name] for name in group.values()))
        length = layout.slot_fields.count(names.index(name))
        weights = attention(history, entries * length**0.5, candidate, layout.field_count)
        for name, own in lists.items():
            batch.attention[name] = weights
            e[name] = history.by_row(own * weights[..., tf.newaxis])
    pairs = [(name, of) for group in layout.histories for name, of in group.items()]
    products = [e[name] * e[of] * layout.field_count**0.5 for name, of in pairs]
    inputs = networks.flat(batch, tf.stack([*e.values(), *products], axis=1))
    network = networks.logit(networks.mlp(batch, inputs, lambda x: dice(x, batch.is_training)))
    interaction = fm.interaction(tf.stack(list(e.values()), axis=1))
    return {"linear": batch.linear(), "interaction": interaction, "network": network}


def attention(history: Entries, entries: tf.Tensor, candidate: tf.Tensor, fields: int) -> tf.Tensor:
    """Take entries [B, L, D] and the candidate [B, D] to weights [B, L], which start at 1.

    a = 1 + MLP(entry, entry * candidate, candidate). As in the paper, no softmax follows, so the
    pooled vector shows how strong the interest is. Padding is a vector of 0, whatever its weight.
    """
    _, *length, width = entries.shape  # ragged entries have no L
    entries, candidate = entries * fields**0.5, candidate * fields**0.5
    own = _end_to_end(entries, entries * history.each_entry(candidate))
    hidden = networks.dense(tf.reshape(own, [-1, 2 * width]), ATTENTION_UNITS, "attention")
    hidden = tf.reshape(hidden, [-1, *length, ATTENTION_UNITS])
    hidden += history.each_entry(networks.dense(candidate, ATTENTION_UNITS, "candidate"))
    scores = networks.logit(tf.reshape(tf.nn.relu(hidden), [-1, ATTENTION_UNITS]))
    return 1 + tf.reshape(scores, [-1, *length])


def dice(x: tf.Tensor, is_training: bool) -> tf.Tensor:
    """A PReLU that bends with the data: p x + (1 - p) alpha x, for p = sigmoid(normalised x)."""
    normalised = tf.keras.layers.BatchNormalization(center=False, scale=False, name="dice")
    p = tf.sigmoid(normalised(x, training=is_training))
    alpha = tf.Variable(np.zeros(x.shape[1], np.float32), name="alpha")
    return x * (p + (1 - p) * alpha)


def _end_to_end(*vectors: tf.Tensor) -> tf.Tensor:
    return tf.concat(vectors, axis=vectors[0].shape.rank - 1)  # tf2onnx fails on an axis of -1


model_fn = head.build(terms)
