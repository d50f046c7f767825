import pytest
import torch

import torchconv

pytest.importorskip("triton")

from torchconv.jit.miscompiles import half_written_sums, unwritten_reads

PRODUCT = "HGMMA.64x64x16.F32 R24, gdesc[UR4], R24"
FROM_REGISTERS = "HGMMA.64x64x16.F32 R24, R8, gdesc[UR4], R24"


@pytest.mark.parametrize(
    ("instructions", "faulty"),
    [
        (["ULDC.64 UR4, c[0x0][0x208]", "R2UR UR6, R2", "@UP0 UMOV UR7, 0x40", PRODUCT], []),
        (["ULDC.64 UR4, c[0x0][0x208]", "R2UR UR6, R2", PRODUCT], [PRODUCT]),
        (["UMOV UR6, 0x1", "UMOV UR7, 0x40", FROM_REGISTERS], []),
        (["UMOV UR5, UR9", "UMOV UR9, 0x1"], ["UMOV UR5, UR9"]),
        (["UISETP.GE.AND UP0, UPT, UR4, URZ, UPT"], ["UISETP.GE.AND UP0, UPT, UR4, URZ, UPT"]),
    ],
)
def test_finds_reads_of_unwritten_uniform_registers(instructions, faulty):
    listing = "\n".join(f"  /*{16 * i:04x}*/  {text} ;" for i, text in enumerate(instructions))
    assert unwritten_reads(listing) == faulty


@pytest.mark.parametrize(
    ("halves", "use", "faulty"),
    [
        ("%rs2, %rs3", "add.s32 %r200, %r116, %r16", True),
        ("%rs3, %rs2", "cvt.u64.u32 %rd30, %r16", True),
        ("%rs2, %rs4", "add.s32 %r200, %r116, %r16", False),
        ("%rs2, %rs3", "add.s32 %r200, %r116, %r161", False),
        ("%rs2, %rs3", "add.s16x2 %r200, %r116, %r16", False),
        ("%rs2, %rs3", "cvt.u16.u32 %rs9, %r16", False),
    ],
)
def test_finds_sums_of_half_written_registers(halves, use, faulty):
    before = ["shr.u16 %rs2, %rs1, 6", "mov.b32 {%rs4, %rs5}, %r160", f"mov.b32 %r16, {{{halves}}}"]
    assert half_written_sums("".join(f"\t{line};\n" for line in (*before, use))) == [use] * faulty


@pytest.mark.gpu
def test_a_search_survives_the_layer_that_is_compiled_to_such_a_sum():
    x, w = (torch.randint(-2, 3, (n, 1, s, s, s)).float() for n, s in ((1, 16), (16, 5)))
    found = torchconv.conv3d(x.cuda(), w.cuda(), padding=2, layout="nhwc", precision="tf32")
    assert torch.equal(found.cpu(), torch.conv3d(x, w, padding=2))
