"""How far each trainer has come through its share of an epoch."""

import uuid
from typing import NamedTuple, Self

from pydantic import BaseModel, Field


def new_token() -> str:
    return uuid.uuid4().hex


class Sums(NamedTuple):
    """Of the rows trained on so far."""

    rows: int = 0
    weight: float = 0.0
    loss: float = 0.0


class Place(BaseModel, frozen=True):
    """One share's part of a round."""

    token: str
    epoch: int
    share: int
    sums: Sums


class Round(BaseModel, frozen=True):
    """One go at an epoch. A restored checkpoint starts another, in which older work is void."""

    token: str = Field(default_factory=new_token)
    epoch: int  # from 0
    shares: tuple[Sums, ...]

    def place(self, share: int) -> Place:
        return Place(token=self.token, epoch=self.epoch, share=share, sums=self.shares[share])

    def reaching(self, place: Place | None) -> Self:
        """Return the round with a trainer's progress in it, if that is news."""
        if not place or place.token != self.token or place.sums <= self.shares[place.share]:
            return self
        shares = (*self.shares[: place.share], place.sums, *self.shares[place.share + 1 :])
        return self.model_copy(update={"shares": shares})

    @property
    def total(self) -> Sums:
        return Sums(*map(sum, zip(*self.shares, strict=True)))
