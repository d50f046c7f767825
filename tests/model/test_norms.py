"""Converted norm and upsampling layers behave as PyTorch's do."""

import copy
import io
import json
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchconv
from tests.reference import in_layout, relative_error
from torchconv.backends import memory
from torchconv.errors import WrongResultWarning
from torchconv.runtime.memory_passes import MemorySite
from torchconv.tuning import background, measure, memo

pytestmark = pytest.mark.usefixtures("with_norms")


class NormAct(nn.BatchNorm2d):
    """It calls the function itself, as timm's layers do."""

    def forward(self, x):
        rest = (self.weight, self.bias, self.training, self.momentum or 0.5, self.eps)
        return F.batch_norm(x, self.running_mean, self.running_var, *rest).relu_()


class Wide(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


class Tagged(torch.Tensor):
    pass


def layers(device):
    return nn.Sequential(
        nn.BatchNorm2d(4),
        nn.Softplus(),
        nn.Upsample(scale_factor=2),
        nn.GroupNorm(2, 4),
        nn.Softplus(),
        nn.InstanceNorm2d(4, affine=True),
        nn.LeakyReLU(inplace=True),
    ).to(device)


def sample(device, layout="nhwc"):
    return in_layout(torch.randn(3, 4, 5, 6, device=device), layout).requires_grad_()


def step(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()]), *model.buffers()


def operations(call, *arguments):
    with torchconv.record(everything=True) as calls:
        call(*arguments)
    return [call.operation for call in calls]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("reaches_us")
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_steps_give_pytorchs_values_strides_and_statistics(device, path, layout):
    stock = layers(device)
    ours = torchconv.convert(copy.deepcopy(stock))
    for _ in range(5):
        x = sample(device, layout)
        found, expected = step(ours, x), step(stock, x)
        assert_close(found, expected)
        assert found[0].stride() == expected[0].stride()
    assert_close(step(ours.eval(), x), step(stock.eval(), x))
    assert ours.state_dict().keys() == stock.state_dict().keys() and repr(ours) == repr(stock)


@pytest.mark.parametrize("path", ["native"], indirect=True)
def test_a_warm_step_runs_none_of_our_python(kernel_device, only, path, monkeypatch):
    only("memory")
    model, x = torchconv.convert(layers(kernel_device), layout="nhwc"), sample(kernel_device)
    for _ in range(4):
        expected = step(model, x)[:8]
    monkeypatch.delattr(MemorySite, "compute")
    assert all(map(torch.equal, step(model, x), expected))
    assert model[0].num_batches_tracked == 5


@pytest.mark.parametrize("path", ["native"], indirect=True)
def test_a_lazy_clone_of_the_statistics_keeps_its_values(kernel_device, only, path):
    only("memory")
    layer, x = torchconv.convert(nn.BatchNorm2d(4).to(kernel_device)), sample(kernel_device)
    for _ in range(3):
        layer(x)
    expected, clone = layer.running_mean.clone(), torch._lazy_clone(layer.running_mean)
    layer(x)
    assert torch.equal(clone, expected) and not torch.equal(layer.running_mean, expected)


def test_only_a_record_of_everything_lists_them(device):
    model, x = torchconv.convert(layers(device), layout="nhwc"), sample(device)
    with torchconv.record() as plain, torchconv.record(everything=True) as calls:
        y = model(x)
    y.sum().backward()
    names = ["batch_norm", "upsample", "group_norm", "instance_norm"]
    assert [call.operation for call in calls] == names + names[::-1] and not plain
    assert [call.direction for call in calls] == ["forward"] * 4 + ["grad_input"] * 4
    assert (calls[-2].input_shape, calls[-2].output_shape) == ((3, 4, 5, 6), (3, 4, 10, 12))


def test_a_layout_option_keeps_channels_last(device):
    y = torchconv.convert(layers(device), layout="nhwc")(sample(device))
    assert y.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("make", "operation"),
    [
        (lambda: NormAct(4), "batch_norm"),
        (lambda: Wide(2, 4), "group_norm"),
        (lambda: nn.LazyBatchNorm2d(), "batch_norm"),
        (lambda: nn.LazyInstanceNorm2d(), "instance_norm"),
        (lambda: nn.UpsamplingNearest2d(scale_factor=2), "upsample"),
    ],
)
def test_subclasses_and_lazy_layers_convert_pickle_and_revert(device, make, operation):
    stock, ours, x = make().to(device), torchconv.convert(make().to(device)), sample(device)
    assert_close(ours(x), stock(x))
    assert_close(step(ours, x), step(stock, x))
    again = pickle.loads(pickle.dumps(ours))
    assert operations(again, x) == operations(copy.deepcopy(ours), x) == [operation]
    assert type(torchconv.revert(again)) is type(stock) and vars(again).keys() == vars(stock).keys()


