"""What is known of single engines. An engine's number holds for some versions of cuDNN only.

All bans but the last are PyTorch's, from `plan_errata_exception` in Conv_v8.cpp as of 2.14. They
name engines of a graph without an epilogue, which are numbered apart.
"""

from __future__ import annotations

from typing import NamedTuple

from torchconv.problem import Direction


class Setting(NamedTuple):
    """Where an engine would run."""

    cudnn: int  # 91900 for 9.19.0
    cublas: int  # 130601 for 13.6.1
    capability: int
    direction: Direction
    rank: int
    operand_bytes: int
    fused: bool
    deterministic: bool


_SEEN_ON = range(91900, 92000)
# By direction and fusion, engines whose results on small integers are inexact, as a transform's
# are, on problems for which cuDNN gives them no such note. Elsewhere tuning's check judges them.
_UNNOTED_TRANSFORMS = {
    ("forward", False): (4,),
    ("forward", True): (13, 26, 29, 33),
    ("grad_input", False): (5,),
    ("grad_weight", False): (4, 17),
}


def ban(engine: int, setting: Setting) -> str | None:
    """Why the engine must not run, if there is a reason."""
    cudnn, forward = setting.cudnn, setting.direction == "forward"
    if setting.fused:
        return None
    if engine == 23 and setting.rank == 3:
        if setting.direction == "grad_input":
            return "PyTorch bans it for the input gradient in 3D"
        if forward and 90800 <= cudnn < 91500:
            return "PyTorch bans it in 3D under cuDNN 9.8 to 9.14"
    old_cublas_on_sm_120 = setting.capability == 120 and setting.cublas < 130601
    if engine == (58 if forward else 63) and old_cublas_on_sm_120 and cudnn >= 92300:
        return "on this GPU it can call a kernel of cuBLAS before 13.6.1 that faults"
    if engine == 5 and forward and setting.deterministic and 92301 <= cudnn < 92400:
        return "it is not deterministic in cuDNN 9.23"
    sums_16_bits = setting.direction == "grad_weight" and setting.operand_bytes == 2
    if engine == 62 and sums_16_bits and cudnn in _SEEN_ON:
        return "it calls kernels of cuBLAS that drop terms at some sizes"
    return None


def is_unnoted_transform(engine: int, setting: Setting) -> bool:
    listed = _UNNOTED_TRANSFORMS.get((setting.direction, setting.fused), ())
    return setting.cudnn in _SEEN_ON and engine in listed
