"""The kernel check passes sound backends, and catches a broken kernel of each kind."""

import re
from dataclasses import replace
from importlib.metadata import version

import pytest
import torch

from unmask.cli.main import run
from unmask.errors import ParameterError
from unmask.kernels import cpu
from unmask.kernels.check import check_kernels, require_sound
from unmask.kernels.interface import Kernels, Stat
from unmask.kernels.reference import ReferenceKernels
from unmask.kernels.select import select_kernels

CPU = torch.device("cpu")
KERNELS = {name for name, member in vars(Kernels).items() if callable(member) and not name.startswith(("new_", "_"))}
KERNELS -= {"configure", "on_meta", "widen"}


def last_row_zero(result):
    result[-1] = 0
    return result


def next_token(stats):
    stats[2, Stat.TOKEN] += 1
    return stats


# A kernel, and a faulty version of it that is given the sound one.
FAULTS = [
    ("embed", lambda f, ids, table: f(ids.sort().values, table)),
    ("linear", lambda f, x, weight, bias=None: f(x, weight)),
    ("linear", lambda f, *a: f(*a) * 1.001),
    ("linear", lambda f, *a: f(*a)[:1]),
    ("gated_linear", lambda f, x, weight, activation: f(x, weight, "gelu")),
    ("add_rms_norm_for", lambda f, x, residual, *a: f(x, 0 * residual, *a)),
    ("gated_linear_for", lambda f, x, weight, activation, consumer: f(x, weight, "gelu", consumer)),
    ("logits", lambda f, x, head, out: f(x[:-1], head, out[:-1])),
    ("mix_rows", lambda f, *a: last_row_zero(f(*a))),
    (
        "experts",
        lambda f, x, up, down, topk_ids, topk_weights, act: f(x, up, down, topk_ids, topk_weights.flip(1), act),
    ),
    ("activate", lambda f, x, activation: f(x, activation).nan_to_num() * torch.nan),
    ("rms_norm", lambda f, x, weight, eps: f(x, None, eps)),
    ("add_rms_norm", lambda f, x, residual, *a: f(x, residual.clone(), *a)),
    ("store_kv", lambda f, q, k, v, transform, *a: f(q, k, v, replace(transform, q_norm=None), *a)),
    ("attend", lambda f, q, cache, batch, scale, window: f(q, cache, batch, scale, window + 1)),
    ("attend", lambda f, q, cache, batch, *a: f(q, cache, replace(batch, hi=batch.hi + (batch.hi > 0)), *a)),
    ("penalize", lambda f, logits, counts, slots, factors: f(logits, counts, slots.clamp(min=0), factors)),
    ("logit_floor", lambda f, logits, sampling, top_k, top_p: f(logits, sampling, top_k, torch.ones_like(top_p))),
    ("reduce_vocab", lambda f, logits, sampling, keep: f(logits, replace(sampling, banned=-1), keep)),
    ("reduce_vocab", lambda f, *a: next_token(f(*a))),
    ("reduce_vocab", lambda f, logits, sampling, keep: f(logits, sampling)),
    ("sample_logits", lambda f, logits, sampling, keep: f(logits, sampling, keep)._replace(probabilities=logits * 0)),
    ("sample_hidden", lambda f, x, *a: f(x.tril(), *a)),
    ("sample_hidden", lambda f, *a: (sampled := f(*a))._replace(stats=next_token(sampled.stats))),
    ("score_tokens", lambda f, logits, rows, *a: f(logits, rows.sort().values, *a)),
    ("cap_logits", lambda f, logits, cap: f(logits[:-1], cap)),
    ("select_experts", lambda f, x, router, routing: f(x, router, replace(routing, expert_scales=None))),
    ("select_experts", lambda f, x, *a: f(x.roll(1, 1), *a)),
    ("sandwich_norm", lambda f, *a: f(*a)[::-1]),
    ("merge_branches", lambda f, dense, routed, residual, *a: f(dense, routed, residual.clone(), *a)),
]


