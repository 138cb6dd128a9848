"""Dense weights: any variable or Keras layer that a model creates, beside its id tables."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from model_fn.core import averaging, regularizers
from model_fn.core.tables import OWN_VARIABLES, on_server

v1 = tf.compat.v1

_ASSIGNMENTS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


class DenseWeights:
    """Those of one call of a model. Another call in the same graph shares them, by name."""

    def __init__(self, averaged: bool, servers: int, scope: str = "") -> None:
        self._averaged, self._servers, self._scope = averaged, servers, scope
        self._names = Counter[str]()
        self.variables: list[tf.Variable] = []
        self.averages: list[tuple[tf.Variable, tf.Variable]] = []  # served and running
        self.updates: list[tf.Operation] = []  # such as batch normalisation's, of its statistics
        self.penalties: list[tf.Tensor] = []  # of regularizers, each to be added to a mean loss

    @contextmanager
    def collecting(self, seed: int) -> Iterator[None]:
        graph, self._outer_scope = v1.get_default_graph(), tf.get_current_name_scope()
        earlier_ops, callers_state = len(graph.get_operations()), random.getstate()
        random.seed(seed)  # from which Keras seeds its initializers
        try:
            with (
                v1.variable_scope(None, "model"),
                tf.variable_creator_scope(self._create),
                regularizers.collecting(self.penalties),
            ):
                yield
        finally:
            random.setstate(callers_state)
        # Outside a Keras model, nothing runs the assignments that a layer makes.
        initializers = {each.initializer for each in v1.global_variables()}
        new_ops = graph.get_operations()[earlier_ops:]
        self.updates = [op for op in new_ops if op.type in _ASSIGNMENTS and op not in initializers]

    def _create(self, next_creator: Callable[..., tf.Variable], **options: Any) -> tf.Variable:
        if OWN_VARIABLES in (options.get("collections") or ()):
            return next_creator(**options)
        existing = {each.op.name: each for each in v1.global_variables()}

        def named(name: str) -> tf.Variable:
            if name in existing:
                return existing[name]
            with v1.name_scope(None), on_server(len(self.variables), self._servers):
                return next_creator(**options | {"name": name, "caching_device": None})

        name = self._scope + self._stable_name(options.get("name") or "variable")
        variable = served = named(name)
        if self._averaged:
            variable = named(name + averaging.RUNNING)
            self.averages.append((served, variable))
        self.variables.append(variable)
        return variable

    def _stable_name(self, name: str) -> str:
        """A graph numbers its layers across all calls, so number them again within this one."""
        scope = tf.get_current_name_scope().removeprefix(self._outer_scope)
        path = re.sub(r"_\d+(?=/|$)", "", f"{scope}/{name}".strip("/"))
        self._names[path] += 1
        return f"{path}_{self._names[path]}"
