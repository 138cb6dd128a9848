"""A list of categories, such as tags. B rows, L entries of a list.

A *history* is a list of a column's earlier values, and the two share one vocabulary. Histories that
are equally long in their rows are *aligned*: their entries belong together.
"""

import json
from collections.abc import Iterable
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.counts import CountedLog, Counts
from feature_builder.errors import InputError
from feature_builder.kinds import ByField, Column, Field, Form, Verdict, list_tensors
from feature_builder.kinds.categorical import Categorical
from feature_builder.ops import Coded, Ops, Raw, Tensor, each_value, fitted, tf
from feature_builder.parsing import spellings
from feature_builder.parsing.cells import VALUES_SUFFIX
from feature_builder.parsing.numbers import Decimal
from feature_builder.parsing.padding import USUAL


class Sequence(Categorical, frozen=True):
    kind = "sequence"
    label = "multi-valued"

    @classmethod
    def option_names(cls) -> tuple[str, ...]:
        """A config calls it categorical."""
        return ()

    @classmethod
    def recognise(cls, name: str, counts: Counts, decimal: Decimal | None) -> Verdict:
        return Verdict(counts.longest is not None)

    @classmethod
    def fit(cls, name: str, log: CountedLog) -> Self:
        counts, histories = log.counts[name], log.options.histories
        column, written = super().fit(name, log), counts.list_format
        found: dict[str, Any] = written._asdict() | {
            "has_values": counts.has_values,
            "slots": counts.longest or 1,
            "padding": written.padding.model_copy(update={"fillers": column._fillers(log)}),
        }
        if name in histories:
            slots = max(log.counts[each].longest or 1 for each in _aligned(name, log))
            found |= {"history_of": histories[name], "slots": slots}
        return column.model_copy(update=found)

    def _fillers(self, log: CountedLog) -> tuple[str, ...]:
        """Later rows may be padded though training's were not, or with something else."""
        given = log.options.of(self.name)
        if given.padding == "":
            return ()
        items = self.respelt(log.shared_counts(self.name)).tokens
        listed = log.options.of(log.options.histories.get(self.name, self.name)).vocabulary
        usual = spellings.respelt(pa.array(USUAL), self.spelling)
        is_item = pc.is_in(usual, pa.concat_arrays([items, pa.array(listed or (), pa.string())]))
        unused = pa.array(USUAL).filter(pc.invert(is_item)).to_pylist()
        padded_with = log.counts[self.name].list_format.padding.tokens
        return tuple(token for token in unused if token not in padded_with)

    def guesses(self, log: CountedLog) -> list[str]:
        given, name, guesses = log.options.of(self.name), self.name, []
        table = f'under [features."{name}"] in the config'
        if self.separator and not given.separator:
            remedy = (
                f"To split it at another mark, set its separator {table}."
                if self.history_of
                else f'To keep each cell whole, pass --categorical "{name}".'
            )
            marks = "spaces" if self.separator == " " else json.dumps(self.separator)
            guesses.append(f'column "{name}" is read as lists, split at {marks}. {remedy}')
        if self.padding.tokens and not given.padding:
            where = f" at the {self.padding.end} of a list" if self.padding.end else ""
            guesses.append(
                f'column "{name}" is padded, so "{self.padding.tokens[0]}"{where} is dropped. If '
                f'it is an item, set padding = "" {table}.'
            )
        if self.aligned_with not in (None, name):
            guesses.append(
                f'the histories "{self.aligned_with}" and "{name}" are read as aligned, so they '
                f"must be equally long in each row. If they are not, set aligned = false {table}."
            )
        return guesses

    def suspicion(self, fields: list[Field], counts: Counts, log: CountedLog) -> str | None:
        return None

    @property
    def form(self) -> Form:
        return Form.LIST

    @classmethod
    def arranged(cls, columns: list[Self], raw: Raw, ops: Ops) -> Raw:
        """Move each list's entries to its front, so that padding never crowds them out."""
        lists = dict(raw)
        alone: list[list[Column]] = [[column] for column in columns if not column.history_of]
        for group in alone + aligned_histories(columns):
            if not isinstance(raw[group[0].name], Coded):  # which comes split and bare
                entries = [list_tensors.requested(c, raw[c.name], ops) for c in group]
                bare = list_tensors.unpadded(group, entries, ops)
                lists |= {column.name: own for column, own in zip(group, bare, strict=True)}
        moved: dict[str, Tensor] = {}
        for column in columns:
            if not (column.history_of or isinstance(raw[column.name], Coded)):
                moved |= _without_gaps(column, lists)
        for group in aligned_histories(columns):
            moved |= _latest_entries(group, lists)
        return moved

    def encode(self, fields: list[Field], raw: Raw, ops: Ops) -> ByField:
        """A list is only as wide as the longest of these rows needs."""
        if isinstance(entries := raw[self.name], list_tensors.Requested):
            entries = list_tensors.refusing_spelt_lists(self, fields[0].vocabulary, entries, ops)
        ids = super().encode(fields, {self.name: entries}, ops)[self.name]
        return {self.name: fitted(ids, tf.minimum(tf.maximum(tf.shape(ids)[1], 1), self.slots))}

    def values(self, field: Field, raw: Raw, local: Tensor) -> Tensor:
        if (given := _values_of(self, raw)) is None:
            return 1.0
        values = fitted(given, tf.shape(local)[1])
        return tf.where(tf.math.is_finite(values), values, 0.0)


