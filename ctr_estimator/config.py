"""Every option of `train`, as a flag and as a key of a TOML file.

Each declares what it affects. Ask `options_affecting` or `OPTIONS`, and keep no list of names.
"""

import math
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import tomli_w
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from feature_builder.errors import InputError, suggestion
from feature_builder.options import FeatureOptions, SchemaOptions
from model_fn.registry import DEFAULT_MODEL, DEFAULT_WITHOUT_FIELDS, ModelSpec, model_names, spec_of
from model_fn.settings import Optimizer, Settings

Format = Literal["csv", "criteo", "jsonl", "parquet", "orc", "tfrecord", "libffm", "libsvm", "vw"]
Metric = Literal["ne", "auc", "gauc", "ndcg_10"]

_THREADS = "By default, every core that the CPU quota allows, up to 16."
_EXPIRE_AFTER = "30d"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_NEVER = 2**31 - 1
_SHORTEST_REFRESH = 300  # seconds
_CRITEO_KINDS = {f"I{n}": "numeric" for n in range(1, 14)} | {
    f"C{n}": "categorical" for n in range(1, 27)
}


def _paths(value: Any) -> Any:
    return [str(path) for path in value] if isinstance(value, list | tuple) else [str(value)]


def split_names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _names(value: Any) -> Any:
    return split_names(value) if isinstance(value, str) else value


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float | Path) else value


