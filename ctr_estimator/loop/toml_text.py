"""Write a config as TOML, which the standard library only reads."""

import json
import re
from typing import Any


def toml_text(table: dict[str, Any]) -> str:
    return "".join(f"{_pair(key, value)}\n" for key, value in table.items() if value is not None)


def _pair(key: str, value: Any) -> str:
    return f"{key if re.fullmatch(r'[A-Za-z0-9_-]+', key) else _value(key)} = {_value(value)}"


def _value(value: Any) -> str:
    if isinstance(value, dict):
        pairs = [_pair(key, item) for key, item in value.items() if item is not None]
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    # JSON's scalars are TOML's, but for the one control character that it leaves bare.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
