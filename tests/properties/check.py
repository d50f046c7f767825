"""Runs every candidate for a draw, and compares it with PyTorch's float64 on the CPU.

Operands are small integers, sparse enough that every partial sum is exact in bfloat16. So a result
must be exact, unless it passes through a transform or a smooth activation. Fresh memory, and the
memory around each tensor, holds NaN.
"""

import contextlib
import math
import random
import re
import warnings
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from unittest import mock

import torch
import torch.nn.functional as F

from tests.backends.conformance import TRANSFORM_BOUNDS, terse_errors
from tests.reference import ACTIVATIONS
from torchconv import tuning
from torchconv.backends import rules
from torchconv.backends.cudnn import graph
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal, UnsupportedError, WrongResultWarning
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import ALIGNMENT, LAYOUTS, Inputs, Operand, Outputs, Problem, packed_strides
from torchconv.tuning import oracle, verify
from torchconv.tuning.survey import Survey

_EXACT_ACTIVATIONS = ("none", "relu", "relu6")
_TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "tf32": 1e-3, "float16": 2e-3, "bfloat16": 1e-2}
_TWO_BFLOAT16_ROUNDINGS = 3.4e-3
# The nonzero products in a sum. Its spread is then 24, and bfloat16 counts up to 256.
_TERMS = 144

_OURS = re.compile("depthwise|thin|grouped|dense")
_RESERVE, _MOST_FROM_LIBRARIES = 64, 8

_compiled = set()


@dataclass
class Tally:
    draws: int = 0
    executions: Counter = field(default_factory=Counter)  # by backend
    # Libraries' plans that were wrong here, and that tuning's own check keeps from ever running.
    caught: list = field(default_factory=list)
    failures: list = field(default_factory=list)
    own: int = 0  # of the executions, those whose sums our kernels made
    tuned: int = 0  # and those of the plan that tuning gives a call, searched for or borrowed

    def add(self, other):
        self.draws += other.draws
        self.executions += other.executions
        self.caught += other.caught
        self.failures += other.failures
        self.own += other.own
        self.tuned += other.tuned

    def __str__(self):
        counts = ", ".join(f"{name} {count:,}" for name, count in self.executions.most_common())
        return (
            f"{self.draws:,} draws, {self.executions.total():,} executions ({counts}), "
            f"{self.own:,} of our own kernels, {self.tuned:,} through tuning, "
            f"{len(self.failures)} mismatches, {len(self.caught)} library plans refused by tuning"
        )


def reproduction(draw, name=None):
    only = f" --only {name}" if name else ""
    return f"python -m tests.properties --seed {draw.seed} --draw {draw.number}{only}"


def check(draw, device, *, only=None, compiles=True, margin=64, lead=None, tuned=False):
    """`margin` elements surround each tensor. Without any, a sanitizer sees every overrun.

    With `lead`, the count by which our kernels are ahead, only so many of the libraries' candidates
    run as keep them ahead. With `tuned`, so does the plan that a call would get.
    """
    problem, policy = pose(draw, device)
    values = _values(draw, problem)
    exact = _activated(problem.activation, _exact(problem, values).to(device))
    operands = problem.inputs.map(lambda t, v: _placed(t, device, margin, v), values)
    originals = operands.map(torch.clone)

    survey, outcomes = Survey(problem, policy), []
    with lowered_threshold(draw, problem, policy), _poisoning(), _compiling(compiles, device):
        picked = _tuned(problem, policy, operands) if tuned else []
        for choice in chain(picked, _choices(survey, only, lead, outcomes, draw.number)):
            with survey.trying(choice):
                result, intact = _run(choice.plan, problem, operands, margin, draw.number)
                right = intact & _is_right(result, exact, problem, policy, choice)
                outcomes.append((choice, right, result))

    backends = Counter(choice.backend for choice, *_ in outcomes)
    tally = Tally(1, backends, own=_own(outcomes), tuned=len(picked))
    verdicts = torch.stack([right for _, right, _ in outcomes]).tolist() if outcomes else []
    for (choice, _, result), right in zip(outcomes, verdicts, strict=True):
        if not right:
            caught = choice not in picked and _is_caught(problem, policy, choice)
            found = tally.caught if caught else tally.failures
            errors = (result - exact).abs()
            found.append(
                f"{reproduction(draw, choice.name)}  # in {choice.layout}, "
                f"{errors.isnan().sum()} of {errors.numel()} are NaN, and "
                f"{(errors > 0).sum()} are off by up to {errors.nan_to_num(0).max():.1e}"
            )
    pairs = zip(operands, originals, strict=True)
    if not all(tensor is None or torch.equal(tensor, original) for tensor, original in pairs):
        tally.failures.append(f"{reproduction(draw)}  # an operand was written to")
    return tally


