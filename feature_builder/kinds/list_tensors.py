"""A request's lists as a log may have them: in one cell, or padded. B rows, L entries.

This is `parsing.lists` in the graph, for the exports. A block of a log comes split and bare.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.batch import FIRST_VALUE, MISSING
from feature_builder.kinds import Column
from feature_builder.ops import Coded, Ops, Tensor, each_value, tf
from feature_builder.parsing.lists import End

_SPELT_LIST = r"""(?s)^\[(['"].*['"]|[-\d., ]*)\]$"""


class Requested(Coded):
    """A request's entries end to end, and then "". Their places move quicker than their text."""


def requested(column: Column, entries: Tensor, ops: Ops) -> Requested:
    entries = _split(column, entries, ops)
    places = tf.reshape(tf.range(tf.size(entries)), tf.shape(entries))
    return Requested(tf.concat([tf.reshape(entries, [-1]), [""]], 0), places)


def widened(entries: Coded, width: Tensor) -> Coded:
    return entries._replace(index=_filled_up(entries.index, width, _blank_of(entries)))


def _blank_of(entries: Coded) -> Tensor:
    """Return the place of "", which is a list's last value."""
    return tf.size(entries.distinct) - 1


def _split(column: Column, entries: Tensor, ops: Ops) -> Tensor:
    """Split the rows that have one entry alone, at the column's separator."""
    if not column.separator:
        return entries
    filler = column.list_filler
    entries = _filled_up(entries, tf.maximum(tf.shape(entries)[1], 1), "")
    others = entries[:, 1:]
    is_cell = ~_in_any(tf.not_equal(others, "") & tf.not_equal(others, filler))
    pieces = ops.split(tf.where(is_cell, entries[:, 0], ""), column.name, column.separator, filler)
    width = tf.maximum(tf.shape(pieces)[1], tf.shape(entries)[1])
    # A list of one entry and some gaps keeps its length.
    is_split = _in_any(tf.not_equal(pieces[:, 1:], filler))[:, tf.newaxis]
    takes_piece = is_split | (is_cell[:, tf.newaxis] & tf.equal(tf.range(width), 0))
    return tf.where(
        takes_piece, _filled_up(pieces, width, filler), _filled_up(entries, width, filler)
    )


def unpadded(group: Sequence[Column], lists: Sequence[Coded], ops: Ops) -> list[Coded]:
    """Blank the padding of one list, or of aligned ones. Fail if one ends before another."""
    if len(group) == 1 and not (group[0].padding.tokens or group[0].padding.fillers):
        return list(lists)
    width = tf.reduce_max([1, *(tf.shape(entries.index)[1] for entries in lists)])
    marked = [_Marks(c, entries, width, ops) for c, entries in zip(group, lists, strict=True)]
    has_item = sum(tf.cast(~marks.is_blank, tf.int32) for marks in marked) > 0
    bare = []
    for column, marks in zip(group, marked, strict=True):
        is_blank = marks.is_blank
        if column.padding.end:
            is_blank &= ~(marks.among(column.padding.tokens) & has_item)
        index = tf.where(is_blank, _blank_of(marks.entries), marks.entries.index)
        if others := [f'"{other.name}"' for other in group if other is not column]:
            is_short = _in_any(marks.has_ended() & has_item) & _in_any(~marks.is_blank)
            fault = (
                f'column "{column.name}" has fewer entries than {" or ".join(others)}, with which '
                'it is aligned. Send "" for an unknown entry.'
            )
            index = ops.require(~is_short, fault, index)
        bare.append(marks.entries._replace(index=index))
    return bare


def refusing_spelt_lists(
    column: Column, vocabulary: pa.StringArray | None, entries: Coded, ops: Ops
) -> Coded:
    """A log may spell a list as "[1, 2]", which the graph would score as one unseen entry."""
    if vocabulary is not None and pc.any(pc.match_substring_regex(vocabulary, _SPELT_LIST)).as_py():
        return entries
    firsts = tf.gather(entries.distinct, entries.index[:, :1])
    is_spelt = tf.strings.regex_full_match(firsts, _SPELT_LIST)
    fault = f'column "{column.name}" takes the entries of a list, not its text in brackets.'
    return entries._replace(index=ops.require(~_in_any(is_spelt), fault, entries.index))


def _filled_up(entries: Tensor, width: Tensor, filler: Tensor) -> Tensor:
    """Fill up lists [B, L] at their ends. `tf.pad` would do, but ONNX pads no text."""
    lacking = [tf.shape(entries)[0], width - tf.shape(entries)[1]]
    return tf.concat([entries, tf.fill(lacking, filler)], 1)


class _Marks:
    """Which of one column's entries [B, width] are padding, as far as that column can tell."""

    def __init__(self, column: Column, entries: Coded, width: Tensor, ops: Ops) -> None:
        padding = self._padding = column.padding
        self._tokens = [*padding.tokens, *padding.fillers]
        self._is_beyond = tf.range(width) >= tf.shape(entries.index)[1]
        self.entries = widened(entries, width)
        vocabulary = pa.array(self._tokens, pa.string())
        self._ids = each_value(self.entries, lambda x: ops.look_up(x, [vocabulary]))
        self.is_blank = self.among(["", *self._tokens])
        if padding.end:
            is_empty = self.among(["", *padding.fillers])
            self.is_blank = is_empty | _end_run(self.is_blank, padding.end)

    def among(self, tokens: Sequence[str]) -> Tensor:
        by_id = np.zeros(FIRST_VALUE + len(self._tokens), np.int32)
        by_id[MISSING] = "" in tokens
        by_id[FIRST_VALUE:] = [each in tokens for each in self._tokens]
        return tf.gather(by_id, self._ids) > 0

    def has_ended(self) -> Tensor:
        is_outer = _end_run(self.is_blank, "front") | _end_run(self.is_blank, "back")
        return self._is_beyond | (is_outer & self.among(self._padding.past_the_end))


def _end_run(marked: Tensor, end: End) -> Tensor:
    return tf.equal(tf.cumsum(tf.cast(~marked, tf.int32), axis=1, reverse=end == "back"), 0)


def _in_any(marked: Tensor) -> Tensor:
    """Take a mask [B, L] to [B]. L may be 0."""
    return tf.reduce_sum(tf.cast(marked, tf.int32), axis=1) > 0
