"""One token for one value, whichever file type, frame dtype or JSON type carried it.

A column's tokens in training choose its rules. The encoding graph then applies them to every
token, with the same regular expressions: Arrow and TensorFlow both use RE2.
"""

import contextlib
import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feature_builder.parsing.floats import EXPONENT, FLOAT, INTEGER, LONG_FRACTION, plain_token

Rule = Literal[
    "float",
    "whole",
    "fraction",
    "case",
    "words",
    "digits",
    "missing",
    "null",
    "bytes",
    "time",
    "nameless",
    "verbatim",
]

HIVE_NULL = r"\N"
OUTER_SPACE = r" (?:$|(?<=^ ))|\t|\r"  # for Python's `re`, which soon finds a first character
FRACTION_OF_SECOND = r":\d\d\."

_ESCAPE = re.compile(rb"\\x([89a-f][0-9a-f])")
_NUMBER = rf"^(?:{INTEGER}(\.\d*)?|{EXPONENT})$"
_TIME = r"^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)(?:(\.\d*[1-9])0*|\.0+)?(Z|[+-]\d{4})?$"
_TRUTH = r"(?i)^(true|false)$"
_GAP = r"(?i)^(nan|<na>|none|null)$"  # what frames write for a missing value

REPLACEMENTS: dict[Rule, list[tuple[str, str]]] = {
    "float": [(r"^-0(\.0*)?$", "0")],  # and `plain_token`, which comes before all replacements
    "whole": [(rf"^({INTEGER})\.0*$", r"\1")],
    "fraction": [(rf"^({INTEGER}\.\d*[1-9])0+$", r"\1")],
    "case": [(r"(?i)^true$", "true"), (r"(?i)^false$", "false")],
    "words": [(r"(?i)^(true|1(\.0*)?)$", "true"), (r"(?i)^(false|0(\.0*)?)$", "false")],
    "digits": [(r"(?i)^true$", "1"), (r"(?i)^false$", "0")],
    "missing": [(_GAP, "")],
    "null": [(r"^\\N$", "")],
    "bytes": [],  # every byte past ASCII becomes \xNN, as in a value that is not UTF-8
    "time": [],  # `with_short_times`, which the graph leaves to its caller
    # These two are never chosen, but a stored schema may have them.
    "nameless": [(r"^:\d+$", ":")],  # all of VW's nameless features are one
    "verbatim": [],  # no other spelling is read, not even Hive's null
}

# Rules take time in serving, so a column of hashes of which a few are all digits gets none.
_LEAST_FRACTION_OF_NUMBERS = 0.1
_ENOUGH_TIMES = 100  # to know a column of them


def choose_rules(tokens: pa.StringArray, rows: np.ndarray) -> tuple[Rule, ...]:
    """`rows` counts the rows that hold each token."""
    is_null = pc.equal(tokens, HIVE_NULL).to_numpy(zero_copy_only=False)
    if is_null.any():
        return ("null", *choose_rules(tokens.filter(~is_null), rows[~is_null]))
    number, truth, gap = (_matching(tokens, each) for each in (_NUMBER, _TRUTH, _GAP))
    fraction = max(number.mean(), number @ rows / rows.sum()) if number.any() else 0
    has_numbers = fraction >= _LEAST_FRACTION_OF_NUMBERS
    rules: list[Rule] = ["float"] if has_numbers else []
    tokens = respelt(tokens, rules)
    is_flag = (truth | gap | _matching(tokens, r"^[01](\.0*)?$")).all()
    if truth.any():
        rules.append("words" if is_flag else "case")
    elif is_flag and number.any():
        rules.append("digits")
    if has_numbers:
        rules.append("whole")
        fractions = tokens.filter(_matching(tokens, rf"^{INTEGER}\.\d*[1-9]")).unique()
        # Versions 1.1 and 1.10 are two values.
        if 0 < len(fractions) == len(respelt(fractions, ["float", "fraction"]).unique()):
            rules.append("fraction")
    if rules and (number | truth | gap).all():
        rules.append("missing")
    if _matching(tokens, r"\\x[89a-f][0-9a-f]").any():
        rules.append("bytes")
    if len(tokens) and _matching(tokens[:_ENOUGH_TIMES], _TIME).all():
        rules.append("time")
    return tuple(rules)


