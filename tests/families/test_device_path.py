"""The newer families and methods on the code that a GPU runs, on a CPU's tapes, and on two ranks."""

import pytest

from tests.decoders.support import run
from tests.families.support import random_prompt
from tests.families.test_llada_moe import made  # noqa: F401
from tests.support import DATA, tiny_llm

SLOW = [pytest.mark.slow]
SHORT = {"max_tokens": 8, "block_size": 4, "commit": "static", "steps": 2, "ignore_eos": True}
# By model, the settings of requests that share a batch.
SETTINGS = {
    "llada": [SHORT | {"approximate_cache": "prefix"}, SHORT | {"approximate_cache": "dual"}, SHORT | {"cfg_scale": 1}],
    "llada_moe": [SHORT | {"max_tokens": 4}],
    "llada2_2": [{"max_tokens": 3, "steps": 2, "max_edit_steps": 1}] * 2,
    "nemotron": [SHORT, {"mode": "self_speculation", "block_size": 4, "max_tokens": 4}],
    "modernbert": [SHORT | {"max_tokens": 4}, SHORT | {"max_tokens": 4, "approximate_cache": "dual"}],
    "dream": [{"max_tokens": 6, "block_size": 2, "semi_complete_threshold": 0.5}],  # as D2F
}


@pytest.fixture
def folder(request, family):
    if family == "modernbert":
        return request.getfixturevalue("masked_lms")[family][0]
    return request.getfixturevalue("made")[0] if family == "llada_moe" else DATA / family


def answers(folder, family, overlap=False, **options):
    """With `overlap`, steps are also padded, as on a GPU."""
    requests = [(random_prompt(13 - 4 * number), each) for number, each in enumerate(SETTINGS[family])]
    with tiny_llm(folder, num_pages=16, variant="d2f" if family == "dream" else None, **options) as llm:
        if overlap and not llm.engine.runner.graphs:
            llm.engine.runner.use_static_buffers()
        return [output.outputs[0].token_ids for output in run(llm, requests, overlap)]


@pytest.mark.parametrize("family", [pytest.param(name, marks=SLOW * (name == "modernbert")) for name in SETTINGS])
def test_padded_and_overlapped_steps_change_no_token(device, folder, family):
    """The interpreter is slow, so without a GPU only the attention that no other model has goes through Triton."""
    backend = "triton" if device.type == "cuda" or family == "modernbert" else "reference"
    padded = answers(folder, family, overlap=True, backend=backend, device=device.type, dtype="float32")
    assert padded == answers(folder, family, backend="reference") and all(padded)


def test_replayed_forwards_serve_the_approximate_caches_and_guidance():
    taped, eager = (tiny_llm(DATA / "llada", num_pages=16, enforce_eager=flag) for flag in (False, True))
    for settings in SETTINGS["llada"]:
        request = random_prompt(5), settings | {"max_tokens": 16, "block_size": 8, "steps": 8}
        before = taped.engine.runner.tapes.replays
        assert run(taped, [request])[0].outputs == run(eager, [request])[0].outputs
        assert taped.engine.runner.tapes.replays > before


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llada"])
def test_two_ranks_give_the_tokens_of_one_with_the_caches_and_guidance(folder, family):
    assert answers(folder, family, tensor_parallel_size=2) == answers(folder, family)
