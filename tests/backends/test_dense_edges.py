"""The dense backend through the public functions, on odd layers and at the edges of its tiles."""

import copy
import itertools
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import torchconv
from benchmarks import workloads
from tests.backends import conformance
from tests.backends.conformance import ARITHMETICS
from tests.backends.test_dense import Pass, layer
from tests.kernels import offline, targets
from tests.properties import check, draws
from tests.reference import Case, in_layout
from torchconv.backends import aten, dense, split
from torchconv.backends.protocol import Effort
from torchconv.jit import versions
from torchconv.kernels.dense import tilings
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import Activation, Inputs, Operand
from torchconv.tuning import survey

pytestmark = [
    pytest.mark.usefixtures("poisoned", "gpu_arithmetic"),
    pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning"),  # the interpreter's
]


def pointwise(outputs, positions, inputs=32):
    return layer((1, inputs, positions), outputs, (1,), (0,))


def each_tiling(one):
    for candidate in one.candidates():
        if candidate.name.startswith(one.name):
            other = copy.copy(one)
            other.name = candidate.name
            yield other


@pytest.mark.parametrize(("outputs", "dead"), [(136, 0), (32, 24)])
def test_a_faint_position_with_few_channels(kernel_device, outputs, dead):
    one = Pass("half", pointwise(outputs, 64), "forward", kernel_device)
    image, weight = one.factors()
    image[..., 5] *= 1e-12
    weight[:dead] = 0
    for tiled in each_tiling(one):
        assert tiled.excess(image, weight, apart=(2,)) <= 2, tiled.name


@pytest.mark.parametrize(("positions", "blank"), [(72, 0), (64, 56)])
def test_a_faint_channel_with_few_positions(kernel_device, positions, blank):
    one = Pass("half", pointwise(32, positions), "forward", kernel_device)
    image, weight = one.factors()
    image[:, :8] *= 1e-12
    image[..., :blank] = 0
    weight[3, 8:] = 0
    assert one.excess(image, weight, apart=(1,)) <= 2


@pytest.mark.parametrize(("inputs", "dead"), [(40, 0), (32, 24)])
def test_a_faint_row_of_a_weight_gradient_with_few_columns(kernel_device, inputs, dead):
    one = Pass("half", pointwise(32, 64, inputs), "grad_weight", kernel_device)
    grad, image = one.factors()
    grad[0, 3, 5], image[..., 5], image[:, :dead] = 1e14, 0, 0
    assert one.excess(grad, image, apart=(0,)) <= 2


@pytest.mark.parametrize("method", ["half", "winograd6"])
def test_a_weight_past_every_scale_meets_zeros(kernel_device, method):
    one = Pass(method, layer((2, 32, 16, 4), 32, (3, 1), (1, 0)), "forward", kernel_device)
    image, weight = one.factors()
    image[0] = 0
    assert one.excess(image * 1e-30, weight * 1e30, apart=(0,)) <= 2


TRANSPOSED = Case((2, 32, 5, 4), (32, 40, 3, 2), padding=(1, 0), output_padding=0)
# Its input gradient crops, and some of its results meet nothing but padding.
WIDELY_PADDED = Case((2, 32, 3, 1), (40, 32, 3, 1), padding=(4, 2))
DILATED = Case((2, 40, 21), (32, 40, 5), padding=3, dilation=2)


@pytest.mark.parametrize(
    ("case", "direction", "arithmetic", "layout"),
    [
        (TRANSPOSED, "forward", "bfloat16", "nchw"),
        (WIDELY_PADDED, "forward", "float16", "nhwc"),
        (WIDELY_PADDED, "grad_input", "bfloat16", "nchw"),
        (DILATED, "forward", "float32", "nchw"),
        (DILATED, "grad_weight", "float32", "nhwc"),
    ],
)
def test_every_candidate_is_right(kernel_device, case, direction, arithmetic, layout):
    tensors = case.tensors(kernel_device, ARITHMETICS[arithmetic].dtype, layout)
    epilogue = ("bias", "residual", "relu") if direction == "forward" else ()
    assert conformance.check(dense, case, direction, arithmetic, tensors, epilogue, replays=True)


