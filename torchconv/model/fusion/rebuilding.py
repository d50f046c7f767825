"""Fuses a copy again when its values change, since they decide what may be folded."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchconv.frontend import classes
from torchconv.model.fusion import building, holders, region
from torchconv.model.fusion.constants import Place
from torchconv.model.fusion.replaying import Replayer

# A module's encoded options, or None if it is excluded, and the layout that it had promised.
Choice = tuple[str | None, Any]


class _Pending(NamedTuple):
    choices: dict[nn.Module, Choice]
    spare: dict[Place, Tensor]
    replayer: Replayer | None


def build(
    model: nn.Module,
    choices: dict[nn.Module, Choice],
    spare: dict[Place, Tensor] | None = None,
    replayer: Replayer | None = None,
) -> None:
    options = {module: text for module, (text, _) in choices.items() if text is not None}
    promised = {module: layout for module, (_, layout) in choices.items()}
    for module, choice in choices.items():
        vars(module)["_fused_with"] = choice
    with torch.inference_mode(False), torch.no_grad():
        building.build(model, options, promised, spare, replayer)
    for module in choices:
        if (own := vars(module).get("_region")) and own.fragile:
            classes.add(module, Recasting)
        is_root = module is model and not isinstance(module, torch.jit.ScriptModule)
        if (own or is_root) and _after_load not in module._load_state_dict_post_hooks.values():
            module.register_load_state_dict_pre_hook(_before_load)
            module.register_load_state_dict_post_hook(_after_load)


def _dismantle(model: nn.Module) -> _Pending:
    """Up to the folds. It leaves nothing for a hook of an inner module to take on."""
    modules = [module for module in model.modules() if "_fused_with" in vars(module)]
    places = [(m, name) for m in modules for name in vars(m).get("_fused_names", ())]
    captures = (vars(module)["_captures"] for module in modules if "_captures" in vars(module))
    replayer = next((one.replayer for one in captures), None)
    for module in modules:
        classes.remove(module, Recasting)
        region.remove(module)
    choices = {module: vars(module).pop("_fused_with") for module in modules}
    return _Pending(choices, {place: getattr(*place) for place in places}, replayer)


def _before_load(model: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    pending = _dismantle(model)
    if pending.choices:
        vars(model)["_fused_pending"] = pending
        named = model.named_modules(prefix=prefix[:-1], remove_duplicate=False)
        for name, module in list(named):
            if module in pending.choices:
                holders.prepare_to_load(module, state_dict, f"{name}." if name else "")


def _after_load(model: nn.Module, _: Any) -> None:
    if pending := vars(model).pop("_fused_pending", None):
        build(model, *pending)


class Recasting:
    """For a module with a fold that a narrower dtype may not hold."""

    def _apply(self: Any, fn: Any, recurse: bool = True) -> Any:
        weight = next(parameter for parameter in self.parameters() if parameter.dim() > 2)
        if not recurse or fn(weight.new_empty(0)).dtype == weight.dtype:
            return super()._apply(fn, recurse)  # type: ignore[misc]
        choices, _, replayer = _dismantle(self)
        with torch.inference_mode(False), torch.no_grad():
            for module in choices:
                holders.undo(module)
        self._apply(fn)
        build(self, choices, None, replayer)
        return self


def undo(module: nn.Module) -> None:
    classes.remove(module, Recasting)
    for name in ("_fused_with", "_fused_pending"):
        vars(module).pop(name, None)
    for table in (module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks):
        for key, hook in list(table.items()):
            if getattr(hook, "hook", hook) in (_before_load, _after_load):
                del table[key]
