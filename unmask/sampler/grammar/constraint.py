"""One answer's verified frontier: the tokens left of it are valid, and those right of it are tentative."""

from collections.abc import Hashable

from unmask.sampler.grammar.bans import TokenBans
from unmask.sampler.grammar.matcher import Grammar, GrammarError
from unmask.sampler.grammar.meter import Meter
from unmask.sampler.grammar.parser import Framing, Parser
from unmask.sampler.grammar.vocabulary import Mask

NO_VALID_PROPOSAL = "no token that its grammar allows could be proposed"


class Constraint:
    """An answer runs exactly as a free one until its grammar has to step in, and is `guided` from then on.

    In a guided step the frontier's row is masked and its token is committed, so every step makes progress.
    """

    def __init__(self, grammar: Grammar, framing: Framing, may_force: bool, bans: TokenBans | None = None) -> None:
        """Without `may_force`, every token comes from a proposal, and so has log-probabilities."""
        self.meter = Meter()
        self.parser = Parser(grammar, framing, self.meter)
        self.guided = False
        self.wants_spare = False  # the planned step is its first, and is to draw a spare token that the grammar allows
        self.frontier = 0  # a position
        self.is_open = False  # the answer has begun, and has reached neither its stop token nor its length
        self.step_seconds = 0.0  # that its grammar took in the last step that it ran in
        self._grammar, self._framing = grammar, framing
        self._may_force, self._bans = may_force and bans is None, bans
        self._positions, self._min_tokens = range(0), 0
        self._tokens: list[int] = []  # those left of the frontier
        self._forced: list[int] | None = None
        self._anchor: Parser | None = None  # stays behind any edit
        self._anchored = 0  # how many tokens `_anchor` has read

    def begin(self, positions: range, min_tokens: int = 0) -> None:
        """The decoder says where the answer lies."""
        self._positions, self._min_tokens = positions, min_tokens
        self._moved()

    def read(self, tokens: list[int]) -> bool:
        """Moves the frontier over the tokens that stand at it. False if it stops at one that the grammar rejects."""
        tokens = tokens[: self._positions.stop - self.frontier]
        if count := self._read(self.parser, self._tokens, tokens):
            self._tokens += tokens[:count]
            self._moved()
        if rejected := count < len(tokens) and not self.parser.ended:
            self.guide()
        return not rejected

    def commit(self, written: int | None, proposed: int) -> int:
        """Reads a guided step's token for the frontier: what the step wrote if that is valid, or else the proposal."""
        for token in (written, proposed):
            if token is not None and self.read([token]):
                return token
        raise GrammarError(NO_VALID_PROPOSAL)

    def guide(self) -> None:
        if not self.guided:
            self.guided, self._forced = True, None

    def forced(self) -> list[int]:
        """The tokens that the grammar forces from the frontier on. If they end the answer, it becomes guided.

        Any other forced text may be written only if the answer is guided or goes from left to right, since it
        would change what the model proposes around it.
        """
        if not (self._may_force and self.is_open):
            return []
        if self._forced is None:
            forced = self.parser.forced(self.guided)
            if forced and not self.guided and self._ends_with(forced):
                self.guide()
            self._forced = forced[: self._positions.stop - self.frontier]
        return self._forced

    def read_forced(self, tokens: list[int]) -> None:
        if not self.read(tokens):
            raise GrammarError("this model's tokens cannot spell the text that its grammar forces")

    @property
    def form(self) -> Hashable:
        """Answers of the same form have the same `first_mask`."""
        return self._grammar.id, self._framing

    def first_mask(self, too_short: bool) -> Mask:
        """The tokens that the answer may start with, apart from its bans. It asks for no work on the vocabulary."""
        mask = self._grammar.lexer.first_mask.copy()
        try:
            self.parser.restrict(mask, too_short)
        except GrammarError:  # Reading the first token reports it, and ends only this answer.
            mask[:] = 0
        return mask

    def mask_key(self) -> Hashable | None:
        """Answers with equal keys have the same mask. None if no other is likely to."""
        try:
            key = None if self._bans else self.parser.mask_key()
        except GrammarError:  # Making its mask will report that.
            return None
        return key and (key, len(self._tokens) < self._min_tokens)

    def restrict(self, mask: Mask) -> None:
        """Turns the matcher's mask into that of the tokens that may stand at the frontier."""
        if self._bans:
            self._bans.restrict(self.parser, self._tokens, mask)
        self.parser.restrict(mask, too_short=len(self._tokens) < self._min_tokens)
        if self._bans and not mask.any():
            raise GrammarError("bad_words and allowed_token_ids leave no way to go on that its grammar allows")

    def revise(self, settled: int, edits: dict[int, int]) -> bool:
        """Makes edits between the position `settled` and the frontier, if all that was valid stays so."""
        start, done = self._positions.start, self._anchored
        self._anchor = self._anchor or Parser(self._grammar, self._framing, self.meter)
        self._anchored += self._anchor.read(self._tokens[done : settled - start])
        kept = self._tokens[: self._anchored]
        tokens = [edits.get(at, token) for at, token in enumerate(self._tokens[len(kept) :], start + len(kept))]
        parser = self._anchor.copy()
        count = self._read(parser, kept, tokens)
        if not parser.ended and (count < len(tokens) or self.parser.ended):
            return False
        self.parser, self._tokens = parser, kept + tokens[:count]
        self._moved()
        return True

    def release(self) -> None:
        """Frees what only a running answer needs, since a caller may keep an ended one for long."""
        self.parser.matcher.leave_lexer()
        if self._anchor:
            self._anchor.matcher.leave_lexer()

    def accepts(self, text: str) -> bool:
        """Whether this text, which a stop string may have cut inside a token, is a whole answer."""
        if (tokens := self._grammar.vocabulary.spell_whole(text.encode())) is None:
            return False
        fresh = Constraint(self._grammar, self._framing._replace(tags=None), may_force=False)
        fresh.begin(range(len(tokens) + 1))
        return fresh.read([*tokens, self._framing.stop_id])

    def _read(self, parser: Parser, before: list[int], tokens: list[int]) -> int:
        return self._bans.read(parser, before, tokens) if self._bans else parser.read(tokens)

    def _ends_with(self, tokens: list[int]) -> bool:
        parser = self.parser.copy()
        parser.read(tokens)
        parser.read([] if parser.ended else parser.forced(False))
        return parser.ended

    def _moved(self) -> None:
        self.frontier, self._forced = self._positions.start + len(self._tokens), None
        self.is_open = self.frontier < self._positions.stop and not self.parser.ended
