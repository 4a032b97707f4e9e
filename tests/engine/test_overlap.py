"""Launching the next forward before a step's other work, as on a GPU, changes no answer and wastes no row."""

import pytest

from tests.support import DATA, assert_conforms, drain, load_cases, tiny_llm
from unmask import SamplingParams

PROMPT = list(range(20, 33))
STATIC = {"seed": 0, "block_size": 8, "commit": "static", "steps": 4, "max_tokens": 30}
SETTINGS = [
    STATIC | {"repetition_penalty": 1.3, "logprobs": 1},
    STATIC | {"max_tokens": 5, "n": 2},
    STATIC | {"stop_token_ids": list(range(0, 300, 9)), "n": 8},
    STATIC | {"sub_block_size": 4},
    STATIC | {"edit_threshold": 0.1},
    STATIC | {"commit": "refine"},
]


def run(family, overlap, requests, **options):
    """Every output of every step, by request, and the engine's totals."""
    llm, outputs = tiny_llm(DATA / family, **options), [[] for _ in requests]
    llm.engine.overlap = overlap
    for number, output in llm.stream(
        [ids for ids, _ in requests], [SamplingParams(**p) for _, p in requests], "drafts"
    ):
        outputs[number].append(output)
    return outputs, llm.engine.stats()


@pytest.mark.parametrize("options", [{"num_pages": 256}, {"num_pages": 12}], ids=["roomy", "preempting"])
@pytest.mark.parametrize("family", ["sdar", "llada2_1", "fast_dllm_v2", "llada"])
def test_every_step_gives_the_same_outputs_from_the_same_rows(family, options):
    cases = load_cases(family)[:6]
    requests = [(case["prompt_token_ids"], case["params"] | {"seed": 0}) for case in cases]
    requests += [(PROMPT, settings) for settings in SETTINGS]
    (plain, totals), (overlapped, own_totals) = (run(family, on, requests, **options) for on in (False, True))
    assert_conforms(cases, [steps[-1] for steps in overlapped[: len(cases)]])
    assert [[each.outputs for each in steps] for steps in overlapped] == [[e.outputs for e in steps] for steps in plain]
    assert own_totals == totals


def test_a_decoder_that_fails_ends_alone():
    llm, params = tiny_llm(num_pages=64), SamplingParams(**STATIC)
    expected, engine = llm.generate(PROMPT, params)[0].outputs, llm.engine
    engine.overlap = True
    faulty, sound = (engine.input_processor.prepare(PROMPT, params, name) for name in ("faulty", "sound"))
    faulty.answers[0].decoder.advance = lambda *_: 1 / 0
    engine.add(faulty)
    engine.add(sound)
    outputs = drain(engine)
    assert "ZeroDivisionError" in outputs["faulty"].outputs[0].error
    assert outputs["sound"].outputs == expected and engine.stats().held_pages == 0


def test_the_next_forward_and_its_head_are_launched_before_any_text_is_made():
    llm, events = tiny_llm(), []
    llm.engine.overlap = True
    for owner, name in (llm.engine.runner.head, "propose"), (llm.engine.output_processor, "process"):
        method = getattr(owner, name)
        setattr(owner, name, lambda *given, method=method, name=name: events.append(name) or method(*given))
    list(llm.stream([PROMPT], SamplingParams(**STATIC, ignore_eos=True, stop=["never said"])))
    assert len(events) > 8 and events == ["propose", *["propose", "process"] * (len(events) // 2 - 1), "process"]
