"""The content of a run directory's `run.json`. Paths are relative to the directory."""

import math
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel

from ctr_estimator.config import Config, Metric
from model_fn.settings import Settings

FORMAT = 4

# Numbers, or None where undefined. With several labels, "labels" has each one's by its name.
Metrics = dict[str, Any]


def whole_if_near(count: float) -> int | float:
    """Rows count by their weight, so a count may be a fraction."""
    return round(count) if math.isclose(count, round(count), rel_tol=1e-7, abs_tol=1e-6) else count


def shortfall(metrics: Metrics, metric: Metric) -> float:
    """Return how far a metric is from perfect, so that lower is better for every one of them."""
    if (value := metrics.get(metric)) is None:
        return math.inf
    return value if metric == "ne" else 1 - value


class Epoch(BaseModel):
    """The training between two validations: an epoch, or a part of one."""

    epoch: int | float  # the epochs done by its end
    rows: int
    seconds: float  # of training alone
    train_ne: float  # each row is scored before it is learned
    valid: Metrics


class Trial(BaseModel):
    changes: dict[str, int | float]
    valid_ne: float | None  # None if it diverged
    value: float | None = None  # of the run's metric, at the same validation


class Progress(BaseModel):
    epochs: list[Epoch] = []
    # The rows, seconds, weight and summed loss since the latest validation.
    partial: tuple[int, float, float, float] = (0, 0.0, 0.0, 0.0)
    latest: str | None = None  # the checkpoint to resume from
    best: str | None = None
    best_epoch: int | float = 0

    @property
    def done(self) -> int | float:
        """The epochs trained by the latest validation."""
        return self.epochs[-1].epoch if self.epochs else 0

    @property
    def rows_validated(self) -> int:
        """The rows of the epoch under way that came before the latest validation."""
        return sum(each.rows for each in self.epochs if each.epoch > int(self.done))

    def shortfalls(self, metric: Metric) -> list[float]:
        return [shortfall(epoch.valid, metric) for epoch in self.epochs]

    def best_valid(self, metric: Metric) -> Metrics:
        """Return the earliest of the best validations. Without any, there are no metrics."""
        validations = (epoch.valid for epoch in self.epochs)
        return min(validations, key=lambda valid: shortfall(valid, metric), default={})


class LearnedFile(BaseModel, frozen=True):
    path: str
    sha256: str
    stamp: str | None = None  # its size and time, if it is in object storage


class Update(BaseModel):
    rows: int | float
    new_ids: int
    expired_ids: int = 0
    progressive_ne: float


class Comparison(BaseModel):
    """Two versions on the same rows."""

    current: Metrics
    candidate: Metrics


class Verdict(BaseModel):
    passed: bool
    reasons: list[str]
    compared: dict[str, Comparison]  # by the rows: "earlier", and "valid" or "new"


class Published(BaseModel):
    """A version: all that scoring and the next update need. Its export is `export/<number>`."""

    number: int = 0  # stays 0 in a study's trial, which has no export
    time: datetime | None = None
    made_by: Literal["train", "update", "promote", "refresh", "rollback", "export", "unknown"]
    parent: int | None = None
    training: int = 0  # the key in `State.trainings` of the `train` that its model began with
    updates: int = 0  # since then
    files: list[str] = []  # whose new rows it learned
    sha256s: list[str] = []  # of every file that it has learned, if it has no ledger
    prepared: str | None  # these three are None once its weights are no longer kept
    checkpoint: str | None
    settings: Settings | None
    table: str | None = (
        None  # the folder of its counters and side tables, if that is not `prepared`
    )
    valid: Metrics | None = None
    test: Metrics | None = None
    update: Update | None = None
    gate: Verdict | None = None
    is_pending: bool = False  # it counts only if its export has appeared

    @property
    def export(self) -> str:
        return f"export/{self.number}"

    @property
    def is_copy(self) -> bool:
        """Whether it is its parent's model under a new number."""
        return self.made_by in ("refresh", "rollback", "export")

    @property
    def table_folder(self) -> str:
        return str(self.table or self.prepared)

    @property
    def lasting_number(self) -> int:
        """What a later version calls its parent. The record of a refresh is soon forgotten."""
        return self.parent if self.made_by == "refresh" and self.parent else self.number

    def again(self, made_by: str, **changes: Any) -> "Published":
        """Return the record of a new version of the same model."""
        same = self.model_dump(exclude={"number", "time", "files", "update", "gate"})
        own = {"made_by": made_by, "parent": self.lasting_number}
        return Published.model_validate(same | own | changes)