def check_histories(log: CountedLog) -> None:
    for name, of in log.options.histories.items():
        given = f'--history "{name}={of}"'
        for column in (name, of):
            if column not in log.counts:
                raise InputError(
                    f'{given}: "{column}" is no feature. Check --columns and --ignore.'
                )
            if log.options.of(column).hash_buckets:
                raise InputError(
                    f'{given}: "{column}" is hashed, and so has no vocabulary to share.'
                )
        if log.counts[of].longest is not None:
            raise InputError(f'{given}: "{of}" holds lists. Name the list first, then its column.')
        if log.counts[name].longest is None:
            raise InputError(
                f'{given}: "{name}" holds no lists. If it joins its entries in one text, set '
                f'their separator under [features."{name}"] in the config.'
            )


def aligned_histories(columns: Iterable[Column]) -> list[list[Column]]:
    """Return the histories among the columns, in groups whose entries belong together."""
    groups: dict[str, list[Column]] = {}
    for column in sorted(columns, key=lambda column: column.name):
        if column.history_of:
            groups.setdefault(column.aligned_with or column.name, []).append(column)
    return list(groups.values())


def _aligned(name: str, log: CountedLog) -> list[str]:
    """Return a history, and those that are aligned with it."""
    firsts = {n: log.counts[n].list_format.aligned_with or n for n in log.options.histories}
    return [each for each, first in firsts.items() if first == firsts[name]]


def _values_of(column: Column, raw: Raw) -> Tensor | None:
    return raw.get(column.name + VALUES_SUFFIX) if column.has_values else None


def _without_gaps(column: Column, raw: Raw) -> Raw:
    entries = raw[column.name]
    order = tf.argsort(1 - _is_filled(entries), stable=True)
    return _in_order(column, entries, _values_of(column, raw), order)


def _latest_entries(group: list[Column], raw: Raw) -> Raw:
    """Cut aligned histories alike. A place is padding only if it is empty in all of them."""
    masks = [_is_filled(raw[column.name]) for column in group]
    length = tf.reduce_max([1, *(tf.shape(mask)[1] for mask in masks)])
    filled = tf.minimum(sum(fitted(mask, length) for mask in masks), 1)
    is_recent = tf.cumsum(filled, axis=1, reverse=True) <= group[0].slots
    order = tf.argsort(1 - filled * tf.cast(is_recent, tf.int32), stable=True)[:, : group[0].slots]
    latest: dict[str, Tensor | Coded] = {}
    for column in group:
        entries = list_tensors.widened(raw[column.name], length)
        latest |= _in_order(column, entries, _values_of(column, raw), order)
    return latest


def _is_filled(entries: Coded) -> Tensor:
    return each_value(entries, lambda x: tf.cast(tf.not_equal(x, ""), tf.int32))


def _in_order(column: Column, entries: Coded, values: Tensor | None, order: Tensor) -> Raw:
    """Return a list's entries, and any values of theirs, at these places [B, L] of each row."""
    moved = {column.name: entries._replace(index=tf.gather(entries.index, order, batch_dims=1))}
    if values is not None:
        values = fitted(values, tf.shape(entries.index)[1])
        moved[column.name + VALUES_SUFFIX] = tf.gather(values, order, batch_dims=1)
    return moved
