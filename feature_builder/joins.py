"""Which side tables a model has. `input_fn.side_table` holds their rows."""

from pydantic import BaseModel

from feature_builder.counters import RequestTime
from feature_builder.parsing.spellings import Rule

MOST_ENTRIES = 16  # of one key, the latest, that an export holds of a table with times


class Join(BaseModel, frozen=True):
    """A newer table must fit the same definition."""

    key: str  # the log's column, which the table has too
    spelling: tuple[Rule, ...] = ()
    columns: dict[str, str] = {}  # by the name that the model gives it, the table's own
    # If the table has several entries for a key: its column that says from when each one holds,
    # and the inputs that say when a request is made.
    time_column: str | None = None
    time: RequestTime | None = None


def table_name(place: int, part: str) -> str:
    """What an export calls the "times", the "numbers" or the "texts" of a side table."""
    return f"side-{place}-{part}"
