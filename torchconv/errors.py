"""The exceptions that torchconv raises."""

import re

# By a word in the status's name. The first that matches wins.
_CUDNN_STATUSES = {
    "ARCH_MISMATCH": "it has no kernel for this generation of GPU",
    "SHAPE": "it does not take this shape",
    "DATA_TYPE": "it does not take this precision",
    "LAYOUT": "it does not take this layout",
    "PADDING": "it does not take this padding",
    "GRAPH_PATTERN": "it cannot fuse this epilogue",
    "SHARED_MEMORY": "it needs more shared memory than this GPU has",
    "LAUNCH_PARAM": "it needs more blocks or threads than a GPU launches",
    "INCOMPATIBLE_CUDA": "it needs another version of CUDA or of the driver",
    "PREREQUISITE_MISSING": "it is compiled at run time, and NVRTC did not load",
    "SUBLIBRARY": "a part of cuDNN did not load; `torchconv doctor` may show why",
    "COMPILATION_FAILED": "cuDNN failed to compile it",
    "ALLOC": "cuDNN ran out of memory",
    "BAD_PARAM": "cuDNN has no such engine or setting for this problem",
    "NOT_SUPPORTED": "it has no kernel for this shape, layout and precision",
}


class UnsupportedError(RuntimeError):
    """No plan can honour the given options. The message names the cause and what would work."""


class WrongResultWarning(RuntimeWarning):
    """A plan gave a wrong result on test data, and will not be used."""


class Refusal(Exception):
    """A backend cannot run one candidate. Tuning collects these, so users never catch one."""


class OverLimit(Refusal):
    """The candidate would run, given more workspace."""

    def __init__(self, wanted: int, limit: int) -> None:
        super().__init__(f"it wants {_size(wanted)} of workspace and the limit is {_size(limit)}")
        self.wanted = wanted


class BehindPytorch(Refusal):
    """The candidate is as precise as a direct sum need be, but PyTorch's own is more so."""


def cudnn_refusal(error: Exception) -> Refusal:
    """Puts cuDNN's status into words, and keeps its last-error text. Other text is left as is."""
    if isinstance(error, Refusal):
        return error
    message = " ".join(str(error).split())
    match = re.fullmatch(r"CUDNN_STATUS_(\w+)(.*)", message)
    if match is None:
        return Refusal(message)
    status, detail = match.groups()
    causes = (cause for word, cause in _CUDNN_STATUSES.items() if word in status)
    return Refusal(f"{next(causes, 'it failed')} (cuDNN answers {status}{detail})")


def _size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20)):
        if count >> shift:
            return f"{count:,} bytes ({count / (1 << shift):.1f} {unit})"
    return f"{count:,} bytes"
