"""All that the rest of the program knows of a model. Nothing here imports TensorFlow."""

import functools
import itertools
import pkgutil
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from feature_builder.errors import InputError
from feature_builder.layout import Layout
from model_fn.settings import Settings

Size = Callable[[Layout, Settings], int]


@dataclass(frozen=True)
class Scale:
    """The search multiplies a setting by `by` for as long as that helps, or else divides it."""

    key: str
    by: float
    steps: int = 4
    only_up: bool = False  # never divide

    def directions(self, start: float) -> list[list[float]]:
        factors = [self.by] if self.only_up else [self.by, 1 / self.by]
        return [[start * factor**n for n in range(1, self.steps + 1)] for factor in factors]


@dataclass(frozen=True)
class LeafTrees:
    """The trees whose leaves a stacked model takes as fields, beside the raw ones."""

    leaves: int
    rate: float
    rounds: int
    most_trees: int | None = None  # however many the user asks for


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model, as plain data. Functions that need TensorFlow are named as "module:function"."""

    model_fn: str
    has_weights: bool = True  # whether training has anything to move

    # Starting values of `Settings`, and those that follow from the layout and the training rows.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    sized_defaults: Callable[[Layout, int], Mapping[str, Any]] = lambda layout, rows: {}
    # The hyperparameter search tries each alternative whole, and then one setting at a time.
    alternatives: tuple[Mapping[str, float], ...] = ()
    search: tuple[Scale, ...] = ()
    stock_cost: int = 16  # of a multiply-add on stock ops, in those of FFM's kernel
    kernel_cost: int = 1  # the same, in its own kernel
    search_budget: float = 1  # as a multiple of the usual one

    kernel: str | None = None  # the C++ op that trains it
    fused_lookups: bool = False  # whether, with no kernel, C++ ops serve its tables
    trees: bool = False  # whether its data is prepared with LightGBM's trees
    leaf_trees: LeafTrees | None = None

    embeddings: str = "v"  # the table that `embeddings` and the projector show, if it has a width
    embedding_width: Size = lambda layout, settings: 0
    shares_embeddings: bool = True  # between a history and its column; no kernel can
    other_weights: Size = lambda layout, settings: 0  # beside those that each id has
    dense_weights: Size = lambda layout, settings: 0  # of its layers, all of which each row uses
    cells_per_row: Size | None = None  # of its widest tensor, if that is not the embeddings
    pair_term: str | None = None  # lets `explain` take the interaction apart; see fm.py
    field_weights: str | None = None  # gives `explain` a heat map; see fwfm.py
    hashed_rows: str | None = None  # what else to reset when ids expire; see poly2.py

    needs_fields: bool = False  # so it cannot learn from libsvm rows
    needs_history: bool = False
    id_columns: tuple[str, ...] = ()  # what its --columns must be, all of them categorical

    def __post_init__(self) -> None:
        searched = [key for each in self.alternatives for key in each]
        searched += [scale.key for scale in self.search]
        if unknown := {*self.defaults, *searched} - Settings.model_fields.keys():
            raise ValueError(f'"{unknown.pop()}" is no field of Settings')

    @property
    def is_blend(self) -> bool:
        return self == BLEND

    def runs_in_kernel(self, settings: Settings) -> bool:
        """If so, one call takes many steps, and makes no tensor of embeddings."""
        return settings.fused and self.kernel is not None

    def load(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.model_fn)


_L2 = Scale("l2", by=1 / 2.5)
_FACTOR_DIM = Scale("factor_dim", by=2, steps=2, only_up=True)
_LINEAR_L2 = Scale("linear_l2", by=3)
_LEAF_L2 = Scale("leaf_l2_ratio", by=8)
_RATE = Scale("learning_rate", by=2, steps=2)

_LR = ModelSpec(
    model_fn="model_fn.lr:model_fn",
    defaults={"linear_rate": 0.4},
    search=(_LINEAR_L2, Scale("linear_rate", by=2, steps=1)),
    kernel="lr",
    shares_embeddings=False,
)
_FM = ModelSpec(
    model_fn="model_fn.fm:model_fn",
    defaults={"factor_dim": 16, "l2": 3.0},
    # The default is the same L2 on every vector. These let it grow with the id's count.
    alternatives=({"l2_power": 0.5, "l2": 0.4}, {"l2_power": 1.0, "l2": 0.15}),
    search=(_L2, _LINEAR_L2, _RATE),
    kernel="fm",
    embedding_width=lambda layout, settings: settings.factor_dim,
    pair_term="model_fn.fm:pair_term",
)
_FFM = ModelSpec(
    model_fn="model_fn.ffm:model_fn",
    defaults={"factor_dim": 4, "l2": 1.5, "learning_rate": 0.2},
    alternatives=_FM.alternatives,
    search=(_L2, _LINEAR_L2, _FACTOR_DIM, _RATE),
    kernel="ffm",
    embedding_width=lambda layout, settings: settings.factor_dim * layout.field_count,
    pair_term="model_fn.ffm:pair_term",
    shares_embeddings=False,
    needs_fields=True,
)


LONGEST_PAIRED_VECTOR = 64  # in POLY2, whose work grows as the square of its slots


def paired_slots(layout: Layout) -> list[int]:
    """The slots of which POLY2 makes pairs. A long vector has only its linear weights."""
    sizes = Counter(layout.slot_fields)
    long = {field for field in layout.vector_fields if sizes[field] > LONGEST_PAIRED_VECTOR}
    return [slot for slot, field in enumerate(layout.slot_fields) if field not in long]


def _paired_entries(layout: Layout) -> int:
    return len(paired_slots(layout)) - layout.usual_padding


def _pair_buckets(layout: Layout, rows: int) -> dict[str, int]:
    pairs = rows * _paired_entries(layout) ** 2 // 2
    return {"pair_buckets": min(pairs, layout.size**2 * 4, 1 << 24) + 1}


def _mlp_weights(layout: Layout, settings: Settings) -> int:
    widths = (layout.field_count * settings.factor_dim, *settings.hidden, 1)
    return sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))


def _dcn_weights(layout: Layout, settings: Settings) -> int:
    width = layout.field_count * settings.factor_dim
    return _mlp_weights(layout, settings) + settings.cross_layers * width**2


_FEW_FIELDS = 16

_DEEPFM = ModelSpec(
    model_fn="model_fn.deepfm:model_fn",
    # A network overfits within an epoch or two, so it is validated more often.
    defaults={"l2": 8.0, "learning_rate": 0.35, "dense_rate": 0.004, "validations_per_epoch": 4},
    sized_defaults=lambda layout, rows: {
        "factor_dim": 32 if layout.field_count <= _FEW_FIELDS else 16
    },
    # Where rare pairs of ids carry the signal, their vectors must move far on a few rows.
    alternatives=({"l2": 0.5, "learning_rate": 0.6},),
    search=(Scale("l2", by=1 / 2.5, steps=3), Scale("linear_l2", by=4, steps=2)),
    search_budget=4,
    fused_lookups=True,
    embedding_width=lambda layout, settings: settings.factor_dim,
    dense_weights=_mlp_weights,
)
_FWFM = replace(
    _DEEPFM,
    model_fn="model_fn.fwfm:model_fn",
    defaults={"l2": 2.5, "dense_rate": 0.01, "validations_per_epoch": 2},
    dense_weights=lambda layout, settings: layout.field_count**2,
    pair_term="model_fn.fwfm:pair_term",
    field_weights="model_fn.fwfm:field_weights",
)

# It learns nothing itself. `ctr_estimator.ensemble.members` chooses the models that do.
BLEND = ModelSpec(model_fn="model_fn.blend:model_fn", trees=True, fused_lookups=True)

# Nor does this one, which holds a model for each label.
LABELS = ModelSpec(model_fn="model_fn.labels:model_fn")

BUILT_IN = {
    "lr": _LR,
    "poly2": ModelSpec(
        model_fn="model_fn.poly2:model_fn",
        defaults={"linear_rate": 0.3, "learning_rate": 0.3, "l2": 0.01},
        sized_defaults=_pair_buckets,
        search=(Scale("l2", by=1 / 5), _LINEAR_L2, _RATE),
        stock_cost=48,
        kernel="poly2",
        kernel_cost=24,  # each pair waits for memory
        shares_embeddings=False,
        other_weights=lambda layout, settings: settings.pair_buckets,
        cells_per_row=lambda layout, settings: max(_paired_entries(layout) ** 2, layout.entries),
        pair_term="model_fn.poly2:pair_term",
        hashed_rows="model_fn.poly2:hashed_rows",
    ),
    "fm": _FM,
    "mf": replace(_FM, id_columns=("user", "item")),
    "ffm": _FFM,
    "gbdt": ModelSpec(model_fn="model_fn.gbdt:model_fn", has_weights=False, trees=True),
    "gbdt_lr": replace(
        _LR,
        defaults={"linear_rate": 0.4, "leaf_l2_ratio": 10.0},
        search=(_LEAF_L2, *_LR.search),
        trees=True,
        leaf_trees=LeafTrees(leaves=12, rate=0.2, rounds=40),
    ),
    "gbdt_ffm": replace(
        _FFM,
        # Its penalties start a step lighter than FFM's, where the search ends on most logs.
        defaults={"factor_dim": 4, "l2": 0.6, "leaf_l2_ratio": 10.0},
        alternatives=({"l2_power": 0.5, "l2": 0.16}, {"l2_power": 1.0, "l2": 0.06}),
        search=(_L2, _LEAF_L2, _LINEAR_L2, _FACTOR_DIM, _RATE),
        trees=True,
        # FFM's work grows as the square of its fields.
        leaf_trees=LeafTrees(leaves=24, rate=0.3, rounds=6, most_trees=30),
    ),
    "mlr": ModelSpec(
        model_fn="model_fn.mlr:model_fn",
        defaults={"linear_rate": 0.4, "learning_rate": 0.3, "l2": 0.3, "init_scale": 0.3},
        search=(Scale("l2", by=1 / 5), _LINEAR_L2, _RATE),
        kernel="mlr",
        kernel_cost=2,
        embedding_width=lambda layout, settings: 2 * settings.regions,
        shares_embeddings=False,
    ),
    "fwfm": _FWFM,
    "deepfm": _DEEPFM,
    "dcn": replace(_DEEPFM, model_fn="model_fn.dcn:model_fn", dense_weights=_dcn_weights),
    "din": replace(_DEEPFM, model_fn="model_fn.din:model_fn", stock_cost=32, needs_history=True),
    "auto": BLEND,
}
DEFAULT_MODEL = "ffm"
DEFAULT_WITHOUT_FIELDS = "fm"


def model_names() -> list[str]:
    return list(BUILT_IN | _installed())


def spec_of(name: str) -> ModelSpec:
    """Another package's model is imported only when wanted, so a broken one harms no other."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not (entry := _installed().get(name)):
        raise InputError(
            f'unknown model "{name}". Choose from: {", ".join(model_names())}, or install the '
            "package that adds it."
        )
    try:
        spec = entry.load()
    except Exception as error:
        raise InputError(f'model "{name}" ({entry.value}) does not load: {error!r}.') from error
    if not isinstance(spec, ModelSpec):
        raise InputError(f'model "{name}" ({entry.value}) is not a ModelSpec.')
    return spec


@functools.cache
def _installed() -> dict[str, EntryPoint]:
    return {entry.name.lower(): entry for entry in entry_points(group="ctr_estimator.models")}
