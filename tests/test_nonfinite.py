"""NaN and infinity reach what they reach in a direct sum, unless the manual says otherwise."""

import math
import re
from fnmatch import fnmatchcase

import pytest
import torch
import torch.nn.functional as F

from torchconv.backends.protocol import Effort
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, Geometry, Inputs
from torchconv.runtime.passes import Pass
from torchconv.tuning.survey import Survey

GEOMETRIES = {
    "dense": Geometry((2, 32, 16, 16), (32, 32, 3, 3), (2, 2), (1, 1), (1, 1), 1),
    "patches": Geometry((2, 16, 16, 16), (32, 16, 2, 2), (2, 2), (0, 0), (1, 1), 1),
    "thin": Geometry((2, 3, 16, 16), (32, 3, 3, 3), (1, 1), (1, 1), (1, 1), 1),
    "grouped": Geometry((2, 32, 16, 16), (32, 4, 3, 3), (1, 1), (1, 1), (1, 1), 8),
    "depthwise": Geometry((2, 32, 16, 16), (32, 1, 3, 3), (1, 1), (1, 1), (1, 1), 32),
}

SPLIT = {
    "thin": Geometry((2, 3, 8, 8), (16, 3, 3, 3), (1, 1), (1, 1), (1, 1), 1),
    "grouped": Geometry((2, 32, 8, 8), (32, 4, 3, 3), (1, 1), (1, 1), (1, 1), 8),
    "depthwise": Geometry((2, 3, 10, 20), (3, 1, 5, 13), (1, 1), (0, 0), (1, 1), 3),
}


@pytest.fixture
def may_spread(request):
    manual = (request.config.rootpath / "docs" / "compatibility.md").read_text("utf-8")
    rows = re.findall(r"^\| (.*`.*?) \| (\w+) \| (\w+) \|", manual.partition("## NaN")[2], re.M)

    def is_named(name, direction, geometry):
        kinds = {"all": True, "grouped": geometry.groups > 1, "strided": max(geometry.stride) > 1}
        return any(
            fnmatchcase(name, pattern) and passes in ("all", direction) and kinds[layers]
            for names, passes, layers in rows
            for pattern in re.findall("`(.*?)`", names)
        )

    assert rows
    return is_named


def direct(geometry, direction, first, second):
    steps = (geometry.stride, geometry.padding, geometry.dilation, geometry.groups)
    if direction == "forward":
        return F.conv2d(first, second, None, *steps)
    if direction == "grad_input":
        return torch.nn.grad.conv2d_input(geometry.input, second, first, *steps)
    return torch.nn.grad.conv2d_weight(second, geometry.weight, first, *steps)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_each_candidate_of_a_quick_search(device, geometry, direction, may_spread):
    ran = check(device, GEOMETRIES[geometry], direction, torch.float16, may_spread)
    assert device.type == "cpu" or geometry in ran or geometry in ("dense", "patches")


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("family", SPLIT)
def test_split_operands(kernel_device, family, direction, may_spread):
    assert check(kernel_device, SPLIT[family], direction, torch.float32, may_spread, family)


def check(device, geometry, direction, dtype, may_spread, backend=None):
    """The backends that ran."""
    *shapes, result_shape = geometry.shapes(direction).values()
    # Positive, so that infinities neither cancel nor meet a zero.
    first, second = (torch.rand(shape, dtype=torch.float64) + 0.5 for shape in shapes)
    first[0, 0, 4, 4], first[1, -1, 5, 3] = math.nan, math.inf
    expected = direct(geometry, direction, first, second)
    assert expected.isnan().any() and expected.isinf().any() and expected.isfinite().any()

    inputs = Inputs.of(direction, first.to(device, dtype), second.to(device, dtype))
    steps = (geometry.stride, geometry.padding, geometry.dilation, geometry.groups)
    problem = Pass(direction, False, result_shape, "nchw", *steps, "none", 0.0, "").problem(inputs)
    survey = Survey(
        problem,
        Policy.resolve(
            {"precision": str(dtype).removeprefix("torch.")}, problem, TorchFlags.read()
        ),
    )
    results = {}
    offers = [one for one in next(survey.rounds(Effort.QUICK)) if backend in (None, one.backend)]
    for choice in survey.build_all(offers):
        with survey.trying(choice):
            results[choice.name, choice.layout] = choice.plan.run(inputs).result.cpu()

    assert results
    lost = [
        key for key, result in results.items() if (result.isfinite() > expected.isfinite()).any()
    ]
    spread = [
        (name, layout, int(result.isnan().sum()), int(expected.isnan().sum()))
        for (name, layout), result in results.items()
        if not may_spread(name, direction, geometry)
        and not (result.isnan().equal(expected.isnan()) and result.isinf().equal(expected.isinf()))
    ]
    assert not lost and not spread, f"{lost=} {spread=}"
    return {name.partition(":")[0] for name, _ in results}
