"""Make a candidate from the current version and some new rows, and put it before the gate."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ctr_estimator.config import Config
from ctr_estimator.data.fingerprints import is_one_of
from ctr_estimator.ensemble.blend import balancing_shift
from ctr_estimator.ensemble.calibration import served_logits, trust_in, with_fitted_output
from ctr_estimator.ensemble.joining import joined_labels
from ctr_estimator.ensemble.refit import at_level_of, at_level_of_logits, refitted
from ctr_estimator.run.migrations.ledger import encoded_held_out
from ctr_estimator.run.state import Update, Verdict, whole_if_near
from ctr_estimator.run.version import Version
from ctr_estimator.scoring.drift import Drift, Figures
from ctr_estimator.scoring.scorer import Scorer
from ctr_estimator.system.console import Console
from ctr_estimator.update import gate
from ctr_estimator.update.held_out import Division, seed_of
from ctr_estimator.update.inspection import Inspection
from ctr_estimator.update.learning import Learned, learn
from ctr_estimator.update.preparation import prepare
from ctr_estimator.update.reading import Reader
from feature_builder.batch import EncodedBatch
from feature_builder.inference.extend import earlier_ids, id_changes
from feature_builder.parsing.numbers import Decimal
from feature_builder.parsing.zones import DAY
from feature_builder.ragged import looked_up
from input_fn.manifest import Prepared
from input_fn.records import Records
from model_fn.output import Output

_HALF_LIFE = 1.0  # days, of a period's say in the level
_NO_OTHER_CAUSE = (
    "the new rows teach otherwise than earlier ones. Check how their labels were joined."
)


@dataclass(frozen=True)
class Candidate:
    version: Version
    update: Update
    verdict: Verdict
    drift: Figures  # of the new rows
    cause: str  # the likeliest one of a refusal


def make_candidate(
    current: Scorer, reader: Reader, rows: Division, periods: Sequence[Inspection]
) -> Candidate:
    version, console = current.version, reader.console
    drift = Drift(version)
    for each in periods:
        each.add_to(drift)
    figures = drift.report(console, with_leaks=False) if periods else {}
    prepared, last = prepare(version, reader, rows, _today(version, periods, reader.config))
    learned, rivals = {}, {}
    for key, scorer in current.by_label.items():
        learned[key], rivals[key] = _learn_label(scorer, reader, rows, periods, prepared, last)
    candidate = (first := next(iter(learned.values()))).version
    if prepared.schema.labels:
        checkpoint = f"checkpoints/model.ckpt-update{prepared.folder.name}"
        versions = {key: own.version for key, own in learned.items()}
        candidate = joined_labels(versions, prepared.schema, checkpoint)
    faults = [fault for each in periods for fault in each.faults]
    changes = [f'column "{name}" has changed: {how}.' for name, how in drift.changes().items()]
    ids = id_changes(version.model.schema, prepared.schema)
    return Candidate(
        candidate,
        Update(
            rows=whole_if_near(sum(each.weight for each in periods)),
            new_ids=ids.new,
            expired_ids=ids.expired,
            progressive_ne=first.progressive_ne,
        ),
        gate.judge(current.by_label, rivals, faults, reader.config),
        figures,
        [*faults, *changes, _NO_OTHER_CAUSE][0],
    )


def _learn_label(
    current: Scorer,
    reader: Reader,
    rows: Division,
    periods: Sequence[Inspection],
    prepared: Prepared,
    last: Records | None,
) -> tuple[Learned, dict[str, gate.Rivals]]:
    """Return one label's candidate with its output fitted, and the rows to judge it on."""
    version, decimal, console = current.version, reader.config.decimal, reader.console
    label, earlier = current.schema.label, None
    if rows.earlier and (before := gate.scored(current, rows.earlier, decimal)):
        schema = prepared.schema.of_label(label) if label else prepared.schema
        earlier = gate.encoded(schema, rows.earlier, decimal)
    elif earlier := _stored_encoded(version, reader):
        before = earlier | current.score(earlier)
    learned = learn(current, prepared, last, earlier, seed_of(version), console)
    scorer = Scorer(learned.version)
    output = _fitted_output(scorer, periods, bool(rows.valid), decimal, console)
    if label and label.delay:
        # Young rows have few labels yet, so the level goes by the restated ones too.
        recent = periods[-1].sample if periods else rows.earlier
        if recent and (old := gate.scored(current, recent, decimal)):
            target = old["logit"] + _lasting_gap(current, prepared.of_label(label))
            output = at_level_of_logits(gate.scored(scorer, recent, decimal), output, target)

    def served(scores: EncodedBatch) -> EncodedBatch:
        shift = version.model.settings.sampling_shift
        return scores | {"logit": served_logits(scores, output, shift)}

    rivals = {"earlier": gate.Rivals(before, served(learned.earlier))} if learned.earlier else {}
    if rows.to_judge_on and (old := gate.scored(current, rows.to_judge_on, decimal)):
        new = gate.scored(scorer, rows.to_judge_on, decimal)
        rivals["new" if rows.fresh else "valid"] = gate.Rivals(old, served(new))
    model = scorer.model.with_settings(output=output)
    return learned._replace(version=dataclasses.replace(learned.version, model=model)), rivals


