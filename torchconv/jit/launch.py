"""Compiles a Triton kernel ahead of its first call and binds everything but its tensors.

Triton's JIT specialises on the values of integer arguments, so a new batch size or length can
recompile, and it spends 10 us or more on each launch. Here a kernel is specialised on exactly what
its author names.
"""

from __future__ import annotations

import copyreg
import functools
import os
import pkgutil
import struct
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torchconv import jit, symbols
from torchconv.errors import Refusal
from torchconv.jit import cache, extension, generated, miscompiles, needs, steps, target, workers
from torchconv.problem import ALIGNMENT

_POINTERS = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.int8: "*i8",
    torch.int32: "*i32",
    torch.int64: "*i64",
    torch.float8_e4m3fn: "*fp8e4nv",
}
_MAX_GRID = (2**31 - 1, 65535, 65535)
# Triton appends two pointers to every signature: to scratch memory, and to its profiler's.
HIDDEN_PARAMETERS = 2
DESCRIPTOR_BYTES = 128  # of scratch memory, for each tensor descriptor that a block makes

# Constants travel to the workers, and this class of Triton's can't be unpickled as it is.
copyreg.pickle(triton.language.tuple, lambda value: (type(value), (value.values,)))

Scalar = int | float | tuple[int, ...]


@dataclass(frozen=True)
class Specialisation:
    """A kernel and all that its machine code depends on."""

    kernel: Any = field(compare=False)
    name: str
    signature: tuple[tuple[str, str | tuple[str, ...]], ...]
    constants: tuple[tuple[str, Any], ...]
    divisors: tuple[tuple[str, int], ...]
    warps: int
    stages: int
    registers: int | None = None
    descriptors: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (getattr(self.kernel, "origin", None), *self._identity)

    def __hash__(self) -> int:
        return self._hash

    @property
    def _identity(self) -> tuple[Any, ...]:
        return tuple(getattr(self, part.name) for part in fields(self)[1:])

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._identity)

    @functools.cached_property
    def parameters(self) -> int:
        """How many values a launch passes."""
        kinds = _flat(kind for _, kind in self.signature)
        return sum(kind != "constexpr" for kind in kinds) + HIDDEN_PARAMETERS

    def compile(self, capability: int) -> Any:
        """Needs no GPU."""
        signature = dict(self.signature)
        attributes: dict[tuple[int, ...], Any] = {}
        for name, divisor in self.divisors:
            kind, place = signature[name], self.kernel.arg_names.index(name)
            paths = [(place,)] if isinstance(kind, str) else [(place, i) for i in range(len(kind))]
            attributes |= {path: [["tt.divisibility", divisor]] for path in paths}
        kind = _gluon_source() if type(self.kernel).__name__.startswith("Gluon") else ASTSource
        source = kind(self.kernel, signature, dict(self.constants), attributes)
        options = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        return triton.compile(source, GPUTarget("cuda", capability, 32), options)

    def binary(self, capability: int) -> cache.Binary:
        """Machine code that is fit to launch, from disk if it is there. Raises Refusal."""
        compile = functools.partial(self._checked, capability)
        try:
            return cache.fetch(self.description(capability), compile)
        except OSError as error:
            raise Refusal(f"compiling it takes a temporary folder: {error}") from error

    def description(self, capability: int) -> str:
        constants = [f"{name}={value}" for name, value in self.constants]
        options = (capability, self.warps, self.stages, self.registers)
        return str((self.name, self.kernel.src, self.signature, constants, self.divisors, options))

    def _checked(self, capability: int) -> cache.Binary:
        compiler = f"Triton {triton.__version__}"
        try:
            compiled = self.compile(capability)
            faults = miscompiles.find(compiled)
        except Exception as error:
            raise Refusal(f"{compiler} did not compile it: {error}") from error
        if faults:
            raise Refusal(f"it was compiled to faulty code: {faults}")
        metadata = compiled.metadata
        scratch = self.descriptors * DESCRIPTOR_BYTES
        if parameter_count(compiled) > self.parameters or metadata.global_scratch_size > scratch:
            raise Refusal(f"{compiler} gave it parameters that torchconv doesn't pass")
        return cache.Binary(
            compiled.kernel, metadata.name, 32 * metadata.num_warps, metadata.shared
        )


