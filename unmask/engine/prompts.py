"""Turns users' text, token ids and chat messages into checked prompts. Safe to call from any thread."""

import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from unmask.decoders.prompt import Prompt
from unmask.errors import ContextLengthError, ParameterError
from unmask.models.base import Model
from unmask.models.tokenizer import Message, Tokenizer

MAX_CHARACTERS_PER_TOKEN = 64  # on average over a prompt: lets a huge text be refused without tokenizing it

PromptInput = str | Sequence[int] | Prompt


class PromptBuilder:
    def __init__(self, tokenizer: Tokenizer | None, model: Model) -> None:
        self._tokenizer = tokenizer
        self._model = model

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ParameterError("prompt", "this model has no tokenizer, so it takes and returns token ids only")
        return self._tokenizer

    def plain(self, prompt: PromptInput) -> Prompt:
        """Text or token ids as they are, with no chat template."""
        if isinstance(prompt, Prompt):
            return prompt
        if isinstance(prompt, str):
            return Prompt(self.checked(self.encode(prompt, add_special_tokens=True) if prompt else []), prompt)
        if not isinstance(prompt, list | tuple | range | np.ndarray):
            raise ParameterError("prompt", f"a prompt is a string or a list of token ids; got {reprlib.repr(prompt)}")
        return Prompt(self.checked(prompt))

    def chat(self, messages: Sequence[Message], **template_variables: Any) -> Prompt:
        """A conversation through the model's template, up to where the assistant speaks."""
        if not isinstance(messages, list | tuple) or not messages:
            raise ParameterError("messages", "a conversation is a list of at least one message")
        text = self.tokenizer.render([_with_plain_text(message) for message in messages], **template_variables)
        return Prompt(self.checked(self.encode(text, add_special_tokens=False)), text, self.tokenizer.turn_end_ids)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > MAX_CHARACTERS_PER_TOKEN * self._model.context:
            raise self._too_long(f"{len(text)} characters")
        return self.tokenizer.encode(text, add_special_tokens)

    def checked(self, ids: Any, room: int = 1) -> list[int]:
        """The ids as a list, if they are valid and leave `room` positions of the context."""
        if not len(ids):
            raise ParameterError("prompt", "the prompt is empty")
        if len(ids) + room > self._model.context:
            raise self._too_long(f"{len(ids)} tokens")
        if any(kind is bool or not issubclass(kind, Integral) for kind in set(map(type, ids))):
            raise ParameterError("prompt", f"a prompt is a string or a list of token ids; got {reprlib.repr(ids)}")
        self.check_vocabulary("prompt", ids)
        return list(map(int, ids))

    def check_vocabulary(self, param: str, ids: Sequence[int]) -> None:
        size = self._model.vocab_size
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < size:
                raise ParameterError(param, f"{param} has token id {token}, outside the vocabulary (0 to {size - 1})")

    def _too_long(self, length: str) -> ContextLengthError:
        return ContextLengthError(
            "prompt",
            f"This model's maximum context length is {self._model.context} tokens (max_model_len), the answer "
            f"included, but the prompt has {length}",
        )


def _with_plain_text(message: Any) -> Message:
    """Checks a message, and joins OpenAI-style content parts, which most templates would print as a Python list."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ParameterError("messages", f"a message needs a role and content; got {reprlib.repr(message)}")
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list | tuple):
        content = "".join(map(_text_of, content))
    if not isinstance(content, str):
        raise ParameterError("messages", f"a message's content is a string or a list; got {reprlib.repr(content)}")
    return {**message, "content": content}


def _text_of(part: Any) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
        raise ParameterError(
            "messages", f"this model takes only content parts of type 'text'; got {reprlib.repr(part)}"
        )
    return part["text"]
