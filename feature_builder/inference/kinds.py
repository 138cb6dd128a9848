"""Infer whether a column holds categories, numbers, times or vectors."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.inference.bins import Histogram
from feature_builder.inference.tally import Counts
from feature_builder.inference.vector_tally import VectorCounts
from feature_builder.parsing.cells import Storage
from feature_builder.parsing.numbers import Decimal, parse_numbers, spells_missing
from feature_builder.parsing.times import COMPACT, parse_times
from feature_builder.schema import Kind

_CODE_NAME = re.compile(
    r"(?i:(\b|_)(ids?|code|cat|zip|key|hash|uid|pid)$|(user|item)id$)|[a-z]I[dD]$"
)
_TIME_NAME = re.compile(r"time|date|(\b|_)(ts|at|epoch)$", re.IGNORECASE)
# The words of a name under which digits such as 20240131 are a time.
_TIME_WORD = re.compile(
    r"hours?|hr|days?|dt|ds|ts|at|\w*time(stamp)?|\w*(?<!candi)date\w*|y+m+d+\w*"
)
# Anonymised logs often number their categories C1, C2..., but some tools name every column so.
_NUMBERED_NAME = re.compile(r"C\d+")
# A four-digit year, a slash or a clock: 10.1.12 alone is more often a version than a date.
_DATE_SHAPE = r"^\w+[-/., ]+\w+[-/., ]+\d{4}|^\d{4}[-/.]|^\d+/\d+/|\d:\d\d"
# $5, 12%, 3.5 kg, and an accountant's (1.8) or 1.8-
_AMOUNT_SHAPE = r"^[-(]*\p{Sc}? ?-?\d+([.,]\d{3})*([.,]\d+)?( ?[%\p{Sc}]| \pL{1,5})?[-)]?$"
_PROBE_TOKENS = 2000
_SIGNIFICANT = 6.0  # standard deviations


def infer_kind(name: str, counts: Counts, decimal: Decimal | None) -> tuple[Kind, str | None]:
    """Return the kind, and a warning if a few odd cells decided it."""
    if counts.vectors is not None:
        return _kind_of_number_lists(name, counts.vectors, counts.storage)
    if counts.longest is not None or not counts.distinct:
        return "categorical", None
    if counts.storage == "time":
        return "timestamp", None
    probe = np.flatnonzero(~spells_missing(counts.tokens))
    probe = probe[:: len(probe) // _PROBE_TOKENS + 1]
    if not probe.size:
        return "categorical", None
    sample = counts.tokens.take(probe)
    dated = pc.sum(pc.match_substring_regex(sample, _DATE_SHAPE)).as_py() > 0.9 * len(sample)
    if dated and np.isfinite(parse_times(sample, name)[0]).mean() > 0.9:
        return "timestamp", None
    if any(map(_TIME_WORD.fullmatch, _words(name))) and compact_layout(name, counts):
        return "timestamp", None
    if counts.storage == "text" or _CODE_NAME.search(name):
        return "categorical", None
    unreadable = parse_numbers(sample, name, ".").unreadable
    if unreadable.mean() <= 0.5:
        return _kind_of_mostly_numbers(name, counts, decimal)
    odd = sample.filter(unreadable)  # a few, such as "36 months" and "60 months", are categories
    if len(odd) > 4 and _are_amounts(odd):
        return "categorical", (
            f'column "{name}" holds amounts such as "{odd[0]}", so it is read as categories. '
            "Write them as plain numbers to have them read as numbers."
        )
    return "categorical", None


def _are_amounts(tokens: pa.StringArray) -> bool:
    # Compiling the pattern takes milliseconds, so a glance at the first token comes before it.
    if not re.match(r"[^A-Za-z]*\d", tokens[0].as_py()):
        return False
    return pc.all(pc.match_substring_regex(tokens, _AMOUNT_SHAPE)).as_py()


def compact_layout(name: str, counts: Counts) -> str | None:
    """Return the layout, such as YYMMDDHH, in which nearly all rows are valid times."""
    filled = counts.rows * ~spells_missing(counts.tokens)
    rows = {
        layout: filled @ pc.match_substring_regex(counts.tokens, pattern).to_numpy(False)
        for layout, (pattern, _) in COMPACT.items()
    }
    # 20101021 is valid in two layouts. Unless other rows decide, it is a day, or an hour by name.
    favourite = "YYMMDDHH" if {"hour", "hours", "hr"} & set(_words(name)) else "YYYYMMDD"
    best = max(rows, key=lambda layout: (rows[layout], layout == favourite))
    return best if rows[best] > 0.9 * filled.sum() else None


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _kind_of_number_lists(
    name: str, counts: VectorCounts, storage: Storage
) -> tuple[Kind, str | None]:
    """Whole numbers are ids, even as floats: pandas makes floats of a list that has a gap."""
    if counts.has_fractions and counts.has_one_length and len(counts.sample):
        return "vector", None
    remedy = f'set kind = "vector" under [features."{name}"] in the config.'
    if counts.has_fractions:
        return "categorical", (
            f'column "{name}" holds lists of floats that differ in length, so each float is read '
            f"as a category. If they are vectors, give them one length, or to find the odd ones, "
            f"{remedy}"
        )
    mostly_zero = np.count_nonzero(counts.sample == 0) >= counts.sample.size / 2 > 0
    if storage == "float" and counts.has_one_length and mostly_zero:
        return "categorical", (
            f'column "{name}" holds lists of whole numbers, which are read as ids. If they are '
            f"vectors, such as one-hot ones, {remedy}"
        )
    return "categorical", None


def _kind_of_mostly_numbers(
    name: str, counts: Counts, decimal: Decimal | None
) -> tuple[Kind, str | None]:
    numbers = parse_numbers(counts.tokens, name, decimal)
    odd = numbers.unreadable
    odd_share = counts.rows[odd].sum() / counts.rows.sum()
    if odd.sum() > 1 and (odd.mean() > 0.2 or odd_share > 0.1):
        return "categorical", (
            f'column "{name}" mixes numbers with text such as "{counts.tokens[odd.argmax()]}", so '
            f'it is read as categories. Pass --numeric "{name}" to read the text as missing.'
        )
    histogram = Histogram.of(numbers.values, counts.rows, counts.clicks)
    if not histogram.values.size:
        return "categorical", None
    if _TIME_NAME.search(name) and _are_unix_times(histogram.values):
        return "timestamp", None
    if not histogram.is_whole:
        return "numeric", None
    zero_padded = pc.any(pc.match_substring_regex(counts.tokens, r"^0\d")).as_py()
    are_codes = _are_codes(histogram, is_hinted=bool(_NUMBERED_NAME.fullmatch(name)))
    return "categorical" if zero_padded or are_codes else "numeric", None


def _are_unix_times(values: np.ndarray) -> bool:
    return any(values[0] > 6e8 * unit and values[-1] < 4e9 * unit for unit in (1, 1000))


def _are_codes(histogram: Histogram, is_hinted: bool) -> bool:
    """Tell integer codes from amounts: amounts that are neighbours behave alike, codes do not.

    Where the name hints at codes, it decides the cases that the values leave open.
    """
    values, rows = histogram.values, histogram.rows
    if np.abs(values).max() >= 2**53:
        return True
    if len(values) <= 12:
        # Round by value, and not by row: the one code that most rows have may be round by chance.
        return is_hinted or bool(values[0] >= 1000 and np.mean(values % 5 == 0) <= 0.8)
    mostly_zero = rows[values == 0].sum() > rows.sum() / 2
    mostly_round = rows[values % 5 == 0].sum() > rows.sum() * 0.8
    if mostly_zero or mostly_round:
        return False

    log_rows = np.log(rows)
    smooth_frequency = np.mean(np.diff(log_rows) ** 2) < 0.8 * log_rows.var()
    if smooth_frequency and len(values) <= 100:
        return False
    if histogram.is_heavy_tailed_count:
        edges = np.unique(np.ceil(np.geomspace(1, values[-1], 16)))
    else:
        edges = values[np.arange(1, 8) * len(values) // 8]
    by_value, by_range = _click_signal(histogram), _click_signal(histogram.grouped(edges))
    if by_value - by_range > _SIGNIFICANT * np.sqrt(2 * len(values)):
        numbered = len(values) > max(100, 0.9 * (values[-1] - values[0]))
        return bool(numbered or by_range < by_value / 2 or (is_hinted and not smooth_frequency))
    has_trend = by_range > _SIGNIFICANT * np.sqrt(2 * len(edges))
    return bool((is_hinted or rows.mean() >= 3) and not smooth_frequency and not has_trend)


def _click_signal(histogram: Histogram) -> float:
    """How much the groups' click rates differ: chi-squared, less what chance gives."""
    rate = np.clip(histogram.clicks.sum() / histogram.rows.sum(), 1e-9, 1 - 1e-9)
    expected = rate * histogram.rows
    chi_squared = np.sum((histogram.clicks - expected) ** 2 / (expected * (1 - rate)))
    return float(chi_squared - (len(histogram.rows) - 1))
