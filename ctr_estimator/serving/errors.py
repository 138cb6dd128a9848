"""How a request fails."""

import json


class RequestError(Exception):
    """A refusal, sent as `{"error": message}` under an HTTP status."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def quote(value: object) -> str:
    """Show a client's JSON value in a message, briefly however large it is."""
    if isinstance(value, list):
        return "a list"
    if isinstance(value, dict):
        return "an object"
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 100 else f"{text[:100]}..."
