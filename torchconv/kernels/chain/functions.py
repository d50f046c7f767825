"""The operations of a chain that take more than one instruction, on float32 values.

Memory leaves an H100 about 35 instructions for each element of 16 bits. EXACT is for a float32
result, which leaves twice as many. Without it a quotient or a root may be off by two units in
float32's last place, and the exponential inside an activation by one for each unit of its argument.
The polynomials are minimax fits of the relative error, which is below 1e-8.
"""

import triton
import triton.language as tl

# Generated code finds these here.
from torchconv.kernels.common.arithmetic import divide, within  # noqa: F401

_INFINITY = tl.constexpr(float("inf"))
_LOG2_E = tl.constexpr(1.4426950408889634)
# Adding it rounds to an integer, which is then the sum's low bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, tl.PropagateNan.ALL)


@triton.jit
def quotient(x: tl.tensor, y: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    return tl.div_rn(x, y) if EXACT else x / y


@triton.jit
def sqrt(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    return tl.sqrt_rn(x) if EXACT else tl.sqrt(x)


@triton.jit
def exp(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    if EXACT:
        x = minimum(maximum(x, -110.0), 90.0)
        exponent = x * _LOG2_E
        # What rounding the exponent has lost.
        rest = tl.fma(exponent, 1.9046542121259336e-09, tl.fma(exponent, -0.6931471824645996, x))
        power = tl.exp2(exponent)
        result = tl.fma(minimum(power, 3e38), rest, power)
    else:
        result = tl.exp2(x * _LOG2_E)
    return result


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    total = 1 + x
    return tl.log(total) + tl.where((total > 0) & (total < 1e7), (x - (total - 1)) / total, 0.0)


@triton.jit
def power(x: tl.tensor, y: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    x, y = tl.broadcast(x, y)
    base = tl.abs(x)
    if EXACT:
        size = tl.exp2(y.to(tl.float64) * tl.log2(base.to(tl.float64))).to(tl.float32)
    else:
        size = tl.exp2(y * tl.log2(base))
    size = tl.where((y == 0) | (x == 1) | ((base == 1) & (y == y)), 1.0, size)
    is_whole = tl.floor(y) == y
    is_odd = is_whole & (tl.floor(0.5 * y) != 0.5 * y)
    signed = tl.where(is_odd & (x.to(tl.int32, bitcast=True) < 0), size * -1.0, size)
    return tl.where(is_whole | (x >= 0) | (base == _INFINITY), signed, float("nan"))


@triton.jit
def wave(x: tl.tensor, COSINE: tl.constexpr) -> tl.tensor:
    """The sine or cosine, up to 2 ** 19. It takes half the instructions of libdevice's."""
    if COSINE:
        shifted = tl.fma(x, 0.3183098861837907, 0.5) + _ROUNDER
        multiple = shifted - _ROUNDER - 0.5
    else:
        shifted = tl.fma(x, 0.3183098861837907, _ROUNDER)
        multiple = shifted - _ROUNDER
    # Less that many times pi, which takes three floats. An odd multiple turns the sign.
    rest = tl.fma(multiple, -3.1415927410125732, x)
    rest = tl.fma(multiple, 3.4302490200117637e-15, tl.fma(multiple, 8.742277657347586e-08, rest))
    bits = rest.to(tl.int32, bitcast=True) + (shifted.to(tl.int32, bitcast=True) << 31)
    rest = bits.to(tl.float32, bitcast=True)
    square = rest * rest
    series = (2.5962695e-06 * square - 0.00019805404) * square + 0.008333011
    return tl.fma((series * square - 0.16666658) * square, rest, rest)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = (-0.0057049873 * square + 0.020639088) * square - 0.053739715
    near = tl.fma(((series * square + 0.13331442) * square - 0.3333328) * square, x, x)
    far = 1 - 2 / (1 + tl.exp2(tl.abs(x) * (2 * _LOG2_E)))
    return tl.where(tl.abs(x) < 0.625, near, tl.where(x < 0, -far, far))


@triton.jit
def gate(x: tl.tensor, by: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """x * sigmoid(by)"""
    return quotient(x, 1 + exp(by * -1.0, EXACT), EXACT)


@triton.jit
def gelu_tanh(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    # (1 + tanh(u)) / 2 = sigmoid(2u)
    return gate(x, x * (1.5957691216057308 + 0.07135481627260025 * x * x), EXACT)


@triton.jit
def mish(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    # tanh(log(u)) = (u * u - 1) / (u * u + 1)
    grown = exp(minimum(x, 20.0), EXACT)
    above = grown * (grown + 2)
    return x * quotient(above, above + 2, EXACT)


@triton.jit
def hardsigmoid(x: tl.tensor) -> tl.tensor:
    return minimum(maximum(x + 3, 0.0), 6.0) * (1 / 6)


@triton.jit
def softplus(x: tl.tensor, beta: tl.tensor, threshold: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    return tl.where(x * beta > threshold, x, quotient(log1p(exp(x * beta, EXACT)), beta, EXACT))


@triton.jit
def elu(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    series = ((0.00012913095 * x + 0.0013011266) * x + 0.008276208) * x + 0.041647468
    near = tl.fma(((series * x + 0.16666366) * x + 0.49999985) * x, x, x)
    return tl.where(x > 0, x, alpha * tl.where(x > -1, near, tl.exp2(x * _LOG2_E) - 1))