def _gluon_source() -> Any:
    return pkgutil.resolve_name("triton.experimental.gluon._runtime.GluonASTSource")


def _named(origin: tuple[str, str] | None, name: str, *rest: Any) -> Specialisation:
    kernel = generated.kernel(*origin) if origin else pkgutil.resolve_name(name)
    return Specialisation(kernel, name, *rest)


_specialisations: dict[Hashable, Specialisation] = {}  # A new size seldom needs a new one.
_compiling: dict[Specialisation, threading.Lock] = {}
_ordered: dict[tuple[Specialisation, int], Future[cache.Binary]] = {}  # by capability
_loaded: dict[tuple[Specialisation, int], Any] = {}  # by device


def prepare(
    kernel: Any,
    device: torch.device,
    grid: Sequence[int],
    tensors: Mapping[str, torch.dtype | None],
    scalars: Mapping[str, Scalar],
    constants: Mapping[str, Any],
    *,
    divisors: Mapping[str, int] | None = None,
    warps: int = 4,
    stages: int = 2,
    registers: int | None = None,
    descriptors: int = 0,
) -> Callable[..., None]:
    """A function that takes the kernel's tensors, in order, and launches it on the current stream.

    The kernel's parameters are its `tensors`, then its `scalars`, then its `constants`. A tensor is
    aligned, or absent if its dtype is None. A scalar is 32 bits wide if it fits, and `divisors` may
    promise a power of two that divides it, which is what lets Triton vectorise. A tuple of scalars
    is one parameter, whose divisor holds for them all. A tensor's divisor takes the place of its
    alignment. `registers` is the most that a thread gets. If each block makes up to so many tensor
    `descriptors`, a launch takes one more tensor, with `DESCRIPTOR_BYTES` for each.
    """
    divisors = divisors or {}
    promises = ((scalars[name], by) for name, by in divisors.items() if name not in tensors)
    if any(n % divisor for value, divisor in promises for n in _flat([value])):
        raise ValueError(f"{divisors} do not divide {scalars}")
    if any(size > most for size, most in zip(grid, _MAX_GRID, strict=False)):
        raise Refusal(f"a grid of {tuple(grid)} blocks is more than a GPU launches")

    kinds = dict(zip(scalars, map(_scalar_type, scalars.values()), strict=True))
    parts = tensors, kinds, constants, divisors
    options = warps, stages, registers, descriptors
    key = kernel.fn, *options, *[(*part, *part.values()) for part in parts]
    if (specialisation := _specialisations.get(key)) is None:
        specialisation = _specialise(kernel, *parts, *options)
        _specialisations[key] = specialisation
    return bind(specialisation, device, grid, scalars)


def _specialise(
    kernel: Any,
    tensors: Mapping[str, torch.dtype | None],
    kinds: Mapping[str, Any],
    constants: Mapping[str, Any],
    divisors: Mapping[str, int],
    *options: Any,
) -> Specialisation:
    if list(kernel.arg_names[: len(tensors) + len(kinds)]) != [*tensors, *kinds]:
        raise TypeError(f"{kernel.__name__} takes {kernel.arg_names}, in that order")
    present = {name: dtype for name, dtype in tensors.items() if dtype is not None}
    types = {**{name: _POINTERS[dtype] for name, dtype in present.items()}, **kinds}
    return Specialisation(
        kernel,
        f"{kernel.fn.__module__}.{kernel.__name__}",
        tuple((name, types.get(name, "constexpr")) for name in kernel.arg_names),
        (*((name, None) for name in tensors if name not in present), *constants.items()),
        (*((name, ALIGNMENT) for name in present), *divisors.items()),
        *options,
    )


def bind(
    specialisation: Specialisation,
    device: torch.device,
    grid: Sequence[int],
    scalars: Mapping[str, Scalar],
) -> Callable[..., None]:
    if noted := needs.thread.needs:
        supply = noted.supply or (lambda wanted: wanted if _is_compiled(wanted, device) else None)
        if (supplied := supply(specialisation)) is None:
            noted.missing.append(specialisation)
            return _missing
        noted.used.append(specialisation := supplied)
    if script := symbols.thread.script:
        return script.bind(functools.partial(_bind, specialisation, device), grid, dict(scalars))
    return _bind(specialisation, device, grid, scalars)


