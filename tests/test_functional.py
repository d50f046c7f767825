import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import torchconv
from tests.reference import ACTIVATIONS, Case, in_layout, relative_error
from torchconv.problem import DIRECTIONS, LAYOUTS

pytestmark = pytest.mark.usefixtures("no_tf32")

CASES = {
    "1d": Case((2, 4, 19), (6, 2, 3), stride=2, padding=3, dilation=2, groups=2),
    "2d": Case((2, 3, 9, 8), (5, 3, 3, 2), stride=(2, 1), padding=(1, 2)),
    "2d_depthwise": Case((2, 8, 9, 8), (8, 1, 3, 3), padding=1, groups=8),
    "2d_pointwise": Case((2, 8, 5, 4), (4, 8, 1, 1)),
    "2d_one_channel": Case((2, 1, 7, 6), (4, 1, 3, 3)),
    "3d": Case((2, 4, 5, 6, 7), (4, 4, 2, 3, 3), stride=(1, 2, 2), padding=(0, 1, 1)),
    "3d_depthwise": Case((2, 4, 5, 6, 7), (4, 1, 3, 3, 3), padding=1, groups=4),
    "1d_transposed": Case((2, 4, 9), (4, 3, 4), stride=3, padding=1, groups=2, output_padding=2),
    "2d_transposed": Case((2, 4, 5, 4), (4, 3, 3, 3), stride=2, padding=1, output_padding=(1, 0)),
    "3d_transposed": Case((1, 2, 3, 4, 3), (2, 3, 2, 2, 3), stride=2, output_padding=0),
}
REWRITTEN = {
    "same": Case((2, 3, 8, 9), (4, 3, 3, 5), padding="same", dilation=(2, 1)),
    "same_even": Case((2, 3, 8, 9), (4, 3, 2, 4), padding="same"),
    "valid": Case((2, 3, 8), (4, 3, 3), padding="valid"),
    "lists": Case((2, 3, 8, 9), (4, 3, 3, 3), stride=[2, 1], padding=[1]),
    "overhang": Case((2, 3, 7), (3, 2, 3), dilation=3, output_padding=2),
}


def significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", [*CASES, *REWRITTEN])
def test_values_match_pytorch(device, case, direction):
    case = (CASES | REWRITTEN)[case]
    tensors = case.tensors(device)
    exact = case.exact(direction, tensors, ["bias"])
    for _cold_then_warm in range(2):
        assert relative_error(case.run(torchconv, direction, tensors, ["bias"]), exact) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_result_has_pytorchs_strides(device, case, dtype):
    case = CASES[case]
    input, weight, *_ = case.tensors(device, dtype)
    for input_layout in LAYOUTS:
        for weight_layout in LAYOUTS:
            operands = in_layout(input, input_layout), in_layout(weight, weight_layout)
            ours = case.convolve(torchconv, *operands, search="heuristic")
            assert significant_strides(ours) == significant_strides(case.convolve(F, *operands))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", ["1d", "2d", "3d", "2d_transposed"])
def test_layout_sets_the_results_strides(device, case, layout):
    case = CASES[case]
    tensors = case.tensors(device, layout="nchw" if layout == "nhwc" else "nhwc")
    with torchconv.record() as calls:
        result = case.run(torchconv, "forward", tensors, layout=layout)
    assert (result if layout == "nchw" else result.movedim(1, -1)).is_contiguous()
    assert calls[0].layout == layout
    assert relative_error(result, case.exact("forward", tensors)) < 1e-6


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("case", ["2d", "2d_transposed"])
def test_epilogue_and_its_gradients(device, case, activation):
    case, epilogue = CASES[case], ["bias", "residual", activation]
    tensors = case.tensors(device)
    exact = case.exact("forward", tensors, epilogue)
    assert relative_error(case.run(torchconv, "forward", tensors, epilogue), exact) < 1e-6

    tensors = [t.requires_grad_() for t in tensors]
    ours, theirs = (
        torch.autograd.grad(case.run(library, "forward", tensors, epilogue).sin().sum(), tensors)
        for library in (torchconv, F)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "module",
    [nn.LeakyReLU(0.1), nn.LeakyReLU(-0.5), nn.GELU("tanh"), nn.ReLU6(), nn.Identity()],
    ids=str,
)
def test_activation_modules_bring_their_parameters(device, module):
    x, w, b, _ = CASES["2d"].tensors(device)
    with torch.no_grad():
        ours = torchconv.conv2d(x, w, b, activation=module)
    x.requires_grad_()
    theirs = module(F.conv2d(x, w, b))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(
        torch.autograd.grad(torchconv.conv2d(x, w, b, activation=module).sum(), x),
        torch.autograd.grad(theirs.sum(), x),
    )