def test_what_is_excluded_or_synchronised_stays_pytorchs(device):
    model = torchconv.convert(layers(device), exclude=["2", "3"])
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert operations(model, sample(device)) == ["instance_norm"]
    assert type(torchconv.convert(model)[0]) is nn.SyncBatchNorm


def test_a_patch_to_pytorchs_class_is_not_hidden(monkeypatch):
    monkeypatch.setattr(nn.GroupNorm, "forward", lambda self, x: x)
    x = sample("cpu")
    assert torchconv.convert(nn.GroupNorm(2, 4))(x) is x


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm2d(4, momentum=None),
        lambda: nn.BatchNorm2d(4).double(),
        lambda: NormAct(4, momentum=None),
        lambda: nn.Upsample(scale_factor=1.5),
        lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    ],
)
def test_what_we_lack_is_pytorchs(device, make):
    stock = make().to(device)
    ours = torchconv.convert(copy.deepcopy(stock))
    x = sample(device).to(next(stock.parameters(), torch.empty(0)).dtype)
    for _ in range(2):
        assert_close(step(ours, x), step(stock, x))
    assert not operations(ours, x)


@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [
        (lambda: nn.BatchNorm2d(4), (1, 4, 1, 1), torch.float32),
        (lambda: nn.BatchNorm2d(4), (2, 5, 3, 3), torch.float32),
        (lambda: nn.BatchNorm2d(4), (2, 4, 3), torch.float32),
        (lambda: nn.BatchNorm2d(4, eps=-1.0), (2, 4, 3, 3), torch.float32),
        (lambda: nn.BatchNorm2d(4).half(), (2, 4, 3, 3), torch.bfloat16),
        (lambda: nn.InstanceNorm2d(4), (2, 4, 1, 1), torch.float32),
        (lambda: nn.GroupNorm(2, 4), (2, 6, 3), torch.float32),
        (lambda: nn.GroupNorm(2, 4), (4,), torch.float32),
        (lambda: nn.GroupNorm(2, 4).half(), (2, 4, 3), torch.float32),
        (lambda: nn.Upsample(scale_factor=(2, 2)), (2, 4, 3), torch.float32),
    ],
)
def test_a_bad_call_gets_pytorchs_error(device, make, shape, dtype):
    x = torch.ones(shape, device=device, dtype=dtype)
    with pytest.raises((ValueError, RuntimeError)) as theirs:
        make().to(device)(x)
    with pytest.raises(theirs.type, match=re.escape(str(theirs.value))):
        torchconv.convert(make().to(device))(x)


def test_an_empty_batch_and_a_slice(device):
    stock = nn.BatchNorm2d(4, device=device)
    ours = torchconv.convert(copy.deepcopy(stock))
    for x in (sample(device)[:0], sample(device)[..., ::2]):
        assert_close((ours(x), *ours.buffers()), (stock(x), *stock.buffers()))


@pytest.mark.usefixtures("both_paths", "reaches_us")
@pytest.mark.usefixtures("both_paths", "reaches_us")
def test_a_group_norms_parameters_may_have_any_strides(device):
    def outcome(layer):
        given = {"weight": values[::2], "bias": values[:1].expand(4)}
        y = torch.func.functional_call(layer, given, x)
        return y, *torch.autograd.grad(y.sin().sum(), [x, values])

    stock, x = nn.GroupNorm(2, 4).to(device), sample(device)
    values = torch.randn(8, device=device, requires_grad=True)
    assert_close(outcome(torchconv.convert(copy.deepcopy(stock))), outcome(stock))


def test_second_derivatives(device):
    def penalty(model):
        (grad,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, *model.parameters()])

    stock, x = layers(device), sample(device)
    ours = torchconv.convert(copy.deepcopy(stock), layout="nhwc")
    found, x = penalty(ours), x.double().contiguous()
    assert max(map(relative_error, found[:4], penalty(stock.double()))) < 1e-3