def _bind(
    specialisation: Specialisation,
    device: torch.device,
    grid: Sequence[int],
    scalars: Mapping[str, Scalar],
) -> Callable[..., None]:
    scratch = specialisation.descriptors > 0
    if jit.interpreted():
        constants = {name: value for name, value in specialisation.constants if value is not None}
        interpret = specialisation.kernel[tuple(grid)]

        def run(*tensors: Any) -> None:
            interpret(*tensors[: len(tensors) - scratch], **scalars, **constants)

        return steps.step(run, run)

    slots = [*map(_slot, _flat(scalars.values())), *[0] * (HIDDEN_PARAMETERS - scratch)]
    pointers = specialisation.parameters - len(slots)
    loaded = _loaded.get((specialisation, device.index)) or _load(specialisation, device)
    work = extension.load().launch(loaded, (*grid, 1, 1)[:3], pointers, slots, scratch)
    return steps.step(*work)


def _missing(*_: Any) -> None:
    raise AssertionError("a plan ran that was built without one of its kernels")


def order(specialisation: Specialisation, device: torch.device, priority: float) -> Future[Any]:
    """Has a worker compile it. Once that is done, `bind` takes it for compiled."""
    key = specialisation, target.of(device).capability
    if key not in _ordered:
        task = functools.partial(_compile_for_parent, *key, cache.environment())
        _ordered[key] = workers.submit(task, priority)
    return _ordered[key]


def _compile_for_parent(
    specialisation: Specialisation, capability: int, environment: dict[str, str]
) -> cache.Binary:
    for name in cache.environment():
        del os.environ[name]
    os.environ.update(environment)
    with cache.claiming(specialisation.description(capability)):
        return specialisation.binary(capability)


def _is_compiled(specialisation: Specialisation, device: torch.device) -> bool:
    if jit.interpreted() or (specialisation, device.index) in _loaded:
        return True
    capability = target.of(device).capability
    if order := _ordered.get((specialisation, capability)):
        return order.done()
    return cache.holds(specialisation.description(capability))


def divisor(*sizes: int, most: int = 16) -> int:
    """The largest power of two, up to `most`, that divides all of `sizes`."""
    while any(size % most for size in sizes):
        most //= 2
    return most


def parameter_count(compiled: Any) -> int:
    declaration = compiled.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0]
    return declaration.count(".param")


def _load(specialisation: Specialisation, device: torch.device) -> Any:
    key, gpu, module = (specialisation, device.index), target.of(device), extension.load()
    # Candidates that share a kernel are built at the same time, and one of them compiles it.
    with _compiling.setdefault(specialisation, threading.Lock()):
        if key in _loaded:
            return _loaded[key]
        binary = _binary(specialisation, gpu.capability)
        if binary.shared_bytes > gpu.shared_bytes:
            raise Refusal(
                f"it needs {binary.shared_bytes:,} bytes of shared memory, more than the GPU has"
            )
        try:
            return _loaded.setdefault(key, module.Kernel(device.index, *binary))
        except module.LibraryError as error:
            raise Refusal(str(error)) from error


def _binary(specialisation: Specialisation, capability: int) -> cache.Binary:
    order = _ordered.get((specialisation, capability))
    if order:
        if isinstance(order.exception(), Refusal):
            raise Refusal(str(order.exception()))
        if order.exception() is None:
            return order.result()
    return specialisation.binary(capability)


def _flat(values: Iterable[Any]) -> list[Any]:
    return [part for value in values for part in (value if isinstance(value, tuple) else [value])]


def _scalar_type(value: Scalar) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_scalar_type, value))
    if isinstance(value, float) or isinstance(symbols.example(value), float):
        return "fp32"
    return "i32" if -(2**31) <= value < 2**31 else "i64"


def _slot(value: int | float) -> int:
    if isinstance(value, float):
        return int.from_bytes(struct.pack("<f", value), "little")
    return value % 2**64
