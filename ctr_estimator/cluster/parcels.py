"""Files in which tasks hand each other jobs and results: JSON, and the arrays that it refers to.

Unlike a pickle, a parcel can name no function to call. It holds only containers, arrays, and the
attributes of this project's own classes.
"""

import dataclasses
import importlib
import json
import uuid
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

_PACKAGES = ("ctr_estimator", "feature_builder", "input_fn")
_COLLECTIONS: dict[str, type] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS: dict[str, type] = {kind.__name__: kind for kind in (dict, Counter)}


def write(file: Path, values: Sequence[object]) -> None:
    """The file appears whole or not at all. An array that several values hold is stored once."""
    packer = _Packer()
    texts = {f"value-{n}": _json_bytes(packer.pack(value)) for n, value in enumerate(values)}
    draft = file.with_name(f"{uuid.uuid4().hex}.npz")
    np.savez(draft, **texts, **packer.arrays)
    draft.replace(file)


def read(file: Path, number: int = 0) -> Any:
    """Return one of the values."""
    with np.load(file, allow_pickle=False) as arrays:
        return _unpack(json.loads(arrays[f"value-{number}"].tobytes()), arrays)


class _Packer:
    """Turns a value into JSON's scalars and pairs of a kind and its content."""

    def __init__(self) -> None:
        self.arrays = dict[str, np.ndarray]()
        self._originals: list[object] = []  # kept alive, so that their `id`s stay their own

    def pack(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, np.generic):
            return ["scalar", self._store(value)]
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Path):
            return ["path", str(value)]
        if isinstance(value, np.ndarray):
            return ["ndarray", self._store(value)]
        if isinstance(value, pa.Array | pa.Table):
            return ["table" if isinstance(value, pa.Table) else "array", self._store(value)]
        if kind in _COLLECTIONS.values():
            return [kind.__name__, [self.pack(each) for each in value]]
        if kind in _MAPPINGS.values():
            return [kind.__name__, [[self.pack(key), self.pack(value[key])] for key in value]]
        _own_class(path := f"{kind.__module__}:{kind.__name__}")  # fail here, and not at the reader
        return [path, self.pack(_attributes(value))]

    def _store(self, array: Any) -> str:
        if (name := str(id(array))) not in self.arrays:
            self._originals.append(array)
            is_arrow = isinstance(array, pa.Array | pa.Table)
            self.arrays[name] = _arrow_bytes(array) if is_arrow else array
        return name


def _unpack(packed: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(packed, list):
        return packed
    kind, content = packed
    if kind == "path":
        return Path(content)
    if kind in ("ndarray", "scalar"):
        return arrays[content] if kind == "ndarray" else arrays[content][()]
    if kind in ("table", "array"):
        table = pa.ipc.open_stream(pa.py_buffer(arrays[content])).read_all()
        return table if kind == "table" else table[0].combine_chunks()
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](_unpack(each, arrays) for each in content)
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({_unpack(key, arrays): _unpack(x, arrays) for key, x in content})
    return _instance(_own_class(kind), _unpack(content, arrays))


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, BaseModel):
        return value.model_dump(exclude_unset=True)
    if isinstance(value, tuple):
        return value._asdict()  # type: ignore[attr-defined]
    if dataclasses.is_dataclass(value):  # without what it has cached
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return vars(value)


def _instance(kind: type, attributes: dict[str, Any]) -> object:
    if issubclass(kind, BaseModel | tuple):
        return kind(**attributes)
    instance: object = object.__new__(kind)
    vars(instance).update(attributes)
    return instance


def _own_class(path: str) -> type:
    module, _, name = path.partition(":")
    if module.partition(".")[0] in _PACKAGES:
        kind = getattr(importlib.import_module(module), name, None)
        if isinstance(kind, type) and kind.__module__ == module:
            return kind
    raise TypeError(f"a parcel cannot hold {path}")


def _json_bytes(packed: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(packed).encode(), np.uint8)


def _arrow_bytes(value: pa.Array | pa.Table) -> np.ndarray:
    table = value if isinstance(value, pa.Table) else pa.table({"array": value})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)
