import pytest

pytest.importorskip("triton")

from torchconv.jit.miscompiles import unwritten_reads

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
