import pytest
import torch

from tests.kernels import offline
from tests.reference import in_layout
from torchconv.errors import Refusal
from torchconv.problem import LAYOUTS, Operand

# A source's shape, a box's size, and its corner in the source and in the target.
BOXES = [
    ((2, 3, 9, 7), (2, 3, 4, 7), (0, 0, 5, 0), (0, 0, 1, 0)),
    ((3, 72, 10, 16), (2, 64, 7, 16), (1, 8, 2, 0), (0, 0, 0, 0)),
    ((1, 2, 9000), (1, 2, 8001), (0, 0, 3), (0, 0, 0)),
    ((3, 6, 5, 6, 7), (2, 4, 3, 4, 5), (1, 2, 1, 0, 2), (1, 0, 2, 1, 0)),
]


def box(corner, size):
    return tuple(slice(at, at + n) for at, n in zip(corner, size, strict=True))


@pytest.mark.parametrize("target_layout", LAYOUTS)
@pytest.mark.parametrize("source_layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "size", "read", "written"), BOXES, ids=str)
def test_copies_the_box_and_nothing_else(
    kernel_device, shape, size, read, written, source_layout, target_layout
):
    from torchconv.kernels.copy import boxes

    source = in_layout(torch.randn(shape, device=kernel_device).half(), source_layout)
    room = [at + n for at, n in zip(written, size, strict=True)]
    target = in_layout(torch.randn(room, device=kernel_device).half(), target_layout)
    read, written, expected = box(read, size), box(written, size), target.clone()
    expected[written] = source[read]
    copy = boxes.prepare(kernel_device, Operand.of(source), read, Operand.of(target), written)
    copy(source, target)
    assert torch.equal(target, expected)


def test_refuses_a_source_with_no_consecutive_elements(kernel_device):
    from torchconv.kernels.copy import boxes

    target, whole = Operand.packed((4, 8), "nchw", torch.float16), box((0, 0), (4, 8))
    with pytest.raises(Refusal, match="consecutive"):
        boxes.prepare(kernel_device, Operand((4, 8), (16, 2), torch.float16), whole, target, whole)


def compile_far_copies():
    from torchconv.kernels.copy import boxes

    source, size = Operand.packed((1, 64, 2**14, 2**14), "nchw", torch.float16), (1, 32, 64, 2**14)
    with offline.collecting() as found:
        for layout in LAYOUTS:
            target = Operand.packed(size, layout, torch.float16)
            read, written = box((0, 32, 8, 0), size), box((0, 0, 0, 0), size)
            boxes.prepare(offline.GPU, source, read, target, written)
    offline.compile_all(found)
    for kernel in found:
        ptx = kernel.compile(90).asm["ptx"]
        assert "ld.global.v4" in ptx and "st.global.v4" in ptx


def test_compiles_to_whole_vectors():
    offline.in_fresh_process(compile_far_copies)