def respelt(tokens: pa.StringArray, rules: Sequence[Rule]) -> pa.StringArray:
    if "float" in rules:
        tokens = _with_plain_floats(tokens)
    for rule in rules:
        for pattern, replacement in REPLACEMENTS[rule]:
            tokens = pc.replace_substring_regex(tokens, pattern, replacement)
    if has_short_floats(rules):
        tokens = with_short_floats(tokens)
    if "time" in rules:
        tokens = with_short_times(tokens)
    if "bytes" in rules:
        texts = [text.encode().decode("ascii", "backslashreplace") for text in tokens.to_pylist()]
        tokens = pa.array(texts, pa.string())
    return tokens


def pattern_to_respell(rules: Sequence[Rule]) -> str:
    """Match the tokens that a replacement or `plain_token` may change, which are usually none."""
    patterns = [FLOAT] if "float" in rules else []
    patterns += [pattern for rule in rules for pattern, _ in REPLACEMENTS[rule]]
    return "|".join(f"(?:{each})" for each in patterns)


def _with_plain_floats(tokens: pa.StringArray) -> pa.StringArray:
    is_float = pc.match_substring_regex(tokens, FLOAT)
    numbers = tokens.filter(is_float).cast(pa.float64()).to_pylist()
    plain = pa.array(map(plain_token, numbers), pa.string())
    return pc.replace_with_mask(tokens, is_float, plain) if len(plain) else tokens


def has_short_floats(rules: Sequence[Rule]) -> bool:
    """A stored schema may lack the rule "float". Then its graph needs `with_short_floats` first."""
    return "fraction" in rules and "float" not in rules


def unescaped(token: str) -> str:
    """Return the text whose bytes the token spells out, if they are UTF-8."""
    raw = _ESCAPE.sub(lambda found: bytes.fromhex(found[1].decode()), token.encode())
    with contextlib.suppress(UnicodeDecodeError):
        return raw.decode()
    return token


def with_short_floats(tokens: pa.StringArray) -> pa.StringArray:
    """Spell a float32 as it was typed: 0.1, and not 0.10000000149011612."""
    is_long = _matching(tokens, LONG_FRACTION)
    numbers = pc.if_else(is_long, tokens, None).cast(pa.float64())
    single = numbers.cast(pa.float32(), safe=False)
    is_single = pc.equal(single.cast(pa.float64()), numbers).fill_null(False)
    return pc.if_else(is_single, single.cast(pa.string()), tokens)


def with_short_times(tokens: pa.StringArray) -> pa.StringArray:
    """Drop a second's trailing zeros, of which a typed time has as many as its unit gives it."""
    return pc.replace_substring_regex(tokens, _TIME, r"\1\2\3")


def are_lookalikes(tokens: pa.StringArray, known: pa.StringArray) -> np.ndarray:
    """Mark the unknown tokens that read as a known one. The export has no op to join them."""
    tidy = pc.utf8_trim_whitespace(tokens)
    if not pc.all(pc.string_is_ascii(tidy)).as_py():
        tidy = pa.array([unicodedata.normalize("NFC", text) for text in tidy.to_pylist()])
    marked = pc.not_equal(tokens, tidy)
    if pc.any(marked).as_py():
        marked = pc.and_not(pc.is_in(tidy, known), pc.is_in(tokens, known))
    return marked.to_numpy(zero_copy_only=False)


def _matching(tokens: pa.StringArray, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(tokens, pattern).to_numpy(zero_copy_only=False)
