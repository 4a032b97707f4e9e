"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's shapes."""

from unmask.engine.inputs.processor import InputProcessor
from unmask.protocol.conversation import Conversation
from unmask.protocol.errors import Json
from unmask.protocol.fields import Fields


def tokenize(fields: Fields, inputs: InputProcessor) -> Json:
    if "messages" in fields.rest:
        conversation = Conversation(fields, inputs)
        fields.finish()
        ids = conversation.prompt().token_ids
    else:
        text, special = fields.require("prompt", str), fields.take("add_special_tokens", bool, True)
        fields.finish()
        ids = inputs.prompts.encode(text, special)
    return {"tokens": ids, "count": len(ids), "max_model_len": inputs.max_model_len}


def tokenizer_info(inputs: InputProcessor) -> Json:
    """The special tokens and the chat template. lm-eval asks for them before it uses the other two routes."""
    pretrained = inputs.prompts.tokenizer.pretrained
    return pretrained.special_tokens_map | {"chat_template": pretrained.chat_template}


def detokenize(fields: Fields, inputs: InputProcessor) -> Json:
    ids = fields.require("tokens", list)
    fields.finish()
    if set(map(type, ids)) - {int}:
        raise fields.error("tokens", "must be a list of token ids")
    inputs.prompts.check_vocabulary("tokens", ids)
    return {"prompt": inputs.prompts.tokenizer.decode(ids, skip_special_tokens=False)}