def _choices(survey, only, lead, outcomes, number):
    """Our kernels' plans first, then the libraries' in a random order."""
    offers = [o for o in survey.offers(Effort.EXHAUSTIVE) if only in (None, o.candidate.name)]
    random.Random(number).shuffle(offers)
    limit = math.inf if survey.policy.workspace_limit is None else survey.policy.workspace_limit
    for offer in sorted(offers, key=lambda offer: not _OURS.search(offer.candidate.name)):
        if lead is not None and not _OURS.search(offer.candidate.name):
            ours = _own(outcomes)
            # Some of the lead is left for tuning's choices, which run whoever is ahead.
            if len(outcomes) - ours >= min(lead - _RESERVE + ours, _MOST_FROM_LIBRARIES):
                return
        if choice := survey.build(offer, limit):
            yield choice


def _own(outcomes):
    return sum(choice.plan.own_kernels for choice, *_ in outcomes)


def _tuned(problem, policy, operands):
    with terse_errors(), contextlib.suppress(UnsupportedError), warnings.catch_warnings():
        warnings.simplefilter("ignore", WrongResultWarning)  # It then takes another.
        return [tuning.choose(problem, policy, operands)[0]]
    return []


def offered(draw, device):
    return [offer.candidate.name for offer in Survey(*pose(draw, device)).offers(Effort.QUICK)]


def pose(draw, device):
    first, second, result = draw.geometry.shapes(draw.direction).values()
    inputs = Inputs.of(
        draw.direction,
        _operand(first, draw.storage[0], draw.dtype),
        _operand(second, draw.storage[1], draw.dtype),
        Operand.packed(result[1:2], "nchw", draw.dtype) if draw.bias else None,
        _operand(result, draw.storage[2], draw.dtype) if draw.residual else None,
    )
    problem = Problem(
        draw.direction,
        draw.geometry,
        device,
        Operand.packed(result, draw.result_layout, draw.dtype),
        *inputs,
        activation=draw.activation,
        transposed=draw.transposed,
    )
    return problem, Policy.resolve(draw.options, problem, TorchFlags.read())


def lowered_threshold(draw, problem, policy):
    largest = max(t.numel for t in (*problem.factors, problem.result))
    lowered = {problem.device.type: largest * policy.dtype.itemsize} if draw.large else {}
    return mock.patch.dict(rules.LARGE_BYTES, lowered)


def _operand(shape, storage, dtype):
    if storage in LAYOUTS:
        return Operand.packed(shape, storage, dtype)
    strides = {
        "sliced": packed_strides([size + 1 for size in shape], "nchw"),
        "misaligned": packed_strides(shape, "nhwc"),
        "expanded": (0, *packed_strides(shape, "nchw")[1:]),
        "reversed": packed_strides(shape[::-1], "nchw")[::-1],
    }
    return Operand(shape, strides[storage], dtype, addressable=storage != "misaligned")


def _values(draw, problem):
    generator = torch.Generator().manual_seed(draw.seed << 32 | draw.number)
    density = math.sqrt(_TERMS / math.prod(oracle.reduction_shape(problem)))

    def integers(operand, density=1.0):
        # Along an expanded dimension there is one value, so a sum over it would grow.
        shape = [
            n if stride else 1 for n, stride in zip(operand.shape, operand.strides, strict=True)
        ]
        values = torch.randint(-2, 3, shape, generator=generator, dtype=torch.float64)
        return (values * (torch.rand(shape, generator=generator) < density)).expand(operand.shape)

    if not any(operand.strides[0] for operand in problem.factors):
        density /= problem.source.shape[0]
    sparse = [integers(operand, density) for operand in problem.factors]
    dense = [t and integers(t) for t in (problem.bias, problem.residual)]
    return Inputs.of(problem.direction, *sparse, *dense)


def _exact(problem, inputs):
    geometry = problem.geometry
    steps = (geometry.stride, geometry.padding, geometry.dilation, geometry.groups)
    name = f"conv{geometry.rank}d"
    first, second = (tensor.contiguous() for tensor in inputs.factors)
    bias, residual = inputs.bias, inputs.residual
    if problem.direction == "forward":
        result = getattr(F, name)(first, second, None, *steps)
    elif problem.direction == "grad_input":
        result = getattr(torch.nn.grad, f"{name}_input")(geometry.input, second, first, *steps)
    else:
        result = getattr(torch.nn.grad, f"{name}_weight")(second, geometry.weight, first, *steps)
    if bias is not None:
        result = result + bias.view(-1, *[1] * geometry.rank)
    return result if residual is None else result + residual


