import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv

pytestmark = pytest.mark.usefixtures("no_tf32")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def block(library, x, w, b):
    if library is F:
        x = F.leaky_relu(F.conv2d(x, w, b, padding=1) + x, 0.2)
        return F.gelu(F.conv2d(x * 2, w, stride=2))
    options = {"layout": torch.channels_last, "workspace_limit": "1 GiB"}
    x = library.conv2d(x, w, b, padding=1, residual=x, activation=LEAKY, **options)
    return library.conv2d(x * 2, w, stride=2, activation="gelu")


LEAKY = nn.LeakyReLU(0.2)


def leaves(device, *shapes):
    return [(torch.randn(shape, device=device) / 3).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_forward_and_backward_in_one_graph(device, dynamic):
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic)
    shapes = [(2, 8, 11, 13), (3, 8, 14, 9), (5, 8, 17, 12)] if dynamic else [(2, 8, 11, 13)] * 2
    for repeat, shape in enumerate(shapes):
        tensors = leaves(device, shape, (8, 8, 3, 3), (8,))
        stance = torch.compiler.set_stance("fail_on_recompile" if repeat else "default")
        with stance, torchconv.record() as calls:
            ours = compiled(torchconv, *tensors)
            our_grads = torch.autograd.grad(ours.sum(), tensors)
        theirs = block(F, *tensors)
        their_grads = torch.autograd.grad(theirs.sum(), tensors)
        torch.testing.assert_close((ours, our_grads), (theirs, their_grads), atol=1e-3, rtol=1e-4)
        assert sorted(call.direction for call in calls) == sorted(
            ["forward", "grad_input", "grad_weight"] * 2
        )


def test_guards_on_options_set_around_it(device):
    x, w = leaves(device, (2, 4, 6, 6), (4, 4, 3, 3))
    compiled = torch.compile(torchconv.conv2d, backend="aot_eager", fullgraph=True)
    assert compiled(x, w).is_contiguous()
    with torchconv.options(layout="nhwc"):
        assert not compiled(x, w).is_contiguous()
    assert compiled(x, w).is_contiguous()
    torchconv.set_options(layout="nhwc")
    assert not compiled(x, w).is_contiguous()


def test_options_set_inside_it(device):
    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def compiled(x, w, limit, stride):
        with torchconv.options(layout="nhwc", workspace_limit=limit):
            return torchconv.conv2d(x, w, stride=stride)

    x, w = leaves(device, (2, 4, 9, 9), (4, 4, 3, 3))
    for stride in (2, 3):
        result = compiled(x, w, stride << 28, stride)
        assert result.is_contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(result, F.conv2d(x, w, stride=stride))
    assert torchconv.conv2d(x, w).is_contiguous()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_modules_under_autocast(device, mode):
    model = nn.Sequential(
        torchconv.Conv1d(4, 8, 4, padding="same", activation="relu", search="heuristic"),
        torchconv.ConvTranspose1d(8, 4, 3, stride=2, activation=nn.LeakyReLU(0.1)),
    ).to(device)
    x = torch.randn(2, 4, 10, device=device)
    with torch.autocast(device.type, torch.bfloat16), mode():
        result = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)(x)
        torch.testing.assert_close(result, model(x))
    assert result.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.fx.symbolic_trace(model),
    ],
    ids=["export", "fx"],
)
def test_tracers_keep_the_options(trace):
    model = nn.Sequential(torchconv.Conv2d(3, 4, 3, layout="nhwc", activation="silu"))
    x = torch.randn(2, 3, 8, 8)
    traced = trace(model, x)
    with torchconv.record() as calls:
        result = traced(x)
    assert [call.layout for call in calls] == ["nhwc"]
    torch.testing.assert_close(result, model(x))


def test_guards_on_the_keys_of_a_dict():
    @torch.compile(backend="eager", fullgraph=True)
    def compiled(x, w, pins):
        return torchconv.conv2d(x, w, algorithm=pins)

    x, w = leaves("cpu", (2, 4, 6, 6), (4, 4, 3, 3))
    compiled(x, w, {"forward": "aten"}).sum().backward()
    with pytest.raises(ValueError, match="names no backend"):
        compiled(x, w, {"forward": "aten", "grad_input": "none:such"}).sum().backward()


class Selecting(nn.Module):
    def __init__(self, library):
        super().__init__()
        self.layer = library.Conv2d(4, 6, 3, dtype=torch.float64)

    def forward(self, x, keep):
        return self.layer(x[keep])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("how", ["compile", "export"])
def test_a_batch_size_that_depends_on_data(device, how, memory_format):
    ours, theirs = (Selecting(library).to(device) for library in (torchconv, nn))
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(4, 4, 7, 7, device=device).to(torch.float64, memory_format=memory_format)
    masks = [torch.arange(4, device=device) < count for count in (3, 1, 0)]
    torchconv.set_options(search="heuristic")
    if how == "export":
        traced = torch.export.export(ours, (x, masks[0])).run_decompositions().module()
    else:
        traced = torch.compile(ours, backend="aot_eager", fullgraph=True)

    def step(model, keep):
        result = model(x, keep)
        return result, torch.autograd.grad(result.sum(), list(model.parameters()))

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for keep in masks:
            with torchconv.record() as calls:
                torch.testing.assert_close(step(traced, keep), step(theirs, keep))
            assert len(calls) == (2 if keep.any() else 0)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_is_saved_and_takes_other_sizes(device, strict, tmp_path):
    model = nn.Sequential(
        torchconv.Conv2d(3, 4, 3, activation="gelu", search="heuristic"),
        torchconv.ConvTranspose2d(4, 2, 3, stride=2, search="heuristic"),
    ).to(device, torch.float64)
    example, x = (torch.randn(n, 3, 8, n + 6, device=device).double() for n in (2, 5))
    sizes = [dict.fromkeys((0, 3), torch.export.Dim.DYNAMIC)]
    with torch.no_grad():
        program = torch.export.export(model, (example,), dynamic_shapes=sizes, strict=strict)
        torch.export.save(program.run_decompositions(), tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    with torchconv.record() as calls:
        result = loaded(x.requires_grad_())
    assert len(calls) == 2
    torch.testing.assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in (result, model(x))))


def test_another_release_does_not_find_this_ones_graphs_on_disk(tmp_path, monkeypatch):
    """PyTorch's cache sees the call, and not what we expand it into or our pass over that."""
    from torch._dynamo.utils import counters

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, w = torch.ones(1, 1, 4), torch.ones(1, 1, 2)

    def hits():
        torch.compiler.reset()
        counters.clear()
        result = torch.compile(lambda x, w: torchconv.conv1d(x, w), fullgraph=True)(x, w)
        assert result.tolist() == [[[2, 2, 2]]]
        return counters["aot_autograd"]["autograd_cache_hit"]

    assert [hits(), hits()] == [0, 1]
    monkeypatch.setattr(torchconv, "__version__", "99")
    assert hits() == 0
