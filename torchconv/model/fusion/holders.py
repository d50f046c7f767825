"""Has a module whose tensors went into a fold look as it did, to its user and in a checkpoint.

Keeping the original weights too would double a model's memory. So a layer gives up its own, and
works it out again from the folded one if anything outside a graph asks for it.
"""

from __future__ import annotations

import contextlib
import copy
import re
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from torchconv.frontend import classes
from torchconv.model.fusion import derived, folding
from torchconv.model.fusion.sources import Sources

_OLD_KEY = re.compile(r"fused_(scale|(\w+?)(_shift)?\d*)")
_lending = threading.Lock()


class _Thread(threading.local):
    in_forward = False


_thread = _Thread()


class Holder:
    """Its `state_dict` has the original's keys, and moving or casting it changes no source."""

    def _apply(self: Any, fn: Any, recurse: bool = True) -> Any:
        sources = self._fused_sources
        unchanged = sources.seen.keys() - set(sources.changed(self))
        if derivation := vars(self).get("_fused_derivation"):
            derivation._apply(fn)
        super()._apply(fn, recurse)  # type: ignore[misc]
        sources.note(self, unchanged)
        return self

    def train(self: Any, mode: bool = True) -> Any:
        if mode or self.training:
            # Batch norm updates its statistics in between, which does not count as a version.
            torch.autograd.graph.increment_version(list(self.buffers(recurse=False)))
        return super().train(mode)  # type: ignore[misc]

    def _save_to_state_dict(self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        own: dict[str, Any] = {}
        lends = issubclass(type(self), Lender)
        if lends and self._parameters.get("weight", True) is None:
            own[f"{prefix}weight"] = folding.unfolded(self)
        super()._save_to_state_dict(own, prefix, keep_vars)  # type: ignore[misc]
        hidden = [*vars(self).get("_fused_names", ())]
        hidden += ["fused_scale"] if lends else []
        if derivation := _derivation(self):
            hidden += derivation.names
            own |= derivation.state_dict(prefix=prefix, keep_vars=keep_vars)
        destination.update({k: v for k, v in own.items() if k[len(prefix) :] not in hidden})

    def __prepare_scriptable__(self) -> Any:
        """TorchScript gets a copy with its folds undone."""
        plain = copy.deepcopy(self)
        undo(plain)
        return plain

    def _load_from_state_dict(self: Any, state_dict: Any, prefix: str, *rest: Any) -> None:
        """For a load that starts here. One that starts further out has undone its folds by now."""
        prepare_to_load(self, state_dict, prefix)
        self._load_from_state_dict(state_dict, prefix, *rest)


class _Weight:
    """Without `__set__`, so that a plain attribute can take its place, as pruning needs."""

    def __get__(self, layer: Any, owner: Any = None) -> Any:
        if layer is None:
            return self
        if "weight" not in layer._parameters:
            raise AttributeError("weight")
        if (weight := layer._parameters["weight"]) is not None:
            return weight
        if torch.compiler.is_compiling() or _thread.in_forward:
            return folding.unfolded(layer)
        with _lending, torch.inference_mode(False), torch.no_grad():
            if layer._parameters["weight"] is None:
                weight = nn.Parameter(folding.unfolded(layer), False)
                layer._parameters["weight"] = weight
                layer._fused_sources.note(layer, ["weight"])
        return layer._parameters["weight"]


class Lender:
    """A layer that has given up its `weight`. Whoever asks may edit it, so it then keeps it."""

    weight = _Weight()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        with lending():
            return super().forward(*args, **kwargs)  # type: ignore[misc]


@contextlib.contextmanager
def lending() -> Iterator[None]:
    """Within it, a layer that is asked for its weight does not keep that."""
    outer, _thread.in_forward = _thread.in_forward, True
    try:
        yield
    finally:
        _thread.in_forward = outer


def hold(module: nn.Module, names: Iterable[str]) -> None:
    """`names` are its tensors that were folded, or derived."""
    vars(module)["_fused_sources"] = Sources(module, names)
    classes.add(module, Holder)
    if "_weight_strides" in vars(module):
        classes.add(module, Lender)


def _derivation(module: Any) -> derived.Derivation | None:
    """Unless what was derived has been edited since."""
    derivation = vars(module).get("_fused_derivation")
    edited = derivation and set(derivation.names) & set(module._fused_sources.changed(module))
    return None if edited else derivation


def undo(module: Any) -> None:
    if not issubclass(type(module), Holder):
        folding.undo(module)
        return
    derivation = _derivation(module)
    vars(module).pop("_fused_derivation", None)
    vars(module).pop("_fused_sources").is_void = True
    classes.remove(module, Lender, Holder)
    folding.undo(module)
    if derivation:
        derived.restore(module, derivation)


def prepare_to_load(module: Any, state_dict: dict[str, Any], prefix: str) -> None:
    """Undoes its folds, and gives its entries the original's keys if 0.1.0 saved them."""
    _rename_old_keys(module, state_dict, prefix)
    derivation = vars(module).get("_fused_derivation")
    if derivation and any(prefix + name in state_dict for name in derivation.names):
        # 0.1.0 saved only what it had derived, which cannot be taken apart again.
        del vars(module)["_fused_derivation"]
    with torch.inference_mode(False), torch.no_grad():
        undo(module)


def _rename_old_keys(module: nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """0.1.0 saved folded tensors as they were, and no `weight` for a layer that had given it up."""
    own = {*module._parameters, *module._buffers} - {*vars(module).get("_fused_names", ())}
    own -= {"fused_scale"} if isinstance(module, Lender) else set()
    start, old = f"{prefix}fused_", {}
    for name in [key[len(prefix) :] for key in state_dict if key.startswith(start)]:
        match = _OLD_KEY.fullmatch(name)
        if match and name not in own and (match[2] or "weight") in own:
            old[name] = state_dict.pop(prefix + name)
    if "fused_weight" in old:
        folded, scale = old["fused_weight"], old.get("fused_scale")
        state_dict.setdefault(f"{prefix}weight", folded if scale is None else folded / scale)
