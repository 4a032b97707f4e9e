"""Text with gaps: from markers to a prompt, and from the generated tokens back to the whole text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

from unmask.config.sampling import SamplingParams
from unmask.decoders.prompt import Prompt
from unmask.engine.inputs.defaults import NOT_FOR_GAPS, checked_params
from unmask.engine.inputs.prompts import PromptBuilder
from unmask.engine.output.records import RequestOutput
from unmask.errors import ParameterError
from unmask.models.tokenizer import Tokenizer

MARKERS = "<gap:N> for N tokens, or <gap> or the model's mask token for one"
# A word needs no space before it at the start of a text, or after whitespace or an opening quote or bracket.
_OPEN_END = re.compile(r"""((\A|\s)["']?|[(\[{\u201c\u2018\u00ab])\Z""")


@dataclass(frozen=True, slots=True)
class GappedText:
    pieces: Sequence[str]  # the given text: before, between and after the gaps
    lengths: Sequence[int]  # of the gaps, in tokens

    @classmethod
    def parse(cls, text: str, mask_token: str | None) -> "GappedText":
        """Splits a text at its gap markers. Markers that touch make one gap."""
        if not isinstance(text, str):
            raise ParameterError("prompt", f"a text to infill is a string; got {type(text).__name__}")
        pieces, lengths, end = [], list[int](), 0
        for marker in re.finditer(r"<gap(?::([^<>]*))?>" + (f"|{re.escape(mask_token)}" if mask_token else ""), text):
            size = "1" if marker[1] is None else marker[1].strip()
            if not re.fullmatch(r"[0-9]{1,100}", size) or not int(size):
                raise ParameterError(
                    "prompt", f"the gap {marker[0][:40]!r} needs a length of at least 1; use {MARKERS}"
                )
            if lengths and marker.start() == end:
                lengths[-1] += int(size)
            else:
                pieces.append(text[end : marker.start()])
                lengths.append(int(size))
            end = marker.end()
        if not lengths:
            raise ParameterError("prompt", f"the text has no gap; mark one with {MARKERS}")
        return cls([*pieces, text[end:]], lengths)

    def prompt(self, prompts: PromptBuilder, mask_id: int, text: str | None = None) -> Prompt:
        """Tokenizes the text, with masks in its gaps. A space before a gap is left to the gap's first token."""
        if sum(self.lengths) > prompts.context:
            raise prompts.too_long(f"gaps of {sum(self.lengths)} tokens")
        opening, closing = prompts.tokenizer.wrapping
        ids, gaps = list(opening), list[int]()
        for piece, length in zip(self.pieces, self.lengths, strict=False):
            ids += prompts.encode(piece.removesuffix(" "), add_special_tokens=False, continues=bool(gaps))
            gaps += range(len(ids), len(ids) + length)
            ids += [max(mask_id, 0)] * length
        ids += prompts.encode(self.pieces[-1], add_special_tokens=False, continues=True) + closing
        return Prompt(prompts.checked(ids, room=0), text, gaps=tuple(gaps))

    def fill(self, output: RequestOutput, prompts: PromptBuilder, skip_special_tokens: bool) -> None:
        """Makes each answer's text the whole text. The given pieces are copied, never decoded, so none changes."""
        edges = list(pairwise(accumulate(self.lengths, initial=0)))
        for answer in output.outputs:
            fills = [prompts.tokenizer.continuation(answer.token_ids[a:b], skip_special_tokens) for a, b in edges]
            answer.fills = [
                fill.removeprefix(" ") if drops_space(piece, prompts.tokenizer) else fill
                for piece, fill in zip(self.pieces, fills, strict=False)
            ]
            answer.text = "".join(piece + fill for piece, fill in zip(self.pieces, [*answer.fills, ""], strict=True))


def drops_space(before: str, tokenizer: Tokenizer) -> bool:
    """Whether a fill that begins with a space loses it after this text.

    A space before a gap was left to the gap's first token, so it would come twice. Any other is kept, as in a line's
    indentation, unless the tokenizer added it: WordPiece does before every word, and SentencePiece before a text.
    """
    if tokenizer.spaces_every_word:
        return bool(_OPEN_END.search(before))
    return before.endswith(" ") or not (before or tokenizer.is_byte_level)


def infill_params(params: SamplingParams | None) -> SamplingParams:
    """The settings for infilling, under which nothing ends a gap before its marked length."""
    params = checked_params(params)
    for name in NOT_FOR_GAPS:
        if getattr(params, name):
            raise ParameterError(name, f"{name} cannot be honoured: the gaps' markers give their lengths")
    return replace(params, ignore_eos=True)
