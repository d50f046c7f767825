"""No tensor core adds more than 128 float8 products before a float32 addition takes over."""

import re
from collections import Counter
from unittest import mock

import torch

from tests.backends.test_eight_bit import one_of_each
from tests.kernels import offline
from torchconv.jit.target import Target

_TERMS = 32  # of one instruction


def longest_sum(ptx):
    """Follows the sums from product to product, and twice round every loop."""
    lines = [line.split("//")[0].strip() for line in ptx.splitlines()]
    terms, false, turns, at, longest = Counter(), {"0"}, Counter(), 0, 0
    while at < len(lines):
        opcode, _, rest = re.sub(r"^@\S+\s+", "", lines[at]).replace("\t", " ").partition(" ")
        # An operand in braces or brackets goes by its first register.
        operands = re.findall(r"[-%$\w]+", re.sub(r"[{[] *([%\w]+).*?[]}]", r"\1", rest))
        at += 1
        if opcode.startswith("bra") and f"{operands[0]}:" in lines[:at] and turns[at] < 2:
            turns[at] += 1
            at = lines.index(f"{operands[0]}:")
        elif opcode.startswith("mma.sync"):
            terms[operands[0]] = terms[operands[3]] + _TERMS
        elif opcode.startswith(("wgmma.mma_async", "tcgen05.mma")):
            adds = operands[3 if opcode.startswith("wgmma") else 4] not in false
            terms[operands[0]] = terms[operands[0]] * adds + _TERMS
        elif opcode.startswith("mov") and len(operands) == 2:
            terms[operands[0]] = terms[operands[1]]
            (false.add if operands[1] in false else false.discard)(operands[0])
        elif opcode.startswith(("add", "fma")):
            terms[operands[0]] = 0
        longest = max(longest, terms[operands[0]] if operands else 0)
    return longest


def longest_sums(capability):
    kernels = one_of_each(torch.float8_e4m3fn, capability)
    offline.compile_all(kernels, [capability])
    return [longest_sum(kernel.compile(capability).asm["ptx"]) for kernel in kernels]


def read_the_ptx():
    found = {n: longest_sums(n) for n, gpu in offline.TARGETS.items() if gpu.has_float8}
    assert found == {capability: [128, 128] for capability in (89, 90, 100, 120)}, found
    # Left to Triton's keyword, they are longer. Once they are not, Triton may have the job back.
    with mock.patch.object(Target, "stages_float8_sums", True):
        assert min(longest_sums(89)) > 128


def test_sums_are_short_on_every_target():
    offline.in_fresh_process(read_the_ptx)
