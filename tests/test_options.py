"""What an option takes, the plain form in which it keeps that, and what it refuses by name."""

from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType

import numpy as np
import pytest

from unmask import EngineConfig, ParameterError, SamplingParams
from unmask.config.options import construct

NAN, INF = float("nan"), float("inf")
# For an option of each kind: pairs of a value and what is kept of it, and then values that are refused.
CASES = {
    "seed": (
        [(None, None), (np.int8(-3), -3), (np.uint64(2**64 - 1), 2**64 - 1), (-(2**63), -(2**63))],
        [True, np.True_, 1.0, "1", Fraction(2), np.array(1), [1], 2**64, -(2**63) - 1],
    ),
    "n": ([(4096, 4096)], [None, 0, 4097]),
    "temperature": (
        [(0, 0.0), (np.int64(2), 2.0), (np.float32(0.5), 0.5), (np.float64(2), 2.0), (Fraction(1, 4), 0.25)],
        [False, "0.5", NAN, INF, np.float32(NAN), 1e38, 10**400, -1e-9, Decimal(1), np.array(0.5), 1j],
    ),
    "top_p": ([(1, 1.0), (1e-320, 1e-320)], [0, 1 + 1e-15]),
    "ignore_eos": ([(True, True)], [None, 1, "true", np.True_]),
    "cache_salt": ([("", ""), ("\ud83d", "\ud83d")], [b"a", 1, ["a"]]),
    "commit": ([("static", "static")], ["Static", b"static", "\ud83d", ["static"]]),
    "stop": (
        [("ab", ["ab"]), (("a", "b"), ["a", "b"]), (set("hgfedcba"), list("abcdefgh")), (None, [])],
        [b"a", [1], [["a"]], {"a": 1}],
    ),
    "stop_token_ids": (
        [(7, [7]), (range(2), [0, 1]), (frozenset([3]), [3]), ([np.int32(1)], [1])],
        ["1", [True], [1.0], [None], np.array([1, 2])],
    ),
    "logit_bias": (
        [({"5": 1, 7: -0.0, "9": None}, {5: 1.0, 7: 0.0}), ({np.int64(3): np.float32(-100)}, {3: -100.0})],
        [{"a": 1}, {-1: 1}, {1.5: 1}, {True: 1}, {5: 101}, {5: "1"}, {5: True}, {5: NAN}, [(5, 1)]],
    ),
    "extra_args": ([(MappingProxyType({1: [2]}), {1: [2]})], ["{}", [("a", 1)]]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_value_is_kept_in_its_plain_form(name):
    for given, kept in CASES[name][0]:
        assert repr(getattr(SamplingParams(**{name: given}), name)) == repr(kept)


@pytest.mark.parametrize("name", CASES)
def test_a_value_of_another_kind_or_out_of_range_is_refused_by_name(name):
    for given in CASES[name][1]:
        with pytest.raises(ParameterError, match=f"^{name} must be .*; got ") as caught:
            SamplingParams(**{name: given})
        assert caught.value.param == name


def test_a_mapping_is_copied():
    params = SamplingParams(extra_args=(given := {"a": 1}))
    given["a"] = 2
    assert params.extra_args == {"a": 1}


def test_a_mixin_is_a_class_and_not_an_instance():
    mixin = type("Mixin", (), {"postprocess": None})
    assert EngineConfig(sampler_mixins=mixin).sampler_mixins == (mixin,)
    with pytest.raises(ParameterError, match="each item is a class"):
        EngineConfig(sampler_mixins=[mixin()])


def test_a_misspelled_name_gets_the_nearest_one():
    with pytest.raises(ParameterError, match="did you mean 'temperature'") as caught:
        construct(SamplingParams, {"temprature": 1})
    assert caught.value.param == "temprature"
