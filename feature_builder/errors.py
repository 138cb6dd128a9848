"""The one error that is the user's to fix."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad data or options. The message gives the place, the value and the remedy."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that names the nearest known word, or lists them if none is near."""
    choices = list(known)
    if nearest := difflib.get_close_matches(word, choices, n=1):
        return f'Did you mean "{nearest[0]}"?'
    return f"Choose from: {', '.join(choices[:20])}{', ...' if len(choices) > 20 else '.'}"
