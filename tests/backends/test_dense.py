"""The fast way has to be right by itself on ordinary data, and with its repairs on any."""

import itertools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.reference import in_layout, round_to_tf32
from torchconv.backends import dense
from torchconv.backends.protocol import Effort
from torchconv.kernels.dense import winograd
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, Activation, Geometry, Inputs, Operand, Problem
from torchconv.tuning import verify
from torchconv.tuning.survey import Choice

pytestmark = [
    pytest.mark.usefixtures("poisoned", "gpu_arithmetic"),
    pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning"),  # the interpreter's
]

# With the precision that each serves.
METHODS = {
    "winograd4x4": "bfloat16",
    "winograd6": "bfloat16",
    "winograd4": "bfloat16",
    "half": "tf32",
    "split": "float32",
}
SWEEPS = [("winograd4x4", "forward"), ("winograd6", "forward"), ("winograd4", "grad_input")]
SWEEPS += itertools.product(["half", "split"], DIRECTIONS[:2])
DEFAULTS = [*SWEEPS, ("half", "grad_weight"), ("split", "grad_weight")]
ON_REQUEST = [("winograd6", "grad_weight"), ("winograd4", "grad_weight")]


def layer(input, outputs, filter, padding, dilation=None, uneven=()):
    ones = (1,) * len(filter)
    weight = (outputs, input[1], *filter)
    return Geometry(input, weight, ones, padding, dilation or ones, 1, uneven)


IMAGE = layer((2, 64, 12, 9), 64, (3, 3), (1, 1))
LAYERS = {
    "image": layer((2, 40, 7, 9), 136, (3, 3), (1, 1)),
    "causal_video": layer((2, 32, 3, 7, 6), 32, (3, 3, 2), (2, 1, 1), uneven=(0, 1, 0)),
    "unpadded_dilated": layer((1, 72, 9, 11), 32, (3, 3), (0, 0), (1, 2)),
}


class Pass:
    """One plan, run on tensors by their names in `Geometry.shapes`."""

    def __init__(self, method, geometry, direction, device, layout="nhwc", precision=None):
        self.precision = precision or METHODS[method]
        self.dtype = getattr(torch, self.precision.replace("tf32", "float32"))
        self.problem = Problem.packed(direction, geometry, device, layout, self.dtype)
        self.name, self.layout = f"dense:{method and method + '_'}", layout

    @property
    def policy(self):
        policy = Policy.resolve({}, self.problem, TorchFlags(tf32=True, deterministic=False))
        return replace(policy, precision=self.precision)

    def candidates(self):
        return [*dense.candidates(self.problem, self.policy, Effort.EXHAUSTIVE)]

    def plan(self):
        return next(one for one in self.candidates() if one.name.startswith(self.name)).build()

    def factors(self):
        return [torch.randn(t.shape, device=self.problem.device) for t in self.problem.factors]

    def run(self, first, second, *epilogue):
        tensors = (in_layout(t.to(self.dtype), self.layout) for t in (first, second, *epilogue))
        return self.plan().run(Inputs.of(self.problem.direction, *tensors)).result

    def exact(self, first, second, dtype=None):
        first, second = (t.to(dtype or self.dtype).double() for t in (first, second))
        geometry, direction = self.problem.geometry, self.problem.direction
        x, w = (first.new_zeros(s, requires_grad=True) for s in (geometry.input, geometry.weight))
        x, w = {"forward": (first, second), "grad_input": (x, second)}.get(direction, (second, w))
        sides = itertools.chain(
            *zip(geometry.padding[::-1], geometry.padding_after[::-1], strict=True)
        )
        with torch.backends.cudnn.flags(enabled=False):
            convolve = getattr(F, f"conv{geometry.rank}d")
            y = convolve(F.pad(x, [*sides]), w, dilation=geometry.dilation)
            if direction == "forward":
                return y
            return torch.autograd.grad(y, x if direction == "grad_input" else w, first)[0]

    def excess(self, first, second, apart=()):
        """The error over a direct sum's, in the worst of the slices along the axes `apart`."""
        exact, found = self.exact(first, second), self.run(first, second).double()
        if self.precision == "tf32":
            direct = self.exact(round_to_tf32(first), round_to_tf32(second)).float()
        elif self.precision == "float32":
            # Half of what the tuner takes for equal, and more where terms cancel.
            terms = self.exact(first.double() ** 2, second.double() ** 2, torch.float64).sqrt()
            direct = exact + 5e-7 * torch.maximum(exact.abs(), terms)
        else:
            direct = exact.to(self.dtype)
        others = [axis for axis in range(exact.dim()) if axis not in apart]
        errors = [torch.linalg.vector_norm(t - exact, dim=others) for t in (found, direct)]
        return torch.where(errors[0] == 0, 0, errors[0] / errors[1]).max().item()


