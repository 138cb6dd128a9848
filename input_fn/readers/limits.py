"""How much is read at a time, and the sizes past which a file is refused."""

from feature_builder.errors import InputError

BLOCK_BYTES = 16 << 20
BLOCK_ROWS = 1 << 16

MAX_COLUMNS = 10_000
MAX_LINE_BYTES = 1 << 20


def check_columns(count: int, name: str) -> None:
    """Refuse a table that is wider than `MAX_COLUMNS`."""
    if count > MAX_COLUMNS:
        raise InputError(
            f"{name} has {count:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Store one-hot columns as one categorical or multi-valued column."
        )
