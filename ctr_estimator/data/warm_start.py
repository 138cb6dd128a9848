"""The columns and vocabularies that `train --warm-start` takes from another run."""

import dataclasses
from pathlib import Path
from typing import Self

from ctr_estimator.run.directory import RunDir
from ctr_estimator.run.ledgers import current_ledger
from ctr_estimator.run.version import Version
from ctr_estimator.system.console import Console
from feature_builder.errors import InputError
from feature_builder.inference.extend import grow_schema, review_later_log, without_trees
from feature_builder.inference.infer import Inferred
from feature_builder.labels import keys_for
from feature_builder.options import SchemaOptions
from feature_builder.schema import Schema
from input_fn.ledger import Ledger
from input_fn.prepare.count import Counted

_TRACE = 1e-6  # the count of an id that only the earlier run has met: known, but of no weight


def warm_start_source(run: RunDir, member: str = "") -> Version | None:
    """Return the very version whose vocabularies the run's data was prepared with.

    A member that it had dropped has no source, and starts anew.
    """
    if not run.state.config.warm_start:
        return None
    other = RunDir.open(Path(run.state.config.warm_start))
    version = Version.of(other, run.state.warm_start_version)
    parts = [version, *version.labels.values()]
    parts += [own for part in parts for own in part.members.values()]
    return next((part for part in parts if part.member == member), None)


@dataclasses.dataclass(frozen=True)
class WarmStart:
    version: Version  # of the earlier run
    options: SchemaOptions  # of the new one

    @classmethod
    def open(cls, folder: Path, options: SchemaOptions) -> Self:
        return cls(Version.current(RunDir.open(folder)), options)

    def inherited_schema(self, counted: Counted) -> Inferred:
        """The click rate and the ids' counts are the new log's, and any trees are grown anew."""
        old, totals = without_trees(self.version.model.schema), counted.totals
        counts, log = counted.of_columns(old), (totals.train_rows, totals.train_clicks)
        old = dataclasses.replace(old, counts=_TRACE * (old.counts > 0), rows=log[0], clicks=log[1])
        old = dataclasses.replace(old, min_count=self.options.min_count or old.min_count, labels=())
        schema = grow_schema(old, counts, self.options).with_log_columns(counted.present)
        return Inferred(schema, review_later_log(schema, counts, self.options))

    def check_labels(self, schema: Schema) -> None:
        old, new = ([own.name for own in x.labels] for x in (self.version.model.schema, schema))
        if keys_for(old) != keys_for(new):
            raise InputError(
                f"--warm-start keeps the labels of {self.version.run.path}, and whether they are "
                "late or have --train-only. Leave those options out."
            )

    def pass_on_ledger(self, folder: Path, has_valid: bool, console: Console) -> None:
        """What the source has learned is in the weights, so `update` must not learn it again."""
        own, inherited = Ledger.load(folder), current_ledger(self.version.run)
        learned = {part.digest for part in inherited.parts if not part.cause}
        if not has_valid and (both := [part for part in own.parts if part.digest in learned]):
            console.warn(
                f"{self.version.run.path} has learned {both[-1].file or 'this log'} already, so "
                "rows held out of it flatter the model. Pass a later log as --valid."
            )
        own.take_over(inherited, inherited.parts, hashes_alike=True)
        own.save(folder)
