"""Notices a merges.txt or a vocab.txt that was cut short. Unlike JSON, half of such a file still parses."""

from pathlib import Path

from unmask.errors import ModelError
from unmask.models.tokenizer import Tokenizer

# Of config.json's vocab_size. Some published BERTs have a few per cent more rows than their vocab.txt has tokens.
LEAST_SHARE = 0.9


def check_whole(folder: Path, tokenizer: Tokenizer, vocab_size: int) -> None:
    """Refuses a cut file. It is for a tokenizer built from those files, in a folder with no tokenizer.json."""
    if (file := folder / "merges.txt").exists():
        lost = _token_without_its_merge(file, tokenizer)
        fault = lost and f"no line of it makes {lost!r}, which vocab.json has"
    else:
        file, count = folder / "vocab.txt", tokenizer.backend.get_vocab_size()
        fault = f"it has {count} tokens, and config.json {vocab_size}" if count < LEAST_SHARE * vocab_size else None
    if fault:
        raise ModelError(f"{file} is cut short: {fault}. Download it again, or give another tokenizer (--tokenizer)")


def _token_without_its_merge(merges: Path, tokenizer: Tokenizer) -> str | None:
    """The first token that is two others joined, and that no merge makes. Reserved tokens are not such pairs."""
    ids = tokenizer.backend.get_vocab(with_added_tokens=False)
    made = set(merges.read_text(encoding="utf-8").replace(" ", "").split("\n"))
    added = {token.content for token in tokenizer.backend.get_added_tokens_decoder().values()}
    for token in sorted(ids.keys() - made - added, key=ids.get):
        if any(token[:cut] in ids and token[cut:] in ids for cut in range(1, len(token))):
            return token
    return None