@pytest.mark.usefixtures("both_paths", "reaches_us")
def test_frozen_parameters_and_batched_gradients(device):
    stock, x = layers(device).requires_grad_(False), sample(device, "nchw")
    ours = torchconv.convert(copy.deepcopy(stock), layout="nhwc")
    grads = torch.randn(2, 3, 4, 10, 12, device=device)
    for given, batched in ((grads[0], False), (grads, True)):
        pair = [
            torch.autograd.grad(m(x), x, given, is_grads_batched=batched) for m in (ours, stock)
        ]
        assert_close(*pair)


@pytest.mark.usefixtures("reaches_us")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_run_it_again_on_the_other_path(device, path, reentrant):
    stock, x = layers(device), sample(device)
    ours = torchconv.convert(copy.deepcopy(stock), layout="nhwc")
    for _ in range(4):
        for model in (stock, ours):
            checkpoint(model, x, use_reentrant=reentrant).sin().sum().backward()
    for theirs, mine in zip(stock.parameters(), ours.parameters(), strict=True):
        assert_close(mine.grad, theirs.grad)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_tracers_and_compilers_see_pytorchs_layers(device):
    stock, x = layers(device).eval(), sample(device, "nchw")
    ours, file = torchconv.convert(copy.deepcopy(stock)), io.BytesIO()
    torch.jit.save(torch.jit.script(ours), file)
    copies = [
        torch.jit.load(io.BytesIO(file.getvalue())),
        torch.jit.trace(ours, x),
        torch.fx.symbolic_trace(ours),
        torch.export.export(ours, (x,)).module(),
        torch.compile(ours, backend="eager", fullgraph=True),
        lambda x: torch.vmap(ours)(x[None])[0],
    ]
    for model in copies:
        assert_close(model(x), stock(x))
    subclass = torchconv.convert(NormAct(4, device=device))
    assert_close(torch.compile(subclass, backend="eager", fullgraph=True)(x), subclass(x))


def test_an_export_keeps_its_dynamic_sizes(device):
    stock = nn.Sequential(
        nn.Upsample(size=(20, 24)), nn.InstanceNorm2d(4, track_running_stats=True)
    )
    ours, x = torchconv.convert(copy.deepcopy(stock).to(device)), sample(device, "nchw").detach()
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(ours, (x,), dynamic_shapes=[sizes]).module()
    other = torch.randn(5, 4, 7, 9, device=device)
    assert_close(exported(other), stock.to(device)(other))


@pytest.mark.usefixtures("both_paths", "reaches_us")
@pytest.mark.parametrize("autocast", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_an_input_that_pytorch_would_have_copied_may_be_changed(autocast):
    def gradient(layer):
        with torch.autocast(x.device.type, enabled=autocast):
            y = x.half() if autocast else x * 1
            y += layer(y)
        return torch.autograd.grad(y.sin().sum(), x)

    x = sample("cuda" if autocast else "cpu")
    stock = nn.GroupNorm(2, 4).cuda() if autocast else nn.InstanceNorm2d(4)
    ours = torchconv.convert(copy.deepcopy(stock), layout="nhwc" if autocast else None)
    assert relative_error(*gradient(ours), *gradient(stock)) < (5e-3 if autocast else 1e-5)


@pytest.mark.usefixtures("reaches_us")
def test_an_instance_norms_statistics_may_change_before_backward(device):
    def gradient(layer):
        y = layer.eval()(x)
        layer.train()(x * 9)
        return torch.autograd.grad(y.sum(), x)

    stock, x = nn.InstanceNorm2d(4, track_running_stats=True, device=device), sample(device)
    assert_close(gradient(torchconv.convert(copy.deepcopy(stock))), gradient(stock))


def test_a_subclass_with_a_handler_of_its_own_sees_pytorchs_function(device):
    class Zeroing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs)
            return result * 0 if func is F.group_norm else result

    layer = torchconv.convert(nn.GroupNorm(2, 4, device=device))
    assert not layer(sample(device).as_subclass(Zeroing)).any()


def test_a_tensor_subclass_comes_to_us_and_stays_one(device):
    stock, x = layers(device), sample(device).as_subclass(Tagged)
    ours = torchconv.convert(copy.deepcopy(stock), layout="nhwc")
    found = step(ours, x)
    assert_close(found, step(stock, x))
    assert type(found[0]) is Tagged and len(operations(ours, x)) == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.usefixtures("both_paths")
