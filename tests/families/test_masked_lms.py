"""BERT, RoBERTa and ModernBERT match transformers, and fill gaps with their published weights."""

import shutil
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.decoders.dense import DenseLoop, Request, Traits
from tests.decoders.support import run
from tests.engine.test_unread_rows import MASKED, assert_same_with_every_row, results
from tests.families.support import random_prompt, raw_logits
from tests.support import edited_copy, tiny_llm
from unmask import ContextLengthError, ModelError, SamplingParams
from unmask.models.tokenizer import Tokenizer

ROBERTA, BERT = "FacebookAI/roberta-base", "google-bert/bert-base-uncased"


@torch.inference_mode()
def reference_logits(model, ids, visible=None):
    return model(torch.tensor([ids])).logits[0]


@pytest.fixture(scope="module")
def roberta(hub_model):
    return tiny_llm(hub_model(ROBERTA), max_model_len=None, num_pages=64)


@pytest.fixture(scope="module")
def reference(hub_model):
    from transformers import RobertaForMaskedLM

    return partial(reference_logits, RobertaForMaskedLM.from_pretrained(hub_model(ROBERTA)))


@pytest.mark.parametrize("kind", ["bert", "roberta", "modernbert"])
def test_a_tiny_model_has_transformers_logits_at_every_position(masked_lms, kind):
    folder, model = masked_lms[kind]
    ids = [token + 2 for token in random_prompt(256)]  # transformers gives RoBERTa's pad, 1, no position
    logits = raw_logits(tiny_llm(folder).engine.model, ids)
    torch.testing.assert_close(logits, reference_logits(model, ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_leaving_out_unread_rows_changes_nothing(monkeypatch, masked_lms, kind):
    llm = tiny_llm(masked_lms[kind][0], num_pages=64)
    assert_same_with_every_row(monkeypatch, lambda: results(llm, [MASKED, MASKED]))


def test_local_attention_holds_in_a_padded_batch_under_preemption(masked_lms):
    folder, model = masked_lms["modernbert"]
    llm, request = tiny_llm(folder, page_size=3, num_pages=40), Request("static", max_tokens=16, steps=4)
    llm.engine.runner.use_static_buffers()
    prompts = [random_prompt(length) for length in (2, 31, 18)]  # its window is 13 wide
    requests = [
        (prompt, asdict(request) | {"approximate_cache": cache}) for cache in (None, "dual") for prompt in prompts
    ]
    outputs = [output.outputs[0].token_ids for output in run(llm, requests, overlap=True, preempt_every=3)]
    forward, traits = partial(reference_logits, model), Traits(llm.engine.scheme.mask_id, (), "none")
    assert outputs[:3] == [DenseLoop(forward, traits, prompt, request).tokens for prompt in prompts]
    alone = tiny_llm(folder, backend="reference", num_pages=8)
    assert outputs[3:] == [run(alone, [each])[0].outputs[0].token_ids for each in requests[3:]]


def test_a_tensor_that_the_encoder_does_not_know_stops_the_load(masked_lms, tmp_path):
    extra = {"classifier.weight": torch.zeros(2, 64)}
    with pytest.raises(ModelError, match=r"classifier\.weight"):
        tiny_llm(edited_copy(masked_lms["bert"][0], tmp_path / "bert", tensors=lambda weights: weights.update(extra)))


def test_roberta_has_transformers_logits(roberta, reference):
    ids = roberta.prompts.plain("The quick brown <mask> jumps over the <mask> dog, and then runs home.").token_ids
    torch.testing.assert_close(raw_logits(roberta.engine.model, ids), reference(ids), atol=1e-3, rtol=0)


def test_roberta_fills_gaps_in_real_sentences(roberta):
    texts = ["The capital of France is <gap>.", "She moved to New <mask> City,  in the United <gap:2> America.\n"]
    assert [output.outputs[0].text for output in roberta.infill(texts)] == [
        "The capital of France is Paris.",
        "She moved to New York City,  in the United States of America.\n",
    ]


def test_one_shot_and_refinement_equal_a_dense_loop_over_transformers(roberta, reference):
    params = [SamplingParams(steps=1), SamplingParams(commit="refine", steps=3, seed=5)]
    outputs = roberta.infill(["Yesterday we <gap:3> to the <gap:2> and bought bread."] * 2, params)
    prompt = roberta.prompts.plain("Yesterday we<mask><mask><mask> to the<mask><mask> and bought bread.").token_ids
    gaps = [position for position, token in enumerate(prompt) if token == 50264]
    for output, request in zip(outputs, [Request("static", steps=1), Request("refine", steps=3)], strict=True):
        assert (
            output.outputs[0].token_ids == DenseLoop(reference, Traits(50264, (), "none"), prompt, request, gaps).tokens
        )
    assert [output.metrics.forwards for output in outputs] == [1, 3]


def test_a_continuation_goes_before_the_closing_token(roberta):
    (continued,) = roberta.generate("The capital of France is", SamplingParams(max_tokens=2))
    assert continued.outputs[0].token_ids == roberta.infill("The capital of France is<gap:2>")[0].outputs[0].token_ids


def test_robertas_context_leaves_out_its_two_unused_positions(roberta):
    with pytest.raises(ContextLengthError, match="512"):
        roberta.infill("<gap:511>")


def test_bert_loads_its_legacy_names_and_reports_the_heads_that_it_drops(hub_model, caplog):
    llm = tiny_llm(hub_model(BERT), num_pages=16)
    assert caplog.text.count("bert.pooler.dense.weight") == caplog.text.count("cls.seq_relationship.weight") == 1
    assert llm.infill("The Capital of FRANCE is [MASK].")[0].outputs[0].text == "The Capital of FRANCE is paris."
    # Its tokens carry no spaces, so decoding puts one before every word.
    answer = llm.infill('He said (<gap>) and "<gap>" and "no"<gap> then left.')[0].outputs[0]
    assert [fill.startswith(" ") for fill in answer.fills] == [False, False, True]


def test_modernbert_has_transformers_log_probabilities_past_its_window_and_fills_gaps(hub_model):
    from transformers import ModernBertForMaskedLM

    folder = hub_model("answerdotai/ModernBERT-base")
    llm = tiny_llm(folder, num_pages=32)
    text = "".join(f"On day {day} we walked to the [MASK] and bought {day} loaves. " for day in range(2, 14))
    ids = llm.prompts.plain(text).token_ids
    assert len(ids) > 140
    expected = reference_logits(ModernBertForMaskedLM.from_pretrained(folder), ids).log_softmax(-1)
    torch.testing.assert_close(raw_logits(llm.engine.model, ids).log_softmax(-1), expected, atol=2e-3, rtol=0)

    short, long = llm.infill(["The capital of France is <gap>.", text], SamplingParams(steps=1))
    assert short.outputs[0].text == "The capital of France is Paris."
    gaps = [position for position, token in enumerate(long.prompt_token_ids) if token == llm.engine.scheme.mask_id]
    assert long.prompt_token_ids == ids and long.outputs[0].token_ids == expected[gaps].argmax(-1).tolist()


@pytest.mark.parametrize(("name", "kind"), [(ROBERTA, "roberta"), (BERT, "bert")])
def test_a_tokenizer_saved_as_a_bare_vocabulary_gives_the_same_tokens(hub_model, tmp_path, name, kind):
    whole = Path(hub_model(name))
    shutil.copytree(whole, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer.json", "*.safetensors"))
    text = "It's 2024, and Zürich isn't small."
    assert Tokenizer.load(tmp_path / "bare", kind).encode(text) == Tokenizer.load(whole).encode(text)
