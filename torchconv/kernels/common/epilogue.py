"""The epilogue that all kernels share, on float32 values."""

from dataclasses import dataclass

import triton
import triton.language as tl


@dataclass(frozen=True)
class Epilogue:
    """The part that a kernel is compiled for. A bias or a residual that is absent is None."""

    activation: str
    slope: float


@triton.jit
def activate(x: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    # Comparisons rather than tl.maximum, which would turn NaN into 0.
    if EPILOGUE.activation == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif EPILOGUE.activation == "relu6":
        x = tl.where(x < 0, 0.0, tl.where(x > 6, 6.0, x))
    elif EPILOGUE.activation == "leaky_relu":
        x = tl.where(x < 0, x * EPILOGUE.slope, x)
    elif EPILOGUE.activation == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif EPILOGUE.activation == "gelu_tanh":
        # (1 + tanh(u)) / 2 = sigmoid(2u)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif EPILOGUE.activation == "silu":
        x = x * tl.sigmoid(x)
    elif EPILOGUE.activation == "hardswish":
        x = x * tl.minimum(tl.maximum(x + 3, 0.0), 6.0) * (1 / 6)
    else:
        tl.static_assert(EPILOGUE.activation == "none")
    return x


@triton.jit
def deliver(
    total: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    EPILOGUE: tl.constexpr,
) -> tl.tensor:
    """Stores and returns activation(total + bias + residual), rounded to the target's dtype.

    `bias` holds values, which a loop loads only once. `residual` is laid out as the target.
    """
    if bias is not None:
        total += bias.to(tl.float32)
    if residual is not None:
        total += tl.load(residual + index, mask).to(tl.float32)
    target += index
    stored = activate(total, EPILOGUE).to(target.dtype.element_ty)
    tl.store(target, stored, mask)
    return stored
