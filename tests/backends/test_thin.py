import pytest
import torch

import torchconv
from tests.backends import conformance
from tests.backends.conformance import ARITHMETICS
from tests.kernels import offline
from tests.reference import Case
from torchconv.backends import thin
from torchconv.problem import DIRECTIONS, LAYOUTS, Geometry

pytestmark = pytest.mark.usefixtures("poisoned")

CASES = {
    "stem": Case((2, 3, 9, 31), (64, 3, 7, 7), stride=2, padding=3),
    "volume": Case((2, 1, 4, 5, 8), (24, 1, 3, 2, 3), stride=(2, 1, 1), padding=(1, 0, 1)),
    "waveform": Case((2, 1, 704), (64, 1, 10), stride=5),
    "to_rgb": Case((1, 32, 3, 72), (3, 32, 3, 3), padding=1),
    "dilated": Case((2, 19, 7, 9), (2, 19, 2, 3), padding=(1, 2), dilation=(2, 3)),
}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    if thin not in torchconv.backends.BACKENDS:
        torchconv.backends.BACKENDS.append(thin)
        yield
        torchconv.backends.BACKENDS.remove(thin)
    else:
        yield


@pytest.fixture(autouse=True)
def scalar_loops(monkeypatch):
    """Triton's interpreter calls int() on arrays of one element, which NumPy 2.4 forbids."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    patch = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_index_too)


@pytest.fixture(autouse=True)
def few_when_interpreted(monkeypatch):
    """The interpreter is slow, and tilings that gather alike share all their code."""
    candidates = thin.candidates

    def one_of_each(*arguments):
        return {c.name.partition("_")[2][:1]: c for c in candidates(*arguments)}.values()

    if not torch.cuda.is_available():
        monkeypatch.setattr(thin, "candidates", one_of_each)


def check(device, case, direction, arithmetic, layout, epilogue=(), **options):
    tensors = case.tensors(device, ARITHMETICS[arithmetic].dtype, layout)
    return conformance.check(
        thin, case, direction, arithmetic, tensors, epilogue, layout=layout, **options
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", CASES)
def test_every_candidate_is_right(kernel_device, case, direction, layout):
    epilogue = ("bias", "residual", "relu") if direction == "forward" else ()
    assert check(kernel_device, CASES[case], direction, "float16", layout, epilogue)


@pytest.mark.gpu
@pytest.mark.parametrize(("arithmetic", "layout"), [("tf32", "nchw"), ("bfloat16", "nhwc")])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_other_precisions(kernel_device, direction, arithmetic, layout):
    assert check(kernel_device, CASES["to_rgb"], direction, arithmetic, layout)
