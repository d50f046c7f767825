"""Pins every candidate of a backend in turn, through the public functions, and judges its result.

A result's error is its distance from float64, relative to the result's norm. It may be twice
PyTorch's own at that precision. A few wrong elements hide in a norm, so the largest error is held
against PyTorch's largest too.

A library may refuse some of its candidates. Those that run our own kernels all have to run, and
expected.py says which have to be there.
"""

import contextlib
from dataclasses import dataclass, replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torchconv
from tests.backends import expected
from tests.kernels import tensor_cores
from tests.reference import in_layout, round_to_tf32
from torchconv import kernels, tuning
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.problem import LAYOUTS, user_direction
from torchconv.runtime import native
from torchconv.runtime.passes import Site
from torchconv.tuning import advice, memo, verify

NORM_FACTOR, LARGEST_FACTOR = 2, 5


@dataclass(frozen=True)
class Arithmetic:
    dtype: torch.dtype
    precision: str = "auto"
    accumulate: str = "auto"


ARITHMETICS = {
    "float64": Arithmetic(torch.float64),
    "float32": Arithmetic(torch.float32, "float32"),
    "tf32": Arithmetic(torch.float32, "tf32"),
    "float16": Arithmetic(torch.float16),
    "true_half": Arithmetic(torch.float16, accumulate="float16"),
    "bfloat16": Arithmetic(torch.bfloat16),
}

# The bounds that docs/options.md states for what may round more than PyTorch does.
TRUE_HALF_BOUND = 2e-2
TRANSFORM_BOUNDS = {
    "float64": 1e-13,
    "float32": 1e-4,
    "tf32": 1e-2,
    "float16": 1e-2,
    "true_half": TRUE_HALF_BOUND,
    "bfloat16": 8e-2,
}


def errors(result, exact):
    difference = result.double() - exact
    return torch.stack([difference.norm() / exact.norm(), difference.abs().max()])


def pytorch_errors(case, direction, tensors, epilogue, exact, tf32):
    """PyTorch's error depends on the kernel that it picks, so this is the largest of several."""
    runs = [[in_layout(t, layout) for t in tensors] for layout in LAYOUTS]
    if tf32:
        # It may skip tensor cores on small shapes, which would leave TF32's rounding out.
        runs.append([round_to_tf32(t) for t in tensors])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        results = [case.run(F, direction, operands, epilogue) for operands in runs]
    if tensors[0].dtype == torch.float32 and not tf32:
        # In float32 the order of the sum decides the error, and PyTorch has kernels for several.
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            results += [case.run(F, direction, operands, epilogue) for operands in runs]
        for onednn in (True, False):
            with torch.backends.mkldnn.flags(enabled=onednn, allow_tf32=None):
                results.append(case.run(F, direction, [t.cpu() for t in tensors], epilogue))
    return torch.stack([errors(result.to(exact.device), exact) for result in results]).amax(0)


def terse_errors():
    """Most candidates are refused, and advice on each would take longer than the test."""
    return mock.patch.object(advice, "unsupported", lambda _: torchconv.UnsupportedError())


def pinned(name, *operands, **options):
    """conv2d, which on a CPU would otherwise pass over a pin that it cannot honour."""
    with torchconv.record() as calls:
        result = torchconv.conv2d(*operands, algorithm=name, **options)
    assert [call.algorithm for call in calls] == [name]
    return result


class _Posed(Exception):
    """Holds a problem and its policy."""


def offered(backend, direction, call):
    """The backend's candidates for the problem that `call` poses in `direction`."""
    start = tuning.start

    def stop_there(problem, policy, operands):
        if user_direction(problem.direction, problem.transposed) == direction:
            raise _Posed(problem, replace(policy, algorithm=None))
        return start(problem, policy, operands)

    memo.clear_all()
    with mock.patch.object(tuning, "start", stop_there), pytest.raises(_Posed) as posed:
        call("auto")
    (problem, policy), found = posed.value.args, []
    with contextlib.suppress(Refusal):
        found = list(backend.candidates(problem, policy, Effort.EXHAUSTIVE))
    if problem.on_gpu or kernels.interpreted():
        expected.check(backend.NAME, problem, policy, [one.name for one in found])
    return found


