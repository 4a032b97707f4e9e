"""Users' logits processors: what they see, how they batch, and that a fault ends only its own request."""

from dataclasses import replace

import pytest

from examples.ban_tokens import BanTokens
from tests.diffusion_gemma import tiny
from tests.support import DATA, SDAR, tiny_llm, token_ids
from unmask import ParameterError, SamplingParams
from unmask.cli.main import run
from unmask.logits_processors import Filter, LogitsProcessor

PROMPTS = [list(range(20 + n, 29 + 3 * n)) for n in range(4)]
FREE = SamplingParams(max_tokens=24, ignore_eos=True, temperature=0, logprobs=6, seed=0)


@pytest.mark.parametrize("family", ["sdar", "llada", "fast_dllm_v2"])
def test_each_token_is_the_models_best_that_is_not_banned_and_other_requests_do_not_change(family):
    llm = tiny_llm(DATA / family, logits_processors=[BanTokens])
    free = token_ids(llm.generate(PROMPTS, FREE))
    banned = list(dict.fromkeys(free[0][0]))[:3]
    outputs = llm.generate(PROMPTS, [replace(FREE, extra_args={"banned": banned}), FREE, FREE, FREE])
    assert token_ids(outputs)[1:] == free[1:]
    answer, never = outputs[0].outputs[0], [*banned, llm.engine.scheme.mask_id]
    best = [max(top.keys() - never, key=lambda token: top[token].logprob) for top in answer.logprobs]
    assert answer.token_ids == best != free[0][0]


class KeepFew(Filter):
    def start(self, request):
        return (request.params.extra_args or {}).get("few")

    def count_kept(self, few, logits):
        return logits.new_full((len(logits),), few).long()


@pytest.mark.parametrize("temperature", [0, 1.5])
def test_a_filter_draws_and_commits_as_top_k_does(temperature):
    llm = tiny_llm(logits_processors=[KeepFew])
    params = replace(FREE, temperature=temperature, commit="apd")
    filtered = llm.generate(PROMPTS, [replace(params, extra_args={"few": 3})] * 3 + [params])
    expected = llm.generate(PROMPTS, [replace(params, top_k=3)] * 3 + [params])
    assert token_ids(filtered) == token_ids(expected)
    assert [out.metrics.denoising_steps for out in filtered] == [out.metrics.denoising_steps for out in expected]
    assert (token_ids(filtered) == token_ids(llm.generate(PROMPTS, params))) == (temperature == 0)


def test_a_soft_cap_does_not_bring_a_banned_token_back(tmp_path):
    llm = tiny_llm(tiny.build(tmp_path), logits_processors=[BanTokens])
    banned = sorted(set(range(tiny.VOCABULARY)) - {40, 41})
    params = SamplingParams(max_tokens=tiny.CANVAS, steps=1, temperature=1000, extra_args={"banned": banned})
    drawn, commit = set(), llm.engine.sampler.commit
    llm.engine.sampler.commit = lambda batch, stats: drawn.update(stats[:, 0].tolist()) or commit(batch, stats)
    llm.generate(PROMPTS, params)
    assert drawn == {40, 41}


class CountFrom(LogitsProcessor):
    """Has position p hold the token p plus the number of requests that started before this one."""

    started = 0

    def start(self, request):
        self.started += 1
        return self.started - 1

    def process(self, offset, logits, positions):
        logits[range(len(positions)), positions + offset] = 1000


def test_state_lasts_through_preemption_and_positions_follow_the_chunks(monkeypatch):
    monkeypatch.setattr("unmask.engine.worker.head.chunk_rows", lambda *_: 3)
    llm = tiny_llm(logits_processors=[CountFrom], page_size=4, num_pages=18)
    outputs = llm.generate(PROMPTS, replace(FREE, max_open_blocks=2, open_block_threshold=0))
    expected = [[list(range(len(prompt) + n, len(prompt) + n + 24))] for n, prompt in enumerate(PROMPTS)]
    assert token_ids(outputs) == expected and llm.engine.stats().preemptions


class Faulty(LogitsProcessor):
    def start(self, request):
        where = (request.params.extra_args or {}).get("fault")
        return {}["in start"] if where == "start" else where

    def plan(self, batch, users, faults):
        return {}["in plan"] if users[0].state == "plan" else super().plan(batch, users, faults)

    def process(self, where, logits, positions):
        logits[:] = {"nan": float("nan")}[where]


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ("start", "Faulty raised KeyError('in start')"),
        ("plan", "Faulty raised KeyError('in plan')"),
        ("process", "Faulty raised KeyError('process')"),
        ("nan", "not finite"),
    ],
)
def test_a_fault_ends_its_own_request_and_names_the_cause(where, cause):
    llm = tiny_llm(SDAR, logits_processors=[Faulty])
    outputs = llm.generate(PROMPTS, [FREE, replace(FREE, extra_args={"fault": where}), FREE, FREE])
    failed = outputs.pop(1).outputs[0]
    assert failed.finish_reason == "error" and cause in failed.error
    assert token_ids(outputs) == token_ids(tiny_llm().generate([PROMPTS[0], *PROMPTS[2:]], FREE))
    assert llm.engine.stats().held_pages == 0


@pytest.mark.parametrize("banned", [[10**6], "seven"])
def test_a_processor_refuses_a_request_on_arrival(banned):
    with pytest.raises(ParameterError, match="BanTokens refused the request"):
        tiny_llm(logits_processors=[BanTokens]).generate(PROMPTS, replace(FREE, extra_args={"banned": banned}))


def test_the_command_line_takes_a_processor(capsys, pytestconfig):
    seven = tiny_llm("demo", max_model_len=None).engine.tokenizer.encode("7")[-1]
    flags = ["--logits-processors", f"{pytestconfig.rootpath}/examples/ban_tokens.py:BanTokens"]
    assert run(["generate", *flags, "--extra-args", f'{{"banned": [{seven}]}}', "sort 7 3 9 1"]) == 0
    printed = capsys.readouterr().out
    assert "1 3" in printed and "7" not in printed
