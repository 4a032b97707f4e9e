"""Decisions on autoregressive and masked models, against transformers."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.decisions.support import (
    PARAGRAPHS,
    QUESTIONS,
    REQUEST,
    SYSTEM,
    USER,
    assert_close,
    choices,
    messages,
    probabilities,
)
from tests.support import DATA, SDAR, SMOLLM, edited_copy, tiny_llm
from unmask import LLM

LETTERS = {"state": "s", "questions": {"x": QUESTIONS["team"], "z": QUESTIONS["team"]}, "thinking": "off"}


@pytest.fixture(scope="module")
def smollm(hub_model):
    folder = hub_model(SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return LLM(folder, dtype="float32", num_pages=256), model, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("preset", ["none", "super-decider"])
def test_smollm2_reads_a_slot_a_forward_after_the_best_labels_so_far(smollm, preset):
    llm, model, tokenizer = smollm
    before = llm.engine.stats().forwards
    reply = llm.decide(**REQUEST, preset=preset)
    assert llm.engine.stats().forwards - before == 3

    text = tokenizer.apply_chat_template(messages(), tokenize=False, add_generation_prompt=True)
    ids, expected = tokenizer.encode(text), []
    visible = torch.ones(512, 512).tril().bool()
    for paragraph in PARAGRAPHS if preset != "none" else []:
        start = len(tokenizer.encode(text[: text.index(paragraph)] + "Question")) - 1
        end = start + len(tokenizer.encode(paragraph))
        visible[start:end, start:end] = True
    for written, labels in (("refund:", [" yes", " no"]), ("\nteam:", [" A", " B", " C"]), ("\nanger: ", "123")):
        ids += tokenizer.encode(written)
        label_ids = [token for label in labels for token in tokenizer.encode(label)]
        with torch.no_grad():
            logits = model(
                torch.tensor([ids]), attention_mask=visible[None, None, : len(ids), : len(ids)], logits_to_keep=1
            ).logits[0, -1, label_ids]
        expected.append(logits.softmax(-1).tolist())
        ids.append(label_ids[logits.argmax()])
    if preset == "none":
        assert_close(reply, expected)
    else:  # the preset calibrates the other two
        assert probabilities(reply)[1] == pytest.approx(expected[1], abs=1e-4)


def test_labels_that_merge_with_their_ids_go_back_to_a_line_each(smollm):
    llm, _, tokenizer = smollm
    questions = dict.fromkeys([letter * 2 for letter in "bcdefghijk"] + ["e"], QUESTIONS["refund"])
    assert (
        len(tokenizer.encode("eyes")) != len(tokenizer.encode("eno"))
        or tokenizer.encode("eyes")[0] != tokenizer.encode("eno")[0]
    )
    reply = llm.decide("s", questions)
    assert reply["usage"]["output_tokens"] == len(tokenizer.encode("\n".join(f"{key}: yes" for key in questions)))


def test_an_autoregressive_model_recomputes_less_than_a_page_of_a_long_state(tmp_path):
    llm = tiny_llm(
        edited_copy(SDAR, tmp_path / "m", {"model_type": "qwen3", "architectures": None}),
        max_model_len=4096,
        num_pages=512,
    )
    state = "#" * 2000
    llm.decide(state, choices(1))
    llm.decide(state, choices(2, "other"))
    through_state = llm.engine.tokenizer.encode(llm.prompts.chat(messages(state)).text.partition(state)[0] + state)
    assert llm.engine.stats().cached_prompt_tokens > len(through_state) - 16


@pytest.mark.parametrize(
    ("family", "kind", "block", "shift"),
    [
        ("sdar", "Qwen3", 4, 0),
        ("a2d_bd3lm", "Qwen3", 32, 0),
        ("fast_dllm_v2", "Qwen2", None, 1),
        ("dream", "Qwen2", 4096, 1),
    ],
)
@pytest.mark.parametrize("preset", ["none", "super-decider"])
def test_a_masked_model_reads_masks_in_one_forward_under_its_own_attention(family, kind, block, shift, preset):
    llm = tiny_llm(DATA / family, max_model_len=512)
    config = getattr(transformers, f"{kind}Config").from_json_file(DATA / family / "config.json")
    config._attn_implementation = "sdpa"
    model = getattr(transformers, f"{kind}ForCausalLM")(config).eval()
    assert set(model.load_state_dict(load_file(DATA / family / "model.safetensors"), strict=False).missing_keys) <= {
        "lm_head.weight"
    }
    llm.decide(**LETTERS)  # its pages must not be taken for those under ranges
    reply = llm.decide(**LETTERS, preset=preset)
    assert llm.engine.stats().forwards == 2

    tokenizer, mask, block = llm.engine.tokenizer, llm.engine.scheme.mask_id, block or config.bd_size
    closing = 'Reply with one line per question, in this order, formatted as "id: label".'
    user = "\n\n".join(["s", *(PARAGRAPHS[1].replace("team", key) for key in "xz"), closing])
    prompt = llm.prompts.chat(messages(user)).token_ids
    ids = [*prompt, *tokenizer.encode("x: "), mask, *tokenizer.encode("\nz: "), mask, *tokenizer.turn_end_ids]
    slots = [i for i, token in enumerate(ids) if token == mask]
    ids += [mask] * (-len(ids) % block if family in ("sdar", "fast_dllm_v2") else 0)
    blocks = (torch.arange(len(ids)) + (-len(prompt) % block if family == "a2d_bd3lm" else 0)) // block
    if preset != "none":  # the blocks that hold the questions become one
        text = llm.prompts.chat(messages(user)).text
        first, end = (
            len(tokenizer.encode(text[: text.index(at)], False)) for at in ("Question x", "\n\nReply with one")
        )
        blocks[(blocks >= blocks[first]) & (blocks <= blocks[end - 1])] = blocks[first].item()
    with torch.no_grad():
        logits = model(
            torch.tensor([ids]), attention_mask=torch.where(blocks[None] <= blocks[:, None], 0, -torch.inf)[None, None]
        ).logits[0]
    assert_close(reply, [logits[slot - shift, tokenizer.encode("ABC")].softmax(-1).tolist() for slot in slots])


@pytest.mark.parametrize("family", ["sdar_moe", "llada2", "llada2_1", "llada"])
def test_the_other_masked_families_decide_in_one_forward(family):
    llm = tiny_llm(DATA / family, max_model_len=512)
    first, second = probabilities(llm.decide(**LETTERS))
    assert sum(first) == pytest.approx(1) and first != second and llm.engine.stats().forwards == 1


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_a_masked_lm_with_no_chat_template_reads_plain_text(hub_model, name):
    folder = hub_model(name)
    model, tokenizer = (
        kind.from_pretrained(folder) for kind in (transformers.AutoModelForMaskedLM, transformers.AutoTokenizer)
    )
    form = f"refund: {tokenizer.mask_token}\nteam: {tokenizer.mask_token}\nanger: {tokenizer.mask_token}"
    ids = tokenizer.encode(f"{SYSTEM}\n\n{USER}\n\n")
    ids[-1:-1] = tokenizer.encode(form, add_special_tokens=False)
    with torch.no_grad():
        logits = model(torch.tensor([ids])).logits[0, torch.tensor(ids) == tokenizer.mask_token_id]
    labels = (tokenizer.encode(text, add_special_tokens=False) for text in (" yes no", " A B C", " 1 2 3"))
    expected = [row[own].softmax(-1).tolist() for row, own in zip(logits, labels, strict=True)]
    assert_close(LLM(folder, dtype="float32", num_pages=64).decide(**REQUEST), expected)


def test_a_hybrid_reasoner_reads_as_an_autoregressive_model_does():
    llm = LLM("demo-reasoning", device="cpu")
    model = transformers.Qwen3ForCausalLM.from_pretrained(llm.engine.folder.path, dtype=torch.float32)
    encode = llm.engine.tokenizer.encode
    user = "\n\n".join(["s", PARAGRAPHS[1], USER.rpartition("\n")[2]])
    with torch.no_grad():
        logits = model(torch.tensor([llm.prompts.chat(messages(user)).token_ids + encode("team: ")])).logits[0, -1]
    assert_close(llm.decide("s", {"team": QUESTIONS["team"]}), [logits[encode("ABC")].softmax(-1).tolist()])
