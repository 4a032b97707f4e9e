"""Rounding to the small float types in plain arithmetic, which every GPU and the interpreter do alike."""

import triton
import triton.language as tl


@triton.jit
def _encode(x: tl.tensor, TOP: tl.constexpr, BITS: tl.constexpr, MANTISSA: tl.constexpr) -> tl.tensor:
    """The nearest code, the even one on a tie, of a type whose values end at TOP.

    Adding a power of two whose last place is the type's own step makes the float32 adder do the rounding.
    """
    LOWEST: tl.constexpr = 129 - 2 ** (BITS - MANTISSA - 2)  # float32's exponent field at the least normal value
    size = tl.minimum(tl.abs(x), TOP)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, LOWEST)
    power = (exponent + 23 - MANTISSA) << 23
    steps = (size + power.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - power
    sign = (x.to(tl.int32, bitcast=True) >> 31) & (1 << (BITS - 1))
    return (sign | (((exponent - LOWEST) << MANTISSA) + steps)).to(tl.uint8)


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    return _encode(x, 448.0, 8, 3)


@triton.jit
def encode_e2m1(x: tl.tensor) -> tl.tensor:
    return _encode(x, 6.0, 4, 1)


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    """uint8 codes as float16. Moved to where its exponent meets its mantissa, a code reads as its value / 256."""
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7) & ~0x4000
    return bits.to(tl.float16, bitcast=True) * 256
