"""Moves one aligned vector for each thread between memory and registers, in PTX.

For every tl.load and tl.store, Triton's Coalesce pass walks the whole kernel in quadratic time,
which for a hundred of them takes seconds. It passes over inline assembly. The interpreter has no
assembly, and moves the same bytes with Triton's own operations.

Values are tuples of [threads, 1] tensors. What is loaded stays in 32-bit words until it is needed,
because taking a word apart waits for its load.
"""

# Tuples grow as loops unroll, and Triton takes an annotated variable for a constant.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from torchconv import kernels

_INTERPRETED = tl.constexpr(kernels.interpreted())


@triton.jit
def load(pointer: tl.tensor, mask: tl.tensor, LENGTH: tl.constexpr) -> tl.tuple:
    """The words that hold LENGTH elements, or zeros. A lone 16-bit element has a word to itself."""
    BITS: tl.constexpr = LENGTH * pointer.dtype.element_ty.primitive_bitwidth
    if not _INTERPRETED:
        words = tl.inline_asm_elementwise(
            _loading(BITS), _constraints(BITS), (mask, pointer), _types(BITS), False, 1
        )
    elif BITS == 16:
        words = (tl.load(pointer, mask, 0.0).to(tl.uint16, bitcast=True).to(tl.int32),)
    else:
        words = ()
        for i in tl.static_range(BITS // 32):
            words += (tl.load(pointer.to(tl.pointer_type(tl.int32)) + i, mask, 0),)
    return words


@triton.jit
def widen(words: tl.tuple, LENGTH: tl.constexpr, DTYPE: tl.constexpr) -> tl.tuple:
    """The LENGTH elements that `load` gave, in float32."""
    elements = ()
    for i in tl.static_range(LENGTH):
        if tl.float32 == DTYPE:
            element = words[i].to(tl.float32, bitcast=True)
        elif tl.bfloat16 == DTYPE:
            bits = words[i // 2] & -0x10000 if i % 2 else words[i // 2] << 16
            element = bits.to(tl.float32, bitcast=True)
        else:
            bits = words[i // 2] >> 16 if i % 2 else words[i // 2]
            element = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        elements += (element,)
    return elements


@triton.jit
def store(pointer: tl.tensor, values: tl.tuple, mask: tl.tensor) -> None:
    """Rounds float32 `values` to the pointer's type."""
    if _INTERPRETED:
        for i in tl.static_range(len(values)):
            tl.store(pointer + i, values[i], mask)
    else:
        tl.inline_asm_elementwise(
            _storing(len(values), pointer.dtype.element_ty),
            _store_constraints(len(values)),
            (mask, pointer) + values,  # noqa: RUF005
            tl.int32,
            False,
            1,
        )


@triton.constexpr_function
def _loading(bits: int) -> str:
    count = max(bits // 32, 1)
    registers = [f"${i}" for i in range(count)]
    kind = "u16" if bits == 16 else "b32" if count == 1 else f"v{count}.b32"
    zeros = "".join(f"mov.b32 {register}, 0; " for register in registers)
    return f"{zeros}@${count} ld.global.{kind} {{{', '.join(registers)}}}, [${count + 1}];"


@triton.constexpr_function
def _constraints(bits: int) -> str:
    return "=r," * max(bits // 32, 1) + "b,l"


@triton.constexpr_function
def _types(bits: int) -> tuple[tl.dtype, ...]:
    return (tl.int32,) * max(bits // 32, 1)


@triton.constexpr_function
def _storing(count: int, dtype: tl.dtype) -> str:
    """The unused result is $0, the mask $1 and the pointer $2."""
    registers, rounding = [f"${i + 3}" for i in range(count)], ""
    half = "bf16" if dtype.is_bf16() else "f16"
    if not dtype.is_fp32():
        if count == 1:
            return f"{{ .reg .b16 h; cvt.rn.{half}.f32 h, $3; @$1 st.global.b16 [$2], h; }}"
        registers = [f"pair{i}" for i in range(count // 2)]
        for i, pair in enumerate(registers):
            rounding += (
                f".reg .b32 {pair}; cvt.rn.{half}x2.f32 {pair}, ${2 * i + 4}, ${2 * i + 3}; "
            )
    kind = "b32" if len(registers) == 1 else f"v{len(registers)}.b32"
    return f"{{ {rounding}@$1 st.global.{kind} [$2], {{{', '.join(registers)}}}; }}"


@triton.constexpr_function
def _store_constraints(count: int) -> str:
    return "=r,b,l" + ",f" * count
