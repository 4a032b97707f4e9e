"""Loads the engine for a server, and makes sure that it can answer before any client is let in."""

import asyncio
import secrets

from unmask.config.engine import EngineConfig
from unmask.config.sampling import SamplingParams
from unmask.entrypoints.async_llm import AsyncLLM, EngineDeadError
from unmask.errors import ModelError, ParameterError
from unmask.models.loading.folder import ModelFolder

QUESTION = {"role": "user", "content": "Hello."}
SYSTEM = {"role": "system", "content": "Be brief."}


async def start_engine(config: EngineConfig) -> AsyncLLM:
    """An engine that has answered one request. Raises `ModelError` if it cannot."""
    await asyncio.to_thread(_check_chat_template, config)
    llm = await asyncio.to_thread(AsyncLLM, **vars(config))
    if fault := await _first_request_fault(llm):
        llm.close()
        raise ModelError(f"{config.model} cannot answer a request with default settings: {fault}")
    return llm


def _check_chat_template(config: EngineConfig) -> None:
    """Refuses a template that fails on a plain question, for which every client would be blamed. Reads no weights."""
    folder = ModelFolder.find(config.model, config.revision)
    tokenizer = folder.with_tokenizer(config.tokenizer, config.tokenizer_revision, config.chat_template).tokenizer
    if tokenizer is None or not tokenizer.pretrained.chat_template:
        return
    for chat in ([SYSTEM, QUESTION], [QUESTION]):  # some templates need a system turn, and some refuse it
        try:
            tokenizer.render(chat)
            return
        except ParameterError as error:
            cause = error
    raise ModelError(f"a chat of one question fails ({cause}); give a template that works with --chat-template")


async def _first_request_fault(llm: AsyncLLM) -> str | None:
    """Generates one token. With a seed and a salt of its own, it changes no later request's draws or cache hits."""
    params = SamplingParams(max_tokens=1, seed=0, cache_salt=secrets.token_hex())
    try:
        (output,) = [each async for each in llm.generate("Hi" if llm.engine.tokenizer else [1], params, report="final")]
    except (ParameterError, EngineDeadError) as error:
        return str(error)
    error_text = output.outputs[0].error
    return error_text and f"{error_text}. Check its files, --dtype and --quantization, and any mixin or processor"
