"""LightGBM's trees as flat arrays, and what they read of a row."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from feature_builder.batch import RARE

View = Literal["number", "vector", "category", "count", "rate", "bag", "counter"]


class Missing(IntEnum):
    """What a split does with NaN and with zero."""

    NAN_IS_ZERO = 0
    NAN_LEFT = 1
    NAN_RIGHT = 2
    ZERO_LEFT = 3
    ZERO_RIGHT = 4


_MISSING_RULES = {
    ("NaN", True): Missing.NAN_LEFT,
    ("NaN", False): Missing.NAN_RIGHT,
    ("Zero", True): Missing.ZERO_LEFT,
    ("Zero", False): Missing.ZERO_RIGHT,
}


@dataclass(frozen=True)
class Trees:
    """The nodes of all trees, M in all. A leaf is its own left child."""

    roots: np.ndarray  # [T]
    left_child: np.ndarray  # [M] the right child is the node after it
    column: np.ndarray  # [M] the input that a node tests
    threshold: np.ndarray  # [M] float64; infinite where there is none
    missing: np.ndarray  # [M] a Missing
    categorical: np.ndarray  # [M] bool
    members: np.ndarray  # [K, 2] (node, a category that goes left there)
    leaf: np.ndarray  # [M] LightGBM's index of a leaf in its tree
    value: np.ndarray  # [M] what a leaf adds to the logit
    depth: np.ndarray  # scalar: the longest path

    @classmethod
    def compile(cls, *dumps: dict[str, Any]) -> Self:
        """Flatten what `Booster.dump_model()` returns. Only the last dump adds to the logit."""
        trees = [tree for dump in dumps for tree in dump["tree_info"]]
        factors = [0.0 for dump in dumps[:-1] for _ in dump["tree_info"]]
        factors += [_factor(dumps[-1]) for _ in dumps[-1]["tree_info"]]
        nodes = [(tree["tree_structure"], 0) for tree in trees]
        left_children, members = [], []
        for place, (node, depth) in enumerate(nodes):  # grows as children are found
            if "leaf_value" in node:
                left_children.append(place)
                continue
            left_children.append(len(nodes))
            factors += [factors[place]] * 2
            nodes += [(node["left_child"], depth + 1), (node["right_child"], depth + 1)]
            if node["decision_type"] == "==":
                members += [(place, int(code)) for code in str(node["threshold"]).split("||")]

        def each(key: str, dtype: type) -> np.ndarray:
            return np.array([node.get(key, 0) for node, _ in nodes], dtype)

        return cls(
            roots=np.arange(len(trees), dtype=np.int32),
            left_child=np.array(left_children, np.int32),
            column=each("split_feature", np.int32),
            threshold=np.array([_threshold(node) for node, _ in nodes]),
            missing=np.array([_missing_rule(node) for node, _ in nodes], np.int32),
            categorical=np.array([node.get("decision_type") == "==" for node, _ in nodes]),
            members=np.array(members, np.int64).reshape(-1, 2),
            leaf=each("leaf_index", np.int32),
            value=each("leaf_value", np.float64) * factors,
            depth=np.array(nodes[-1][1]),
        )


def _factor(dump: dict[str, Any]) -> float:
    """What takes a leaf's value to its part of the logit."""
    steepness = float(dump["objective"].partition("sigmoid:")[2] or 1)
    return steepness / len(dump["tree_info"]) if dump["average_output"] else steepness


def _threshold(node: dict[str, Any]) -> float:
    if node.get("decision_type") != "<=":
        return np.inf
    # The dump writes an infinite threshold as 1e300.
    return node["threshold"] * np.inf if abs(node["threshold"]) >= 1e300 else node["threshold"]


def _missing_rule(node: dict[str, Any]) -> Missing:
    if node.get("decision_type") == "==":
        return Missing.NAN_RIGHT
    rule = node.get("missing_type", ""), node.get("default_left", False)
    return _MISSING_RULES.get(rule, Missing.NAN_IS_ZERO)


@dataclass(frozen=True, eq=False)
class Combination:
    """Several fields as one, whose vocabulary is the tuples of local ids that the trees grew on."""

    first: "str | Combination"
    second: str
    sizes: tuple[int, int]  # those of the two parts then
    keys: np.ndarray  # rising: first id * second size + second id

    @property
    def chain(self) -> tuple["Combination", ...]:
        """The smaller combinations on which it is built, from the pair up, and then itself."""
        return (self,) if isinstance(self.first, str) else (*self.first.chain, self)

    @property
    def fields(self) -> tuple[str, ...]:
        first = (self.first,) if isinstance(self.first, str) else self.first.fields
        return (*first, self.second)