def test_relu_keeps_nan(device):
    """A GradScaler finds an overflow by the NaN that it leaves."""
    x, w, b, _ = Case((2, 16, 6, 6), (16, 16, 3, 3)).tensors(device, torch.float16, "nhwc")
    x[0, 0, 0, 0] = float("nan")
    for search in ("heuristic", "quick"):
        result = torchconv.conv2d(x, w, b, activation="relu", search=search)
        assert result[0, :, 0, 0].isnan().all()


VIEWS = {
    "sliced": lambda t: t.new_empty([2 * n + 1 for n in t.shape])[
        (slice(1, None, 2),) * t.dim()
    ].copy_(t),
    "permuted": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "misaligned": lambda t: t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t),
    "expanded": lambda t: t[:1].expand(t.shape),
    "negated": lambda t: torch._neg_view(t),
}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("view", VIEWS)
def test_views_with_dilation(device, view, direction):
    case, epilogue = Case((2, 8, 13, 11), (8, 8, 3, 3), padding=1, dilation=2), ["bias", "residual"]
    packed = case.tensors(device)
    # The limit keeps `aten` out on a GPU. The first call leaves a plan that the second can't use.
    case.run(torchconv, direction, packed, epilogue, workspace_limit="1GiB")
    tensors = [VIEWS[view](t) for t in packed]
    with torchconv.record() as calls:
        result = case.run(torchconv, direction, tensors, epilogue, workspace_limit="1GiB")
    assert (calls[-1].backend == "aten") == (device.type == "cpu")
    assert relative_error(result, case.exact(direction, tensors, epilogue)) < 1e-6