@pytest.mark.parametrize(
    ("direction", "dtype", "storage", "options", "method"),
    [
        ("forward", torch.bfloat16, ("misaligned", "reversed", "sliced"), {}, "winograd6"),
        ("forward", torch.float32, ("expanded", "nchw", "nchw"), {"layout": "nhwc"}, "split"),
        ("grad_weight", torch.float32, ("sliced", "nhwc", "reversed"), {}, "split"),
    ],
)
def test_tensors_that_lie_oddly(kernel_device, direction, dtype, storage, options, method):
    if dtype == torch.float32:
        options = {"precision": "float32", **options}
    geometry, bias = layer((2, 32, 7, 5), 32, (3, 1), (1, 1)), direction == "forward"
    epilogue = bias, True, Activation(), False
    draw = draws.Draw(0, 2, geometry, direction, dtype, storage, "nchw", *epilogue, options, False)
    tally = check.check(draw, kernel_device, only=f"dense:{method}_128x128")
    assert tally.executions["dense"] and not tally.failures, tally.failures


@pytest.mark.parametrize(
    ("method", "direction"),
    [("winograd4", "forward"), ("half", "grad_input"), ("split", "grad_weight")],
)
def test_the_stated_workspace_is_the_peak(kernel_device, monkeypatch, method, direction):
    one = Pass(method, layer((1, 32, 5, 4), 32, (3, 2), (1, 1)), direction, kernel_device)
    inputs = Inputs.of(direction, *(in_layout(t.to(one.dtype), "nhwc") for t in one.factors()))
    empty, alive, totals = Operand.empty, weakref.WeakValueDictionary(), []

    def counted(operand, device):
        tensor = alive[len(totals)] = empty(operand, device)
        totals.append(sum(t.nbytes for t in alive.values()))
        return tensor

    monkeypatch.setattr(Operand, "empty", counted)
    plan = one.plan()
    result = plan.run(inputs).result
    assert 0.8 * plan.workspace_bytes <= max(totals) - result.nbytes <= plan.workspace_bytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_options_rule_it_out_whole_and_in_pieces(monkeypatch, dtype):
    pytest.importorskip("triton")
    monkeypatch.setattr(survey, "BACKENDS", [dense, split.Split([dense])])
    geometry = layer((8, 64, 64, 64), 64, (3, 3), (1, 1))
    problem = offline.problem_on_gpu(geometry, "forward", dtype, "nhwc")
    monkeypatch.setattr(survey.extension, "load", lambda: SimpleNamespace(LibraryError=OSError))

    def admitted(**options):
        options["workspace_limit"] = 2**21
        policy = Policy.resolve(options, problem, TorchFlags(tf32=True, deterministic=False))
        found = survey.Survey(problem, policy)
        with offline.collecting():
            searched = {offer.candidate.name for offer in next(found.rounds(Effort.EXHAUSTIVE))}
            return searched | {name for name in known if found.named(name, "nhwc")}

    known = set()
    known = admitted(transforms=True)
    transforms = {name for name in known if "winograd" in name}
    assert transforms and any(name.startswith("split:") for name in known) == (dtype != torch.half)
    assert admitted() == (known if dtype == torch.bfloat16 else known - transforms)
    assert admitted(transforms=False) == known - transforms
    assert not admitted(tensor_cores=False)


def test_explain_lists_it(kernel_device, monkeypatch):
    monkeypatch.setattr(survey, "BACKENDS", [aten, dense])  # Others take seconds to compile.
    x, w = (torch.randn(s, device=kernel_device).half() for s in ((1, 32, 4, 4), (32, 32, 3, 1)))
    report = torchconv.explain(x, w, padding=1, search="heuristic")
    rows = {row.name: row for row in report.candidates}
    assert rows["dense:winograd4_128x128"].supported and rows["dense:winograd4_128x128"].pinned_only


