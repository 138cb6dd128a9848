"""The moment by which some work must end."""

import math
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Deadline:
    end: float = math.inf  # on the monotonic clock

    @classmethod
    def after(cls, seconds: float) -> "Deadline":
        return cls(time.monotonic() + seconds)

    @property
    def seconds_left(self) -> float:
        return self.end - time.monotonic()

    @property
    def has_passed(self) -> bool:
        return self.seconds_left <= 0

    def after_fraction(self, fraction: float) -> "Deadline":
        """Return the deadline of a step that may take this fraction of the time that is left."""
        return Deadline.after(fraction * max(self.seconds_left, 0))


NO_DEADLINE = Deadline()
