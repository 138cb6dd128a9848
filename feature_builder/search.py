"""Hill climbing on validation rows: the hyperparameter search of trees, weights and studies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

Changes = dict[str, Any]  # from the starting settings
Result = TypeVar("Result")


@dataclass
class Search(Generic[Result]):
    """Keeps the best changes so far. The first trial is the best until another beats it."""

    run: Callable[[Changes], Result | None]  # None, if the trial is not worth its cost or fails
    is_better: Callable[[Result, Result], bool]  # a new result, than the best
    is_close: Callable[[Result, Result], bool] = lambda new, best: False  # enough to climb on
    is_last: Callable[[Result, Result], bool] = lambda new, best: False  # of a climb, though better
    changes: Changes = field(default_factory=dict)
    results: list[Result] = field(default_factory=list)
    upcoming: list[Changes] = field(default_factory=list)  # what may follow the trial under way
    _best: int = 0

    @property
    def best(self) -> Result:
        return self.results[self._best]

    def attempt(self, changes: Mapping[str, Any], then: Iterable[Mapping[str, Any]] = ()) -> bool:
        """Try these changes on top of the best ones, and tell whether to go on that way."""
        self.upcoming = [{**self.changes, **each} for each in then]
        result = self.run({**self.changes, **changes})
        return result is not None and self.consider(changes, result)

    def consider(self, changes: Mapping[str, Any], result: Result) -> bool:
        """As `attempt`, for a trial that has already run."""
        self.results.append(result)
        is_first, earlier = len(self.results) == 1, self.best
        if is_first or self.is_better(result, earlier):
            self.changes, self._best = {**self.changes, **changes}, len(self.results) - 1
            return is_first or not self.is_last(result, earlier)
        return self.is_close(result, earlier)

    def climb(self, key: str, *directions: Sequence[Any]) -> None:
        """Take a direction's values for as long as they help, or else the next direction's."""
        start = self._best
        for place, values in enumerate(directions):
            others = [other[0] for other in directions[place + 1 :]]
            for step, value in enumerate(values):
                then = [*(() if step else others), *values[step + 1 :]]
                if not self.attempt({key: value}, [{key: each} for each in then]):
                    break
            if self._best != start:
                return