@pytest.fixture
def unrepaired(monkeypatch):
    """A repair would hide any fault of the fast way. Here it gives NaN."""
    from torchconv.kernels.dense import repair, sweeping

    prepare = repair.prepare

    def blinded(*arguments, **keywords):
        run = prepare(*arguments, **keywords)
        return lambda source, *rest: run(torch.full_like(source, math.nan), *rest)

    monkeypatch.setattr(sweeping.repair, "prepare", blinded)
    from torchconv.kernels.dense import grad_weight

    gathering = grad_weight._gathering

    def blinded_too(*arguments):
        run = gathering(*arguments)
        return lambda *tensors: run(*tensors[:4], tensors[4] * math.nan, tensors[5])

    monkeypatch.setattr(grad_weight, "_gathering", blinded_too)


def as_matrix(sums, given, answers):
    rows = [*torch.eye(given, dtype=torch.float64)]
    for terms in sums:
        assert len({index < given for index in terms[::2]}) == 1
        rows.append(sum(rows[i] * x for i, x in zip(terms[::2], terms[1::2], strict=True)))
    return torch.stack(rows[-answers:])


@pytest.mark.parametrize("steps", [(1, 1), (4, 1), (6, 1), (4, 4)])
def test_a_transform_is_a_convolution(steps):
    transform = image, filter, result = winograd.transform(steps)
    x, w, grad = (torch.randn(side.window, dtype=torch.float64) for side in transform)

    def forth(side, tensor):
        matrix = as_matrix(side.forth, tensor.numel(), transform.products)
        assert matrix.norm(dim=1).max() <= 1
        assert matrix.square().mean(1).tolist() == pytest.approx(side.squares)
        return matrix @ tensor.flatten()

    for other, tensor, wanted in ((filter, w, result), (result, grad, filter)):
        back = as_matrix(wanted.back, transform.products, math.prod(wanted.window))
        assert back.square().mean(0).tolist() == pytest.approx(wanted.gains)
        found = back @ (forth(other, tensor) * forth(image, x))
        torch.testing.assert_close(found, F.conv2d(x[None], tensor[None, None]).flatten())


def on_gpu_but(interpreted, passes, *axes):
    """Every combination. The interpreter takes seconds for one, and gets those that are named."""
    cases = [(*one, *rest) for one, *rest in itertools.product(passes, *axes)]
    assert interpreted <= {" ".join(case) for case in cases}
    return [
        pytest.param(*c, marks=() if " ".join(c) in interpreted else pytest.mark.gpu) for c in cases
    ]


@pytest.mark.parametrize(
    ("method", "direction", "name"),
    on_gpu_but(
        {
            "winograd6 forward causal_video",
            "winograd4 grad_input unpadded_dilated",
            "half forward image",
            "half grad_input causal_video",
            "half grad_weight unpadded_dilated",
            "split forward unpadded_dilated",
            "split grad_weight image",
        },
        [*DEFAULTS[1:], ("winograd4", "forward")],
        LAYERS,
    ),
)
def test_ordinary_data_needs_no_repair(kernel_device, unrepaired, method, direction, name):
    layout = "nchw" if name == "image" else "nhwc"
    one = Pass(method, LAYERS[name], direction, kernel_device, layout)
    assert one.excess(*one.factors()) <= 1.6


@pytest.mark.parametrize(
    "geometry",
    [
        layer((1, 40, 2, 6, 5), 72, (2, 3, 3), (1, 1, 2), uneven=(0, 1, 0)),
        pytest.param(layer((3, 32, 13, 6), 136, (3, 3), (0, 1)), marks=pytest.mark.gpu),
    ],
)
def test_windows_along_two_axes_need_no_repair(kernel_device, unrepaired, geometry):
    one = Pass("winograd4x4", geometry, "forward", kernel_device)
    assert one.excess(*one.factors()) <= 1.6


