"""Give a new run its labels: learn their delays, the effects of positions, and their rates."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from ctr_estimator.config import Config
from ctr_estimator.system.console import Console
from feature_builder.batch import EncodedBatch
from feature_builder.counters import duration_name
from feature_builder.errors import InputError, suggestion
from feature_builder.labels import Delay, Label, keys_for
from feature_builder.sampling import SampleByOutcome
from feature_builder.schema import Schema
from input_fn.block_parser import Notes
from input_fn.labels.arrays import arrivals_since, label_arrays, plain_values, values_of
from input_fn.labels.delays import DelayCounts
from input_fn.labels.effects import fit_effects
from input_fn.lists import without_misaligned_rows
from input_fn.source import RawBatch
from input_fn.split import Split

_MOST_POSITIONS = 1000
_SAMPLE_CELLS = 3_000_000  # of rows with the label, and as many of rows without
_SHOWN_POSITIONS = 10
_HIGHEST_RATE = 0.95


def with_labels(schema: Schema, split: Split, config: Config, console: Console) -> Schema:
    if not (targets := split.log.targets):
        return schema
    keys = keys_for([target.name for target in targets])
    labels = [
        Label(name=own.name, key=key, given=None if own.given is None else keys[own.given])
        for own, key in zip(targets, keys, strict=True)
    ]
    for place, target in enumerate(targets):
        if target.time:
            delay = _delay_of(split, place, console)
            labels[place] = labels[place].model_copy(update={"delay": delay, "given_rate": 0.0})
    labels = _with_rates(labels, split)
    if split.log.has_late_labels:
        labels = _with_rates(labels, split)  # as the weights of young rows depend on them
    if config.train_only_values:
        labels = _with_rates(_with_effects(labels, schema, split, config), split)
    _show(labels, config, console)
    return dataclasses.replace(schema, labels=tuple(labels))


def _training_rows(split: Split) -> Iterator[RawBatch]:
    return (batch for batch in split.training_log() if batch.rows)


def _delay_of(split: Split, place: int, console: Console) -> Delay:
    target = split.log.targets[place]
    counts = DelayCounts(target.window)
    for batch in _training_rows(split):
        assert batch.times is not None and batch.known_until is not None
        arrivals = arrivals_since(batch, place)
        came = np.isfinite(arrivals)
        delays, ages = arrivals - batch.times, batch.known_until - batch.times
        counts.add(delays[came], ages[came], (batch.train + batch.valid)[came])
    if 0 < counts.longest_seen < 0.9 * target.window:
        console.warn(
            f'the log is too short to show delays of "{target.name}" beyond '
            f"{counts.longest_seen / 3600:.3g} hours, so the rest of its window is extrapolated."
        )
    return counts.delay()


def _with_rates(labels: Sequence[Label], split: Split) -> list[Label]:
    sums = np.zeros((len(labels), 3, 2))  # as logged, if given, and as learned: rows and clicks
    for batch in _training_rows(split):
        arrays = label_arrays(batch, labels, batch.train)
        for own, label in zip(sums, labels, strict=True):
            logged = arrays.of_label(label.key)
            given = EncodedBatch({n: x for n, x in logged.items() if n != "offset"}).as_learned()
            own += [
                (x["weights"].sum(), x.clicks.sum()) for x in (logged, given, logged.as_learned())
            ]
    fitted = []
    for label, (logged, given, learned) in zip(labels, sums.tolist(), strict=True):
        if not 0 < given[1] < given[0] * (1 - 1e-9):
            among = f' with "{label.given}"' if label.given else ""
            raise InputError(
                f"{'every' if given[1] else 'no'} training row{among} has the label "
                f'"{label.name}", so there is nothing to learn. Check --label and --positive.'
            )
        rates = {
            "rate": logged[1] / logged[0],
            "given_rate": min(given[1] / given[0], _HIGHEST_RATE),
        }
        fitted.append(label.model_copy(update=rates | {"rows": learned[0], "clicks": learned[1]}))
    return fitted


def _with_effects(
    labels: Sequence[Label], schema: Schema, split: Split, config: Config
) -> list[Label]:
    from input_fn.block_encoder import Encoder  # which imports TensorFlow

    numbers = {column: dict[str, int]() for column in config.train_only_values}
    limit = _SAMPLE_CELLS // schema.layout().entries
    samples = [SampleByOutcome(limit, config.seed) for _ in labels]
    encoder = Encoder.of_rows(schema, Notes())
    for batch in _training_rows(split):
        batch = without_misaligned_rows(batch, schema.columns)
        arrays = label_arrays(batch, labels, batch.train)
        positions = np.stack([_numbered(batch, *each) for each in numbers.items()], axis=1)
        for run, encoded in encoder.run(batch, split.log.decimal):
            for label, sample in zip(labels, samples, strict=True):
                rows = arrays.taken(run).of_label(label.key).as_learned()
                rows |= {"ids": encoded["ids"], "positions": positions[run]}
                sample.add(rows, batch.first_row + run.start)

    fitted = []
    for label, sample in zip(labels, samples, strict=True):
        rows, effects = sample.rows(), defaultdict[str, dict[str, float]](dict)
        for column, own in fit_effects(
            rows, dict(zip(numbers, rows["positions"].T, strict=True))
        ).items():
            own = np.pad(own, (0, len(numbers[column]) - len(own)))
            served = own[_served_number(column, config.train_only_values[column], numbers[column])]
            effects[column] = {value: own[n] - served for value, n in numbers[column].items()}
        fitted.append(label.model_copy(update={"effects": dict(effects)}))
    return fitted


def _numbered(batch: RawBatch, column: str, numbers: dict[str, int]) -> np.ndarray:
    """Return the number [B] of each row's value, and add new values to `numbers`."""
    values, index = values_of(batch, column)
    own = np.zeros(len(values), int)
    for place in np.unique(index[batch.train > 0]):
        own[place] = numbers.setdefault(values[place], len(numbers))
    if len(numbers) > _MOST_POSITIONS:
        raise InputError(
            f'--train-only "{column}" has over {_MOST_POSITIONS:,} values. Name a column of few, '
            "such as a position, or leave this one out with --ignore."
        )
    return own[index]