@contextlib.contextmanager
def interpreting():
    """The interpreter adds as tensor cores do, and is spared the tuner's own slow runs."""
    with contextlib.ExitStack() as stack:
        if kernels.interpreted():
            stack.enter_context(tensor_cores.simulated())
            stack.enter_context(mock.patch.object(verify, "check"))
        yield


def check(
    backend,
    case,
    direction,
    arithmetic_name,
    tensors,
    epilogue=(),
    only=list,
    replays=None,
    **options,
):
    """Asserts that every supported candidate is right, and returns their names.

    `only` picks the names to run from those on offer. Nothing is returned only if nothing is.
    With `replays`, which is the default on a GPU, each is also judged on the native path.
    """
    replays = tensors[0].is_cuda if replays is None else replays
    arithmetic = ARITHMETICS[arithmetic_name]
    tf32 = arithmetic_name == "tf32" and tensors[0].is_cuda
    exact = case.exact(direction, tensors, epilogue)
    own = pytorch_errors(case, direction, tensors, epilogue, exact, tf32).tolist()
    originals = [t.clone() for t in tensors]

    def call(name):
        return case.run(
            torchconv,
            direction,
            tensors,
            epilogue,
            algorithm={direction: name},
            precision=arithmetic.precision,
            accumulate={direction: arithmetic.accumulate},
            search="heuristic",
            **options,
        )

    found, refusals = {}, {}
    with interpreting(), torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32):
        with terse_errors():
            candidates = offered(backend, direction, call)
        transforms = {candidate.name for candidate in candidates if candidate.loses_precision}
        names = only([*dict.fromkeys(candidate.name for candidate in candidates)])
        for name in names:
            errors_in_words = contextlib.nullcontext() if expected.is_ours(name) else terse_errors()
            try:
                with errors_in_words, torchconv.record() as calls:
                    result = call(name)
            except torchconv.UnsupportedError as error:
                refusals[name] = str(error)
                continue
            ran = calls[-1]
            if ran.algorithm != name and not result.is_cuda:
                continue  # A CPU passes over a pin that it cannot honour.
            assert (ran.direction, ran.backend, ran.algorithm) == (direction, backend.NAME, name)
            assert (result.shape, result.dtype) == (exact.shape, arithmetic.dtype)
            found[name] = errors(result, exact)
            if replays and native.load():
                call(name), call(name)
                with mock.patch.object(
                    Site, "run", side_effect=AssertionError(f"{name} in Python")
                ):
                    found[name] = found[name].maximum(errors(call(name), exact))

    lost = {
        name: refusals.get(name) for name in filter(expected.is_ours, names) if name not in found
    }
    assert not lost, f"these were refused: {lost}"
    # cuDNN has true half for only some shapes.
    assert found or not names or arithmetic_name == "true_half", f"none of {names} ran"
    assert all(map(torch.equal, tensors, originals)), "an operand was written to"
    wrong = {}
    for name, (norm, largest) in ((name, error.tolist()) for name, error in found.items()):
        if name in transforms:
            right = norm <= TRANSFORM_BOUNDS[arithmetic_name]
        elif arithmetic_name == "true_half":
            right = norm <= TRUE_HALF_BOUND
        elif arithmetic_name == "float64":
            right = norm <= 1e-14  # The reference is no more exact than what it judges.
        else:
            right = norm <= NORM_FACTOR * own[0] and largest <= LARGEST_FACTOR * own[1]
        if not right:
            wrong[name] = f"{norm:.1e}, {largest:.1e}"
    assert not wrong, f"PyTorch's errors are {own[0]:.1e}, {own[1]:.1e}; these have {wrong}"
    return list(found)
