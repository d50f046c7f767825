"""Remembers what was decided for a call, under the one key that all kinds of call share."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor

from torchconv import _torch
from torchconv.policy import raw_torch_flags
from torchconv.runtime import fingerprints, native
from torchconv.tuning.memo import Memo


class _Sites(Memo[Any]):
    def clear(self) -> None:
        global generation
        super().clear()
        native.forget()
        generation += 1


generation = 0  # grows whenever all that was decided is forgotten
_PLAIN = frozenset({int, str, bool, float, type(None)})
_MOST_BRIEF = 64
_sites = _Sites()
clear = _sites.clear
_brief: collections.deque[Hashable] = collections.deque()


def find(
    facts: Hashable, tensors: Sequence[Any], decide: Callable[..., Any], *arguments: Any
) -> Any:
    """`decide(*arguments)`, which may read `facts`, torch's flags and how `tensors` are laid out.

    Gives None, which it never keeps, if that does or a key cannot be made. So it is for a bad
    argument and for a tensor without plain memory, which the caller's long way deals with.
    """
    try:
        key = decide, facts, raw_torch_flags(), fingerprints.of(*tensors)
        found = _sites.get(key)
    except (TypeError, RuntimeError, AttributeError):
        return None
    if found is None and _is_immutable(facts) and all(map(has_memory, tensors)):
        found = decide(*arguments)
        if found is not None:
            _sites.put(key, found)
            if hasattr(found, "key"):
                found.key = key
                if found.is_interim:
                    keep_briefly(key)
    return found


def keep_briefly(key: Hashable) -> None:
    """Most sizes never come again. If all were kept, collecting garbage would take 0.2 s."""
    _brief.append(key)
    if len(_brief) > _MOST_BRIEF:
        _sites.discard(_brief.popleft())


def has_memory(tensor: Tensor | None) -> bool:
    """Not so for an empty tensor, a wrapper, or the lazy zeros that some derivatives are."""
    return tensor is None or (
        (tensor.is_cuda or tensor.is_cpu) and _torch.has_storage(tensor) and tensor.data_ptr() != 0
    )


def _is_immutable(value: object) -> bool:
    """A stride may be a tensor, which hashes by identity whatever it holds."""
    if isinstance(value, tuple):
        return _PLAIN.issuperset(map(type, value)) or all(map(_is_immutable, value))
    return type(value) in _PLAIN or not isinstance(value, Tensor)
