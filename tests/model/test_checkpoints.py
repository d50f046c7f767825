"""A fused copy saves, loads and can be edited as the original can."""

import copy
import types
import warnings

import pytest
import safetensors.torch
import torch
from timm.layers import BatchNormAct2d, StdConv2d
from timm.models.repghost import RepGhostModule
from timm.utils import reparameterize_model
from torch import nn
from torch.nn.utils import parametrizations, prune

import torchconv
from tests.data.stored_models import Branches
from tests.model.checks import Operators, assert_same, fusions, pickled, with_statistics
from tests.model.quantization.nets import error

pytestmark = pytest.mark.filterwarnings("error:.*runs unfused", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def may_run_unfused():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*runs unfused")
        yield


class Unit(nn.Module):
    def __init__(self, bias=False):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding=1, bias=bias), nn.BatchNorm2d(4)

    def forward(self, x):
        return self.bn(self.conv(x)).relu()

    def forward_without_norm(self, x):
        return self.conv(x).relu()


class Untraced(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Unit(), Unit(bias=True)

    def forward(self, x):
        return self.second(self.first(x)) if x.numel() else x


def tied():
    model = Untraced()
    model.second.conv.weight = model.first.conv.weight
    return model


def derived(apply):
    return lambda: nn.Sequential(apply(nn.Conv2d(4, 4, 3)), nn.BatchNorm2d(4))


MODELS = {
    "unit": Unit,
    "untraced": Untraced,
    "branches": Branches,
    "tied": tied,
    "twice": lambda: nn.Sequential(unit := Unit(), unit),
    "timm": lambda: nn.Sequential(StdConv2d(4, 4, 3), BatchNormAct2d(4)),
    "weight_norm": derived(parametrizations.weight_norm),
    "spectral_norm": derived(parametrizations.spectral_norm),
    "old_weight_norm": derived(nn.utils.weight_norm),
    "old_spectral_norm": derived(nn.utils.spectral_norm),
    "pruned": derived(lambda layer: prune.random_unstructured(layer, "weight", 0.5)),
}


def trained(build, gamma=None):
    model = with_statistics(build())
    for norm in model.modules():
        if gamma is not None and isinstance(norm, nn.BatchNorm2d):
            norm.weight[0] = gamma
    return model


def images():
    return torch.randn(2, 4, 6, 6)


def assert_fused_and_same(fused, model, x, tolerance=1e-5):
    with Operators() as ran:
        result = fused(x)
    assert_same(result, model(x), tolerance)
    assert "run_pass" in ran.names and not any("batch_norm" in name for name in ran.names)


def held_bytes(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("gamma", [None, 0.0, 1e-3])
@pytest.mark.parametrize("name", MODELS)
def test_state_dicts_go_both_ways(name, gamma):
    model, x = trained(MODELS[name], gamma), images()
    state = torchconv.fuse(model).state_dict()
    assert list(state) == list(model.state_dict())
    torch.testing.assert_close(state, model.state_dict(), rtol=1e-6, atol=0)
    plain = trained(MODELS[name])
    fused = torchconv.fuse(plain)
    plain.load_state_dict(state)
    assert_same(plain(x), model(x))
    other = trained(MODELS[name])
    for source, saved in ((model, state), (other, other.state_dict())):
        fused.load_state_dict(saved)
        assert_fused_and_same(fused, source, x)
        assert list(fused.state_dict()) == list(state)
        assert not any(parameter.requires_grad for parameter in fused.parameters())
    assert list(torchconv.revert(fused).state_dict()) == list(state)
    assert_same(fused(x), other(x))


def test_a_load_decides_anew_what_may_be_folded():
    safe, unsafe, x = trained(Unit).half(), trained(Unit).half(), images().half() / 1000
    unsafe.conv.weight.mul_(1000), unsafe.bn.weight.fill_(2000)
    fused = torchconv.fuse(safe)
    fused.load_state_dict(torchconv.fuse(unsafe).state_dict())
    assert_same(fused(x), unsafe(x), 2e-3)
    fused.load_state_dict(safe.state_dict())
    assert_fused_and_same(fused, safe, x, 2e-3)


def test_other_ways_to_load(tmp_path):
    model, x = trained(Untraced), images()
    safetensors.torch.save_file(torchconv.fuse(model).state_dict(), tmp_path / "saved")
    state = safetensors.torch.load_file(tmp_path / "saved")
    with torch.device("meta"):
        empty = torchconv.fuse(Untraced())
    empty.load_state_dict(state, assign=True)
    inner, by_parts, in_halves = (pickled(torchconv.fuse(Untraced())) for _ in range(3))
    with torch.inference_mode():
        nn.ModuleList([inner]).load_state_dict({f"0.{key}": value for key, value in state.items()})
    by_parts.first.load_state_dict(model.first.state_dict())
    by_parts.second.load_state_dict(model.second.state_dict())
    for part in ("conv", "bn"):
        in_halves.load_state_dict({k: v for k, v in state.items() if part in k}, strict=False)
    for fused in (empty, inner, by_parts, in_halves):
        assert_fused_and_same(fused, model, x)
        assert not any(parameter.requires_grad for parameter in fused.parameters())


def test_a_load_keeps_the_options_and_what_is_excluded():
    fused = torchconv.fuse(Untraced(), exclude="first", layout="nchw")
    fused.load_state_dict(trained(Untraced).state_dict())
    with torchconv.record() as calls:
        fused(images())
    assert [call.layout for call in calls] == ["nchw"]


def test_a_head_that_was_added_to_the_copy_still_trains_after_a_load():
    fused = torchconv.fuse(trained(Unit))
    fused.head = nn.Linear(4, 2)
    fused.load_state_dict(fused.state_dict())
    trains = [name for name, parameter in fused.named_parameters() if parameter.requires_grad]
    assert trains == ["head.weight", "head.bias"]


def test_a_state_dict_that_does_not_fit_leaves_the_copy_fused():
    model = trained(Unit)
    fused, state = torchconv.fuse(model), model.state_dict()
    state["conv.fused_surplus"] = state.pop("conv.weight")
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"conv.weight".*"conv.fused_surplus"'):
        fused.load_state_dict(state)
    assert_fused_and_same(fused, model, images())


@pytest.mark.parametrize("part", ["conv", "bn"])
def test_a_load_into_one_layer(part):
    model, other, x = trained(Unit), trained(Unit), images()
    fused = torchconv.fuse(model)
    fused(x)
    for one in (model, fused):
        one.get_submodule(part).load_state_dict(other.get_submodule(part).state_dict())
    with pytest.warns(UserWarning, match="runs unfused"):
        assert_same(fused(x), model(x))


def test_weights_are_held_once_and_a_load_leaves_them_where_they_are():
    model, x = (
        trained(lambda: nn.Sequential(nn.Conv2d(4, 64, 7, 1, 3), nn.BatchNorm2d(64))),
        images(),
    )
    fused = torchconv.fuse(model)
    addresses = [parameter.data_ptr() for parameter in fused.parameters()]
    fused.load_state_dict(fused.state_dict())
    fused(x), fused[0](x), repr(fused)
    assert held_bytes(fused) < 1.02 * held_bytes(model)
    assert [parameter.data_ptr() for parameter in fused.parameters()] == addresses


@pytest.mark.gpu
@pytest.mark.usefixtures("no_tf32")
def test_a_cuda_graph_follows_a_load():
    model, x = trained(Unit).cuda(), images().cuda()
    fused = torchconv.fuse(trained(Unit), search="heuristic").cuda()
    fused(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fused(x)
    fused.load_state_dict(model.state_dict())
    graph.replay()
    assert_same(result, model(x))


def folded_values(unit):
    bn = unit.bn
    tensors = (bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias)
    unit.conv.weight.view(len(bn.weight), -1)  # Libraries count on its layout.
    return nn.utils.fuse_conv_bn_weights(unit.conv.weight, unit.conv.bias, *tensors)


def assigns_parameters(unit):
    unit.conv.weight, unit.conv.bias = folded_values(unit)
    del unit.bn
    unit.forward = unit.forward_without_norm


def assigns_data(unit):
    unit.conv.weight.data, bias = folded_values(unit)
    unit.conv.register_parameter("bias", bias)
    unit.bn = nn.Identity()


def makes_a_layer(unit):
    unit.conv, unit.bn = nn.utils.fuse_conv_bn_eval(unit.conv, unit.bn), nn.Identity()


def neutralises_the_norm(unit):
    weight, bias = folded_values(unit)
    unit.conv.weight.copy_(weight), unit.bn.bias.copy_(bias), unit.bn.weight.fill_(1)
    unit.bn.running_mean.zero_(), unit.bn.running_var.fill_(1 - unit.bn.eps)
    if unit.conv.bias is not None:
        unit.conv.bias.zero_()


@pytest.mark.usefixtures("may_run_unfused")
@pytest.mark.parametrize(
    "fold", [assigns_parameters, assigns_data, makes_a_layer, neutralises_the_norm]
)
def test_a_librarys_own_folding(fold):
    model, x = trained(Untraced), images()
    fused, expected = torchconv.fuse(model), model(x)
    fused(x)
    for one in (fused, model):
        fold(one.first), fold(one.second)
    with torchconv.record() as calls:
        assert_same(fused(x), expected)
    assert len(calls) == 2
    torch.testing.assert_close(dict(fused.state_dict()), dict(model.state_dict()))
    assert_same(copy.deepcopy(fused)(x), expected)


@pytest.mark.usefixtures("may_run_unfused")
def test_a_librarys_own_folding_that_asks_for_the_norms_class():
    model, x = trained(lambda: nn.Sequential(RepGhostModule(4, 4))), images()
    fused = torchconv.fuse(model)
    assert fusions(fused)[0] == "0.primary_conv.0 + 0.primary_conv.1 + relu"
    assert_same(reparameterize_model(fused)(x), model(x))


@pytest.mark.usefixtures("may_run_unfused")
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, BatchNormAct2d])
def test_a_folded_norm_adapts_to_new_data(norm):
    model, x = trained(lambda: nn.Sequential(nn.Conv2d(4, 4, 1), norm(4))), images()
    fused = torchconv.fuse(model)
    fused(x)
    for method in ("train", "eval", "reset_running_stats"):
        getattr(fused[1], method)(), getattr(model[1], method)()
        assert_same(fused(x), model(x))


@pytest.mark.usefixtures("may_run_unfused")
@pytest.mark.parametrize("traced", [False, True])
def test_a_librarys_own_folding_on_a_quantized_copy(traced):
    model, x = trained(lambda: Unit(bias=True)), images()
    if not traced:
        model.forward = types.MethodType(Unit.forward, model)
    converted = torchconv.quantized.convert(model, [x], only_if_faster=False)
    assigns_parameters(converted)
    assert 0 < error(converted(x), model(x)) < 0.03


@pytest.mark.parametrize(
    "edit",
    [
        lambda unit: unit.conv.weight.mul_(2),
        lambda unit: unit.bn.running_var.add_(1),
        lambda unit: setattr(unit.conv, "weight", nn.Parameter(torch.ones(4, 4, 3, 3))),
        lambda unit: prune.l1_unstructured(unit.conv, "weight", 0.5),
        lambda unit: parametrizations.weight_norm(
            unit.conv
        ).parametrizations.weight.original0.neg_(),
    ],
)
def test_an_edit_to_what_was_folded(edit):
    model, x = trained(Unit), images()
    fused = torchconv.fuse(model)
    fused(x), edit(fused), edit(model)
    for dtype in (torch.float32, torch.float64):
        with pytest.warns(UserWarning, match="runs unfused"):
            assert_same(fused.to(dtype)(x.to(dtype)), model.to(dtype)(x.to(dtype)))


def test_looking_at_a_weight_or_swapping_equal_buffers_is_no_edit():
    model, x = trained(Unit), images()
    fused = torchconv.fuse(model)
    assert_same(fused.conv.weight.data, model.conv.weight.data)
    fused.bn.running_mean = fused.bn.running_mean.clone()
    assert_fused_and_same(fused, model, x)
    assert_fused_and_same(fused.half().float(), model, x, 2e-3)
