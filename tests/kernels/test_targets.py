"""No family loses its kernel for a benchmark layer on another GPU.

Every layer is planned for every target, in each pass, precision and layout. Of the first choices:

- Kernels that use tensor cores are compiled until their shared and tensor memory are known. For
  each kernel and precision, that is only done for the largest tilings: those that no other exceeds
  on every side. Of equal ones it takes the one with the widest loads, which Triton pipelines the
  most. sm_80, 86 and 89 are lowered alike, so a tiling is compiled for one of them. sm_90,
  which the GPU tests run on, and sm_120, which has sm_89's memory and products, need `--sweep`.
- One of each kernel's split or float8 forms is compiled on to machine code. The families' own tests
  do that for the other forms, for sm_80 and 90.

Later choices, copies, sums of partial results and direct depthwise kernels are left to the command
in targets.py.
"""

import collections
import itertools
import math
import operator
import pickle
from types import SimpleNamespace

import pytest

from tests.kernels import offline, targets
from tests.kernels.offline import TARGETS
from tests.kernels.targets import PRECISIONS
from torchconv.problem import DIRECTIONS, LAYOUTS

pytest.importorskip("triton")

FAMILIES = {"thin": "thin", "depthwise": "depthwise", "grouped": "grouped", "dense": "grouped"}
# The passes that their family has never taken, on any GPU.
LEFT_OUT = {
    ("alexnet_stem", "grad_input"): PRECISIONS,
    ("odd_channels", "grad_input"): ("tf32", "float32"),
    ("odd_channels", "grad_weight"): PRECISIONS,
}


def _stack(c):
    strip = c.STRIP
    return strip.per_block, strip.source_runs[0][1], strip.target_columns, strip.row_taps


SIDES = {
    "thin.contract._contract": lambda c: (
        c.BLOCK,
        c.S.planes * c.S.chunks * c.S.chunk,
        c.S.slots * c.S.products,
        c.S.products,
    ),
    "thin.correlate._correlate": lambda c: (c.T.positions, c.W.chunks[0][1], c.T.classes > 1),
    "thin.expand._expand": lambda c: (c.T.positions, c.T.channels, c.W.columns),
    "thin.slide._slide": lambda c: (c.T.positions, c.T.depth * c.T.breadth, c.T.breadth),
    "grouped.gemm._multiply": lambda c: (c.ROWS, c.COLUMNS + c.TAIL, c.STEP, c.TAIL > 0),
    "grouped.grad_weight._correlate": lambda c: (
        c.ROWS,
        c.COLUMNS + c.TAIL,
        c.DEEP * c.HIGH * c.WIDE,
        c.TAIL > 0,
    ),
    "grouped.rows._walk": lambda c: (c.STRIP, c.HEAD + c.TAIL, c.OUTPUT_TILE),
    "grouped.slabs._convolve": _stack,
    "grouped.slabs_grad_weight._correlate": _stack,
    "depthwise.banded._convolve": lambda c: (c.PATCHES, c.ROWS * c.COLUMNS, c.CHUNK),
    "depthwise.banded_grad_weight._correlate": lambda c: (
        c.PATCHES,
        c.ROWS * c.COLUMNS,
        c.WINDOW_ROWS * c.CHUNK,
    ),
    "depthwise.stacked._convolve": _stack,
    "depthwise.stacked_grad_weight._correlate": _stack,
    "eight_bit.gemm._multiply": lambda c: (c.ROWS, c.COLUMNS, c.STEP),
    "eight_bit.pointwise._stream": lambda c: (c.ROWS, c.COLUMNS, c.STEP),
}
LOWERED_ALIKE = [(86, 89, 80), (90,), (100,), (120,)]  # those with the least memory first


def kind(kernel):
    return kernel.name.removeprefix("torchconv.kernels.")


def sides(kernel):
    """The numbers that a kernel's memory grows with."""
    constants = SimpleNamespace(**dict(kernel.constants))
    return *map(int, SIDES[kind(kernel)](constants)), kernel.stages


def load_width(use, kernel):
    geometry = targets.LAYERS[use.layer].geometry
    channels = math.gcd(geometry.input[1], geometry.output[1], 16)
    return use.layout == "nhwc", channels, math.prod(n for _, n in kernel.divisors), geometry.flops


def largest_first_choices(capability):
    """A use, a kernel and the target for each tiling that no other exceeds on every side."""
    firsts = [
        (use, kernel)
        for use, candidates in targets.choices(capability).items()
        for kernel in next(iter(candidates.values()))
        if kind(kernel) in SIDES
    ]
    found = collections.defaultdict(dict)
    for use, kernel in sorted(firsts, key=lambda pair: load_width(*pair)):
        found[kind(kernel), use.precision][sides(kernel)] = use, kernel, capability
    return {
        (*alike, one): tilings[one]
        for alike, tilings in found.items()
        for one in tilings
        if not any(other != one and all(map(operator.le, one, other)) for other in tilings)
    }


def assert_none_lost(chosen, machine_code):
    faults = [
        f"sm_{capability} {use} {kind(kernel)}: {fault}"
        for use, kernel, capability in chosen
        if (fault := targets.fault(kernel, capability, machine_code))
    ]
    assert chosen and not faults, "\n".join(faults)


def plan_every_layer():
    found = {capability: targets.choices(capability) for capability in TARGETS}
    expected = {
        targets.Use(name, direction, precision, layout, FAMILIES[layer.kind])
        for name, layer in targets.LAYERS.items()
        for direction, layout in itertools.product(DIRECTIONS, LAYOUTS)
        for precision in PRECISIONS
        if layer.kind in FAMILIES and precision not in LEFT_OUT.get((name, direction), ())
    }
    assert not expected - {*found[90]}, sorted(expected - {*found[90]})
    for capability, uses in found.items():
        float8 = TARGETS[capability].has_float8
        lost = [u for u in found[90] if u not in uses and (float8 or "float8" not in u.precision)]
        assert not lost, (capability, lost)
    used = {kind(k) for names in found[90].values() for kernels in names.values() for k in kernels}
    assert used >= {*SIDES}


def compile_first_choices(capabilities):
    chosen = collections.ChainMap(*map(largest_first_choices, capabilities))
    assert_none_lost([*chosen.values()], machine_code=False)
    simplest = {
        name: choice
        for (name, precision, _), choice in sorted(
            chosen.items(), key=lambda item: -math.prod(filter(None, item[0][2]))
        )
        if precision in ("float32", "float8_e4m3fn")
    }
    assert_none_lost([*simplest.values()], machine_code=True)


def test_every_target_has_every_family():
    offline.in_fresh_process(plan_every_layer)


@pytest.mark.parametrize("capabilities", LOWERED_ALIKE, ids=str)
def test_first_choices_fit_and_compile(capabilities, request):
    if capabilities in ((90,), (120,)) and not request.config.option.sweep:
        pytest.skip("needs --sweep")
    offline.in_fresh_process(compile_first_choices, capabilities)


def test_every_kernel_can_be_sent_to_a_worker():
    found = targets.choices(90).values()
    kernels = {kernel for candidates in found for some in candidates.values() for kernel in some}
    assert len(kernels) > 1000
    for kernel in kernels:
        sent = pickle.loads(pickle.dumps(kernel))
        assert (sent, sent.kernel) == (kernel, kernel.kernel)