def _lasting_gap(current: Scorer, prepared: Prepared) -> float:
    """How far the rows to learn are from the current level, so far as that is evidence."""
    earlier, _ = earlier_ids(current.schema, prepared.schema)
    parts = [
        {"labels": own["labels"], "weights": own["weights"]}
        | {"logit": current.score(own | {"ids": looked_up(earlier, own["ids"])})["logit"]}
        for own in prepared.train.batches()
    ]
    if not parts or not (rows := EncodedBatch.joined(parts)).scarcer_outcome:
        return 0.0
    gap = balancing_shift(rows["logit"].astype(float), rows["weights"], rows["labels"])
    return trust_in(gap, rows, may_jump=True) * gap


def _today(current: Version, periods: Sequence[Inspection], config: Config) -> float:
    """Return the day by which ids age.

    With no clock, an update may stand for an hour or a week. The user's own limit counts updates.
    """
    undated = current.record.updates if config.expire_after else time.time() / DAY
    return max(
        (each.period.day for each in periods if each.period.day is not None), default=undated
    )


def _stored_encoded(version: Version, reader: Reader) -> EncodedBatch | None:
    """A version with no ledger may have encoded rows to be judged on, unless their log has come."""
    learned = version.record.sha256s
    validation = {digest for digest, _ in version.run.state.files.get("valid", ())}
    if not learned or not validation.isdisjoint(learned):
        return None
    if any(is_one_of(file, validation) for file in reader.files):
        return None
    rows, most = encoded_held_out(version.data), gate.most_rows(version.model.layout)
    return rows and gate.without_groups(rows.taken(slice(-most, None)))


def _fitted_output(
    candidate: Scorer,
    periods: Sequence[Inspection],
    has_valid: bool,
    decimal: Decimal | None,
    console: Console,
) -> Output:
    """The current version had not learned the new rows, so its scores show what to expect."""
    version, config = candidate.version, candidate.version.run.state.config
    if has_valid and config.calibrate:
        return with_fitted_output(version, version.data, console).model.settings.output
    key = label.key if (label := candidate.schema.label) else ""
    newest = max((each.period.day or 0 for each in periods), default=0)
    before, after = [], []
    for each in periods:
        age = 0 if each.period.day is None else newest - each.period.day
        period, rows = each.period.of_label(key), each.by_label[key]
        if period and (say := 0.5 ** (age / _HALF_LIFE)) > 0.01:
            weights = rows["weights"] * say * period.weight / rows["weights"].sum()
            before.append(rows | {"weights": weights})
            after.append(gate.scored(candidate, each.sample, decimal) | {"weights": weights})
    if not before:
        return version.model.settings.output
    output = refitted(version, EncodedBatch.joined(before))
    return at_level_of(EncodedBatch.joined(after), output, version.model.settings)
