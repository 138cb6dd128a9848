"""Click logs in the formats that users have, read as a stream of Arrow blocks."""

from input_fn.readers.files import format_of, list_files
from input_fn.readers.names import match_names
from input_fn.readers.stream import FORMATS, read
from input_fn.readers.tables import block_of_table

__all__ = ["FORMATS", "block_of_table", "format_of", "list_files", "match_names", "read"]
