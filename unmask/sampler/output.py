"""The sampler's result: proposals and flags as flat arrays, with per-request views of them."""

from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from unmask.kernels.interface import Score, Stat
from unmask.sampler.batch import Flags, SampleBatch

SCORE_COLUMNS = len(Score)


class Scores(NamedTuple):
    """Log-probabilities at one position, from the model's logits before penalty, temperature and filters."""

    token: int
    logprob: float
    rank: int  # from 1
    top: dict[int, float]  # the likeliest tokens, best first


@dataclass(frozen=True, slots=True)
class Proposals:
    """The head's results for one step, still on the device."""

    packed: Tensor  # float32 [proposals, columns]: the stats, then the scores if any request wants them
    stat_columns: int  # len(Stat), and the logits of the blocks' `choices`
    faults: dict[str, str]  # the reason for each request that has to end
    spare_blocks: Sequence[int] = ()  # the blocks with a spare first token. Their rows follow the proposals' rows

    def to_host(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The step's one wait for the device: the stats, and the scores to read with `read_scores`."""
        packed = self.packed.cpu().numpy()
        return packed[:, : self.stat_columns], packed[:, self.stat_columns :]

    def spare_tokens(self, stats: NDArray[np.float32]) -> dict[int, int]:
        """Each block's spare, from the stats that `to_host` gave. It has none if processors left no allowed token."""
        rows = zip(self.spare_blocks, stats[len(stats) - len(self.spare_blocks) :].tolist(), strict=True)
        return {block: int(row[Stat.TOKEN]) for block, row in rows if row[Stat.RAW_PROBABILITY] > 0}


def read_scores(row: NDArray[np.float32], top: int) -> Scores:
    """From a row of `Kernels.score_tokens`, which may list more than `top` of the likeliest tokens."""
    values = row.tolist()
    token, logprob, rank = values[:SCORE_COLUMNS]
    first_logprob = (len(values) + SCORE_COLUMNS) // 2
    ids, logprobs = values[SCORE_COLUMNS:first_logprob], values[first_logprob : first_logprob + top]
    return Scores(int(token), logprob, int(rank), dict(zip(map(int, ids), logprobs, strict=False)))


class SampleOutput:
    """Arrays are per proposal, in the batch's order. A mixin may change `tokens`, `accepted` and `edited` in place."""

    def __init__(self, batch: SampleBatch, stats: NDArray[np.float32]) -> None:
        self.batch = batch
        self.stats = stats  # [proposals, len(Stat)], and then the columns of `choice_logits`
        self.choice_logits = stats[:, len(Stat) :]  # after the soft cap, before penalty and temperature
        self.tokens = stats[:, Stat.TOKEN].astype(np.int64)
        self.raw_confidence = stats[:, Stat.RAW_PROBABILITY]  # at temperature 1, before top-k and top-p
        self.confidence = np.where(batch.raw_confidence, self.raw_confidence, stats[:, Stat.PROBABILITY])
        self.entropy = stats[:, Stat.ENTROPY]
        self.margin = stats[:, Stat.MARGIN]
        self.accepted: Flags = np.zeros(len(batch), np.bool_)  # fills a masked position
        self.edited: Flags = np.zeros(len(batch), np.bool_)  # replaces a token

    @cached_property
    def accepted_map(self) -> dict[str, dict[int, "BlockWrites"]]:
        """accepted_map[request id][block] is {position: token}. Changing it changes the arrays, and the reverse."""
        return self._views(with_edits=False)

    @cached_property
    def edit_writes_map(self) -> dict[str, dict[int, "BlockWrites"]]:
        """The same with the edits added: all that this step writes to the requests."""
        return self._views(with_edits=True)

    def written(self) -> Flags:
        return np.where(self.batch.masked, self.accepted, self.edited)

    @cached_property
    def written_logprobs(self) -> tuple[list[float], list[int]]:
        """The log-probability with which each write was drawn, and where each block's writes start among those.

        It is NaN for a token that a mixin put in place of the proposal.
        """
        written = np.flatnonzero(self.written())
        stats = self.stats[written]
        chances = np.where(self.tokens[written] == stats[:, Stat.TOKEN], stats[:, Stat.DRAW_PROBABILITY], np.nan)
        return np.log(np.minimum(chances, 1)).tolist(), written.searchsorted(self.batch.starts).tolist()

    def writes(self) -> list[dict[int, int]]:
        """Each block's entry of `edit_writes_map`, as a plain dict."""
        written = np.flatnonzero(self.written())
        columns = (column[written].tolist() for column in (self.batch.block_of, self.batch.positions, self.tokens))
        writes: list[dict[int, int]] = [{} for _ in self.batch.blocks]
        for block, position, token in zip(*columns, strict=True):
            writes[block][position] = token
        return writes

    def _views(self, with_edits: bool) -> dict[str, dict[int, "BlockWrites"]]:
        views: dict[str, dict[int, BlockWrites]] = {}
        for number, block in enumerate(self.batch.blocks):
            positions = block.candidates + block.editable if with_edits else block.candidates
            proposal_at = {position: i for i, position in enumerate(positions, self.batch.starts[number])}
            views.setdefault(block.request.id, {})[block.index] = BlockWrites(self, proposal_at)
        return views


class BlockWrites(MutableMapping[int, int]):
    """One block's {position: token}, read from and written to a `SampleOutput`'s arrays."""

    def __init__(self, output: SampleOutput, proposal_at: dict[int, int]) -> None:
        self._output = output
        self._proposal_at = proposal_at

    def _flags(self, proposal: int) -> Flags:
        return self._output.accepted if self._output.batch.masked[proposal] else self._output.edited

    def __getitem__(self, position: int) -> int:
        proposal = self._proposal_at[position]
        if not self._flags(proposal)[proposal]:
            raise KeyError(position)
        return int(self._output.tokens[proposal])

    def __setitem__(self, position: int, token: int) -> None:
        proposal = self._proposal_at[position]
        self._flags(proposal)[proposal] = True
        self._output.tokens[proposal] = token

    def __delitem__(self, position: int) -> None:
        if position not in self:
            raise KeyError(position)
        proposal = self._proposal_at[position]
        self._flags(proposal)[proposal] = False

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(position for position, i in self._proposal_at.items() if self._flags(i)[i]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))
