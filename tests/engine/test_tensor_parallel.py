"""Two ranks on gloo, in Ray actors, give what one gives."""

import pytest

from tests.diffusion_gemma import tiny
from tests.support import DATA, assert_conforms, load_cases, run_cases, tiny_llm, token_ids
from unmask import ParameterError, SamplingParams, cluster
from unmask.errors import GenerationError

ray = pytest.importorskip("ray")


@pytest.fixture(scope="module")
def local_ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONWARNINGS", "error:The given NumPy array is not writable")  # for the ranks
        with cluster.connect():
            yield


def two_ranks(folder, **options):
    return tiny_llm(folder, tensor_parallel_size=2, **options)


def layer_bytes(llm):
    layer = llm.engine.model.layers[0]
    return layer.attention.qkv.weight.nbytes + layer.attention.out.weight.nbytes


@pytest.mark.parametrize("family", ["sdar", "llada2"])
def test_the_conformance_cases(local_ray, family):
    cases = load_cases(family)
    with two_ranks(DATA / family) as llm:
        assert_conforms(cases, run_cases(llm, cases))
        assert layer_bytes(llm) < 0.6 * layer_bytes(tiny_llm(DATA / family))


def test_nvfp4_with_biases_and_a_rank_that_dies(local_ray):
    folder, cases = DATA / "fast_dllm_v2", load_cases("fast_dllm_v2")[:4]
    with two_ranks(folder, quantization="nvfp4") as llm:
        assert token_ids(run_cases(llm, cases)) == token_ids(run_cases(tiny_llm(folder, quantization="nvfp4"), cases))
        ray.kill(llm.engine.runner._ranks[0])
        with pytest.raises(GenerationError, match="rank has died"):
            for _ in range(100):  # the kill is not instant
                run_cases(llm, cases)


def test_diffusion_gemma_with_nvfp4_experts_self_conditioning_and_an_image(local_ray, tmp_path):
    folder, params = tiny.build(tmp_path), SamplingParams(seed=1, max_tokens=24, ignore_eos=True)
    turns = [[{"role": "user", "content": content}] for content in ("hi", [{"type": "image", "image": tiny.picture()}])]
    with two_ranks(folder, quantization="nvfp4") as llm:
        assert token_ids(llm.chat(turns, params)) == token_ids(
            tiny_llm(folder, quantization="nvfp4").chat(turns, params)
        )


def test_ranks_that_were_interrupted_in_a_forward_are_never_used_again(local_ray, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with two_ranks(DATA / "sdar") as llm:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(llm.engine.runner, "_run", interrupt)
            llm.generate("hi")
        with pytest.raises(GenerationError, match="load the model again"):
            llm.generate("hi")


def test_a_size_that_does_not_divide_the_heads_is_refused():
    with pytest.raises(ParameterError, match="must divide the model's 4 heads"):
        tiny_llm(tensor_parallel_size=3)