@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["memory", "aten"])
def test_autocast_gives_pytorchs_dtypes_and_no_more_error(only, backend, dtype):
    only(backend)
    device = torch.device("cuda")
    for stock in (layers(device)[at] for at in (0, 2, 3, 5)):
        ours, x = torchconv.convert(copy.deepcopy(stock), layout="nhwc"), sample(device).to(dtype)
        exact = step(copy.deepcopy(stock).double(), x.double())
        with torch.autocast(device.type, dtype):
            found, expected = step(ours, x), step(stock, x.contiguous())
        for mine, theirs, right in zip(found[:3], expected, exact, strict=False):
            assert mine.dtype == theirs.dtype
            assert relative_error(mine, right) <= 2 * relative_error(theirs, right) + 1e-5


@pytest.fixture
def ours_wins(monkeypatch):
    monkeypatch.setattr(
        measure, "rank", lambda _, found, __: sorted(found, key=lambda c: c.name)[::-1]
    )


def chosen(layer, x):
    with torchconv.record(everything=True) as calls:
        layer(x)
    return calls[0].backend, calls[0].final


@pytest.mark.usefixtures("in_background", "ours_wins")
def test_it_starts_on_pytorchs_plan_and_its_choice_is_saved(kernel_device, tmp_path, monkeypatch):
    monkeypatch.setattr(background, "take_turn", lambda: None)
    stock, x = nn.BatchNorm2d(4, device=kernel_device), sample(kernel_device)
    ours = torchconv.convert(copy.deepcopy(stock))
    assert chosen(ours, x) == ("aten", False)
    torchconv.save_tuning(tmp_path / "tuning.json")
    assert chosen(ours, x) == ("memory", True)
    memo.clear_all()
    torchconv.load_tuning(tmp_path / "tuning.json")
    assert chosen(ours, x) == chosen(ours, x[:2]) == ("memory", True)
    for input in (x, x, x, x[:2]):
        stock(input)
    assert_close([*ours.buffers()], [*stock.buffers()])
    (entry,) = json.loads((tmp_path / "tuning.json").read_text())["entries"]
    assert entry["problem"]["operation"] == "batch_norm"


@pytest.mark.usefixtures("reaches_us")
def test_timing_leaves_the_statistics_alone(kernel_device):
    stock, x = nn.BatchNorm2d(4, device=kernel_device), sample(kernel_device)
    ours = torchconv.convert(copy.deepcopy(stock), search="quick")
    assert_close(step(ours, x), step(stock, x))


def test_a_deterministic_call_waits_for_our_kernels(kernel_device, in_background):
    layer = torchconv.convert(nn.GroupNorm(2, 4, device=kernel_device), deterministic=True)
    assert chosen(layer, sample(kernel_device)) == ("memory", True)


FAULTS = {
    "one element unwritten": lambda _, outputs: outputs.result[1, 1, 2, 3].fill_(float("nan")),
    "a little off": lambda _, outputs: outputs.result.mul_(1.001),
    "the last row": lambda _, outputs: outputs.result[-1, :, -1, -1].zero_(),
    "the statistics": lambda inputs, _: inputs.running_var.mul_(0.99),
    "the count": lambda inputs, _: inputs.batches.add_(1),
}


@pytest.mark.usefixtures("ours_wins")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_dropped(kernel_device, monkeypatch, fault):
    def spoilt(problem, inner, prepare):
        routine, scratch = prepare(inner)
        faulty = lambda *tensors: (routine(*tensors), FAULTS[fault](*tensors))  # noqa: E731
        return plan(problem, inner, lambda _: (faulty, scratch))

    plan = memory._plan
    monkeypatch.setattr(memory, "_plan", spoilt)
    layer = torchconv.convert(nn.BatchNorm2d(4, device=kernel_device))
    with pytest.warns(WrongResultWarning):
        assert chosen(layer, sample(kernel_device)) == ("aten", True)


@pytest.mark.usefixtures("reaches_us")
@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_a_cuda_graph_updates_the_statistics(warm):
    stock, x = layers("cuda"), sample("cuda").detach()
    ours, graph = torchconv.convert(copy.deepcopy(stock), layout="nhwc"), torch.cuda.CUDAGraph()
    for _ in range(3):
        stock(x), (ours if warm else copy.deepcopy(stock))(x)
    ours.load_state_dict(stock.state_dict())
    with torch.cuda.graph(graph):
        y = ours(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close((y, *ours.buffers()), (stock(x), *stock.buffers()))
