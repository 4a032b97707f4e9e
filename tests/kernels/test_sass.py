"""The scans of machine code, on programs that are small enough to check by eye."""

import pytest

from bench.gpu.sass import prefetch_depth, wgmma_hazards

FIRST = "HGMMA.64x16x16.F32.BF16 R24, R40, gdesc[UR8], R24, gsb0"  # reads R40 to R43, and closes a group
SECOND = "HGMMA.64x16x16.F32.BF16 R24, R44, gdesc[UR8], R24, gsb0"
OPEN = FIRST.removesuffix(", gsb0")
FROM_MEMORY = "HGMMA.64x16x16.F32.BF16 R24, gdesc[UR8], R24, gsb0"
LOOP = "@P0 BRA 0x0"


def wait(groups):
    return f"WARPGROUP.DEPBAR.LE gsb0, {groups:#x}"


def write(register):
    return f"HFMA2.BF16_V2 R{register}, R2.reuse, R3, -RZ"


def listing(program):
    """As cuobjdump prints it: instructions are 16 bytes apart, and each is followed by its encoding."""
    lines = enumerate([*program, "EXIT"])
    return "".join(f"  /*{16 * i:04x}*/  {text} ;  /* 0x000079c5 */\n  /* 0x000fe200 */\n" for i, text in lines)


@pytest.mark.parametrize(
    ("program", "culprits"),
    [
        ([FIRST, write(43), wait(0)], [1]),
        ([FIRST, write(39), write(44), wait(0), write(40)], []),
        ([FIRST, wait(1), write(40)], [2]),
        ([FIRST, SECOND, wait(1), write(40), write(44)], [4]),
        ([OPEN, SECOND, wait(1), write(40)], [3]),  # both are in one group
        ([OPEN, wait(0), write(40)], [2]),  # a wait covers only closed groups
        ([FROM_MEMORY, write(8), write(40)], []),
        ([FIRST, "STS [R40], R41", "ISETP.GE.AND P0, PT, R40, R41, PT"], []),  # reads
        ([FIRST, "LDS.128 R36, [R2]", "IMAD.WIDE R38, R2, R3, R4"], []),
        ([FIRST, "LDS.128 R38, [R2]", "IMAD.WIDE R39, R2, R3, R4", "LDSM.16.M88.4 R37, [R2]"], [1, 2, 3]),
        ([FIRST, "SHFL.BFLY PT, R41, R2, 0x1, 0x1f", "@!P1 LOP3.LUT P0, R42, R2, R3, RZ, 0xc0, !PT"], [1, 2]),
        ([FIRST, "HGMMA.64x64x16.F32.BF16 R16, gdesc[UR8], RZ, !UPT"], [1]),  # its sums are R16 to R47
        ([FIRST, "@P0 BRA 0x30", wait(0), write(40)], [3]),  # one path skips the wait
        ([FIRST, "BRA 0x30", write(40), wait(0), "EXIT", write(40)], []),  # neither write is reached
        # Around a loop.
        ([write(40), FIRST, LOOP, wait(0)], [0]),
        ([write(40), FIRST, wait(0), LOOP], []),
        ([write(40), FIRST, wait(1), write(44), SECOND, wait(1), LOOP], []),
        ([write(40), write(44), FIRST, wait(1), SECOND, wait(1), LOOP], [1]),  # as in Triton 3.6
    ],
)
def test_hazards(program, culprits):
    assert [int(hazard.split()[0], 16) // 16 for hazard in wgmma_hazards(listing(program))] == culprits


def test_a_jump_that_cannot_be_followed_is_not_passed_as_safe():
    with pytest.raises(ValueError, match="BRX"):
        wgmma_hazards(listing([FIRST, "BRX R2 -0x20"]))


@pytest.mark.parametrize(("pending", "depth"), [(0, 0), (1, 0), (2, 0.5), (3, 1), (6, 2)])
@pytest.mark.parametrize("jump", [LOOP, "BRA 0x0"])
def test_prefetch_depth(pending, depth, jump):
    tile, page = "LDGSTS.E.BYPASS.128 [R2], desc[UR4][R4.64]", "LDGSTS.E [R3], desc[UR4][R6.64]"
    copies = [tile, "LDGDEPBAR", tile, "LDGDEPBAR", page, "LDGDEPBAR"]
    assert prefetch_depth(listing([f"DEPBAR.LE SB0, {pending:#x}", FROM_MEMORY, *copies, jump])) == depth