@pytest.mark.parametrize("shape", [(3, 8, 8), (0, 3, 8, 8)], ids=["unbatched", "empty"])
def test_unbatched_and_empty_inputs(device, shape):
    x, w, b = (torch.randn(s, device=device, requires_grad=True) for s in (shape, (4, 3, 3, 3), 4))
    ours, theirs = torchconv.conv2d(x, w, b, activation="relu"), F.conv2d(x, w, b).relu()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, w, b)) for y in (ours, theirs)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_transposed_result_may_be_empty(device, dtype):
    shapes = ((2, 2, 4, 1), (2, 3, 2, 2), 3)
    tensors = [torch.randn(s, device=device, dtype=dtype, requires_grad=True) for s in shapes]
    result = torchconv.conv_transpose2d(*tensors, padding=1)
    assert result.shape == (2, 3, 3, 0)
    grads = torch.autograd.grad(result.sum(), tensors)
    torch.testing.assert_close(grads, [torch.zeros_like(t) for t in tensors])
    with pytest.raises(RuntimeError, match="too small"):
        torchconv.conv_transpose2d(*tensors, padding=2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_complex_views_have_pytorchs_strides(device, layout):
    case = CASES["2d_transposed"]
    x, w, b, _ = case.tensors(device, torch.complex128, layout)
    operands = (x * (1 + 2j), (w * (2 - 1j)).conj(), (b * 1j).conj())
    ours = case.convolve(torchconv, *operands, search="heuristic")
    torch.testing.assert_close(ours, case.convolve(F, *operands), check_stride=True)


def test_complex(device):
    shapes = ((2, 3, 7), (4, 3, 3), 4)
    x, w, b = (torch.randn(s, device=device, dtype=torch.complex128) for s in shapes)
    torch.testing.assert_close(torchconv.conv1d(x.conj(), w, b), F.conv1d(x.conj(), w, b))


def test_integers_on_the_cpu():
    x, w = torch.randint(-9, 9, (2, 3, 7, 7)), torch.randint(-9, 9, (4, 3, 3, 3))
    assert torch.equal(torchconv.conv2d(x, w), F.conv2d(x, w))


@pytest.mark.parametrize("options", [{}, {"layout": "nhwc"}], ids=str)
@pytest.mark.parametrize("case", ["1d", "3d", "2d_transposed"])
def test_meta_tensors(case, options):
    case = CASES[case]
    x, w, b, like_output = (t.requires_grad_() for t in case.tensors("meta"))
    result = case.convolve(torchconv, x, w, b, activation="relu", **options)
    result.sum().backward()
    assert (result.shape, w.grad.shape) == (like_output.shape, w.shape)
    assert result.is_meta and result.is_contiguous() == (not options)


def test_a_meta_input_finds_the_shape_of_a_real_layers_result():
    assert torchconv.Conv2d(3, 4, 3)(torch.empty(2, 3, 9, 9, device="meta")).shape == (2, 4, 7, 7)


def on_the_lazy_device():
    from torch._lazy import ts_backend

    ts_backend.init()
    case = CASES["2d"]
    tensors = case.tensors("cpu")
    for direction in DIRECTIONS:
        result = case.run(torchconv, direction, [t.to("lazy") for t in tensors], ["bias", "relu"])
        assert result.device.type == "lazy"
        exact = case.exact(direction, tensors, ["bias", "relu"])
        assert relative_error(result.cpu(), exact) < 1e-6


def test_a_device_without_strides(in_fresh_processes):
    in_fresh_processes(on_the_lazy_device)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_tensors():
    x, w, b, _ = CASES["2d"].tensors("cpu")
    result = torchconv.conv2d(x.to_mkldnn(), w, b, activation="relu")
    torch.testing.assert_close(result.to_dense(), F.conv2d(x, w, b).relu())


@pytest.mark.parametrize(("options", "passes"), [({}, 0), ({"layout": "nhwc"}, 2)], ids=str)
def test_a_wrapper_subclass_goes_to_pytorch_unless_options_are_set(options, passes):
    x, w, b, _ = CASES["2d"].tensors("cpu")
    with torchconv.record() as calls:
        result = torchconv.conv2d(TwoTensor(x, -x), w, b, **options)
    torch.testing.assert_close((result.a, result.b), (F.conv2d(x, w, b), F.conv2d(-x, w, b)))
    assert len(calls) == passes


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(device, dtype):
    case = CASES["2d"]
    tensors = [t.requires_grad_() for t in case.tensors(device)]
    with torch.autocast(device.type, dtype), torchconv.record() as calls:
        result = case.run(torchconv, "forward", tensors, ["bias", "residual"])
        doubles = case.run(torchconv, "forward", [t.double() for t in tensors])
    result.sum().backward()
    assert (result.dtype, doubles.dtype) == (dtype, torch.float64)
    assert calls[0].precision == calls[-1].precision == str(dtype).removeprefix("torch.")
    assert all(t.grad.dtype == torch.float32 for t in tensors)
    exact = case.exact("forward", tensors, ["bias", "residual"])
    assert relative_error(result, exact) < torch.finfo(dtype).eps


def test_a_changed_weight_is_seen(device):
    x, w, *_ = CASES["2d"].tensors(device)
    before = torchconv.conv2d(x, w, layout="nhwc")
    w.data.mul_(2)
    torch.testing.assert_close(torchconv.conv2d(x, w, layout="nhwc"), 2 * before)


@pytest.mark.gpu
def test_runs_in_the_order_of_the_current_stream():
    x, w, b, _ = CASES["2d"].tensors("cuda")
    options = {"algorithm": "implicit_gemm", "layout": "nhwc", "activation": "relu"}
    expected = torchconv.conv2d(x, w, b, **options)
    late = torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        result = torchconv.conv2d(late.copy_(x), w, b, **options)
    torch.cuda.synchronize()
    assert torch.equal(result, expected)
