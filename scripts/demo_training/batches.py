"""Packs training samples into rows of one length, with the attention mask that keeps them apart."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch


class Token(NamedTuple):
    """A token sees its sample's tokens in its own block and copy, and those in earlier blocks that are not drafts.

    So one row can hold a block twice: as a noisy draft to learn from, and clean, as context for the next block.
    """

    id: int
    position: int
    block: int
    draft: bool = False
    weight: float = 0.0  # in the loss
    target: Mapping[int, float] = {}  # the probability of each right id


Sample = list[Token]


@dataclass(frozen=True)
class Batch:
    ids: torch.Tensor  # [rows, length], as are the next two
    positions: torch.Tensor
    weights: torch.Tensor
    targets: torch.Tensor  # [rows, length, vocabulary]
    visible: torch.Tensor  # [rows, 1, length, length], true where the query may see the key


def pack(samples: Iterator[Sample], rows: int, length: int, vocab_size: int) -> Iterator[Batch]:
    """Endless batches of one shape. A sample longer than a row is dropped."""
    fitting = (sample for sample in samples if len(sample) <= length)
    waiting: list[Sample] = []
    while True:
        table = np.zeros((rows, length, 5), dtype=np.float32)  # a token's fields, up to its weight
        targets = np.zeros((rows, length, vocab_size), dtype=np.float32)
        owners = torch.zeros(rows, length, dtype=torch.long)  # 0 is padding
        for row in range(rows):
            waiting += [next(fitting) for _ in range(64 - len(waiting))]
            end = 0
            for sample in _take_row(waiting, length):
                start, end = end, end + len(sample)
                table[row, start:end] = [token[:5] for token in sample]
                owners[row, start:end] = end
                for column, token in enumerate(sample, start):
                    for target, probability in token.target.items():
                        targets[row, column, target] = probability
        columns = torch.from_numpy(table)
        ids, positions, blocks, drafts = (column.long() for column in columns[..., :-1].unbind(-1))
        earlier = (blocks[:, None] < blocks[..., None]) & (drafts[:, None] == 0)
        visible = _same(owners) & (earlier | (_same(blocks) & _same(drafts)))
        yield Batch(ids, positions, columns[..., -1], torch.from_numpy(targets), visible[:, None])


def _same(values: torch.Tensor) -> torch.Tensor:
    return values[:, None] == values[..., None]


def _take_row(waiting: list[Sample], room: int) -> Iterator[Sample]:
    """The oldest sample, so that none waits for ever, then the oldest that leave either no gap or a usable one."""
    index = 0
    while True:
        room -= len(waiting[index])
        yield waiting.pop(index)
        gaps = {index: room - len(sample) for index, sample in enumerate(waiting) if len(sample) <= room}
        if not gaps:
            return
        usable = (index for index, gap in gaps.items() if gap <= 1 or gap >= 24)
        index = next(usable, min(gaps, key=gaps.__getitem__))
