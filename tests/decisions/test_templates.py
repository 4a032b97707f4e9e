"""Decisions on an autoregressive model under other chat templates, Qwen's think tags among them."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.decisions.support import PARAGRAPHS, QUESTIONS, SYSTEM, USER, assert_close
from tests.reasoning.support import TURNS, chat_model, reciting
from tests.support import SDAR, tiny_llm
from unmask import ParameterError

TEAM = {"team": QUESTIONS["team"]}
ASKED = "\n\n".join(["s", PARAGRAPHS[1], USER.rpartition("\n")[2]])
PROMPT = f"<|turn>system\n{SYSTEM}<turn|><|turn>user\n{ASKED}<turn|><|turn>assistant\n"


@pytest.fixture(scope="module")
def read_after():
    config = transformers.Qwen3Config.from_json_file(SDAR / "config.json")
    config._attn_implementation = "sdpa"  # the file asks for flex attention, which takes minutes to compile
    model = transformers.Qwen3ForCausalLM(config).eval()
    model.load_state_dict(load_file(SDAR / "model.safetensors"))

    @torch.no_grad()
    def read(llm, text):
        *ids, a, b, c = llm.prompts.encode(text + "team: ABC", add_special_tokens=False)
        return [model(torch.tensor([ids])).logits[0, -1, [a, b, c]].softmax(-1).tolist()]

    return read


@pytest.mark.parametrize("tags_are_tokens", [True, False])
@pytest.mark.parametrize(
    "ending", [r"{% if not enable_thinking %}{{ '<think>\n</think>\n\n' }}{% endif %}", r"{{ '<think>\n' }}"]
)
def test_a_read_follows_a_closed_thought(tmp_path, read_after, ending, tags_are_tokens):
    llm = reciting(chat_model(tmp_path, TURNS + ending, tags_are_tokens), PROMPT + "<think>\nhm\n</think>more")
    assert_close(llm.decide("s", TEAM, thinking="off"), read_after(llm, PROMPT + "<think>\n</think>\n\n"))
    reply = llm.decide("s", TEAM, thinking="always")
    assert_close(reply, read_after(llm, PROMPT + "<think>\nhm\n</think>\n\n"))
    assert reply["diagnostics"]["thought_tokens"] == len("hm\n")


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + TURNS,
        TURNS.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["refuses", "drops"],
)
def test_without_a_system_role_its_text_opens_the_users_turn(tmp_path, read_after, template):
    llm = tiny_llm(chat_model(tmp_path, template), max_model_len=512)
    assert_close(llm.decide("s", TEAM), read_after(llm, f"<|turn>user\n{SYSTEM}\n\n{ASKED}<turn|><|turn>assistant\n"))


def test_ranges_are_found_in_trimmed_content(tmp_path):
    llm = tiny_llm(chat_model(tmp_path, TURNS.replace("m.content", "m.content | trim")), max_model_len=512)
    padded, bare = (llm.decide(state, TEAM, preset="super-decider")["answers"] for state in (" \n s", "s"))
    assert padded == bare != llm.decide("s", TEAM)["answers"]


def test_ranges_are_refused_when_the_template_rewrites_the_questions(tmp_path):
    llm = tiny_llm(chat_model(tmp_path, TURNS.replace("m.content", "m.content | tojson")), max_model_len=512)
    with pytest.raises(ParameterError, match="rewrites the questions"):
        llm.decide("s", TEAM, preset="super-decider")
