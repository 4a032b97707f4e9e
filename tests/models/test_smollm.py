"""The engine on published weights."""

import torch
import transformers

from tests.support import SMOLLM
from unmask import LLM, SamplingParams

QUESTIONS = ["What is the capital of France?", "Name three colours.", "Why is the sky blue? Answer in one sentence."]


def test_smollm2_gives_transformers_greedy_tokens(hub_model):
    folder = hub_model(SMOLLM)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    outputs = LLM(SMOLLM, dtype="float32", num_pages=64).chat(conversations, SamplingParams(max_tokens=24))
    for conversation, output in zip(conversations, outputs, strict=True):
        inputs = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
        expected = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0].tolist()
        answer = output.outputs[0]
        assert output.prompt_token_ids + answer.token_ids == expected
        assert answer.text == tokenizer.decode(answer.token_ids, skip_special_tokens=True)
    assert "Paris" in outputs[0].outputs[0].text and outputs[0].outputs[0].finish_reason == "stop"
