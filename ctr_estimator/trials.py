"""Short trials on validation rows choose the settings that no rule of thumb gets right."""

import contextlib
import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

from ctr_estimator.config import Config
from ctr_estimator.console import Console
from ctr_estimator.defaults import Ladder, has_kernel, search_space
from ctr_estimator.engine import Engine
from ctr_estimator.epochs import CountingHook, Diverged, run_estimator
from ctr_estimator.state import Trial
from ctr_estimator.stopping import has_stalled
from ctr_estimator.validation import Validation
from input_fn.dataset import input_fn
from input_fn.prepared import Prepared
from model_fn.averaging import Averaging

_WORK = 8e10  # in multiply-adds, roughly: some twenty seconds of the fused kernel on two cores
_STOCK_COST, _PAIR_COST = 16, 48  # of one on stock ops, and of one on a hashed pair's weight
_TYPICAL_EPOCHS = 5
_CLEAR_GAIN = 3e-4  # a smaller relative fall in NE is noise

GiveUp = Callable[[list[float]], bool]  # is shown each epoch's NE so far


class _TrialHook(CountingHook):
    def __init__(self, engine: Engine, prepared: Prepared, give_up: GiveUp | None) -> None:
        super().__init__()
        self._engine, self._prepared, self._give_up = engine, prepared, give_up
        self.history: list[float] = []

    def begin(self) -> None:
        super().begin()
        self._validation = Validation(self._engine, self._prepared.valid)
        self._averaging = Averaging()

    def after_step(self, context: tf.estimator.SessionRunContext, rows: int) -> None:
        epoch_rows = self._prepared.manifest.train.rows
        if self.rows >= epoch_rows:
            self.start_over()
            self._averaging.end_epoch(context.session, len(self.history) + 1)
            self.history.append(self._validation.ne(context.session))
            if not math.isfinite(self.history[-1]):
                raise Diverged
            hopeless = self._give_up and self._give_up(self.history)
            if hopeless or has_stalled(self.history, epoch_rows):
                context.request_stop()


def learning_curve(
    engine: Engine, prepared: Prepared, epochs: int, give_up: GiveUp | None = None
) -> list[float]:
    """Train until validation NE stalls, saving nothing, and return each epoch's NE."""
    hook = _TrialHook(engine, prepared, give_up)

    def batches() -> tf.data.Dataset:
        return input_fn(
            prepared.train,
            batch_size=engine.rows_per_call,
            epochs=epochs,
            seed=engine.settings.seed,
        )

    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(Diverged):
        run_estimator(engine.estimator(Path(folder)), batches, hook)
    return [ne for ne in hook.history if math.isfinite(ne)]


class _Search:
    """Keeps the best settings so far, and counts the work done: time would not repeat."""

    def __init__(
        self, engine: Engine, prepared: Prepared, config: Config, advance: Callable[[int], None]
    ) -> None:
        self._prepared, self._config, self._advance = prepared, config, advance
        self.best, self._best_ne, self._changes = engine, math.inf, dict[str, float]()
        self.trials: list[Trial] = []
        self._work_left = _WORK

    def can_afford(self, engine: Engine, epochs: int) -> bool:
        return epochs * self._work_an_epoch(engine) <= self._work_left

    def improves(self, changes: dict[str, float]) -> bool:
        engine = self.best.with_settings(**changes)
        if not self.can_afford(engine, _TYPICAL_EPOCHS):
            return False
        curve = learning_curve(engine, self._prepared, self._config.epochs)
        self._work_left -= max(len(curve), 1) * self._work_an_epoch(engine)
        self._advance(len(curve) * self._prepared.train.rows)
        ne = min(curve, default=None)
        self.trials.append(Trial(changes=self._changes | changes, valid_ne=ne))
        if ne is None or ne > self._best_ne * (1 - _CLEAR_GAIN):
            return False
        self.best, self._best_ne, self._changes = engine, ne, self._changes | changes
        return True

    def climb(self, ladder: Ladder) -> None:
        """Step one setting up for as long as that helps or, if it does not, down."""
        for factor in ladder.factors:
            steps = 0
            while steps < ladder.steps:
                if not self.improves(
                    {ladder.key: getattr(self.best.settings, ladder.key) * factor}
                ):
                    break
                steps += 1
            if steps:
                return

    def _work_an_epoch(self, engine: Engine) -> float:
        stock = engine.with_settings(fused=False)
        per_row = stock.cells_per_row + 8 * len(engine.layout.slot_fields) + 200
        cost = (
            1
            if has_kernel(self._config)
            else _PAIR_COST
            if engine.model == "poly2"
            else _STOCK_COST
        )
        return self._prepared.train.rows * per_row * cost


def search(
    engine: Engine, prepared: Prepared, config: Config, console: Console
) -> tuple[Engine, list[Trial]]:
    """Return the engine with its best settings, and the trials. A large log has none."""
    shapes, ladders = search_space(config)
    with console.progress("trials") as advance:
        state = _Search(engine, prepared, config, advance)
        if not (shapes or ladders) or not state.can_afford(engine, 4 * _TYPICAL_EPOCHS):
            return engine, []
        for changes in ({}, *shapes):
            state.improves(changes)
        for ladder in ladders:
            state.climb(ladder)
    searched = dict.fromkeys(key for trial in state.trials for key in trial.changes)
    chosen = ", ".join(f"{key} {getattr(state.best.settings, key):.3g}" for key in searched)
    console.say(f"{len(state.trials)} short trials on the validation rows chose {chosen}.")
    return state.best, state.trials