@pytest.mark.gpu
def test_shared_tiles_on_two_streams_and_in_a_graph(kernel_device):
    """On Hopper the blocks wait for each other's partial sums, by flags that each run clears."""
    one = Pass("half", pointwise(136, 5000, inputs=224), "forward", kernel_device)
    for tiled in each_tiling(one):
        plan, graph = tiled.plan(), torch.cuda.CUDAGraph()
        sets = [Inputs(*(in_layout(t, "nhwc") for t in one.factors())) for _ in range(2)]
        expected = [plan.run(inputs).result for inputs in sets]
        streams, found = [torch.cuda.Stream() for _ in sets], []
        torch.cuda.synchronize()
        for inputs, stream in [*zip(sets, streams, strict=True)] * 4:
            with torch.cuda.stream(stream):
                found.append(plan.run(inputs).result)
        torch.cuda.synchronize()
        assert all(map(torch.equal, found, expected * 4)), tiled.name

        held = sets[0].map(torch.clone)
        with torch.cuda.graph(graph):
            result = plan.run(held).result
        for inputs, wanted in zip(sets, expected, strict=True):
            held.source.copy_(inputs.source), held.weight.copy_(inputs.weight)
            graph.replay()
            assert torch.equal(result, wanted), tiled.name


@pytest.mark.parametrize(
    ("name", "direction", "method"),
    [
        ("wan_192", "forward", "winograd6"),
        ("wan_384", "grad_input", "winograd4"),  # half of whose taps meet only padding
        ("hunyuan_512", "forward", "winograd4x4"),
        ("sdxl_vae_512", "forward", "winograd6"),
        ("dynunet_256", "forward", None),  # where cuDNN is the faster
        ("sd_vae_512", "forward", "half"),
        ("sd_vae_512", "grad_weight", "half"),
        ("wan_384_no_tf32", "forward", "split"),
    ],
)
def test_a_quick_search_times_the_likely_winner(name, direction, method, monkeypatch):
    """Otherwise the layer would quietly stay with cuDNN."""
    pytest.importorskip("triton")
    monkeypatch.setattr(versions, "triton", lambda: "3.6.0")
    monkeypatch.setattr(tilings, "interpreted", lambda: False)
    real = workloads.dense()[name]
    problem = offline.problem_on_gpu(real.geometry, direction, real.dtype, "nhwc")
    policy = Policy.resolve({}, problem, TorchFlags(real.tf32, deterministic=False))
    with offline.collecting():
        found = dense.candidates(problem, policy, Effort.QUICK)
        timed = {one.name.split("_")[0] for one in found if one.effort <= Effort.QUICK}
    assert f"dense:{method}" in timed if method else not timed


def kernels_for(capability, precision, direction):
    """A planar result with a residual takes the most memory."""
    geometry = layer((2, 256, 32, 32), 256, (3, 3), (1, 1))
    problem = offline.problem_on_gpu(geometry, direction, torch.float32, "nchw")
    problem = replace(problem, residual=problem.result if direction == "forward" else None)
    return offline.kernels_of(dense, problem, Effort.EXHAUSTIVE, capability, precision=precision)


def fit_and_compile():
    for precision, direction in itertools.product(("tf32", "float32"), ("forward", "grad_weight")):
        for kernel in kernels_for(86, precision, direction):
            if kernel.name.endswith(("_multiply", "_correlate", "_finish")):
                assert not (fault := targets.fault(kernel, 86)), (kernel.name, precision, fault)

    # The interpreter never runs Gluon's kernel, which shares its epilogue with the other.
    found = [one for one in kernels_for(90, "tf32", "forward") if dict(one.constants).get("TAIL")]
    if versions.triton().startswith("3.6."):
        offline.compile_all([one for one in found if "marks" not in dict(one.constants)], [90])


def test_it_fits_the_least_shared_memory_and_compiles_for_hopper():
    offline.in_fresh_process(fit_and_compile)
