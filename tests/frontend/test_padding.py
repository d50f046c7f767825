"""Pairs in `padding`, and `padding_mode`."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from tests.reference import in_layout
from torchconv.problem import LAYOUTS

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit")

MODES = ("zeros", "reflect", "replicate", "circular")
# The input's and the filter's sizes, `padding`, the same for `F.pad`, and other arguments.
CASES = {
    "causal_1d": ((9,), (3,), [[4, 0]], (4, 0), {"dilation": 2}),
    "downsampling": ((8, 7), (3, 3), ((0, 1),), (0, 1, 0, 1), {"stride": 2}),
    "causal_3d": ((3, 5, 4), (3, 3, 3), ((2, 0), 1, 1), (1, 1, 1, 1, 2, 0), {"groups": 2}),
    "beyond_the_filter": ((5, 6), (1, 2), ((1, 3), [4, 2]), (4, 2, 1, 3), {"stride": (2, 3)}),
    "shorter_than_the_filter": ((3, 3), (5, 4), ((0, 2), (2, 0)), (2, 0, 0, 2), {}),
    "even_pairs": ((5, 6), (3, 3), ((1, 1), 2), (2, 2, 1, 1), {}),
    "same": ((5, 6), (2, 4), "same", (1, 2, 0, 1), {}),
}


def integers(*shape, device="cpu", layout="nchw"):
    values = torch.randint(-3, 4, shape, device=device, dtype=torch.float64)
    return in_layout(values, layout).requires_grad_()


def both(name, mode="zeros", device="cpu", layout="nchw"):
    """Our function, PyTorch's, and their tensors."""
    size, filter, padding, amounts, rest = CASES[name]
    function = f"conv{len(size)}d"

    def ours(x, w, b):
        return getattr(torchconv, function)(x, w, b, padding=padding, padding_mode=mode, **rest)

    def theirs(x, w, b):
        padded = F.pad(x, amounts, "constant" if mode == "zeros" else mode)
        return getattr(F, function)(padded, w, b, **rest)

    shapes = (2, 4, *size), (6, 4 // rest.get("groups", 1), *filter), (6,)
    return ours, theirs, [integers(*shape, device=device, layout=layout) for shape in shapes]


def with_gradients(function, tensors):
    result = function(*tensors)
    return result, *torch.autograd.grad(result.square().sum(), tensors)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, mode, layout, both_paths):
    ours, theirs, (x, w, b) = both(name, mode, layout=layout)
    for input in (x, x[0], x[:0]):
        found, expected = (with_gradients(f, (input, w, b)) for f in (ours, theirs))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    if mode == "zeros":
        assert ours(x, w, b).stride() == theirs(x, w, b).stride()


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("name", ["causal_1d", "downsampling", "causal_3d"])
def test_a_mode_makes_one_copy_in_the_inputs_layout(name, mode, device):
    _, _, (x, w, _) = both(name, device=device, layout="nhwc")
    _, _, padding, amounts, _ = CASES[name]
    spelled = (x.dim() - 2, 1, padding, 1, 4 // w.shape[1], None)
    padded, _ = torchconv.frontend.padding_modes.apply(mode, x, w, spelled, {})
    assert torch.equal(padded, F.pad(x, amounts, mode))
    assert padded.movedim(1, -1).is_contiguous()
    assert type(padded._base.grad_fn).__name__ == "IndexSelectBackward0"


@pytest.mark.parametrize(
    ("name", "mode"),
    [("causal_1d", "reflect"), ("downsampling", "circular"), ("causal_3d", "replicate")],
)
@pytest.mark.usefixtures("with_norms", "no_tf32")
@torch.no_grad()
def test_without_a_gradient_padding_and_layout_are_one_pass(name, mode, kernel_device):
    _, filter, padding, _, rest = CASES[name]
    _, theirs, tensors = both(name, mode, kernel_device)
    x, w, b = (tensor.float() for tensor in tensors)
    given = {"padding": padding, "padding_mode": mode, "search": "heuristic", **rest}
    function = getattr(torchconv, f"conv{len(filter)}d")
    layer = getattr(torchconv, f"Conv{len(filter)}d")(4, 6, filter, layout="nhwc", **given)
    layer.weight.data, layer.bias.data = w, b

    def chains(call):
        with torchconv.record(everything=True) as calls:
            torch.testing.assert_close(call(), theirs(x, w, b))
        return [call.backend for call in calls if call.operation == "chain"]

    assert chains(lambda: function(x, w, b, layout="nhwc", **given)) == ["memory"]
    assert chains(lambda: function(in_layout(x, "nhwc"), w, b, **given)) == ["memory"]
    assert chains(lambda: layer(x)) == ["memory"]
    assert not chains(lambda: function(x, w, b, **given))
    with torch.enable_grad():
        assert not chains(lambda: layer(x.clone().requires_grad_()))


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_higher_derivatives_and_vmap(mode):
    ours, theirs, tensors = both("downsampling", mode, layout="nhwc")
    checks = {"fast_mode": True, "check_batched_grad": False}
    assert torch.autograd.gradcheck(ours, tensors, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(ours, tensors, check_fwd_over_rev=True, **checks)
    for dims in ((0, None, None), (None, 0, None), (0, 0, 0)):
        given = [
            t if d is None else torch.stack([t, -2 * t]) for t, d in zip(tensors, dims, strict=True)
        ]
        torch.testing.assert_close(*(torch.vmap(f, dims)(*given) for f in (ours, theirs)))


def test_complex_numbers_meta_tensors_and_autocast():
    ours, theirs, tensors = both("causal_3d")
    complex = [torch.complex(t, t.flip(0)) for t in tensors]
    torch.testing.assert_close(ours(*complex), theirs(*complex))
    assert ours(*(t.to("meta") for t in tensors)).shape == theirs(*tensors).shape
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(
            *(f(*(t.float().sign() for t in tensors)) for f in (ours, theirs))
        )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_compiled(mode, dynamic):
    torch.compiler.reset()
    ours, theirs, tensors = both("causal_3d", mode, layout="nhwc")
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close(with_gradients(compiled, tensors), with_gradients(theirs, tensors))
    assert compiled(*tensors).stride() == ours(*tensors).stride()


class Causal(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.mode = mode
        self.conv = torchconv.Conv2d(4, 4, 3, padding=((2, 0), 1), padding_mode=mode)

    def forward(self, x):
        w = self.conv.weight
        x = torchconv.conv2d(self.conv(x), w, padding=((0, 1), 2), padding_mode=self.mode)
        x = torchconv.conv2d(x, w, None, 1, [[1, 0], [0, 2]])
        x = torchconv.conv2d(x, w, padding="same", padding_mode=self.mode)
        return torchconv.conv2d(x, w, padding_mode=self.mode)

    def expected(self, x):
        w, mode = self.conv.weight, "constant" if self.mode == "zeros" else self.mode
        x = F.conv2d(F.pad(x, (1, 1, 2, 0), mode), w, self.conv.bias)
        x = F.conv2d(F.pad(x, (2, 2, 0, 1), mode), w)
        x = F.conv2d(F.pad(x, (0, 2, 1, 0)), w)
        return F.conv2d(F.conv2d(F.pad(x, (1, 1, 1, 1), mode), w), w)


def reloaded(library, program):
    library.save(program, file := io.BytesIO())
    return library.load(io.BytesIO(file.getvalue()))


WAYS = {
    "eager": lambda model, x: model,
    "script": lambda model, x: reloaded(torch.jit, torch.jit.script(model)),
    "trace": lambda model, x: reloaded(torch.jit, torch.jit.trace(model, x)),
    "export": lambda model, x: reloaded(torch.export, torch.export.export(model, (x,))).module(),
    "fuse": lambda model, x: torchconv.fuse(model),
    "revert": lambda model, x: torchconv.revert(model),
}


@pytest.mark.parametrize("mode", ["zeros", "circular"])
@pytest.mark.parametrize("way", WAYS)
def test_a_model(way, mode):
    model, x = Causal(mode).double().eval(), integers(2, 4, 8, 9).detach()
    expected = model.expected(x)
    torch.testing.assert_close(WAYS[way](model, x)(x), expected)


@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"padding": ((1, 2, 3), 1)}, RuntimeError, r"a \(before, after\) pair for each axis"),
        ({"padding": ((1, 2), 1, 1)}, RuntimeError, "there are 2 in 2D"),
        ({"padding": ((1, 0.5), 1)}, TypeError, "must be made of integers"),
        ({"padding": ((1, -1), 1)}, RuntimeError, "negative padding"),
        ({"padding": ((1, -1), 1), "padding_mode": "reflect"}, RuntimeError, "negative padding"),
        ({"padding": ((2**31, 0), 1)}, RuntimeError, "less than 2"),
        ({"padding": ((1, 0), 0), "dilation": 3}, RuntimeError, "too small"),
        ({"padding_mode": "constant"}, ValueError, "padding_mode='constant' is not valid"),
        ({"padding_mode": None}, ValueError, "padding_mode=None is not valid"),
        ({"padding": ((5, 0), 0), "padding_mode": "reflect"}, RuntimeError, "at most 4"),
        ({"padding": (0, 6), "padding_mode": "circular"}, RuntimeError, "at most 5"),
        ({"padding": "same", "stride": 2, "padding_mode": "reflect"}, RuntimeError, "strided"),
    ],
)
def test_bad_values(keywords, error, words):
    with pytest.raises(error, match=words):
        torchconv.conv2d(torch.ones(1, 2, 5, 5), torch.ones(2, 2, 3, 3), **keywords)


def test_a_transposed_convolution_takes_neither():
    x, w = torch.ones(1, 2, 5), torch.ones(2, 2, 3)
    assert torchconv.conv_transpose1d(x, w, padding_mode="zeros").shape == (1, 2, 7)
    with pytest.raises(ValueError, match="only 'zeros' can be transposed"):
        torchconv.conv_transpose1d(x, w, padding_mode="reflect")
    with pytest.raises(TypeError, match="takes only numbers"):
        torchconv.conv_transpose1d(x, w, padding=((1, 0),))
    with pytest.raises(TypeError, match="takes only numbers"):
        torchconv.ConvTranspose1d(2, 2, 3, padding=((1, 0),))