@pytest.mark.parametrize(("method", "direction"), on_gpu_but({"winograd6 grad_weight"}, ON_REQUEST))
def test_a_transformed_weight_gradient(kernel_device, unrepaired, method, direction):
    one = Pass(method, IMAGE, direction, kernel_device)
    assert one.excess(*one.factors()) <= 1.6


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("precision", ["bfloat16", "tf32", "float32"])
@pytest.mark.parametrize("channels", [(96, 192), (192, 320)])
def test_every_tiling_on_a_full_gpu(kernel_device, unrepaired, channels, precision, direction):
    geometry = layer((2, channels[0], 3, 50, 77), channels[1], (3, 3, 3), (1, 1, 1))
    one = Pass("", geometry, direction, kernel_device, precision=precision)
    factors = one.factors()
    for candidate in one.candidates():
        one.name = candidate.name
        lossy = precision == "tf32" and "winograd" in one.name
        assert one.excess(*factors) <= (2.6 if lossy else 1.6), one.name
        assert torch.equal(one.run(*factors), one.run(*factors)), one.name


@pytest.mark.parametrize(
    "method", ["winograd6", pytest.param("winograd4x4", marks=pytest.mark.gpu)]
)
def test_a_large_image_goes_in_slabs(kernel_device, unrepaired, monkeypatch, method):
    from torchconv.kernels.dense import sweeping

    one = Pass(method, layer((2, 32, 29, 4), 32, (3, 3), (1, 1)), "forward", kernel_device)
    factors, whole = one.factors(), one.plan().workspace_bytes
    expected = one.run(*factors)
    monkeypatch.setattr(sweeping, "SLAB_BYTES", 20_000)
    assert one.plan().workspace_bytes < whole
    assert torch.equal(one.run(*factors), expected)


def apart(tensor, axis, most=1e12):
    """Its slices along `axis` come to differ by a factor of `most`."""
    factors = most ** torch.linspace(-0.5, 0.5, tensor.shape[axis], device=tensor.device)
    return tensor * factors.view(-1, *[1] * (tensor.dim() - 1 - axis))


def with_value(tensor, value):
    tensor[-1, 3, 2, 1] = value
    return tensor


def block_diagonal(weight):
    """Each output channel sees only the inputs that are about as large as its own."""
    block = torch.arange(len(weight), device=weight.device) // 8
    return weight * (block[:, None] == block)[..., None, None]


# From an image and a weight, or two images, to the same and the axes whose slices are judged apart.
# In these the scales alone do the work.
SCALED = {
    "tiny": lambda a, b, summed: (a * 1e-25, b * 1e-6, ()),
    "huge": lambda a, b, summed: (a * 1e25, b * 1e6, ()),
    "slices_apart": lambda a, b, summed: (
        (apart(a, 1), apart(b, 1), (0,)) if summed else (apart(a, 0), b, (0,))
    ),
    "dead_channel": lambda a, b, summed: (a, b * (torch.arange(64).to(b) != 5)[:, None, None], ()),
}
HARD = {
    "channels_apart": lambda a, b, summed: (
        (apart(a, 1), apart(b, 1), (1,)) if summed else (apart(a, 1), block_diagonal(b), (1,))
    ),
    "offset_by_the_other": lambda a, b, summed: (
        (apart(a, 0), apart(b, 0, 1e-12), (0,))
        if summed
        else (apart(a, 1), apart(apart(b, 0, 1e-12), 1, 1e-12), (1,))
    ),
    "lines_apart": lambda a, b, summed: (apart(a, 2), apart(b, 2, 1e-12) if summed else b, (2,)),
    "outlier": lambda a, b, summed: (with_value(a, 1e12), b, (0,) if summed else (0, 2, 3)),
    "large_mean": lambda a, b, summed: (a + 100, b - b.mean((2, 3), keepdim=True), ()),
    "one_sign": lambda a, b, summed: (a.abs(), b.abs(), ()),
    "past_every_scale": lambda a, b, summed: (a * 1e-35, b * 1e30, ()),
}


