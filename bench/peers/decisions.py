"""32 one-question decisions about one 1,000-token state, beside transformers: python -m bench.peers.decisions

transformers computes the shared prefix once, and then all the questions in one batch over its cache.
"""

import time
from pydoc_data.topics import topics

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from bench.timing import hardware
from bench.workloads import SMOLLM
from unmask import LLM
from unmask.decisions import DecisionRequest, decide

WORDS = "object value type identity memory list tuple garbage file integer string class loop network colour music"


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    state = tokenizer.decode(tokenizer.encode(topics["objects"] + topics["naming"])[:1000])
    asked = [f"Does the text {verb} the word {word!r}?" for verb in ("use", "explain") for word in WORDS.split()]
    requests = [{"state": state, "questions": {"q": {"type": "noul", "instructions": text}}} for text in asked]
    llm = LLM(SMOLLM, dtype="float32", device="cpu")
    llm.decide("warm up", requests[0]["questions"])
    llm.reset_prefix_cache()
    started = time.perf_counter()
    ours = [reply["answers"]["q"]["noul"] for reply in llm.decide_many(requests)]
    our_seconds = time.perf_counter() - started

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    labels = tokenizer.encode(" yes no")
    prompts = [next(decide(llm.inputs, DecisionRequest.parse(request)))[0].prompt.token_ids for request in requests]
    with torch.inference_mode():
        model(torch.tensor([prompts[0][:64]]))
        started = time.perf_counter()
        shared = next(at for at, tokens in enumerate(zip(*prompts, strict=False)) if len(set(tokens)) > 1)
        cache = transformers.DynamicCache(config=model.config)
        model.model(torch.tensor([prompts[0][:shared]]), None, None, cache)
        cache.batch_repeat_interleave(len(prompts))
        endings = [torch.tensor(prompt[shared:] + tokenizer.encode("q:")) for prompt in prompts]
        hidden = model.model(pad_sequence(endings, batch_first=True), None, None, cache).last_hidden_state
        lasts = hidden[range(len(endings)), [len(ending) - 1 for ending in endings]]
        theirs = model.lm_head(lasts)[:, labels].softmax(-1)[:, 0].tolist()
    their_seconds = time.perf_counter() - started

    print(hardware())
    print(f"transformers, batched        {their_seconds:6.2f} s")
    print(f"unmask, from a cold cache    {our_seconds:6.2f} s  {their_seconds / our_seconds:.1f}x")
    print(f"largest difference in P(yes) {max(abs(a - b) for a, b in zip(ours, theirs, strict=True)):.1e}")


if __name__ == "__main__":
    main()
