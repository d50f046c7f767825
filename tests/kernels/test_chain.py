"""Generated kernels for chains, and PyTorch's plan for the same, against float64."""

import math
import pickle
import re
import subprocess
import tempfile
from dataclasses import replace
from functools import partial

import pytest
import torch

import torchconv
from benchmarks import chains as cases
from tests.kernels import offline
from tests.reference import in_layout
from torchconv.backends import memory
from torchconv.backends.memory import chains
from torchconv.backends.protocol import Effort
from torchconv.chain import OPS, Chain, evaluate
from torchconv.errors import WrongResultWarning
from torchconv.frontend import memory_calls
from torchconv.memory_problem import ChainInputs, ChainProblem
from torchconv.runtime.memory_passes import MemorySite
from torchconv.tuning import chain_check

pytestmark = [
    pytest.mark.usefixtures("with_norms", "gpu_arithmetic"),
    pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning"),  # the interpreter's
]
HALF, FLOAT = torch.float16, torch.float32


def run(chain, tensors, backend="memory"):
    with torchconv.record(everything=True) as calls:
        result = memory_calls.chain(chain, tensors, "")
    assert [(call.operation, call.backend) for call in calls] == [("chain", backend)]
    return result


def assert_right(result, chain, tensors):
    exact = evaluate(chain, tensors, torch.float64)
    assert result.dtype == chain.dtype
    assert result.movedim(1, -1).is_contiguous()
    torch.testing.assert_close(result.double(), exact, rtol=torch.finfo(chain.dtype).eps, atol=1e-5)


def tensors_of(case, device):
    return [operand.empty(device).normal_(0.5) for operand in case.operands]


MODELS = {
    "snake": cases.snake(96, 201),
    "snake_nchw": cases.snake(40, 136, "nchw"),
    "causal_norm": cases.causal_norm(96, 4, 6),
    "causal_norm_padded": cases.causal_norm(136, 3, 5, padding=1),
    "residual_norm": cases.residual_norm(2, 32, 3, 5, 7),
    "concatenation": cases.concatenation(2, 32, 3, 5, 7),
    "padded_elu": cases.padded_elu(2, 32, 150),
}


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("backend", ["memory", "aten"])
@pytest.mark.parametrize("case", MODELS.values(), ids=MODELS)
def test_the_chains_of_published_models(kernel_device, only, monkeypatch, case, backend):
    only(backend)
    monkeypatch.setattr(chains, "_LEAST_SLAB", 1000)
    tensors = tensors_of(case, kernel_device)
    assert_right(run(case.chain, tensors, backend), case.chain, tensors)
    wide = [tensor.double() for tensor in tensors]
    torch.testing.assert_close(evaluate(case.chain, wide, torch.float64), case.eager(*wide))


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(
    "case",
    [
        cases.snake(96, 900_001),
        cases.causal_norm(96, 240, 416),
        cases.residual_norm(2, 32, 96, 96, 96),
    ],
    ids=["snake", "causal_norm", "residual_norm"],
)
def test_blocks_that_take_several_tiles(case):
    tensors = tensors_of(case, torch.device("cuda", 0))
    assert_right(run(case.chain, tensors), case.chain, tensors)


def _last(new, *shape):
    return in_layout(new(*shape), "nhwc")


_LAYER_NORM = ("channel_mean", 0), ("sub", 0, 2), ("pow", 3, 2.0), ("channel_mean", 4)
_LAYER_NORM += ("add", 5, 1e-6), ("rsqrt", 6), ("mul", 3, 7), ("channels", 1), ("leaky_relu", 8, 9)
SHAPES = {
    "broadcasts": (
        Chain(
            6,
            (("mul", 0, 1), ("add", 6, 2), ("mul", 7, 3), ("sub", 8, 4), ("add", 9, 5)),
            (10,),
            FLOAT,
        ),
        lambda new: [
            _last(new, 2, 24, 5, 7),
            new(2, 24, 1, 1).float(),
            new(2, 1, 5, 7),
            new(),
            new(7),
            new(5, 1).bfloat16(),
        ],
    ),
    "unaligned_chunks": (
        Chain(2, (("sigmoid", 1), ("mul", 0, 2)), (3,), HALF, 1, ((1, 2), (3, 0)), "circular"),
        lambda new: _last(new, 2, 12, 5, 7).chunk(2, 1),
    ),
    "frames": (
        Chain(3, (("neg", 1),), (0, 3, 2), HALF, 2, ((2, 1), (0, 0), (0, 0)), "replicate"),
        lambda new: [
            new(2, 16, 5, 2, 8)[:, :, -2:],
            _last(new, 2, 16, 3, 2, 8)[:, :, 1:],
            new(2, 16, 1, 2, 8),
        ],
    ),
    "reflected_seams": (
        Chain(2, (), (0, 1), FLOAT, 3, ((1, 1), (2, 3)), "reflect"),
        lambda new: [new(1, 3, 4, 3), _last(new, 1, 3, 8, 4)[:, :, ::2]],
    ),
    "uneven_channels": (
        Chain(3, (("channel_mean", 0), ("abs", 1)), (0, 3, 1, 4, 2), HALF, 1, ((0, 2),)),
        lambda new: [_last(new, 3, 5, 33), _last(new, 3, 16, 33), new(3, 8, 1).expand(-1, -1, 33)],
    ),
    "samples_of_one_pixel": (
        Chain(2, (("cos", 1),), (0, 2), FLOAT, 0),
        lambda new: [new(2, 9, 1, 1), new(1, 9, 1, 1)],
    ),
    "layer_norm": (
        Chain(2, _LAYER_NORM, (10,), HALF),
        lambda new: [_last(new, 2, 2048, 3), new(2048)],
    ),
    "layer_norm_nchw": (Chain(2, _LAYER_NORM, (10,), HALF), lambda new: [new(2, 50, 4, 6), new(1)]),
    "group_norms": (
        Chain(
            2,
            (("group_norm", 0, 4.0, 1e-5), ("group_norm", 1, 0.0, 0.1), ("add", 2, 3)),
            (4,),
            HALF,
        ),
        lambda new: [_last(new, 2, 48, 5, 6)[:, 24:], new(1, 24, 5, 6)],
    ),
}


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("backend", ["memory", "aten"])
@pytest.mark.parametrize(("chain", "make"), SHAPES.values(), ids=SHAPES)
def test_strides_broadcasts_pieces_and_padding(kernel_device, only, chain, make, backend):
    only(backend)
    tensors = make(lambda *shape: torch.randn(shape).to(kernel_device, HALF))
    assert_right(run(chain, tensors, backend), chain, tensors)


