"""I-DLM gives its autoregressive tokens at every stride."""

import pytest

from tests.decoders.support import answer, run
from tests.families.support import llm_of, random_prompt
from tests.support import SDAR, edited_copy, tiny_llm
from unmask import SamplingParams

# With so few tokens to choose from, even random weights often draft the right one.
FEW = {"allowed_token_ids": [70, 71], "max_tokens": 29, "seed": 5, "logprobs": 1}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    """The same weights as an ordinary autoregressive model."""
    config = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    return tiny_llm(edited_copy(SDAR, tmp_path_factory.mktemp("strided") / "qwen3", config))


@pytest.mark.parametrize("stride", [2, 3, 8, 64])
@pytest.mark.parametrize("temperature", [0.0, 1.5])
def test_the_stride_changes_only_the_number_of_forwards(stride, temperature):
    llm, settings = llm_of("idlm"), FEW | {"temperature": temperature}
    prompts = [random_prompt(length) for length in (1, 7, 18)]
    plain = run(llm, [(prompt, settings | {"block_size": 1}) for prompt in prompts])
    requests = [(prompt, settings | {"block_size": stride}) for prompt in prompts]
    strided = run(llm, requests, overlap=True, preempt_every=5)
    for one, many in zip(plain, strided, strict=True):
        assert (many.outputs[0].token_ids, many.outputs[0].logprobs) == (
            one.outputs[0].token_ids,
            one.outputs[0].logprobs,
        )
        assert many.metrics.denoising_steps < one.metrics.denoising_steps


@pytest.mark.parametrize(
    "settings", [{}, {"repetition_penalty": 1.5}, {"frequency_penalty": 1.0}, {"bad_words": ["gh"]}]
)
def test_it_gives_the_tokens_of_qwen3_with_the_same_weights(qwen3, settings):
    settings = FEW | {"temperature": 0.0} | settings
    own = answer(llm_of("idlm"), random_prompt(7), **settings)
    assert own.token_ids == answer(qwen3, random_prompt(7), **settings).token_ids


def test_a_later_prompt_finds_no_kv_of_masks_or_rejected_drafts_in_the_cache(qwen3):
    llm, settings = llm_of("idlm"), FEW | {"temperature": 0.0, "max_tokens": 60}
    prompt = random_prompt(9) + answer(llm, random_prompt(9), **settings).token_ids
    (output,) = llm.generate(prompt, SamplingParams(max_tokens=8, temperature=0.0))
    assert output.num_cached_tokens >= 48
    assert output.outputs[0].token_ids == answer(qwen3, prompt, max_tokens=8, temperature=0.0).token_ids


def test_a_grammar_that_steps_in_gives_the_same_answer_at_every_stride():
    settings = {"structured_outputs": {"regex": "[gh]{9}hgg[gh]{12}"}, "logit_bias": {70: 30, 71: 30}, "seed": 2}
    answers = [answer(llm_of("idlm"), random_prompt(6), block_size=stride, **settings) for stride in (1, 2, 4)]
    assert len({own.text for own in answers}) == 1 and answers[1].accepted_drafts


def test_a_trajectory_has_the_answer_and_no_drafts():
    own = answer(llm_of("idlm"), random_prompt(7), **FEW, return_trajectory=True)
    assert own.trajectory.token_ids == own.token_ids == answer(llm_of("idlm"), random_prompt(7), **FEW).token_ids
    assert own.trajectory.positions == list(range(len(own.token_ids)))
