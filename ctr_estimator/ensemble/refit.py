"""Keep the last steps of the logit up to date through an update."""

import numpy as np
from scipy.special import expit

from ctr_estimator.ensemble.blend import balancing_shift, blended
from ctr_estimator.ensemble.calibration import (
    FEWEST_FOR_ISOTONIC,
    blended_logits,
    calibrated,
    calibration_method,
    served_logits,
    trust_in,
    unseen_ids_of,
    with_unseen_shifts,
)
from ctr_estimator.run.version import Version
from feature_builder.batch import MISSING, EncodedBatch
from model_fn.output import Output
from model_fn.settings import Settings


def refitted(version: Version, rows: EncodedBatch) -> Output:
    """Fit the blend and the calibration anew, on rows that were scored before they were learned.

    Too few rows leave them as they are.
    """
    settings, config = version.model.settings, version.run.state.config
    if rows.scarcer_outcome < FEWEST_FOR_ISOTONIC or not np.isfinite(rows["learned"]).all():
        return settings.output
    schema, shift = version.model.schema, settings.sampling_shift
    output = blended(rows, blended_logits(version), shift, settings.output)
    output = with_unseen_shifts(output, rows, shift, unseen_ids_of(version))
    if method := calibration_method(config, rows):
        output = calibrated(output, rows, shift, method)
    # The shifts of missing columns are fitted last, and only on enough rows.
    missing = [
        each for each in settings.output.unseen_shifts if schema.local_ids[each[1]] == MISSING
    ]
    return output.model_copy(update={"unseen_shifts": (*output.unseen_shifts, *missing)})


def at_level_of_logits(rows: EncodedBatch, output: Output, logits: np.ndarray) -> Output:
    """Move to the level at which the rows' mean score is that of some other logits."""
    own = served_logits(rows, output, 0.0)
    if not np.isfinite(own).all():
        return output
    return output.moved_by(balancing_shift(own, rows["weights"], expit(logits)))


def at_level_of(rows: EncodedBatch, output: Output, settings: Settings) -> Output:
    """Move from the level that the model has toward that of the latest rows, which it has scored.

    It moves as far as their clicks are evidence for.
    """
    if not (rows.scarcer_outcome and np.isfinite(rows["learned"]).all()):
        return settings.output
    logits = served_logits(rows, output, settings.sampling_shift)
    as_it_is = expit(served_logits(rows, settings.output, settings.sampling_shift))
    start, end = (balancing_shift(logits, rows["weights"], x) for x in (as_it_is, rows["labels"]))
    return output.moved_by(start + trust_in(end - start, rows, may_jump=True) * (end - start))
