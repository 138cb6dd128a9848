"""Logistic regression."""

from model_fn.core import head
from model_fn.core.batch import Batch
from model_fn.core.fused import Kernel


def terms(batch: Batch) -> head.Terms:
    """Return the named parts of the logit, each [B]. The head sums them and adds the bias."""
    return {"linear": batch.linear()}


model_fn = head.build(terms, Kernel("lr", terms=lambda linear, _: [linear]))
