"""What the kernels of this package share: the product of two tiles, and the epilogue.

With results of one byte, the epilogue's instructions can outlast the memory traffic. As written
here, an int8 result with a bias and ReLU takes about three of them for each element.
"""

from typing import Any

import triton
import triton.language as tl

from torchconv import kernels
from torchconv.jit import target
from torchconv.kernels.common.epilogue import activate
from torchconv.kernels.common.products import slices
from torchconv.problem import Problem

INPUTS = ("source", "weight", "scale", "bias", "residual_scale", "out_scale", "residual")

# In float32, this plus a small integer has that integer in its low bits.
_SHIFT = tl.constexpr(1.5 * 2**23)
_SHIFT_BITS = tl.constexpr(0x4B400000)

_PACK = tl.constexpr("""{
    .reg .s32 a, b, c, d, high;
    cvt.rni.s32.f32 a, $1;
    cvt.rni.s32.f32 b, $2;
    cvt.rni.s32.f32 c, $3;
    cvt.rni.s32.f32 d, $4;
    cvt.pack.sat.s8.s32.b32 high, d, c, 0;
    cvt.pack.sat.s8.s32.b32 $0, b, a, high;
}""")


@triton.jit
def dealt(COLUMNS: tl.constexpr) -> tl.tensor:
    """The order in which to load a tile's filters, which `gathered` undoes.

    Tensor cores leave each thread two columns of every eight. In this order those are up to 16
    consecutive channels, which it moves as one vector.
    """
    PAIRS: tl.constexpr = min(COLUMNS // 8, 8)
    column = tl.arange(0, COLUMNS)
    run, pair, thread = column // (8 * PAIRS), column // 8 % PAIRS, column // 2 % 4
    return ((run * 4 + thread) * PAIRS + pair) * 2 + column % 2


@triton.jit
def gathered(total: tl.tensor) -> tl.tensor:
    """Puts the columns of a product with `dealt` filters in order. It only renames registers."""
    ROWS: tl.constexpr = total.shape[0]
    COLUMNS: tl.constexpr = total.shape[1]
    PAIRS: tl.constexpr = min(COLUMNS // 8, 8)
    total = total.reshape(ROWS, COLUMNS // (8 * PAIRS), PAIRS, 4, 2)
    return total.permute(0, 1, 3, 2, 4).reshape(ROWS, COLUMNS)


@triton.jit
def product(x: tl.tensor, filters: tl.tensor, total: tl.tensor, STAGED: tl.constexpr) -> tl.tensor:
    """total + x @ filters.T, where `total` may be None.

    Tensor cores truncate a float8 sum, Ada's and Hopper's to about 14 bits, so they get short ones.
    Left to Hopper's, 18,432 products of one sign come out 23% short. STAGED says whether Triton
    adds the short sums up by itself.
    """
    SHORT: tl.constexpr = min(x.shape[1], 128)
    if x.dtype == tl.int8:
        total = tl.dot(x, filters.T, total, out_dtype=tl.int32)
    elif STAGED:
        total = tl.dot(x, filters.T, total, max_num_imprecise_acc=SHORT)
    else:
        left, right = slices(x, 1, SHORT), slices(filters, 1, SHORT)
        for at in tl.static_range(len(left)):
            # The keyword still keeps Triton from moving the addition into the product.
            part = tl.dot(left[at], right[at].T, max_num_imprecise_acc=SHORT)
            total = part if total is None else total + part
    return total


@triton.jit
def _load(values: tl.tensor, channel: tl.tensor, PER_CHANNEL: tl.constexpr) -> tl.tensor:
    return tl.load(values + channel)[None, :] if PER_CHANNEL else tl.load(values)


@triton.jit
def coefficients(
    scale: tl.tensor,
    bias: tl.tensor,
    residual_scale: tl.tensor,
    out_scale: tl.tensor,
    channel: tl.tensor,
    PER_CHANNEL: tl.constexpr,
) -> tl.tuple:
    """Loads what `finish` takes. The compiler drops the arithmetic on those that are absent."""
    offset, residual_factor, out_factor = 0.0, 1.0, 1.0
    if bias is not None:
        offset = _load(bias, channel, PER_CHANNEL[1])
    if residual_scale is not None:
        residual_factor = _load(residual_scale, channel, PER_CHANNEL[2])
    if out_scale is not None:
        out_factor = 1 / _load(out_scale, channel, PER_CHANNEL[3])
    return _load(scale, channel, PER_CHANNEL[0]), offset, residual_factor, out_factor


@triton.jit
def finish(
    total: tl.tensor,
    residual: tl.tensor,
    loaded: tl.tuple,
    DTYPE: tl.constexpr,
    EPILOGUE: tl.constexpr,
    INTERPRETED: tl.constexpr,
) -> tl.tensor:
    """The values to store. `residual` holds values too, or is None."""
    factor, offset, residual_factor, out_factor = loaded
    y = total.to(tl.float32) * factor + offset
    if residual is not None:
        if residual.dtype == tl.int8:
            # A cast is slow, and Triton would send its 32-bit results through shared memory.
            residual = (residual.to(tl.int32) + _SHIFT_BITS).to(tl.float32, bitcast=True) - _SHIFT
        y += residual.to(tl.float32) * residual_factor
    if EPILOGUE.activation == "relu":
        # Last and in this form, it merges into the rounding. In int8, NaN becomes 0 anyway.
        NAN: tl.constexpr = tl.PropagateNan.NONE if DTYPE.is_int() else tl.PropagateNan.ALL
        y = tl.maximum(y * out_factor, 0.0, NAN)
    else:
        y = activate(y, EPILOGUE) * out_factor

    if DTYPE.is_floating():
        return y.to(DTYPE)  # A cast to float8 saturates.
    elif INTERPRETED:
        y = tl.clamp(tl.where(y == y, y, 0.0), -128.0, 127.0)
        return (y + _SHIFT).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        return tl.inline_asm_elementwise(_PACK, "=r,r,r,r,r", [y], tl.int8, is_pure=True, pack=4)


def constants(problem: Problem) -> dict[str, Any]:
    """The kernels' last parameters."""
    operands = (problem.scale, problem.bias, problem.residual_scale, problem.out_scale)
    return {
        "PER_CHANNEL": tuple(operand is not None and operand.numel > 1 for operand in operands),
        "STAGED": target.of(problem.device).stages_float8_sums,
        "INTERPRETED": kernels.interpreted(),
    }
