"""From the options to the labels that a log is read with."""

from collections.abc import Iterable

from ctr_estimator.config import Config, LabelOptions, LogOptions, seconds_in, split_names
from feature_builder.errors import InputError, suggestion
from input_fn.log import Target
from input_fn.readers import match_names


def with_split_labels(config: Config, columns: Iterable[str]) -> Config:
    """Take `--label a,b` for two labels, unless a log with these columns has one of that name."""
    if "," not in config.label or match_names([config.label], list(columns)):
        return config
    if not (names := split_names(config.label)):
        raise InputError(f'--label "{config.label}" names no column.')
    return config.replace(label=names[0], more_labels=names[1:])


def targets_of(options: LogOptions) -> tuple[Target, ...]:
    """Return none for one plain label."""
    if not options.has_label_models:
        return ()
    names = options.label_names
    if len(set(map(str.casefold, names))) < len(names):
        raise InputError(f'--label "{",".join(names)}" names a label twice.')
    own = {_among(name, names, f"[labels.{name}]"): each for name, each in options.labels.items()}
    targets = tuple(_target(name, own.get(name, LabelOptions()), options) for name in names)
    for place, target in enumerate(targets):
        chain, needed = [place], target.given
        while needed is not None:
            if needed in chain:
                raise InputError(
                    f'[labels.{target.name}] given: "{names[needed]}" would need itself.'
                )
            chain, needed = [*chain, needed], targets[needed].given
    return targets


def _target(name: str, given: LabelOptions, options: LogOptions) -> Target:
    table, names = f"[labels.{name}]", options.label_names
    if bool(given.time) != bool(given.window):
        raise InputError(
            f'{table} needs both time and window, as in time = "bought_at" and window = "14d", '
            "or neither."
        )
    window = seconds_in(given.window) if given.window else 0
    if window == float("inf"):
        raise InputError(f'{table} window is "{given.window}", expected a duration such as 14d.')
    if given.time and options.impressions:
        raise InputError(f"{table} time needs a row for each impression, so not --impressions.")
    if given.time and match_names([given.time], names):
        raise InputError(f'{table} time "{given.time}" is a label. Name a column of times.')
    needed = None
    if given.given is not None:
        needed = names.index(_among(given.given, names, f'{table} given "{given.given}"'))
    positive = options.positive if given.positive is None else given.positive
    return Target(name, positive, needed, given.time, window)


def _among(name: str, names: list[str], where: str) -> str:
    if not (found := match_names([name], names)):
        raise InputError(
            f'{where} is none of the labels in --label "{",".join(names)}". Add it there. '
            + suggestion(name, names)
        )
    return found[name]