def _label(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else _text(value)


def _clock(value: Any) -> Any:
    """False asks for no clock, and true for the usual choice."""
    return (None if value else False) if isinstance(value, bool) else _text(value)


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _pairs(value: Any) -> Any:
    """Take "list=column,..." or a TOML table."""
    if isinstance(value, dict):
        return [f"{name}={of}" for name, of in value.items()]
    return _names(value)


def _joins(value: Any) -> Any:
    """A path may have commas."""
    if isinstance(value, dict) and not all(isinstance(x, str | Path) for x in value.values()):
        raise ValueError("expected the path of each table. Save a frame to a Parquet file first")
    return [value] if isinstance(value, str) else _pairs(value)


def _is_among(name: str, names: Iterable[str | None]) -> bool:
    """A column may be named in any letter case."""
    return name.casefold() in {each.casefold() for each in names if each}


def seconds_in(duration: str) -> float:
    """Read a duration such as 5m, 1.5h or 30d. "never" is endless."""
    if (text := duration.strip().lower()) == "never":
        return math.inf
    found = re.fullmatch(r"(\d+\.?\d*) *(s|sec|second|m|min|minute|h|hr|hour|d|day|w|week)s?", text)
    if not found or not float(found[1]) or text.endswith("ms"):
        raise ValueError("expected a duration with its unit, such as 5m, 1h or 30d")
    return float(found[1]) * _SECONDS[found[2][0]]


def _checked_duration(duration: str) -> str:
    seconds_in(duration)
    return duration


def _widths(value: Any) -> Any:
    return [value] if isinstance(value, int) else _names(value)


Paths = Annotated[tuple[str, ...], BeforeValidator(_paths)]
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Text = Annotated[str, BeforeValidator(_text)]
Duration = Annotated[str, BeforeValidator(_text), AfterValidator(_checked_duration)]
_Width = Annotated[int, Field(ge=1, le=8192)]
_AnyCase = BeforeValidator(_lower)


Effect = Literal[
    "paths",  # where the logs and the run are. A log is known by its content, and may move
    "data",  # the prepared data
    "model",  # what is learned from that data
    "length",  # how far training goes, so a resumed run may go further
    "versions",  # which versions are published and kept, and in what form
    "machine",  # how this machine does the work
    "invocation",  # the same, but for one command alone: it is never stored
]
# Whether a warm start takes the option from its source run. A "fixed" one cannot be overridden,
# as it decides the serving inputs or the shapes of the weights.
Inherit = Literal["yes", "no", "fixed"]


@dataclass(frozen=True)
class Declaration:
    affects: Effect
    inherit: Inherit
    single_run: bool  # `compare`, `tune` and `study` have no flag for it


def _option(
    affects: Effect,
    help_: str | None,
    default: Any = None,
    *,
    inherit: Inherit = "yes",
    single_run: bool = False,
    **limits: Any,
) -> Any:
    """An option with no help has no flag, and is set in a config file."""
    if affects in ("paths", "machine", "invocation"):
        inherit = "no"
    field = Field(default, description=help_, exclude=affects == "invocation", **limits)
    field.metadata.append(Declaration(affects, inherit, single_run))
    return field


def declarations(options: type[BaseModel]) -> dict[str, Declaration]:
    found = {}
    for key, field in options.model_fields.items():
        if not (own := [each for each in field.metadata if isinstance(each, Declaration)]):
            raise TypeError(f"the option {key} must say what it affects. Make it with _option().")
        found[key] = own[0]
    return found


class LabelOptions(BaseModel, frozen=True, extra="forbid"):
    """The table `[labels.NAME]`."""

    given: Text | None = None  # the label that it needs, as a purchase needs a click
    time: Text | None = None  # the column that says when it arrived
    window: Duration | None = None  # how long that may take
    positive: Text | None = None  # by default, as --positive


class NegativeRates(NamedTuple):
    of_split: float
    of_models: float


class Reading(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """How to read a log. Later commands remember these, and may override them."""

    format: Annotated[Format | None, _AnyCase] = _option(
        "data", "By default, from the file's name."
    )
    names: Names | None = _option("data", "Column names, for a file with no header.")
    label: Annotated[str, BeforeValidator(_label)] = _option(
        "data", "The label column, or several, such as click,buy.", "label"
    )
    positive: Text | None = _option("data", "The label that means a click, where it is not plain.")
    weight: Text | None = _option("data", "A column of row weights.")
    impressions: Text | None = _option(
        "data", "A column of impressions; the label then counts clicks."
    )
    decimal: Literal[".", ","] | None = _option(
        "data", "The decimal mark, where numbers do not show it.", inherit="no"
    )
    skip_bad_rows: bool = _option(
        "data", "Drop malformed rows, and report how many.", False, inherit="no"
    )


class Checking(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """What new rows must pass."""

    gate_calibration: float = _option(
        "versions",
        "Refuse an update whose calibration is off by this factor.",
        1.25,
        single_run=True,
        gt=1,
    )
    gate_signal: float = _option(
        "versions",
        "Refuse new rows on which less than this fraction is left of the AUC above 0.5.",
        0.4,
        single_run=True,
        ge=0,
        le=1,
    )


class Publishing(Checking, frozen=True):
    """What an update must pass, and what is kept of earlier versions."""

    gate_ne_rise: float = _option(
        "versions", "Refuse an update whose NE rises by this fraction.", 0.02, single_run=True, ge=0
    )
    expire_after: Duration | None = _option(
        "versions",
        f"Updates drop the ids not seen for so long, or never. By default, {_EXPIRE_AFTER}.",
        single_run=True,
    )
    keep_versions: int | None = _option(
        "versions",
        "Keep the weights of so many versions, from now on. At first, 5.",
        single_run=True,
        ge=1,
    )
    keep_exports: int | None = _option(
        "versions",
        "Delete all but so many exports. By default, none.",
        inherit="no",
        single_run=True,
        ge=1,
    )

    @property
    def expire_after_days(self) -> float | None:
        days = seconds_in(self.expire_after or _EXPIRE_AFTER) / _SECONDS["d"]
        return days if math.isfinite(days) else None


class Joining(BaseModel, frozen=True, extra="forbid"):
    join: Annotated[tuple[str, ...], BeforeValidator(_joins)] = _option(
        "data", "KEY=PATH: add the columns of a side table, by this key. May be repeated.", ()
    )

    @property
    def joins(self) -> dict[str, str]:
        """By key, the table's path."""
        found: dict[str, str] = {}
        for pair in self.join:
            key, _, path = map(str.strip, pair.partition("="))
            if not key or not path or _is_among(key, found):
                raise ValueError(
                    f'--join "{pair}" must give a column one table, as in user_id=users.parquet'
                )
            found[key] = path
        return found


class Refreshing(Reading, Joining, Checking, frozen=True):
    """The options of `refresh`."""


class Updating(Reading, Joining, Publishing, frozen=True):
    """The options of `update`."""

    threads: int | None = _option("machine", _THREADS, ge=1, le=256)


class LogOptions(Reading, Joining, frozen=True):
    """The logs, how they are read, and which of their rows are used and held out."""

    data: Paths = _option(
        "paths", "Training log, on disk or at an address. By default, a synthetic one.", ()
    )
    valid: Paths = _option("paths", "Validation log. Without it, rows of --data are held out.", ())
    valid_share: float = _option(
        "data", "The fraction of rows held out without --valid.", 0.1, gt=0, le=0.5
    )
    time: Annotated[str | Literal[False] | None, BeforeValidator(_clock)] = _option(
        "data", "The column that says when each row happened. By default, one that plainly does."
    )
    group: Text | None = _option(
        "data", "Rank within this column's groups, and split by whole groups."
    )
    sample_rate: float = _option(
        "data", "The fraction of all rows kept for training.", 1.0, gt=0, le=1
    )
    # Only the rows from one `time` up to another, or, without `time`, between two row numbers.
    window: tuple[float, float] | None = _option("data", None, inherit="no")
    # As if --data lacked these files, and the rows of these days, counted from 1970.
    without_files: Paths = _option("data", None, (), inherit="no")
    without_days: tuple[int, ...] = _option("data", None, (), inherit="no")
    seed: int = _option("data", "Seeds the split, the shuffle and the weights.", 0, ge=0, lt=2**31)
    features: dict[str, FeatureOptions] = _option("data", None, {}, inherit="fixed")
    # Only the log can tell `--label a,b` from one column. If they are two, the rest come here.
    more_labels: Names = _option("data", None, ())
    labels: dict[str, LabelOptions] = _option("data", None, {})
    known_until: float | None = _option("data", None, inherit="no")  # as if no later label had come
    train_only: Annotated[tuple[str, ...], BeforeValidator(_pairs)] = _option(
        "data",
        "COLUMN=VALUE: learn the effect of a column that requests lack, and score at this value.",
        (),
    )

    @property
    def label_names(self) -> list[str]:
        return [self.label, *self.more_labels]

    @property
    def has_label_models(self) -> bool:
        """Whether each label has a model of its own, as all do but one plain label."""
        return bool(self.more_labels or self.labels or self.train_only)

    @property
    def label_columns(self) -> list[str]:
        """Those of the labels, and those that only their learning reads."""
        times = [own.time for own in self.labels.values() if own.time]
        return [*self.label_names, *times, *self.train_only_values]

    @property
    def train_only_values(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for pair in self.train_only:
            name, _, value = map(str.strip, pair.partition("="))
            if not name or not value or found.setdefault(name, value) != value:
                raise ValueError(
                    f'--train-only "{pair}" must give a column one value, as in position=1'
                )
        return found


class Preparing(LogOptions, frozen=True):
    """How those rows become features."""

    columns: Names | None = _option("data", "Use only these columns.", inherit="fixed")
    ignore: Names = _option("data", "Leave these columns out.", (), inherit="fixed")
    numeric: Names = _option("data", "Read these columns as numbers.", (), inherit="fixed")
    categorical: Names = _option("data", "Read these columns as categories.", (), inherit="fixed")
    history: Annotated[tuple[str, ...], BeforeValidator(_pairs)] = _option(
        "data",
        "LIST=COLUMN: the list holds earlier values of the column, the oldest first.",
        (),
        inherit="fixed",
    )
    counters: bool = _option(
        "data",
        "With a clock, count each key's recent clicks where that helps.",
        True,
        inherit="fixed",
    )
    counter: Names = _option(
        "data",
        "Count by these keys, such as ad or user+ad. By default, by those that help.",
        (),
        inherit="fixed",
    )
    refresh: Duration = _option(
        "data",
        "How often the counters will be refreshed in service, from 5m up.",
        "1d",
        inherit="fixed",
    )
    min_count: int | None = _option(
        "data", "Rarer values share one id. By default, from the log's size.", ge=1
    )
    negative_rate: float = _option(
        "data", "The fraction of non-clicks kept for training.", 1.0, gt=0, le=1
    )
    forest: bool = _option("data", "Tree models: a random forest in place of boosting.", False)
    leaves_only: bool = _option(
        "data", "Stacked tree models: learn from leaves, not raw fields.", False, inherit="fixed"
    )
    warm_start: Text | None = _option(
        "data",
        "Start from this run's columns, settings and weights.",
        inherit="no",
        single_run=True,
    )
    skip_set_aside: Text | None = _option(
        "data",
        "Leave out what this run's gate has set aside. By default, the run of --warm-start.",
        inherit="no",
        single_run=True,
    )
    lightgbm: dict[str, Any] = _option("data", None, {})


class Config(Preparing, Publishing, frozen=True):
    model: Annotated[str, _AnyCase] = _option(
        "model", f"One of: {', '.join(model_names())}.", DEFAULT_MODEL, inherit="fixed"
    )
    model_dir: Text | None = _option("paths", "The run directory. By default, runs/<model>.")
    test: Paths = _option("paths", "Test log, scored once by the best model.", ())
    epochs: int = _option("length", "The most epochs.", 40, ge=1)
    time_limit: Duration | None = _option(
        "length",
        "End by then, with the best model so far. Such as 90s or 1h.",
        inherit="no",
        single_run=True,
    )
    early_stop: bool = _option("model", "Stop when the validation metric no longer improves.", True)
    metric: Annotated[Metric, _AnyCase] = _option(
        "model", "What chooses the epoch and the settings.", "ne"
    )
    trials: bool = _option(
        "model", "Search on validation rows for the hyperparameters that are not set.", True
    )
    factor_dim: int | None = _option(
        "model", "Factors in a vector.", inherit="fixed", ge=1, le=1024
    )
    regions: int = _option(
        "model", "mlr: the regions of the mixture.", 12, inherit="fixed", ge=1, le=512
    )
    hidden: Annotated[tuple[_Width, ...] | None, BeforeValidator(_widths)] = _option(
        "model",
        "Deep models: the widths of the hidden layers, such as 400,400.",
        inherit="fixed",
        max_length=16,
    )
    dropout: float | None = _option(
        "model", "Deep models: the fraction of hidden units dropped.", ge=0, lt=1
    )
    cross_layers: int | None = _option(
        "model", "dcn: the number of cross layers.", inherit="fixed", ge=1, le=16
    )
    optimizer: Annotated[Optimizer, _AnyCase] = _option("model", "The update rule.", "adagrad")
    learning_rate: float | None = _option("model", "By default, the optimizer's own.", gt=0)
    linear_rate: float | None = _option(
        "model", "Rate of the linear weights, if not --learning-rate.", gt=0
    )
    dense_rate: float | None = _option("model", "Adam's rate, for a model with dense layers.", gt=0)
    batch_size: int | None = _option(
        "model", "Rows in an update. By default, from the log's size.", ge=1, le=1 << 20
    )
    l2: float | None = _option("model", "L2 penalty.", ge=0)
    l2_power: float | None = _option(
        "model", "A vector's L2 grows as its count to this.", ge=0, le=2
    )
    linear_l2: float | None = _option(
        "model", "L2 penalty of the linear weights, if not --l2.", ge=0
    )
    leaf_l2: float | None = _option("model", "How many times the L2 a tree leaf pays.", ge=0)
    l1: float = _option("model", "L1 penalty.", 0.0, ge=0)
    l21: float = _option("model", "L2,1 penalty, which drops an id's whole vector.", 0.0, ge=0)
    calibrate: Annotated[Literal["global", "isotonic"] | None, _AnyCase] = _option(
        "model", "Fit a calibration on validation rows."
    )
    onnx: bool | None = _option("versions", "Put an ONNX model in this export and in later ones.")
    kernel: Annotated[Literal["auto", "fused", "stock"], _AnyCase] = _option(
        "machine", "Train with the C++ ops or TensorFlow's own.", "auto"
    )
    threads: int | None = _option("machine", _THREADS, ge=1, le=256)
    dask: Text | None = _option(
        "invocation", "Prepare the data on the Dask cluster with this scheduler address."
    )
    cluster_timeout: float = _option(
        "machine",
        "With TF_CONFIG or --dask: the seconds to wait for a task that is missing or lost.",
        600,
        single_run=True,
        gt=0,
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (wanted := self.spec.id_columns) and len(self.columns or ()) != len(wanted):
            raise ValueError(f"{self.model} needs its columns, as in --columns {','.join(wanted)}")
        if both := set(self.numeric) & set(self.categorical):
            raise ValueError(f'"{both.pop()}" is in both --numeric and --categorical')
        if both := set(self.numeric) & {*self.histories, *self.histories.values()}:
            raise ValueError(f'"{both.pop()}" is in both --numeric and --history')
        if self.counter and not self.counters:
            raise ValueError("--counter names counters, and --no-counters asks for none. Pass one")
        if not _SHORTEST_REFRESH <= seconds_in(self.refresh) < math.inf:
            raise ValueError(f'--refresh is "{self.refresh}", expected a period from 5m up')
        if not self.data and (self.valid or self.test):
            raise ValueError("--valid and --test need --data")
        if "-" in (*self.data, *self.valid, *self.test):
            raise ValueError("training cannot read standard input (-). Save the log to a file")
        if not self.spec.trees and (self.forest or self.leaves_only or self.lightgbm):
            raise ValueError(f"{self.model} has no trees for --forest, --leaves-only or [lightgbm]")
        if self.spec.is_blend and self.leaves_only:
            raise ValueError(f"{self.model} makes no fields of leaves, so takes no --leaves-only")
        features = (*(self.columns or ()), *self.numeric, *self.categorical, *self.histories)
        for name in self.train_only_values:
            if _is_among(name, (*features, *self.features, *self.label_names, self.weight)):
                raise ValueError(f'--train-only "{name}" is also named as a feature or a label')
        for key in self.joins:
            if _is_among(key, (*self.numeric, *self.label_columns, *self.histories)):
                raise ValueError(
                    f'--join "{key}" must name a column of ids, not a number or a label'
                )
        if self.has_label_models and self.leaves_only:
            raise ValueError("--leaves-only takes one plain label, and no --train-only")
        if self.spec.needs_history and not self.histories:
            raise ValueError(
                f"{self.model} attends to a history, and needs one, as in "
                "--history item_history=item_id"
            )
        if self.metric in ("gauc", "ndcg_10") and not self.group:
            raise ValueError(
                f'--metric "{self.metric}" ranks the rows of each group, and needs --group COL'
            )
        if self.group and _is_among(self.group, (*self.label_names, self.weight, self.impressions)):
            raise ValueError(f'--group "{self.group}" is also the label or the weight of a row')
        if self.l21 and self.optimizer == "ftrl":
            raise ValueError("ftrl takes --l1 but not --l21")
        return self

    @property
    def needs_clock(self) -> bool:
        """Whether it asks for counters, which by default are only tried."""
        return bool(self.counter) or self.refresh != Config.model_fields["refresh"].default

    @property
    def spec(self) -> ModelSpec:
        return spec_of(self.model)

    def of_member(self, member: str) -> "Config":
        """Return the options as one member takes them. With no name, they are the run's own."""
        if not (member and self.spec.is_blend):  # and a label's model is the run's
            return self
        return self.model_copy(update={"model": member.rpartition("/")[2]})

    @property
    def histories(self) -> dict[str, str]:
        """By list, the column whose earlier values it holds."""
        found: dict[str, str] = {}
        for pair in self.history:
            name, _, of = map(str.strip, pair.partition("="))
            if not name or not of or name == of or found.setdefault(name, of) != of:
                raise ValueError(
                    f'--history "{pair}" must pair a list with one other column, as in '
                    "item_history=item_id"
                )
        return found

    @property
    def named_columns(self) -> list[str]:
        """The columns that are read even if they are no features."""
        roles = (self.weight, self.impressions, self.time or None, self.group)
        labels = (*self.label_columns, *split_names(self.label))
        return [*dict.fromkeys(labels), *filter(None, roles), *self.features, *self.joins]

    @property
    def directory(self) -> Path:
        return Path(self.model_dir or f"runs/{self.model}")

    def schema_options(self) -> SchemaOptions:
        features = dict(self.features)
        codes = (*self.categorical, *(self.columns or () if self.spec.id_columns else ()))
        codes = (*codes, *self.histories, *self.histories.values())
        codes = (*codes, *(key for key in self.joins if not _is_among(key, (*codes, *features))))
        for kind, names in (("numeric", self.numeric), ("categorical", codes)):
            for name in names:
                given = features.get(name, FeatureOptions())
                if given.column_kind is None:
                    features[name] = given.model_copy(update={"kind": kind})
                elif given.column_kind != kind:
                    features[name] = FeatureOptions.model_validate({"kind": kind})
        if self.format == "criteo":
            for name, kind in _CRITEO_KINDS.items():
                if name not in features or not features[name].column_kind:
                    features[name] = FeatureOptions.model_validate({"kind": kind})
        ignore = (*self.ignore, *self.train_only_values)
        if self.group and not _is_among(self.group, (*(self.columns or ()), *features)):
            ignore = (*ignore, self.group)
        # A request carries a join's key even if that is no feature. None of its values gets an id.
        columns = self.columns
        for key in self.joins:
            if _is_among(key, self.ignore) or (columns and not _is_among(key, columns)):
                features[key] = FeatureOptions.model_validate(
                    {"kind": "categorical", "min_count": _NEVER}
                )
                columns = columns and (*columns, key)
        ignore = tuple(name for name in ignore if not _is_among(name, self.joins))
        return SchemaOptions(
            columns=columns,
            ignore=ignore,
            features=features,
            histories=self.histories,
            min_count=self.min_count,
            decimal=self.decimal,
        )

    def given_settings(self) -> dict[str, Any]:
        """Return the fields of `Settings` that the options decide."""
        given = self.model_dump(include=set(Settings.model_fields) - {"threads", "labels"}) | {
            "linear_rate": self.linear_rate or self.learning_rate,
            "linear_l2": self.l2 if self.linear_l2 is None else self.linear_l2,
            "leaf_l2_ratio": self.leaf_l2,
        }
        given["negative_rate"] = self.negative_rates.of_models
        return {key: value for key, value in given.items() if value is not None}

    @property
    def negative_rates(self) -> NegativeRates:
        """A shift of the logit undoes the down-sampling for one label, and weights for several."""
        rate = self.negative_rate
        return NegativeRates(rate, 1.0) if self.has_label_models else NegativeRates(1.0, rate)

    def with_default_model(self) -> "Config":
        """libsvm rows have no fields, which the usual default needs."""
        if self.format == "libsvm" and "model" not in self.model_fields_set:
            return self.replace(model=DEFAULT_WITHOUT_FIELDS)
        return self

    def toml(self, **selection: Any) -> str:
        return tomli_w.dumps(
            {"model": self.model} | self.model_dump(exclude_none=True, **selection)
        )

    def replace(self, **changes: Any) -> "Config":
        unstored = {key: getattr(self, key) for key in options_affecting("invocation")}
        return make_config(self.model_dump(exclude_defaults=True) | unstored | changes)


OPTIONS = declarations(Config)


def options_affecting(*effects: Effect) -> set[str]:
    return {key for key, option in OPTIONS.items() if option.affects in effects}


def flag(key: str) -> str:
    return "--" + key.replace("_", "-") if Config.model_fields[key].description else f"[{key}]"


def read_toml(file: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"--config {file} cannot be read: {error}.") from error
    return {key.lower().replace("-", "_"): value for key, value in table.items()}


def make_config(flags: dict[str, Any], file: Path | None = None) -> Config:
    """Validate options. Flags win over the file."""
    try:
        return Config.model_validate((read_toml(file) if file else {}) | flags)
    except ValidationError as error:
        raise InputError(_explain(error.errors()[0], flags, file)) from error


def _explain(problem: Any, flags: dict[str, Any], file: Path | None) -> str:
    path = [str(part) for part in problem["loc"]]
    is_ours = problem["type"] == "value_error"  # raised by a validator
    message = str(problem["ctx"]["error"] if is_ours else problem["msg"]).removesuffix(".")
    if not path:
        return f"{message}."
    in_file = f"{file}: " if path[0] not in flags else ""
    if problem["type"] == "extra_forbidden":
        tables: dict[str, type[BaseModel]] = {"features": FeatureOptions, "labels": LabelOptions}
        known = tables.get(path[0], Config).model_fields
        return f'{in_file}unknown key "{".".join(path)}". {suggestion(path[-1], known)}'
    name = ".".join(path) if in_file or len(path) > 1 else flag(path[0])
    shown = "" if isinstance(problem["input"], dict) else f" is {problem['input']!r}"
    return f"{in_file}{name}{shown}: {message[0].lower()}{message[1:]}."