def broken(name, fault):
    def method(self, *arguments, **named):
        return fault(getattr(ReferenceKernels(CPU, torch.float32), name), *arguments, **named)

    return type("Broken", (ReferenceKernels,), {name: method})(CPU, torch.float32)


def failures(kernels, quick):
    return {finding.kernel: finding.fault for finding in check_kernels(kernels, quick) if finding.fault}


def test_the_quick_form_checks_every_kernel_and_each_has_a_fault_here():
    checked = {finding.kernel for finding in check_kernels(ReferenceKernels(CPU, torch.float32), quick=True)}
    assert checked == KERNELS == {name for name, _ in FAULTS}


@pytest.mark.parametrize(("name", "fault"), FAULTS)
def test_the_quick_form_catches_a_broken_kernel(name, fault):
    found = failures(broken(name, fault), quick=True)
    assert found[name].startswith("off by")
    assert len(found) < len(KERNELS) / 2


@pytest.mark.parametrize("storage", ["fp8", torch.bfloat16])
def test_the_quick_form_checks_the_product_of_a_quantized_and_of_a_usual_weight(storage):
    class Broken(ReferenceKernels):
        def new_weight(self, shape, stored):
            weight = super().new_weight(shape, stored)
            weight.is_wrong = stored == storage
            return weight

        def linear(self, x, weight, bias=None):
            return super().linear(x, weight, bias) * (1 + weight.is_wrong)

    assert "logits" in failures(Broken(CPU, torch.float32), quick=True)


def test_a_kernel_that_raises_is_reported_and_the_rest_are_still_checked():
    findings = list(check_kernels(broken("embed", lambda *_: 1 / 0), quick=True))
    assert "ZeroDivisionError" in findings[0].fault
    assert {finding.kernel for finding in findings if not finding.fault} == KERNELS - {"embed"}


def test_attention_shows_what_was_stored_wrongly():
    assert "attend" in failures(broken("store_kv", lambda f, q, k, v, *a: f(q, k, k, *a)), quick=True)


@pytest.mark.slow
def test_the_full_form_catches_a_fault_that_needs_many_rows():
    kernels = broken("experts", lambda f, x, *a: last_row_zero(f(x, *a)) if len(x) > 128 else f(x, *a))
    assert failures(kernels, quick=True) == {}
    assert list(failures(kernels, quick=False)) == ["experts", "merge_branches"]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rounding_in_half_precision_is_not_a_fault(dtype):
    assert failures(select_kernels("cpu", dtype, "reference"), quick=False) == {}


@pytest.mark.slow
def test_the_triton_backend_passes(device):
    assert failures(select_kernels(device.type, "bfloat16", "triton"), quick=True) == {}


def test_a_broken_backend_is_refused_every_time_and_a_sound_one_is_checked_once():
    kernels, calls = broken(*FAULTS[0]), []
    for _ in range(2):
        with pytest.raises(ParameterError, match=r"embed failed.*backend='reference'"):
            require_sound(kernels)
    counted = broken("embed", lambda f, *a: calls.append(1) or f(*a))
    state = torch.get_rng_state()
    require_sound(counted)
    require_sound(counted)
    assert calls == [1]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.slow
def test_doctor_names_the_backend_and_passes_every_kernel(capsys):
    assert run(["doctor", "--device", "cpu", "--backend", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "cpu backend" in out and f"torch {version('torch')}," in out
    assert {line.split()[0] for line in out.splitlines() if " ok " in line} == KERNELS


def test_doctor_fails_and_names_a_broken_kernel(capsys, monkeypatch):
    monkeypatch.setattr(cpu.CpuKernels, "rms_norm", lambda self, x, weight, eps: x)
    assert run(["doctor", "--device", "cpu", "--quick"]) == 1
    out, err = capsys.readouterr()
    assert re.search("^ *rms_norm +FAILED", out, re.M) and " rms_norm, " in err
