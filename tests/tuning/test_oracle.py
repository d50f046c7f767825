import pytest
import torch

from tests.reference import Case
from torchconv.problem import DIRECTIONS, Activation, Geometry, Inputs, Operand, Problem
from torchconv.tuning import oracle

CASES = {
    "1d": Case((3, 4, 11), (6, 2, 3), (2,), (3,), (2,), 2),
    "2d": Case((2, 6, 7, 8), (3, 2, 2, 3), (1, 3), (0, 2), (2, 1), 3),
    "3d": Case((1, 2, 4, 5, 3), (3, 2, 2, 3, 1), (2, 2, 1), (1, 1, 0), (1, 1, 1), 1),
}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("chunk", [5, 1000])
def test_every_element_matches_pytorch(case, direction, chunk, monkeypatch):
    monkeypatch.setattr(oracle, "_CHUNK", chunk)
    monkeypatch.setattr(oracle, "_SLAB", chunk)
    case = CASES[case]
    x, w, b, y = tensors = case.tensors("cpu")
    exact = case.exact(direction, tensors, ["bias", "residual", "silu"])
    operands = {"forward": (x, w, b, y), "grad_input": (y, w), "grad_weight": (y, x)}[direction]
    inputs = Inputs.of(direction, *operands)
    geometry = Geometry(
        case.input, case.weight, case.stride, case.padding, case.dilation, case.groups
    )
    activation = Activation("silu" if direction == "forward" else "none")
    described = Operand.of(exact), *inputs.map(Operand.of)
    problem = Problem(direction, geometry, x.device, *described, activation=activation)
    everywhere = torch.ones_like(exact).nonzero().T
    values, sizes = oracle.values(problem, inputs, everywhere)
    torch.testing.assert_close(values, exact.flatten(), atol=1e-12, rtol=1e-12)
    squares = case.exact(direction, [tensor.double() ** 2 for tensor in tensors])
    torch.testing.assert_close(sizes, squares.flatten().sqrt(), atol=1e-12, rtol=1e-12)