_CONSTANTS = {"softplus": (2.0, 20.0), "elu": (1.5,)}
_BINARY = ("add", "sub", "mul", "div", "pow", "maximum", "minimum", "leaky_relu")
_OTHERS = ("channel_sum", "channel_mean", "channels", "group_norm")
ELEMENTWISE = [
    *((name, 0, 1) for name in _BINARY),
    *((name, 0, *_CONSTANTS.get(name, ())) for name in OPS if name not in (*_BINARY, *_OTHERS)),
    *(("pow", 0, power) for power in (2.0, 3.0, 0.5, -1.0, -0.5, -2.0, 5.0, 1.75)),
    *(("pow", 2.0, 0), ("div", 3.0, 0), ("maximum", -math.inf, 0), ("minimum", 0, 6.0)),
]


def _hard_values(device):
    special = torch.tensor([0, 1, 2, 3, 0.5, 20, 88, 1e-30, 1e30, 2**19, math.inf, math.nan])
    special = torch.cartesian_prod(*[torch.cat([special, -special])] * 2).T
    spread = torch.randn(2, 1472) * torch.logspace(-12, 37, 1472)
    spread[1] = spread[1, torch.randperm(1472)]
    values = torch.cat([3 * torch.randn(2, 3072), 3e4 * torch.randn(2, 1024), special, spread], 1)
    return [*values.to(device).view(2, 1, -1, 8).transpose(2, 3)]


@pytest.mark.parametrize("dtype", [FLOAT, torch.bfloat16])
def test_every_operation_is_as_precise_as_pytorchs(kernel_device, dtype):
    tensors = _hard_values(kernel_device)
    chain = Chain(2, tuple(ELEMENTWISE), tuple(range(2, 2 + len(ELEMENTWISE))), dtype)
    results = run(chain, tensors), evaluate(chain, tensors), evaluate(chain, tensors, torch.float64)
    info = torch.finfo(dtype)
    chunks = (result.double().chunk(len(ELEMENTWISE), 1) for result in results)
    for op, found, pytorchs, exact in zip(ELEMENTWISE, *chunks, strict=True):
        # Both of these lose their digits where they near 0 from below, as PyTorch's do.
        size = tensors[0].abs() if op[0].startswith("gelu") else exact.abs()
        allowed = (6 if dtype == FLOAT else 0.51) * info.eps * size.maximum(exact.abs()) + 1e-35
        is_right = (found - exact).abs() <= allowed
        for right in (pytorchs, exact):
            is_right |= (found == right) | (found.isnan() & right.isnan())
        assert is_right.all(), (op, [t[~is_right][:4] for t in (*tensors, found, exact)])


