"""Rows that give the model more than a token: a mode, and a vector each."""

from dataclasses import dataclass
from enum import IntEnum

from torch import Tensor

from unmask.decoders.prompt import Image


class RowMode(IntEnum):
    TOKEN = 0  # the vector is not read
    EMBEDDING = 1  # the vector takes the place of the token's embedding
    CANVAS = 2  # the row is being denoised, and the vector is what the last step expected there
    DRAFT = 3  # the row is drafting, so a draft adapter applies to it. The vector is not read


@dataclass(slots=True, eq=False)
class Insert:
    """Positions [start, end) of one request."""

    start: int
    end: int
    mode: RowMode
    vectors: Tensor | None = None  # [end - start, hidden] on the device; None is zeros
    image: Image | None = None  # the runner makes `vectors` from it, and only if the rows are not in the cache