def excess_on(data, method, direction, device):
    one = Pass(method, IMAGE, direction, device)
    return one.excess(*data(*one.factors(), direction == "grad_weight"))


@pytest.mark.parametrize(
    ("method", "direction", "data"),
    on_gpu_but(
        {"winograd6 forward slices_apart", "half grad_weight slices_apart", "half forward tiny"},
        DEFAULTS,
        SCALED,
    ),
)
def test_the_scales_follow_the_data(kernel_device, unrepaired, method, direction, data):
    assert excess_on(SCALED[data], method, direction, kernel_device) <= 2


@pytest.mark.parametrize(
    ("method", "direction", "data"),
    on_gpu_but(
        {
            "winograd6 forward large_mean",
            "winograd4x4 forward outlier",
            "winograd4 grad_input outlier",
            "half forward channels_apart",
            "half grad_weight offset_by_the_other",
            "split forward lines_apart",
        },
        DEFAULTS,
        HARD,
    ),
)
def test_the_narrow_range_never_shows(kernel_device, method, direction, data):
    # One position's 64 values are too few for a close ratio.
    bound = 3 if data == "outlier" else 2
    assert excess_on(HARD[data], method, direction, kernel_device) <= bound


@pytest.mark.parametrize(
    ("method", "direction", "value"),
    on_gpu_but({"winograd6 forward inf", "half grad_weight nan"}, DEFAULTS, ["inf", "nan"]),
)
def test_what_is_not_finite_spreads_as_in_a_direct_sum(kernel_device, method, direction, value):
    one = Pass(method, IMAGE, direction, kernel_device)
    first, second = one.factors()
    first = with_value(first, float(value))
    found, exact = one.run(first, second).double(), one.exact(first, second)
    assert 0 < exact.isfinite().sum() < exact.numel()
    torch.testing.assert_close(found, exact, rtol=0.02, atol=0.5, equal_nan=True)


@pytest.mark.parametrize(
    ("method", "direction"),
    on_gpu_but({"winograd6 forward", "half forward"}, SWEEPS),
)
def test_zeros_stay_zeros_without_a_repair(kernel_device, unrepaired, method, direction):
    one = Pass(method, IMAGE, direction, kernel_device)
    image, weight = one.factors()
    image[0], image[1, :, :, :5] = 0, 0
    assert not one.run(image, weight)[one.exact(image, weight) == 0].any()
    # Along an axis that is transformed, the positions of a window share their rounding.
    assert one.excess(image, weight, apart=(0,) if "4x4" in method else (0, 3)) <= 2


@pytest.mark.parametrize(
    ("method", "direction", "layout"),
    on_gpu_but(
        {"winograd6 forward nchw", "half forward nhwc"},
        [one for one in SWEEPS[1:] if "forward" in one],
        ["nchw", "nhwc"],
    )
    + on_gpu_but(set(), SWEEPS[:1], ["nhwc"]),
)
def test_the_epilogue_is_applied_once(kernel_device, method, direction, layout):
    one = Pass(method, IMAGE, direction, kernel_device, layout)
    bias, result = Operand((64,), (1,), one.dtype), one.problem.result
    one.problem = replace(one.problem, bias=bias, residual=result, activation=Activation("silu"))
    image, weight, _ = HARD["outlier"](*one.factors(), False)
    bias, residual = (torch.randn(t.shape).to(image.device, one.dtype) for t in (bias, result))
    exact = F.silu(one.exact(image, weight / 24) + bias[:, None, None] + residual)
    found = one.run(image, weight / 24, bias, residual).double()
    torch.testing.assert_close(found, exact, rtol=0.02, atol=0.03)


@pytest.mark.parametrize(("method", "direction"), on_gpu_but({"winograd6 forward"}, DEFAULTS))
def test_a_default_passes_the_check(kernel_device, method, direction):
    one = Pass(method, IMAGE, direction, kernel_device)
    plan = one.plan()
    choice = Choice("dense", one.name, "nhwc", plan, False, one.precision)
    with mock.patch.object(verify, "_require", wraps=verify._require) as judged:
        verify.check(one.problem, one.policy, choice)
    assert judged.call_count == 4
