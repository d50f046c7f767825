"""A formula launches just what planning the size afresh would, or else declines the size."""

import contextlib
import math
import random
from dataclasses import replace

import pytest
import torch

from tests.kernels import offline
from torchconv import kernels, symbols
from torchconv import problem as problems
from torchconv.backends import depthwise, grouped, thin
from torchconv.backends.measuring import Measuring
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.jit import target
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import LAYOUTS, Geometry, Operand, Problem
from torchconv.tuning.formulas import Formula, input_for, resized

# The backend, the geometry, and whether the layer is transposed.
LAYERS = {
    "dense": (grouped, Geometry((1, 64, 500), (192, 64, 7), (1,), (9,), (3,), 1), False),
    "transposed": (grouped, Geometry((2, 64, 401), (128, 64, 8), (4,), (2,), (1,), 1), True),
    "groups": (
        grouped,
        Geometry((2, 64, 30, 40), (64, 16, 3, 3), (2, 2), (1, 1), (1, 1), 4),
        False,
    ),
    "to_one": (thin, Geometry((1, 32, 4000), (1, 32, 7), (1,), (3,), (1,), 1), False),
    "stem": (thin, Geometry((2, 3, 60, 80), (32, 3, 3, 3), (2, 2), (1, 1), (1, 1), 1), False),
    "depthwise": (depthwise, Geometry((2, 64, 300), (64, 1, 31), (1,), (15,), (1,), 64), False),
}
LAYERS |= {f"{n}, measured": (Measuring(LAYERS[n][0]), *LAYERS[n][1:]) for n in ("dense", "stem")}


@pytest.fixture
def steps(kernel_device, monkeypatch):
    """Gains each allocation and launch of a plan for an H100, none of which is made."""
    from torchconv.jit import launch

    def bind(kernel, _, grid, scalars):
        return lambda *tensors: found.append((kernel, tuple(grid), dict(scalars), tensors))

    def empty(_, dtype, shape, strides):
        found.append((dtype, shape, strides))
        return len(found)

    found = []
    monkeypatch.setattr(kernels, "require", lambda _: None)
    monkeypatch.setattr(target, "of", lambda _: offline.TARGETS[90])
    monkeypatch.setattr(launch, "_bind", bind)
    monkeypatch.setattr(problems, "_empty", empty)
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LAYERS)
def test_it_agrees_with_planning_afresh(steps, name, layout):
    def plans(problem):
        return {
            (c.name, c.layout): c.build for c in backend.candidates(problem, policy, Effort.QUICK)
        }

    def taken(plan, problem):
        steps.clear()
        result = plan.run(problem.inputs.map(lambda operand: operand.shape[1:2])).result
        return [*steps], result, plan.workspace_bytes

    backend, geometry, transposed = LAYERS[name]
    direction = "grad_input" if transposed else "forward"
    problem = Problem.packed(direction, geometry, offline.GPU, layout, torch.half)
    problem = replace(problem, transposed=transposed)
    if isinstance(backend, Measuring):
        moment = Operand.packed((geometry.input[0], 8), "nchw", torch.float32)
        problem = replace(problem, mean=moment, rstd=moment, eps=1e-5)
    policy, rng = Policy.resolve({}, problem, TorchFlags(True, False)), random.Random(0)
    formulas, agreed = {}, 0
    for way in plans(problem):
        with contextlib.suppress(TypeError, AttributeError, Refusal):
            formulas[way] = Formula(problem, lambda unknown, way=way: plans(unknown)[way]())
    for _ in range(60):
        batch, _, *spatial = problem.source.shape
        step = rng.choice([1, 16])
        spatial = [max(size + step * rng.randint(-size // 16, size // 8), 1) for size in spatial]
        other = resized(problem, input_for(problem, (rng.choice([batch, 3]), *spatial)))
        inputs = other.inputs.map(lambda t: torch.empty_strided(t.shape, t.strides, device="meta"))
        for way, formula in formulas.items():
            if sized := formula.for_inputs(inputs):
                assert taken(sized.plan, other) == taken(plans(other)[way](), other)
                assert (sized.input, sized.result) == (other.sizes, other.result.shape)
                agreed += 1
    assert agreed
    if problem.mean and layout == "nhwc":
        assert formulas.keys() == plans(problem).keys()


@pytest.mark.parametrize("use", [hash, float, range, lambda n: n**2, lambda n: n == "8"])
def test_what_a_script_cannot_note_raises(use):
    with pytest.raises(TypeError):
        use(symbols.Script([8]).sizes[0])


def test_each_decision_becomes_a_guard():
    def planning(n):
        return (
            min(-(-n // 7), 5),
            (n - 1).bit_length(),
            3 if n % 2 else 100 - n,
            round(n / 3),
            math.ceil(1.3 * n),
        )

    script = symbols.Script([18])
    plan = script.finish([], None, planning(*script.sizes))
    answers = {n: found[0] for n in range(1, 70) if (found := plan(n))}
    assert answers == {n: planning(n) for n in range(18, 33, 2)}
