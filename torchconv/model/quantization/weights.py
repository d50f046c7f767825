"""What a layer runs on, in 8 bits or not, and how that is saved."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchconv import rounding
from torchconv.frontend import classes
from torchconv.model.quantization import scales
from torchconv.model.quantization.scales import Statistics
from torchconv.problem import EIGHT_BIT, Layout, packed_strides
from torchconv.text import wording

_VERSION = 1  # of the record in a state_dict
_RECORD = "_extra_state"
_FLOATING = ("weight", "bias")
_QUANTIZED = ("qdata", "scale", "shift", "input_scale", "residual_scale")


@dataclass
class Findings:
    reason: str = "it has not been calibrated"  # why the layer is not in 8 bits
    error: float | None = None
    quantized_us: float | None = None
    float_us: float | None = None


class Weights(nn.Module):
    """A layer's child `quantized`. Once it is settled, it holds one of two sets of tensors.

    weight, bias     in the model's dtype, with batch norm folded in
    qdata            the weight in 8 bits, with `input_scale` folded in
    scale, shift     what the epilogue multiplies by and adds, batch norm included
    input_scale      per channel, as is `residual_scale`

    With either, `weight_scale` leads back to the layer's own weight, if anything does.
    """

    weight: Tensor
    bias: Tensor | None
    qdata: Tensor
    scale: Tensor
    shift: Tensor
    input_scale: Tensor
    residual_scale: Tensor | None
    weight_scale: Tensor
    rounds_residual = False  # whether a traced graph may hand it one in 8 bits

    def __init__(
        self, own: Tensor, weight: Tensor, bias: Tensor | None, groups: int, folded: int
    ) -> None:
        """`weight` and `bias` are what came of the layer's `own` weight and `folded` others."""
        super().__init__()
        self.training = False
        self.findings = Findings()
        self.dtype: torch.dtype | None = None  # None unless it runs in 8 bits
        # A digest of each operand's scale. Layers with the same one can read one 8-bit tensor.
        self.formats: dict[str, str] = {}
        self._float_dtype, self._own_shape, self._strides = own.dtype, own.shape, own.stride()
        self.folded = folded
        self._layout: Layout = "nhwc" if weight.stride(1) == 1 else "nchw"
        self._shapes = dict.fromkeys((*_FLOATING, *_QUANTIZED, "weight_scale"), weight.shape[:1])
        self._shapes |= {"weight": weight.shape, "qdata": weight.shape}
        self._shapes |= {"input_scale": torch.Size([weight.shape[1] * groups])}
        for name in self._shapes:
            self.register_buffer(name, None)
        self.weight = weight.detach()
        if bias is not None:
            self.bias, self._shapes["bias"] = bias.detach().clone(), bias.shape
        self._factor = scales.between(own, weight)
        if self._factor is not None:
            self.weight_scale = self._factor.reciprocal().flatten()

    def calibrate(
        self, own: Tensor, dtype: torch.dtype, input: Statistics, residual: Statistics | None
    ) -> None:
        """Adds the 8-bit tensors."""
        self.input_scale = scales.of_activation(input.ranges, dtype)
        self.residual_scale = residual and scales.of_activation(residual.ranges, dtype)
        # Batch norm goes into the scale, so that the layer's own weight can be told even where the
        # norm is zero. Only its sign goes into `qdata`.
        factor = self._factor
        if factor is None:
            own, factor = self.weight, self.input_scale.new_ones(())
        sign = torch.where(factor < 0, -1.0, 1.0)
        values = own.float() * sign * scales.along_input(self.input_scale, own.shape)
        scale = scales.of_weight(values, dtype)
        self.qdata = self._laid_out(rounding.saturate(values / scale, dtype))
        self.scale = (scale * factor.abs()).flatten()
        # Rounding the weight moves each channel's mean, by an amount that the shift can take back.
        rounding_errors = self.dequantized(self.scale) - own.float() * factor
        drift = rounding_errors * scales.along_input(input.means, own.shape)
        self.shift = (0 if self.bias is None else self.bias.float()) - drift.flatten(1).sum(1)
        self._unfolding_qdata = (scale * sign).flatten()

    def run_in(self, dtype: torch.dtype | None) -> None:
        """Chooses between its two sets of tensors."""
        self.dtype, self.formats = dtype, {}
        for name in () if dtype is None else ("input_scale", "residual_scale"):
            if (scale := self._buffers[name]) is not None:
                values = f"{dtype} {scale.tolist()}"
                self.formats[name] = hashlib.sha256(values.encode()).hexdigest()

    def settle(self, layer: Any) -> None:
        """Drops the set that is not in use, and the layer's own weight if it can be told again."""
        unfolding = vars(self).pop("_unfolding_qdata", None)
        self._buffers.update(dict.fromkeys(_QUANTIZED if self.dtype is None else _FLOATING))
        if vars(self).pop("_factor") is None:
            return
        own = layer.weight
        if self.dtype is not None:
            self.weight_scale = unfolding
        bound = 2 * torch.finfo(own.dtype).eps * own.abs().max()
        if self.dtype is not None or (self.unfolded() - own).abs().max() <= bound:
            layer._parameters["weight"] = None

    @property
    def stand_in(self) -> Tensor:
        """Has the shape, dtype and device of the layer's own weight."""
        return self.stored.new_empty((), dtype=self._float_dtype).expand(self._own_shape)

    @property
    def stored(self) -> Tensor:
        return self._buffers["weight" if self.dtype is None else "qdata"]  # type: ignore[return-value]

    def dequantized(self, scale: Tensor) -> Tensor:
        """`qdata` times a scale per output channel, as a weight for real inputs."""
        rows = scale.view(-1, *[1] * (self.qdata.dim() - 1))
        return self.qdata.float() * (rows / scales.along_input(self.input_scale, self.qdata.shape))

    def unfolded(self) -> Tensor:
        """The layer's own weight, but for rounding."""
        if self.dtype is None:
            values = self.weight * self.weight_scale.view(-1, *[1] * (self.weight.dim() - 1))
        else:
            values = self.dequantized(self.weight_scale)
        result = values.new_empty_strided(values.shape, self._strides, dtype=self._float_dtype)
        return result.copy_(values)

    def extra_repr(self) -> str:
        if self.dtype is None:
            return f"{wording.dtype(self._float_dtype)}, as {self.findings.reason}"
        return f"{wording.dtype(self.dtype)}, error {self.findings.error:.2g}"

    def _laid_out(self, weight: Tensor) -> Tensor:
        strides = packed_strides(weight.shape, self._layout)
        return weight.new_empty_strided(weight.shape, strides).copy_(weight)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """A cast of the model must leave scales in float32, and float8 as it is."""
        self._float_dtype = fn(self.stored.new_empty(0, dtype=self._float_dtype)).dtype
        for name, tensor in self._buffers.items():
            if tensor is not None:
                moved = fn(tensor)
                follows = name in _FLOATING or moved.dtype == tensor.dtype
                self._buffers[name] = moved if follows else tensor.to(moved.device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """safetensors takes nothing but contiguous tensors, so the record is one too."""
        held = {name: tensor for name, tensor in self._buffers.items() if tensor is not None}
        for name, tensor in held.items():
            destination[prefix + name] = tensor if keep_vars else tensor.contiguous()
        record = {
            "version": _VERSION,
            "dtype": wording.dtype(self.dtype or self._float_dtype),
            "float_dtype": wording.dtype(self._float_dtype),
            "folded": self.folded,
            "tensors": list(held),
            **asdict(self.findings),
        }
        text = json.dumps(record).encode()
        destination[prefix + _RECORD] = torch.tensor(list(text), dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, local_metadata: Any, strict: bool, *lists: Any
    ) -> None:
        missing, unexpected, errors = lists
        if (record := _record(state_dict, prefix)) is None:
            missing.append(prefix + _RECORD)
            return
        if problem := self._objection(record, state_dict, prefix):
            errors.append(f"{prefix[:-1]} {problem}")
            return
        expected = {prefix + name for name in (*record["tensors"], _RECORD)}
        unexpected += [key for key in state_dict if key.startswith(prefix) and key not in expected]
        dtype, device = getattr(torch, record["dtype"]), self.stored.device
        if assign := local_metadata.get("assign_to_params_buffers"):
            self._float_dtype = getattr(torch, record["float_dtype"])
        for name, old in self._buffers.items():
            if name not in record["tensors"]:
                self._buffers[name] = None
                continue
            value = state_dict[prefix + name].detach()
            kind = self._float_dtype if name in _FLOATING else value.dtype
            if old is not None and old.dtype == kind and not (assign or old.is_inference()):
                old.copy_(value)
                continue
            value = value.to(value.device if assign else device, kind, copy=True)
            self._buffers[name] = self._laid_out(value) if name in ("weight", "qdata") else value
        self.findings = Findings(*(record[name] for name in asdict(self.findings)))
        self.run_in(dtype if dtype in EIGHT_BIT else None)

    def _objection(self, record: dict[str, Any], state_dict: Any, prefix: str) -> str | None:
        """Its tensors only make sense together, so it loads all of them or none."""
        if record["version"] > _VERSION:
            return "was saved by a later version of torchconv"
        if record["folded"] != self.folded:
            return (
                f"has {record['folded']} layers folded into it in the state_dict, and "
                f"{self.folded} in the model. Convert a model that has the original weights."
            )
        for name in record["tensors"]:
            if (value := state_dict.get(prefix + name)) is None:
                return f"lacks `{name}` in the state_dict"
            if value.shape != self._shapes[name]:
                found, wanted = tuple(value.shape), tuple(self._shapes[name])
                return f"has `{name}` of shape {found} in the state_dict, and needs {wanted}"
            saved_as = record["dtype"] if name == "qdata" else "float32"
            if name in _QUANTIZED and wording.dtype(value.dtype) != saved_as:
                return f"has `{name}` in {value.dtype}, but it was saved in {saved_as}"
        return None


def _record(state_dict: Any, prefix: str) -> Any:
    saved = state_dict.get(prefix + _RECORD)
    return None if saved is None else json.loads(bytes(saved.tolist()))


class Quantizable:
    """A layer with `Weights`. Its `weight` is worked out from them, for code outside the graphs."""

    @property
    def weight(self: Any) -> Tensor:
        own = self._parameters["weight"]
        return self.quantized.unfolded() if own is None else own

    def _load_from_state_dict(self: Any, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Whether a layer kept its own weight depends on the values that it had."""
        inner = f"{prefix}quantized."
        record = _record(state_dict, inner)
        if record and not self.quantized._objection(record, state_dict, inner):
            keeps = f"{prefix}weight" in state_dict
            self._parameters["weight"] = nn.Parameter(self.weight, False) if keeps else None
        super()._load_from_state_dict(state_dict, prefix, *rest)  # type: ignore[misc]
        vars(self).pop("_replaced", None)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """A library that folds its own batch norms assigns a weight, which no graph would read."""
        super().register_parameter(name, param)  # type: ignore[misc]
        vars(self)["_replaced"] = True  # Any new attribute sends a call to the layer's Python.


def attach(layer: Any, weights: Weights) -> None:
    layer.quantized = weights
    classes.add(layer, Quantizable)


def undo(module: Any) -> None:
    for name in ("_not_quantized", "_tied_weights", "_replaced", "_quantized_with"):
        vars(module).pop(name, None)
    if isinstance(module, Quantizable):
        layer: Any = module
        layer._parameters["weight"] = nn.Parameter(layer.weight.detach(), False)
        classes.remove(layer, Quantizable)
        del layer.quantized
