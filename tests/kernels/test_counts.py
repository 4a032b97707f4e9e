"""A step's launches and syncs at real shapes, as bench/gpu/counts.py counts them on the meta device."""

import pytest
import torch

pytest.importorskip("triton")

from bench.gpu.counts import TARGETS, Meter, Workload, count_step

MAX_LAUNCHES = 450


def test_the_meter_sees_launches_and_every_kind_of_read():
    x, meter = torch.empty(4, 4, device="meta"), Meter(TARGETS[0])
    with torch.inference_mode(), meter:
        x.view(-1)[2:].new_empty(3), x.T.reshape(4, 2, 2), x.to(torch.float32), torch.ones(3) + 1
        assert meter.counts.launches == 0
        torch.nn.functional.linear(x, x).add_(1).T.contiguous(), torch.ones(3).to("meta")
        assert (meter.counts.launches, meter.counts.syncs) == (4, 0)
        x.cpu(), x[0, 0].item(), bool(x[0, 0]), torch.empty(4, 4).copy_(x)
        assert meter.counts.syncs == 4


@pytest.mark.parametrize(
    ("workload", "layers", "gigabytes"),
    [(Workload("diffusion-gemma-26b", "nvfp4", 1), 30, 19.2), (Workload("sdar-8b", None, 2), 36, 16.4)],
    ids=["gemma", "sdar"],
)
def test_a_step_keeps_to_its_launches_and_one_sync(workload, layers, gigabytes):
    counts, weights = count_step(workload, TARGETS[0])
    assert 8 * layers < counts.launches <= MAX_LAUNCHES and counts.syncs == 1
    assert weights / 1e9 == pytest.approx(gigabytes, abs=0.1)
    assert 0.9 < counts.read.total() / weights < 1.25
