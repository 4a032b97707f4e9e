"""Small forwards are recorded once and replayed from C."""

import pytest
import torch

from tests.kernels.cpu_support import CPU, ints, normal, weight_pair
from tests.support import DATA, load_cases, run_cases, tiny_llm
from unmask.kernels.cpu import CpuKernels, tapes

KERNELS = CpuKernels(CPU, torch.float32)
TABLE, _ = weight_pair(KERNELS, (32, 32), torch.float32)


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "bfloat16"}, {"quantization": "int8", "quantize_activations": True, "kv_cache_dtype": "fp8"}],
)
def test_replays_give_the_bits_of_eager_forwards(options):
    replayed, eager = (tiny_llm(DATA / "sdar", enforce_eager=eager, **options) for eager in (False, True))
    cases = load_cases("sdar")[:3]
    for batch in (cases, cases[:1], cases[:1], cases):
        ours, theirs = ([out.outputs[0] for out in run_cases(llm, batch, logprobs=0)] for llm in (replayed, eager))
        assert [(o.token_ids, o.cumulative_logprob) for o in ours] == [
            (o.token_ids, o.cumulative_logprob) for o in theirs
        ]
    assert replayed.engine.runner.tapes.replays > 5 and eager.engine.runner.tapes is None


@pytest.mark.parametrize(
    ("between", "replays"),
    [
        (lambda x: x[:2].view(2, 32), 3),
        (lambda x: x.mul_(2), 0),
        (lambda x: x.T.contiguous().view(3, 32), 0),
        (lambda x: x[torch.tensor([1, 0])], 0),
        (lambda x: KERNELS.mix_rows(x, TABLE), 0),
    ],
)
def test_work_that_a_tape_would_miss_is_never_replayed(between, replays):
    recorded, ids = tapes.Tapes(KERNELS), ints([0, 0, 0])

    def work():
        return KERNELS.linear(between(KERNELS.embed(ids, TABLE)), TABLE)

    for step in range(tapes.EAGER_RUNS + 4):
        ids[:] = ints([step, 7, 2 * step])
        assert torch.equal(recorded.run("key", 3, work), work())
    assert recorded.replays == replays


def test_a_replay_that_meets_a_bad_index_raises_and_the_next_one_works():
    recorded, ids = tapes.Tapes(KERNELS), ints([1])
    for _ in range(tapes.EAGER_RUNS + 1):
        expected = recorded.run("key", 1, lambda: KERNELS.embed(ids, TABLE)).clone()
    ids[0] = 32
    with pytest.raises(IndexError):
        recorded.run("key", 1, lambda: KERNELS.embed(ids, TABLE))
    ids[0] = 1
    assert torch.equal(recorded.run("key", 1, pytest.fail), expected)


def test_only_the_latest_shapes_are_kept():
    recorded, x = tapes.Tapes(KERNELS), normal(1, 32)
    for key in [0] * (tapes.EAGER_RUNS + 2) + list(range(1, tapes.MAX_SHAPES + 1)) + [0]:
        recorded.run(key, 1, lambda: KERNELS.linear(x, TABLE))
    assert recorded.replays == 1
