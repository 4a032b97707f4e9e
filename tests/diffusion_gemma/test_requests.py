"""A request's output depends on the request alone, and its settings are honoured or refused."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.diffusion_gemma import oracle, tiny
from tests.diffusion_gemma.tiny import CANVAS, STEPS, VOCABULARY
from tests.support import drain, tiny_llm, token_ids
from unmask import SamplingParams
from unmask.config.engine import EngineConfig
from unmask.engine.worker.runner import Runner
from unmask.engine.worker.warm_up import make_ready, profile_run
from unmask.errors import ParameterError
from unmask.kernels.reference import ReferenceKernels
from unmask.mixins import SamplerMixin
from unmask.models.loading.build import load_model
from unmask.sampler.batch import SampleBatch
from unmask.scheduler.request import ScheduledRequest

BASE = SamplingParams(seed=0, max_tokens=20, ignore_eos=True, logprobs=0)
SETTINGS = [
    BASE,
    replace(BASE, seed=1, steps=7, entropy_bound=4.0),
    replace(BASE, seed=2, block_size=3, temperature=1.2, top_k=5),
    replace(BASE, seed=3, temperature=0, confidence_threshold=9.0, stability_threshold=0),
    replace(BASE, seed=4, canvas_token_ids=[30, 31], n=2),
    replace(BASE, seed=5),
]
PROMPT = list(range(40, 60))


def results(outputs):
    """Log-probabilities too, which show a difference in the last bit."""
    return [[(a.token_ids, a.cumulative_logprob, a.commit_steps) for a in output.outputs] for output in outputs]


def with_image(llm, seed=0):
    parts = [{"type": "image", "image": tiny.picture(seed)}, {"type": "text", "text": "What is it?"}]
    return llm.prompts.chat([{"role": "user", "content": parts}])


@pytest.fixture(scope="module")
def prompts(llm):
    return [*(PROMPT[:length] for length in (1, 7, 8, 9, 20)), with_image(llm)]


@pytest.fixture(scope="module")
def alone(gemma, prompts):
    llm = tiny_llm(gemma, enable_prefix_caching=False)
    return [results(llm.generate([prompt], params))[0] for prompt, params in zip(prompts, SETTINGS, strict=True)]


def test_batched_and_cached_requests_give_what_they_give_alone(llm, prompts, alone):
    llm.reset_prefix_cache()
    assert results(llm.generate(prompts, SETTINGS)) == alone
    again = llm.generate(prompts[::-1], SETTINGS[::-1])
    assert results(again) == alone[::-1]
    assert [output.num_cached_tokens for output in again] == [len(o.prompt_token_ids) // 4 * 4 for o in again]


@pytest.mark.parametrize("caching", [True, False])
def test_preempted_and_chunked_requests_give_what_they_give_alone(gemma, prompts, alone, caching):
    options = {"page_size": 3, "num_pages": 48, "max_num_batched_tokens": 70, "enable_prefix_caching": caching}
    engine = tiny_llm(gemma, **options).engine
    for number in reversed(range(len(prompts))):
        engine.add(engine.input_processor.prepare(prompts[number], SETTINGS[number], str(number)))
    finished = drain(engine)
    assert results(finished[str(number)] for number in range(len(prompts))) == alone
    assert engine.stats().preemptions


def test_a_request_preempted_at_any_step_keeps_its_signal_and_its_image(gemma, prompts, alone):
    engine = tiny_llm(gemma, enable_prefix_caching=False).engine
    generation = engine.input_processor.prepare(prompts[-1], SETTINGS[-1])
    engine.add(generation)

    def preempt():
        for request in list(engine.scheduler.running.values()):
            engine.scheduler.remove(request)
            engine.scheduler.add(request)

    assert results(drain(engine, preempt).values()) == alone[-1:]


def test_static_buffers_and_head_chunks_that_cut_canvases_change_nothing(gemma, prompts, alone):
    llm = tiny_llm(gemma)
    llm.engine.runner.use_static_buffers()
    llm.engine.runner.head.chunk_rows = 5
    assert results(llm.generate(prompts, SETTINGS)) == alone
    assert llm.engine.runner.graphs.captures


def test_a_finished_canvas_is_encoded_by_the_next_ones_first_forward_and_cached(llm):
    llm.reset_prefix_cache()
    rows = llm.engine.stats().rows
    output = llm.generate([PROMPT], replace(BASE, max_tokens=3 * CANVAS, confidence_threshold=0))[0]
    assert output.metrics.forwards == output.metrics.denoising_steps == 3 * STEPS
    assert llm.engine.stats().rows - rows == len(PROMPT) + (3 * STEPS + 2) * CANVAS
    longer = PROMPT + output.outputs[0].token_ids
    warm = llm.generate([longer], BASE)
    assert warm[0].num_cached_tokens == len(PROMPT) + 2 * CANVAS
    llm.reset_prefix_cache()
    assert results(llm.generate([longer], BASE)) == results(warm)


def test_another_image_of_the_same_size_shares_no_page_that_sees_it(llm):
    llm.reset_prefix_cache()
    first, second = with_image(llm, 1), with_image(llm, 2)
    assert first.token_ids == second.token_ids
    outputs = llm.generate([first], BASE) + llm.generate([second], BASE) + llm.generate([first.token_ids], BASE)
    assert all(output.num_cached_tokens <= first.images[0].span.start for output in outputs)
    assert len({output.outputs[0].cumulative_logprob for output in outputs}) == 3


def test_the_tower_is_not_run_for_a_cached_image_and_its_fault_ends_one_request(llm, monkeypatch):
    llm.reset_prefix_cache()
    expected = llm.generate([with_image(llm), PROMPT], BASE)
    monkeypatch.setattr(llm.engine.model.vision, "embed", lambda image: 1 / 0)
    cached, failed, plain = llm.generate([with_image(llm), with_image(llm, 9), PROMPT], replace(BASE, n=2))
    assert [[output.outputs[0].token_ids] for output in (cached, plain)] == token_ids(expected)
    assert [(a.finish_reason, "ZeroDivisionError" in a.error) for a in failed.outputs] == [("error", True)] * 2
    assert llm.engine.stats().held_pages == 0


def test_seeds_repeat_and_answers_differ(llm):
    first, second = token_ids(llm.generate([PROMPT] * 2, replace(BASE, n=4)))
    assert first == second and len(set(map(tuple, first))) == 4


def test_limits_and_stop_ids_cut_a_canvas(gemma, llm):
    whole = llm.generate([PROMPT], BASE)[0].outputs[0].token_ids
    for limit in (1, CANVAS - 1, CANVAS, CANVAS + 1):
        answer = llm.generate([PROMPT], replace(BASE, max_tokens=limit))[0].outputs[0]
        assert (answer.token_ids, answer.finish_reason, len(answer.logprobs)) == (whole[:limit], "length", limit)
    answer = llm.generate([PROMPT], replace(BASE, stop_token_ids=[whole[10]]))[0].outputs[0]
    assert (answer.token_ids, answer.finish_reason) == (whole[: whole.index(whole[10]) + 1], "stop")
    answer = tiny_llm(gemma, max_model_len=len(PROMPT) + CANVAS + 3).generate([PROMPT], BASE)[0].outputs[0]
    assert answer.token_ids[:CANVAS] == whole[:CANVAS] and len(answer.token_ids) == CANVAS + 3
    assert llm.engine.scheme.stop_ids == set(tiny.STOP_IDS)


def test_a_narrower_canvas_settles_in_its_own_steps_and_drafts_show_the_best_tokens(llm):
    params = replace(BASE, block_size=3, max_tokens=6, steps=2)
    answers = [output.outputs[0] for _, output in llm.stream([PROMPT], params, "drafts")]
    assert [len(answer.token_ids) for answer in answers] == [0, 3, 3, 6]
    one_step = llm.generate([PROMPT], replace(params, steps=1))[0].outputs[0]
    assert [token.token_id for token in answers[0].draft] == one_step.token_ids[:3]


def test_a_token_that_a_mixin_writes_reaches_the_output(gemma):
    class Pin(SamplerMixin):
        def postprocess(self, batch, output):
            super().postprocess(batch, output)
            output.tokens[batch.positions == len(PROMPT)] = 77
            output.accepted[batch.positions == len(PROMPT)] = True

    assert tiny_llm(gemma, sampler_mixins=[Pin]).generate([PROMPT], BASE)[0].outputs[0].token_ids[0] == 77


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("block_size", CANVAS + 1),
        ("commit", "threshold"),
        ("threshold", 0.5),
        ("repetition_penalty", 1.2),
        ("prompt_logprobs", 1),
        ("max_open_blocks", 2),
        ("canvas_token_ids", [1] * (CANVAS + 1)),
        ("canvas_token_ids", [VOCABULARY]),
    ],
)
def test_a_setting_with_no_meaning_here_is_refused_by_name(llm, name, value):
    with pytest.raises(ParameterError, match=name):
        llm.generate([PROMPT], SamplingParams(**{name: value}))


def test_an_image_that_cannot_fit_one_forward_is_refused(gemma):
    llm = tiny_llm(gemma, max_num_batched_tokens=32)
    with pytest.raises(ParameterError, match="max_num_batched_tokens"):
        llm.generate([with_image(llm)], BASE)


def test_bfloat16_stays_near_float32_with_an_image(gemma, llm):
    narrow = tiny_llm(gemma, backend="reference", dtype="bfloat16")
    profile_run(narrow.engine.runner)
    params = replace(BASE, max_tokens=CANVAS, steps=2, entropy_bound=0)
    (_, ours), (_, exact) = (oracle.run(model, with_image(model), params) for model in (narrow, llm))
    assert len(ours) == 2 and (ours[0] - exact[0]).abs().median() < 0.1 * exact[0].std()


def test_no_tensor_of_logits_grows_with_the_batch(gemma):
    class Widest(TorchDispatchMode):
        rows = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (VOCABULARY,) and not function.is_view:
                self.rows = max(self.rows, result.numel() // VOCABULARY)
            return result

    llm = tiny_llm(gemma, backend="reference")
    llm.engine.runner.head.chunk_rows = CANVAS
    for requests in (1, 8):
        with Widest() as widest:
            llm.generate([[5]] * requests, replace(BASE, max_tokens=1, steps=2))
        assert widest.rows == CANVAS


class ShapesOnly(ReferenceKernels):
    """In place of the three reference operations that read their metadata on the host."""

    def store_kv(self, q, *rest):
        return q

    def attend(self, q, *rest):
        return q.flatten(1)

    def experts(self, x, *rest):
        return x


@pytest.mark.parametrize("static", [False, True])
def test_a_step_never_reads_the_device(llm, static):
    model = load_model(llm.engine.folder, ShapesOnly(torch.device("meta"), torch.float32), EngineConfig())
    config = EngineConfig(num_pages=16)
    make_ready(runner := Runner(model, config, -1), config)
    runner.min_unread = 1
    if static:
        runner.use_static_buffers()
    answer = llm.engine.input_processor.prepare(with_image(llm), BASE).answers[0]
    answer.request.pages.extend(range(16))
    image, canvas = answer.decoder.plan.inserts
    image.vectors = torch.empty(image.end - image.start, model.hidden_size, device="meta")
    batch = SampleBatch(answer.decoder.plan.blocks)
    for start in (0, canvas.start):
        scheduled = [ScheduledRequest(answer.request, answer.request.plan, start, canvas.end, True)]
        hidden = runner.finish(runner.forward(scheduled), scheduled, batch.positions - start)
        assert runner.head.propose(hidden, batch.positions - start, batch).packed.is_meta
        canvas.vectors = batch.blocks[0].expected_embedding
        assert canvas.vectors.shape == (CANVAS, model.hidden_size)