@dataclass(frozen=True)
class TreeInput:
    """One way in which the trees see a field.

    number:                the raw number
    vector:                a column for each raw entry; `table` only counts them
    category, count, rate: `table[local id]`
    counter:               the counters' feature of that name, which need be no field
    bag:                   a column for each local id in `table`, holding that feature's value
    """

    field: str
    view: View
    table: np.ndarray
    combination: Combination | None = None  # whose ids to use; `field` is then a name for people

    @property
    def is_table(self) -> bool:
        return self.view in ("category", "count", "rate")

    @property
    def width(self) -> int:
        return len(self.table) if self.view in ("bag", "vector") else 1


def combinations_of(inputs: Iterable[TreeInput]) -> list[Combination]:
    """Return all that these inputs need, each after those on which it is built."""
    chains = (item.combination.chain for item in inputs if item.combination)
    return list(dict.fromkeys(part for chain in chains for part in chain))


def forest_file(folder: Path, label: str = "") -> Path:
    """`label` is a key, if each label has trees of its own."""
    return folder / (f"forest-{label}.npz" if label else "forest.npz")


def lightgbm_file(folder: Path, label: str = "") -> Path:
    """Return where LightGBM's own model of the same trees is."""
    return folder / (f"lightgbm-{label}.txt" if label else "lightgbm.txt")


@dataclass(frozen=True)
class Forest:
    inputs: tuple[TreeInput, ...]
    trees: Trees
    # By field, the local ids that no longer stand for the values on which the trees grew.
    forgotten: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        nodes = [getattr(self.trees, each.name) for each in fields(Trees)]
        keys = [each.keys for each in combinations_of(self.inputs)]
        return sum(array.nbytes for array in (*nodes, *keys, *(i.table for i in self.inputs)))

    def forgetting(self, local_ids: Mapping[str, np.ndarray]) -> Self:
        more = {
            name: np.union1d(self.forgotten.get(name, ids), ids)
            for name, ids in local_ids.items()
            if len(ids)
        }
        return replace(self, forgotten={**self.forgotten, **more})

    def known_ids(self, name: str, size: int) -> np.ndarray:
        """Return what each of a field's local ids is to the trees: itself, or the rare id."""
        ids = np.arange(size, dtype=np.int32)
        ids[self.forgotten[name]] = RARE
        return ids

    def save(self, folder: Path, label: str = "") -> None:
        pairs = combinations_of(self.inputs)
        places: dict[object, int] = {pair: place for place, pair in enumerate(pairs)}
        described = {
            "pairs": [((places.get(p.first, p.first), p.second), p.sizes) for p in pairs],
            "inputs": [(i.field, i.view, places.get(i.combination)) for i in self.inputs],
            "forgotten": list(self.forgotten),
        }
        arrays = {f"keys_{place}": pair.keys for place, pair in enumerate(pairs)}
        arrays |= {f"table_{place}": item.table for place, item in enumerate(self.inputs)}
        arrays |= {f"forgotten_{place}": ids for place, ids in enumerate(self.forgotten.values())}
        arrays |= {each.name: getattr(self.trees, each.name) for each in fields(Trees)}
        np.savez_compressed(forest_file(folder, label), described=json.dumps(described), **arrays)

    @classmethod
    def load(cls, folder: Path, label: str = "") -> Self:
        with np.load(forest_file(folder, label)) as saved:
            described = json.loads(str(saved["described"]))
            pairs: dict[int, Combination] = {}
            for place, ((first, second), sizes) in enumerate(described["pairs"]):
                keys = saved[f"keys_{place}"]
                pairs[place] = Combination(pairs.get(first, first), second, tuple(sizes), keys)
            inputs = tuple(
                TreeInput(name, view, saved[f"table_{place}"], pairs.get(pair))
                for place, (name, view, pair) in enumerate(described["inputs"])
            )
            forgotten = {
                name: saved[f"forgotten_{place}"]
                for place, name in enumerate(described.get("forgotten", ()))
            }
            trees = Trees(**{each.name: saved[each.name] for each in fields(Trees)})
            return cls(inputs, trees, forgotten)
