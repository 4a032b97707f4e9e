"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's shapes."""

from unmask.engine.engine import Engine
from unmask.protocol.conversation import Conversation
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields


def tokenize(fields: Fields, engine: Engine) -> Json:
    if "messages" in fields.rest:
        conversation = Conversation(fields, engine)
        fields.finish()
        ids = conversation.prompt().token_ids
    else:
        text, special = fields.require("prompt", str), fields.take("add_special_tokens", bool, True)
        fields.finish()
        ids = engine.input_processor.prompts.encode(text, special)
    return {"tokens": ids, "count": len(ids), "max_model_len": engine.input_processor.max_model_len}


def tokenizer_info(engine: Engine) -> Json:
    """The special tokens and the chat template. lm-eval asks for them before it uses the other two routes."""
    pretrained = engine.input_processor.prompts.tokenizer.pretrained
    return pretrained.special_tokens_map | {"chat_template": pretrained.chat_template}


def detokenize(fields: Fields, engine: Engine) -> Json:
    ids = fields.require("tokens", list)
    fields.finish()
    if set(map(type, ids)) - {int}:
        raise fields.error("tokens", "must be a list of token ids")
    engine.input_processor.prompts.check_vocabulary("tokens", ids)
    return {"prompt": engine.input_processor.prompts.tokenizer.decode(ids, skip_special_tokens=False)}
