"""Lines of space-separated tokens, and the checks that libffm, libsvm and VW text share."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from input_fn.readers.bad_rows import excerpt

NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"


class MalformedRows(Exception):
    """The rows that failed one check, and the problem of the first."""

    def __init__(self, rows: np.ndarray, problem: str) -> None:
        super().__init__(problem)
        self.rows = rows
        self.problem = problem


@dataclass(frozen=True)
class Tokens:
    """Tokens in reading order. Logs repeat themselves, so each distinct text is parsed once."""

    texts: pa.Array  # the distinct texts
    codes: np.ndarray  # for each token, its index in `texts`
    rows: np.ndarray  # for each token, its row

    @classmethod
    def split(cls, lines: pa.Array) -> "Tokens":
        """Split each line at spaces and tabs."""
        words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines))
        coded = words.flatten().dictionary_encode()
        rows = pc.list_parent_indices(words).to_numpy()
        return cls(coded.dictionary, coded.indices.to_numpy(), rows)

    @classmethod
    def one_a_row(cls, texts: pa.Array) -> "Tokens":
        """Take each row's text as its only token."""
        coded = texts.dictionary_encode()
        return cls(coded.dictionary, coded.indices.to_numpy(), np.arange(len(texts)))

    def __getitem__(self, selection: np.ndarray) -> "Tokens":
        return replace(self, codes=self.codes[selection], rows=self.rows[selection])

    def matches(self, pattern: str) -> np.ndarray:
        """Tell for each token whether the whole of it matches."""
        return matches(self.texts, pattern)[self.codes]

    def require(self, ok: np.ndarray, problem: str) -> None:
        """Refuse the rows of the tokens that are not `ok`. `problem` follows the quoted token."""
        if not ok.all():
            bad = self[~ok]
            raise MalformedRows(bad.rows, f"{excerpt(self.texts[bad.codes[0]].as_py())} {problem}")


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Tell for each text whether the whole of it matches."""
    return pc.match_substring_regex(texts, f"^(?:{pattern})$").to_numpy(zero_copy_only=False)


def groups(texts: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Return the pattern's named groups, as "" wherever one takes no part in a match."""
    found = pc.extract_regex(texts, pattern)
    parts = zip(found.type.names, found.flatten(), strict=True)
    return {name: part.fill_null("") for name, part in parts}


def numbers(texts: pa.Array, *, empty: float = np.nan) -> np.ndarray:
    """Parse as float32. What is not a number gives NaN, and one too large gives infinity."""
    values = pc.if_else(matches(texts, NUMBER), texts, "nan").cast(pa.float32())
    return pc.if_else(pc.equal(texts, ""), np.float32(empty), values).to_numpy()


def split_label(tokens: Tokens, rows: int) -> tuple[pa.Array, Tokens]:
    """Return each row's label, which is its first token unless that has a colon, and the rest."""
    is_label = np.diff(tokens.rows, prepend=-1) > 0
    is_label[is_label] = tokens[is_label].matches("[^:]*")
    labels = tokens[is_label]
    labels.require(labels.matches(NUMBER), "is not a numeric label. Mend it, or check --format")
    codes = np.full(rows, -1)
    codes[labels.rows] = labels.codes
    return tokens.texts.take(pa.array(codes, mask=codes < 0)), tokens[~is_label]


def compact(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the small integers that occur, and each code's index among them, without a sort."""
    occurs = np.bincount(codes) > 0
    return np.flatnonzero(occurs), (np.cumsum(occurs) - 1)[codes]
