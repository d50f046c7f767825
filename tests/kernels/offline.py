"""Compiles kernels for GPUs that aren't there."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from torchconv import kernels
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.jit import target
from torchconv.memory_problem import MemoryInputs, MemoryOutputs, MemoryProblem
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import Operand, Problem

GPU = torch.device("cuda", 0)
TARGETS = {
    gpu.capability: gpu
    for gpu in (
        target.Target(80, 108, 163 * 1024),  # A100
        target.Target(86, 82, 99 * 1024),  # RTX 3090
        target.Target(89, 128, 99 * 1024),  # RTX 4090
        target.Target(90, 132, 227 * 1024),  # H100
        target.Target(100, 148, 227 * 1024),  # B200
        target.Target(120, 170, 99 * 1024),  # RTX 5090
    )
}


@contextlib.contextmanager
def collecting(capability=90):
    """Yields a list that gains each kernel that is prepared. None is compiled or loaded."""
    import triton

    from torchconv.jit import launch

    # A kernel is interpreted or not from its import on, and has to match Triton's own functions.
    compiles = isinstance(triton.language.zeros, triton.JITFunction)
    found = []
    with (
        mock.patch.dict(os.environ, {} if compiles else {"TRITON_INTERPRET": "1"}),
        mock.patch.object(kernels, "require", lambda device: None),
        mock.patch.object(target, "of", lambda device: TARGETS[capability]),
        mock.patch.object(launch, "bind", lambda kernel, *_: found.append(kernel) or print),
    ):
        yield found


def problem_on_gpu(geometry, direction, dtype, layout):
    return Problem.packed(direction, geometry, GPU, layout, dtype)


def memory_problem(settings, shape, direction, layout, dtype=torch.bfloat16):
    large, vector = Operand.packed(shape, layout, dtype), Operand((shape[1],), (1,), torch.float32)
    if settings.scales:
        larger = Operand.packed((*shape[:2], *(2 * n for n in shape[2:])), layout, dtype)
        ends = (large, larger) if direction == "forward" else (larger, large)
        tensors = MemoryInputs(ends[0]), MemoryOutputs(ends[1])
    elif direction == "forward":
        batches = Operand((), (), torch.int64)
        tensors = MemoryInputs(large, *[vector] * 4, batches), MemoryOutputs(large, vector, vector)
    else:
        bias = None if settings.activation.name == "none" else vector
        inputs = MemoryInputs(large, vector, bias, grad=large, mean=vector, rstd=vector)
        tensors = inputs, MemoryOutputs(large, None, None, vector, vector)
    return MemoryProblem(direction, settings, GPU, *tensors)


def kernels_of(backend, problem, effort=Effort.QUICK, capability=90, **options):
    """The distinct kernels that a search would compile for the backend's candidates."""
    policy = Policy.resolve(options, problem, TorchFlags(tf32=True, deterministic=False))
    with collecting(capability) as found:
        for candidate in backend.candidates(problem, policy, effort):
            if candidate.effort <= effort:
                with contextlib.suppress(Refusal):
                    candidate.build()
    return list(dict.fromkeys(found))


def compile_all(specialisations, capabilities=(80, 90)):
    from torchconv.jit import launch, miscompiles

    assert specialisations
    for specialisation in specialisations:
        for capability in capabilities:
            compiled = specialisation.compile(capability)
            assert launch.parameter_count(compiled) == specialisation.parameters
            scratch = specialisation.descriptors * launch.DESCRIPTOR_BYTES
            assert compiled.metadata.global_scratch_size <= scratch
            assert not miscompiles.find(compiled)


class _Allocated(Exception):
    pass


def memory_of(specialisation, capability):
    """Bytes of shared memory and columns of tensor memory, in a fifth of a compilation's time.

    It runs Triton's own stages up to the pass that would lower the kernel to LLVM.
    """
    import triton
    from triton._C.libtriton import ir, nvidia

    def allocate(source, gpu, options):
        backend, context = triton.compiler.make_backend(gpu), ir.context()
        options = backend.parse_options(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options)
        module = source.make_ir(gpu, options, functions, backend.get_module_map(), context)

        def stop(passes, *_):
            passes.run(module, "allocate")
            raise _Allocated

        with (
            mock.patch.object(nvidia.passes.ttgpuir, "add_to_llvmir", stop),
            pytest.raises(_Allocated),
        ):
            for stage in (backend.make_ttir, backend.make_ttgir, backend.make_llir):
                module = stage(module, {}, options, capability)
        return module.get_int_attr("ttg.shared"), module.get_int_attr("ttg.tensor_memory_size")

    with mock.patch.object(triton, "compile", allocate):
        return specialisation.compile(capability)


def in_fresh_process(function, *arguments):
    """A process that has imported Triton's interpreter can no longer compile."""
    pytest.importorskip("triton")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    code = f"from {function.__module__} import {function.__name__} as run; run(*{arguments!r})"
    root = Path(__file__).parents[2]
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=root, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