def _activated(activation, result):
    """On the device, as PyTorch's hardswish takes its sixth in float32 on a GPU."""
    functions = ACTIVATIONS | {
        "none": ACTIVATIONS[None],
        "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
        "leaky_relu": lambda x: F.leaky_relu(x, activation.slope),
    }
    return functions[activation.name](result)


def _placed(operand, device, margin, values=None):
    span = 1 + sum((n - 1) * s for n, s in zip(operand.shape, operand.strides, strict=True))
    start = margin + (not operand.addressable)
    memory = torch.full((start + span + margin,), math.nan, dtype=operand.dtype)
    if values is not None:
        once = tuple(slice(None if stride else 1) for stride in operand.strides)
        memory.as_strided(operand.shape, operand.strides, start)[once] = values[once]
    tensor = memory.to(device).as_strided(operand.shape, operand.strides, start)
    assert (tensor.data_ptr() % ALIGNMENT == 0) == operand.addressable
    return tensor


def _run(plan, problem, operands, margin, number):
    """The result, and whether the memory beside it is untouched."""
    wanted = problem.result
    if plan.write is None or not margin or number % 4 < 2:
        result = plan.run(operands).result
        assert (result.shape, result.stride()) == (wanted.shape, wanted.strides)
        assert result.dtype == wanted.dtype
        return result, True
    memory = operands.source.new_full((wanted.numel + 2 * margin,), math.nan)
    result = memory.as_strided(wanted.shape, wanted.strides, margin)
    plan.write(operands, Outputs(result))
    return result, memory.isnan().sum() == 2 * margin


def _is_right(result, exact, problem, policy, choice):
    formats = (policy.precision, str(result.dtype).removeprefix("torch."))
    # On a GPU, PyTorch may itself pick a transform.
    is_transform = choice.loses_precision or "fft:" in choice.name
    is_default_winograd = "dense:winograd" in choice.name and not choice.loses_precision
    if is_transform or is_default_winograd or (problem.on_gpu and choice.name.endswith("aten")):
        bound = max(TRANSFORM_BOUNDS[name] for name in formats)
        bound = TRANSFORM_BOUNDS["true_half"] if policy.accumulate == "float16" else bound
        bound = _TWO_BFLOAT16_ROUNDINGS if is_default_winograd else bound
        # An activation can leave far less of a result than the transform's error scales with.
        spread = 2 * math.sqrt(min(math.prod(oracle.reduction_shape(problem)), _TERMS))
        return (result - exact).norm() <= bound * spread * math.sqrt(exact.numel())
    if problem.activation.name in _EXACT_ACTIVATIONS:
        return (result == exact).all()
    tolerance = max(_TOLERANCES[name] for name in formats)
    return ((result - exact).abs() <= tolerance * (1 + exact.abs())).all()


def _is_caught(problem, policy, choice):
    """Only a library may be wrong. Our own kernels have to be right without tuning's help."""
    if choice.plan.own_kernels or not problem.on_gpu:
        return False
    try:
        verify.spot_check(problem, policy, choice)
    except (Refusal, RuntimeWarning):
        return True
    return False


def _poisoning():
    empty = Operand.empty

    def poisoned(operand, device):
        return empty(operand, device).fill_(math.nan if operand.dtype.is_floating_point else -1)

    return mock.patch.object(Operand, "empty", poisoned)


@contextlib.contextmanager
def _compiling(allowed, device):
    """Unless `allowed`, refuses whatever would first have to be compiled."""
    if device.type != "cuda":
        yield
        return
    from torchconv.jit import launch

    bind, permitted_notes = launch.bind, graph.Graph._permitted_notes

    def bind_known(specialisation, *rest):
        if not allowed and specialisation not in _compiled:
            raise Refusal("it is not compiled yet")
        _compiled.add(specialisation)
        return bind(specialisation, *rest)

    def precompiled_notes(self, config):
        notes = permitted_notes(self, config)
        if notes.compiles and not allowed:
            raise Refusal("it is compiled at run time")
        return notes

    with (
        mock.patch.object(launch, "bind", bind_known),
        mock.patch.object(graph.Graph, "_permitted_notes", precompiled_notes),
    ):
        yield