def _served_number(column: str, given: str, numbers: dict[str, int]) -> int:
    (value,) = plain_values(pa.array([given]))
    if value not in numbers:
        raise InputError(
            f'--train-only {column}={given}: no training row has "{given}" in that column. '
            + suggestion(value, numbers)
        )
    return numbers[value]


def _show(labels: Sequence[Label], config: Config, console: Console) -> None:
    names = {label.key: label.name for label in labels}
    for label in labels:
        facts = [f"{label.rate:.2%} of the rows"]
        if label.given:
            facts.append(f'{label.given_rate:.2%} of those with "{names[label.given]}"')
        text = f'Label "{label.name}" is in {", and in ".join(facts)}'
        if delay := label.delay:
            half, most = (_time_until(delay, fraction) for fraction in (0.5, 0.9))
            text += f", once all have arrived. Half take up to {half}, and 90% up to {most}"
        console.say(f"{text}.")
        for column, effects in label.effects.items():
            shown = sorted(effects, key=lambda value: (len(value), value))[:_SHOWN_POSITIONS]
            odds = ", ".join(
                f"{value or '<missing>'}: {np.exp(effects[value]):.2f}" for value in shown
            )
            more = ", ..." if len(effects) > len(shown) else ""
            served = config.train_only_values[column]
            console.say(f'  Its odds by "{column}", which requests have at {served}: {odds}{more}')


def _time_until(delay: Delay, fraction: float) -> str:
    seconds = delay.seconds[int(np.searchsorted(delay.arrived, fraction))]
    unit = next((size for size in (86400, 3600, 60) if seconds >= 2 * size), 1)
    return duration_name(round(seconds / unit) * unit)
