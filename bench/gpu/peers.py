"""transformers on a workload's shapes, requests and steps, with random weights in bfloat16 (float32 on a CPU)."""

from collections.abc import Callable, Iterator

import torch

from bench.gpu.workloads import Workload
from unmask.cli.bench.machine import clock

Generate = Callable[[list[list[int]]], list[list[int]]]  # from prompts to their new tokens


def transformers_speeds(workload: Workload) -> Iterator[tuple[int, float]]:
    """Each count of requests, with the tokens per second of the faster of two runs."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    build = _diffusion_gemma if workload.config["model_type"] == "diffusion_gemma" else _sdar
    generate = build(workload, device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    for count in workload.beside_transformers:
        prompts, times = [item.prompt for item in workload.items(count, workload.prompt)], []
        for _ in range(2):
            started = clock(device)
            answers = generate(prompts)
            times.append(clock(device) - started)
            assert [len(answer) for answer in answers] == [workload.params.max_tokens] * count
        yield count, count * workload.params.max_tokens / min(times)


def _diffusion_gemma(workload: Workload, device: torch.device, dtype: torch.dtype) -> Generate:
    """Its own `generate`."""
    from transformers import DiffusionGemmaConfig, DiffusionGemmaForBlockDiffusion

    from bench.peers.diffusion_gemma import NEVER, VISION

    text, canvas, params = dict(workload.config["text_config"]), workload.config["canvas_length"], workload.params
    config = DiffusionGemmaConfig(text_config=text, vision_config=dict(VISION), canvas_length=canvas)
    # Before tying, the encoder and the decoder each have the weights, and twice 52 GB would not fit.
    with torch.device("meta"):
        model = DiffusionGemmaForBlockDiffusion._from_config(config, dtype=dtype).eval()
    _fill(model, device)
    settings = {
        "max_denoising_steps": params.steps,
        "confidence_threshold": NEVER,
        "eos_token_id": [workload.vocabulary],
    }

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        output = model.generate(torch.tensor(prompts, device=device), max_new_tokens=params.max_tokens, **settings)
        assert output.tokens_per_forward.max() <= canvas / params.steps + 1e-3  # no canvas stopped early
        return output.sequences[:, workload.prompt :].tolist()

    return generate


def _fill(model: torch.nn.Module, device: torch.device) -> None:
    """Gives a model on the meta device random values. Tied weights stay one tensor, which `to_empty` would undo."""
    for tensor in [*model.parameters(), *model.buffers()]:
        values = torch.ones_like(tensor, device=device)
        values = values.normal_(0, 0.02) if values.ndim > 1 else values
        torch.utils.swap_tensors(tensor, torch.nn.Parameter(values, False) if tensor.requires_grad else values)


def _sdar(workload: Workload, device: torch.device, dtype: torch.dtype) -> Generate:
    """transformers has no SDAR, so this is a batched, KV-cached loop over its Qwen3, which is the same network."""
    from transformers import AutoModelForCausalLM, Qwen3Config

    from bench.peers.block_diffusion import BLOCK, PER_STEP, cached_loop

    assert (workload.params.block_size, workload.params.steps) == (BLOCK, BLOCK // PER_STEP)
    with device:
        model = AutoModelForCausalLM.from_config(Qwen3Config(**workload.config | {"model_type": "qwen3"}), dtype=dtype)

    def generate(prompts: list[list[int]]) -> list[list[int]]:
        with device:
            return cached_loop(model.eval(), prompts, workload.vocabulary - 1, workload.params.max_tokens)[0]

    return generate
