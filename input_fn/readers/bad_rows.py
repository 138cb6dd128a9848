"""What becomes of a malformed row."""

from feature_builder.errors import InputError
from input_fn.source import Source

NOT_UTF8 = "the text is not UTF-8. Save the file as UTF-8"


def reject(source: Source, place: str, problem: str) -> None:
    """Stop at a malformed row, unless the user chose to skip such rows.

    `problem` says what is wrong and how to mend it, with no final full stop.
    """
    if not source.skip_bad_rows:
        raise InputError(f"{place}: {problem}, or pass --skip-bad-rows to drop such rows.")


def excerpt(text: str) -> str:
    """Quote enough of a value to find it by, on one line."""
    shown = "".join(char if char.isprintable() else " " for char in text[:60])
    return f'"{shown}..."' if len(text) > 60 else f'"{shown}"'