class Learning(BaseModel):
    """How far one model has come."""

    trials: list[Trial] = []
    settings: Settings | None = None  # what the defaults and trials came to
    progress: Progress = Progress()


class Member(Learning):
    seconds: float = 0  # of its search and its epochs, or of growing its trees
    bytes: int = 0  # of what it would add to an export


class Training(Learning):
    """What one `train` was given, and how far it has come."""

    config: Config
    data_format: str | None = None
    files: dict[str, list[tuple[str, str]]] = {}  # by option: each file's hash and name
    learned: list[LearnedFile] = []
    sha256s: list[str] = []  # as in `Published`
    warm_start_version: int | None = None
    prepared: str | None = None
    # By "ffm" or, with labels, by "buy" or "buy/ffm".
    members: dict[str, Member] = {}  # its own `progress` then names only their joint checkpoint

    def learning_of(self, member: str) -> Learning:
        return self.members[member] if member else self

    @property
    def curves(self) -> dict[str, Progress]:
        """By model."""
        own = {name: member.progress for name, member in self.members.items()}
        return own or {self.config.model: self.progress}

    @property
    def has_checkpoint(self) -> bool:
        return any(progress.latest for progress in self.curves.values())


class LatestLedger(BaseModel):
    """The ledger that was written last, and the version that was current then."""

    folder: str
    version: int
    checkpoint: str | None
    training: int


class State(Training):
    """Its own fields of `Training` are those of the current model."""

    format: int = FORMAT
    trainings: dict[int, Training] = {}  # once `promote` has brought in another run's
    versions: list[Published] = []  # the oldest first; see `RunDir.history` for earlier ones
    history_bytes: int = 0
    last_number: int = 0  # the highest that was ever given out
    latest_ledger: LatestLedger | None = None
    was_updated: bool = False  # or promoted to, so that `train` can add no epochs
    keep_versions: int = 5
    onnx: bool = False  # whether new versions get an ONNX file

    @property
    def training(self) -> Training:
        return Training(**{key: getattr(self, key) for key in Training.model_fields})

    def follow(self, version: Published) -> None:
        """Take on the config, the logs and the trees of a version's own `train`."""
        for key, value in self.trainings.get(version.training, ()):
            setattr(self, key, value)

    def version(self, number: int | None) -> Published | None:
        return next((each for each in self.versions if each.number == number), None)

    def original(self, version: Published) -> Published:
        """Return the first version that had this one's model."""
        while version.is_copy and (parent := self.version(version.parent)):
            version = parent
        return version

    def take_note_of(self, current: Published) -> None:
        """An update or a promotion ends `train`, and brings a ledger of its own."""
        if current.made_by in ("update", "promote"):
            self.was_updated, latest = True, self.latest_ledger
            is_noted = latest and (
                latest.version > current.number or latest.checkpoint == current.checkpoint
            )
            if not (is_noted or current.sha256s):
                self.note_ledger(str(current.prepared), current)

    def note_ledger(self, folder: str, current: Published) -> None:
        self.latest_ledger = LatestLedger(
            folder=folder,
            version=current.number,
            checkpoint=current.checkpoint,
            training=current.training,
        )

    def forget_old_weights(self) -> None:
        """Keep the newest model, the one that `rollback` would go to, and then the latest."""
        newest = self.versions[-1]
        earlier = self.version(self.original(newest).parent) or newest
        order = (each.checkpoint for each in (newest, earlier, *reversed(self.versions)))
        kept = list(dict.fromkeys(filter(None, order)))[: self.keep_versions]
        for version in self.versions:
            if version.checkpoint not in kept:
                version.prepared = version.checkpoint = version.settings = version.table = None
                version.sha256s = []
        in_use = {version.training for version in self.versions if version.checkpoint}
        self.trainings = {key: own for key, own in self.trainings.items() if key in in_use}
