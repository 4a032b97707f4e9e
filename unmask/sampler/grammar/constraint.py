"""One answer's verified frontier: the tokens left of it are valid, and those right of it are tentative."""

from dataclasses import replace

from unmask.sampler.grammar.compiler import Grammar, GrammarError
from unmask.sampler.grammar.parser import Framing, Parser


class Constraint:
    """An answer runs exactly as a free one until its grammar has to step in, and is `guided` from then on.

    In a guided step the frontier's row is masked and its token is committed, so every step makes progress.
    """

    def __init__(self, grammar: Grammar, framing: Framing, may_force: bool) -> None:
        """Without `may_force`, every token comes from a proposal, and so has log-probabilities."""
        self.parser = Parser(grammar, framing)
        self.guided = False
        self.frontier = 0  # a position
        self.overtime = 0.0  # seconds that its masks have taken beyond their allowance
        self._grammar, self._framing = grammar, framing
        self._may_force = may_force
        self._positions = range(0)
        self._tokens: list[int] = []  # those left of the frontier
        self._forced: list[int] | None = None
        self._anchor, self._anchored = self.parser.copy(), 0  # a parser that stays behind any edit, and its tokens

    def begin(self, positions: range) -> None:
        """The decoder says where the answer lies."""
        self._positions, self.frontier = positions, positions.start

    @property
    def is_open(self) -> bool:
        """The answer has reached neither its stop token nor its length."""
        return self.frontier < self._positions.stop and not self.parser.ended

    def read(self, tokens: list[int]) -> bool:
        """Moves the frontier over the tokens that stand at it. False if it stops at one that the grammar rejects."""
        tokens = tokens[: self._positions.stop - self.frontier]
        if count := self.parser.read(tokens):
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
        raise GrammarError("no token that its grammar allows could be proposed")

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

    def revise(self, settled: int, edits: dict[int, int]) -> bool:
        """Makes edits between the position `settled` and the frontier, if all that was valid stays so."""
        start, done = self._positions.start, self._anchored
        self._anchored += self._anchor.read(self._tokens[done : settled - start])
        kept = self._tokens[: self._anchored]
        tokens = [edits.get(at, token) for at, token in enumerate(self._tokens[len(kept) :], start + len(kept))]
        parser = self._anchor.copy()
        count = parser.read(tokens)
        if not parser.ended and (count < len(tokens) or self.parser.ended):
            return False
        self.parser, self._tokens = parser, kept + tokens[:count]
        self._moved()
        return True

    def accepts(self, text: str) -> bool:
        """Whether this text, which a stop string may have cut inside a token, is a whole answer."""
        if (tokens := self._grammar.vocabulary.spell_whole(text.encode())) is None:
            return False
        fresh = Constraint(self._grammar, replace(self._framing, tags=None), may_force=False)
        fresh.begin(range(len(tokens) + 1))
        return fresh.read([*tokens, self._framing.stop_id])

    def _ends_with(self, tokens: list[int]) -> bool:
        parser = self.parser.copy()
        parser.read(tokens)
        parser.read([] if parser.ended else parser.forced(False))
        return parser.ended

    def _moved(self) -> None:
        self.frontier, self._forced = self._positions.start + len(self._tokens), None
        if self.parser.ended:
            texts, answer = self._grammar.vocabulary.texts, self._tokens[self.parser.thought_tokens :]
            if key := self._grammar.keys.disguised(b"".join(texts[token] for token in answer).decode(errors="replace")):
                raise GrammarError(f"the model wrote the key {key} with escapes, which hid it from the schema")
