"""A table of numbers or of texts by text key, which an export looks up in its own graph.

It lies beside the graph, and not in it, so that a newer one can take its place. N keys, W cells.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

END_OF_KEY = b"\xff"  # which UTF-8 never has


class Keyed(NamedTuple):
    keys: pa.StringArray  # [N]
    rows: np.ndarray  # [N + 1, W]; the last is for every other key. Texts are objects

    def save(self, folder: Path, name: str) -> None:
        """Write the two files that `TensorFlowOps.keyed_rows` reads."""
        keys_file, rows_file = files_of(folder, name)
        keys_file.write_bytes(_packed(self.keys))
        if self.rows.dtype == object:
            rows_file.write_bytes(_packed(pa.array(self.rows.ravel(), pa.string())))
        else:
            self.rows.tofile(rows_file)


def _packed(texts: pa.StringArray) -> pa.Buffer:
    """End each one with the mark."""
    texts = pa.concat_arrays([texts.cast(pa.binary()), pa.array([b""])])
    return pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), END_OF_KEY)[
        0
    ].as_buffer()


def files_of(folder: Path, name: str) -> tuple[Path, Path]:
    return folder / f"{name}.keys", folder / f"{name}.rows"
