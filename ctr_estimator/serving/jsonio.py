"""TF Serving's dialect of JSON: orjson where it is exact, the standard library elsewhere."""

import json
from contextlib import suppress
from typing import Any

import numpy as np
import orjson

from ctr_estimator.serving.errors import RequestError

_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_INTEGER = b"0" * 19


def loads(body: bytes) -> Any:
    """Parse a request body, with bare NaN and Infinity, and integers of any size kept exact."""
    # orjson refuses NaN, and rounds an integer beyond 64 bits to a float without a word.
    if _LONG_INTEGER not in body.translate(_DIGITS_TO_ZERO):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(body)
    try:
        document = json.loads(body.decode())
        if b"\\u" in body:  # Half a surrogate pair parses, but is not text.
            json.dumps(document, ensure_ascii=False).encode()
    except RecursionError:
        raise RequestError("JSON Parse error: nested too deeply") from None
    except ValueError as error:
        raise RequestError(f"JSON Parse error: {error}") from None
    return document


def dumps(reply: object) -> bytes:
    """Write a reply that may hold NumPy values, each float with the fewest digits that fix it."""
    body = orjson.dumps(reply, default=_plain, option=orjson.OPT_SERIALIZE_NUMPY)
    if b"null" in body:  # orjson's spelling of NaN and Infinity
        return json.dumps(reply, default=_plain).encode()
    return body


def _plain(value: bytes | np.ndarray | np.generic) -> object:
    return value.decode(errors="replace") if isinstance(value, bytes) else value.tolist()