def test_what_is_not_ours_gives_none(device, monkeypatch):
    def new(*shape):
        return torch.ones(shape, device=device)

    x, add = new(2, 4, 6), Chain(2, (("add", 0, 1),), (2,), FLOAT)
    summed = Chain(1, (("channel_sum", 0),), (1,), FLOAT)
    calls = [
        *(
            (add, [x, other])
            for other in (x.double(), x.int(), new(5), x[:0], x.clone().requires_grad_())
        ),
        *((add, [t, t]) for t in (new(2, 4), new(1, 1, 1, 1, 1, 2), new(2**16, 1, 1))),
        (add, [x, new(1, 1, 1, 1).expand(2**30, -1, -1, -1).movedim(0, 1)]),
        (add, [x, 2.0]),
        (summed, [new(1, 5000, 2)]),
        (Chain(2, (), (0, 1), FLOAT), [x, new(2, 4, 5)]),
        (Chain(1, (), (0,), FLOAT, 1, ((6, 0),), "reflect"), [x]),
        (Chain(2, (), (0, 1), FLOAT, 2, ((1, 0),), "circular"), [x, x]),
        (Chain(1, (("group_norm", 0, 3.0, 1e-5),), (1,), FLOAT), [x]),
    ]
    for chain, tensors in calls:
        assert memory_calls.chain(chain, tensors, "") is None, chain
    with torch.device(device):  # which is a mode
        assert memory_calls.chain(add, [x, x], "") is None
    assert torch.equal(memory_calls.chain(add, [x, x], ""), x + x)
    monkeypatch.setattr(memory_calls, "ON_CPU", False)
    assert memory_calls.chain(add, [x.cpu()] * 2, "") is None


def test_a_constant_is_not_the_value_of_its_number():
    one, other = (Chain(2, (("mul", 0, x),), (2,), FLOAT) for x in (1, 1.0))
    assert one != other
    assert [Chain.read(chain.text) for chain in (one, other)] == [one, other]


@pytest.mark.usefixtures("in_background")
def test_it_runs_at_once_and_new_lengths_cost_no_check(kernel_device, monkeypatch, tmp_path):
    checks, excess = [], chain_check.excess
    monkeypatch.setattr(chain_check, "excess", lambda *all: checks.append(1) or excess(*all))

    def call(length, backend):
        case = cases.snake(32, length)
        tensors = tensors_of(case, kernel_device)
        assert_right(run(case.chain, tensors, backend), case.chain, tensors)

    call(100, "aten")
    torchconv.finish_tuning()
    for length in (100, 101, 102, 104, 128, 200):
        call(length, "memory")
    assert len(checks) <= 2
    torchconv.save_tuning(tmp_path / "tuning.json")
    torchconv.tuning.memo.clear_all()
    torchconv.load_tuning(tmp_path / "tuning.json")
    call(100, "memory")


@pytest.mark.parametrize("path", ["native"], indirect=True)
def test_a_warm_call_is_replayed(kernel_device, path, monkeypatch):
    case = MODELS["residual_norm"]
    for _ in range(4):
        memory_calls.chain(case.chain, tensors_of(case, kernel_device), "")
    monkeypatch.setattr(MemorySite, "compute", None)
    tensors = tensors_of(case, kernel_device)
    assert_right(memory_calls.chain(case.chain, tensors, ""), case.chain, tensors)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda result: result[:, :, 0].copy_(result[:, :, 1]),
        lambda result: result[:, 3].mul_(1.01),
        lambda result: result[1, 5, 77].view(torch.int16).fill_(chain_check._UNWRITTEN),
    ],
    ids=["padding", "channel", "unwritten"],
)
def test_the_check_refuses_a_wrong_plan(kernel_device, monkeypatch, spoil):
    def spoilt(*arguments, build=chains._plan):
        plan = build(*arguments)
        return replace(plan, write=lambda *all: (plan.write(*all), spoil(all[1].result)))

    monkeypatch.setattr(chains, "_plan", spoilt)
    case = MODELS["padded_elu"]
    tensors = tensors_of(case, kernel_device)
    with pytest.warns(WrongResultWarning):
        assert_right(run(case.chain, tensors, "aten"), case.chain, tensors)


def _kernels(chain, operands):
    problem = ChainProblem.of(chain, ChainInputs(operands), offline.GPU)
    with offline.collecting() as found:
        next(memory.candidates(problem, None, Effort.QUICK)).build()
    return [kernel for kernel in found if "chain_" in kernel.name]


def compile_for_gpus():
    import triton

    from torchconv.jit import generated, workers

    names = [name for name in cases.CASES if not re.search("wid|The same", name)]
    found = [k for n in names for k in _kernels(cases.CASES[n].chain, cases.CASES[n].operands)]
    short = cases.snake(96, 7)
    assert _kernels(short.chain, short.operands) == found[:1]
    offline.compile_all(found, [90])
    for kernel in found:
        compiled = kernel.compile(90)
        # A sine's tile is taken again, value by value, where it has a huge angle. Only that
        # needs a stack.
        has_sine = "wave" in kernel.kernel.src
        loop = compiled.asm["ptx"].split("Loop Header")[1]
        widths = {*re.findall(r"(?:ld|st)\.global\S+", loop)} - {"st.global.b16" * has_sine}
        assert widths == {"ld.global.v4.b32", "st.global.v4.b32"}
        with tempfile.NamedTemporaryFile() as file:
            file.write(compiled.kernel)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            assert f"STACK:{32 * has_sine} " in subprocess.check_output(command, text=True)
    # A worker has only the pickle to go by.
    generated.kernel.cache_clear()
    assert pickle.loads(pickle.dumps(found[0])).description(90) == found[0].description(90)
    assert workers.submit(partial(found[0].binary, 80), 1).result().code


def test_compiles_to_vectors_without_spills():
    offline.in_fresh_process(compile_for_gpus)
