"""Convolutions in which every channel has a filter of its own, or a few.

`direct` kernels hold the filter in registers and serve both layouts. In NCHW, tensor cores can take
each of the filter's rows as a banded matrix: `stacked` kernels do so for middling filters, and
`banded` ones for large filters. Both spread a NaN or an infinity beyond the filter's reach.
With layout="nhwc", a large filter still gets these two, on a copy with a plane for each channel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from torchconv import kernels
from torchconv.backends import rules, staging, uneven
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import Layout, Problem, Routine

if TYPE_CHECKING:
    from torchconv.kernels.common.products import Form
    from torchconv.kernels.depthwise.bands import Tile
    from torchconv.kernels.depthwise.strips import Shape

NAME = "depthwise"
takes_uneven = uneven.has_taps_where_uneven

Prepare = Callable[..., tuple[Routine, int]]

_QUICK_KERNELS = 2  # Triton parses them one at a time, since that holds the GIL.


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    geometry = problem.geometry
    if geometry.weight[1] > 1:
        raise Refusal("it needs one input channel in each group")
    if geometry.weight[0] > geometry.groups == 1:
        raise Refusal("with one input channel it needs one output channel")
    _require_arithmetic(problem, policy, tensor_cores=bool(policy.tensor_cores))
    kernels.require(problem.device)
    rules.require_32_bit_indexes(problem)
    from torchconv.backends.depthwise import configurations
    from torchconv.kernels.common.products import Form

    form = Form.of(problem, policy.precision)
    large = math.prod(geometry.filter) > configurations.LARGE
    layouts = policy.layouts(problem)
    # The layout that a candidate serves, and the one that its kernel reads.
    ways: list[tuple[Layout, Layout]] = [(layout, layout) for layout in layouts]
    if large and "nchw" not in layouts:
        ways.append(("nhwc", "nchw"))
    allowed, refusal = [], Refusal("it has no kernel for this filter in this layout")
    for layout, read in ways:
        inner = staging.inner_problem(problem, read, policy.dtype, fused=True)
        for configuration in configurations.likeliest_first(inner, read, form):
            if read != layout and configuration.kind == "direct":
                continue
            try:
                _require_arithmetic(problem, policy, configuration.kind != "direct")
            except Refusal as error:
                refusal = error
            else:
                allowed.append((layout, inner, configuration))
    if not allowed:
        raise refusal

    compiled: list[object] = []
    for layout, inner, configuration in allowed:
        # Only tensor cores can make up for a change of layout.
        likely = layout == allowed[0][0] or (configuration.kind != "direct" and large)
        if likely and configuration.kernel not in compiled:
            compiled.append(configuration.kernel)
        quick = configuration.kernel in compiled[: _QUICK_KERNELS + (large and form.split > 0)]
        yield Candidate(
            f"{NAME}:{configuration.kind}_{configuration}",
            layout,
            Effort.QUICK if quick else Effort.EXHAUSTIVE,
            partial(_build, problem, inner, configuration, form),
        )


def _require_arithmetic(problem: Problem, policy: Policy, tensor_cores: bool) -> None:
    if tensor_cores:
        rules.require_own_products(problem, policy)
    else:
        rules.require_arithmetic(problem, policy, tensor_cores=False)


def _build(problem: Problem, inner: Problem, configuration: Shape | Tile, form: Form) -> Plan:
    from torchconv.kernels.depthwise import (
        banded,
        banded_grad_weight,
        direct,
        direct_grad_weight,
        stacked,
        stacked_grad_weight,
    )

    prepares: dict[str, tuple[Prepare, Prepare]] = {
        "direct": (direct.prepare, direct_grad_weight.prepare),
        "stacked": (partial(stacked.prepare, form=form), stacked_grad_weight.prepare),
        "banded": (
            partial(banded.prepare, form=form),
            partial(banded_grad_weight.prepare, form=form),
        ),
    }
    prepare = prepares[configuration.kind][problem.direction == "grad_weight"]
    routine, workspace_bytes = prepare(inner, configuration)
    return staging.plan(
        problem,
        inner,
        routine,
        workspace_bytes,
        tensor_cores=configuration.kind != "direct",
        deterministic=True,
        own_kernels=True,
    )
