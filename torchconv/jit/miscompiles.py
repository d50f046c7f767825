"""Finds machine code that a compiler has got wrong, so that it is never launched.

When two of Hopper's matrix products read operands from one shared-memory address with different
swizzles, ptxas 12.8 may build the second's descriptor from a uniform register that nothing has
written. The kernel then gives wrong results or breaks the CUDA context. Our kernels avoid the
pattern, but Triton lays out shared memory anew for every specialisation.

Triton 3.6's LLVM may pack indexes into pairs of 16 bits, leave one half unwritten, and then add the
pair as one number. A sliding kernel for a 5x5x5 filter of one channel read far outside it that way.
"""

from __future__ import annotations

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import get_cache_manager

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?(\S+) ?(.*?);")
_WRITES_UNIFORM = re.compile(r"U(?!\w*SETP)|S2UR|R2UR|VOTEU|REDUX")
_DESTINATION = re.compile(r"(?:U?P\w+, )?UR(\d+)\b")
_DESCRIPTOR = re.compile(r"gdesc\[UR(\d+)\]")
_FIRST_OPERAND_IN_REGISTERS = re.compile(r"R\d+, R\d+, gdesc")
_HALF_WRITTEN = re.compile(r"^\s*(?:@!?%p\d+ )?(?!st\.)[a-z][\w.:]*\s+(\{[^}]*\}|%rs\d+)", re.M)
_PAIR = re.compile(r"mov\.b32\s+(%r\d+), \{(%rs\d+), (%rs\d+)\}")
_ARITHMETIC = re.compile(r"\b(?:add|sub|mul|mad|setp|cvt(?!\.[su]16))[\w.]*\.[su]32\s[^;]*")
_VERDICT = "torchconv_unwritten_reads.txt"


def find(compiled: Any) -> str:
    """The faulty instructions, or "". The answer is kept beside the kernel in Triton's cache."""
    if sums := half_written_sums(compiled.asm["ptx"]):
        return "; ".join(sums)
    if "wgmma" not in compiled.asm["ptx"]:
        return ""
    cache = get_cache_manager(compiled.hash)
    if kept := cache.get_file(_VERDICT):
        return Path(kept).read_text()
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(compiled.kernel)
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", str(binary)]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    verdict = "; ".join(unwritten_reads(listing))
    cache.put(verdict, _VERDICT, binary=False)
    return verdict


def half_written_sums(ptx: str) -> list[str]:
    """The instructions that compute with all 32 bits of a pair which has only one half."""
    written = set(re.findall(r"%rs\d+", " ".join(_HALF_WRITTEN.findall(ptx))))
    pairs = {pair for pair, *halves in _PAIR.findall(ptx) if not written.issuperset(halves)}
    sums = _ARITHMETIC.findall(ptx) if pairs else []
    return [" ".join(one.split()) for one in sums if pairs & {*re.findall(r", (%r\d+)", one)}]


def unwritten_reads(listing: str) -> list[str]:
    """The instructions that read a uniform register which no earlier one has written."""
    written: set[int] = set()
    faulty = []
    for opcode, operands in _INSTRUCTION.findall(listing):
        destination = _DESTINATION.match(operands) if _WRITES_UNIFORM.match(opcode) else None
        sources = operands[destination.end() :] if destination else operands
        reads = {int(n) for n in re.findall(r"UR(\d+)", _DESCRIPTOR.sub("", sources))}
        for first in map(int, _DESCRIPTOR.findall(sources)):
            # Four registers in a row: two for each operand that lies in shared memory.
            skipped = 2 if _FIRST_OPERAND_IN_REGISTERS.match(sources) else 0
            reads |= set(range(first + skipped, first + 4))
        if reads - written:
            faulty.append(f"{opcode} {operands}".strip())
        if destination:
            wide = ".64" in opcode or "WIDE" in opcode
            written |= {int(destination[1]), int(destination[1]) + wide}
    return faulty
