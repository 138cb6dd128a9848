"""What the metrics measure logits against. Nothing here imports TensorFlow."""

import math

# AUC comes from a histogram whose bins are even in asinh((logit - prior) / FINE): about 1e-7 wide
# at the prior logit, and 1e-5 of the distance from it elsewhere, so they follow any click rate.
BINS = 1 << 21
FINE, FARTHEST = 0.01, 100.0
HALF_RANGE = math.asinh(FARTHEST / FINE)
CURVE_POINTS = 1001


def entropy(rate: float) -> float:
    return -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate))


def logit_of(rate: float) -> float:
    return math.log(rate / (1 - rate))
