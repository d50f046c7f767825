"""A forward pass or an input gradient, from its launches."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchconv.kernels.common.products import Form
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.dense import finish, multiply, pack, repair, scales, winograd
from torchconv.kernels.dense.rows import Rows
from torchconv.kernels.dense.tilings import Tiling
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.problem import Inputs, Operand, Outputs, Problem, Routine

# Winograd's copy and products are made for one slab of the image at a time, of about this size.
SLAB_BYTES = 384 * 2**20


class _Slab(NamedTuple):
    pack: Callable[..., None]
    multiply: Callable[..., None]
    finish: Callable[..., None] | None
    filters: Operand
    image: Operand
    energy: Operand
    products: Operand | None


def prepare(
    problem: Problem, steps: winograd.Steps, tiling: Tiling, form: Form
) -> tuple[Routine, list[Operand]]:
    """For packed tensors and a channels-last weight. Also gives the scratch at its peak."""
    sweep, device = Sweep.of(problem.geometry, problem.direction, 1), problem.device
    rows, transform = Rows.of(sweep, steps), winograd.transform(steps)
    axis = int(problem.direction == "grad_input")
    survey, squares = scales.survey(device, problem.weight, axis, problem.source)
    if is_direct := steps == winograd.DIRECT:
        pieces, marked = [rows], tiling.width
    else:
        row_bytes = 2 * sweep.inputs + problem.dtype.itemsize * sweep.outputs
        count = cdiv(transform.products * rows.total * row_bytes, SLAB_BYTES)
        pieces, marked = rows.slabs(steps[0], count), finish.marked(problem, rows, transform)
    slabs = [_slab(problem, one, transform, tiling, squares.shape[0], marked) for one in pieces]
    mend = repair.prepare(problem, rows, marked, form, with_energy=is_direct)
    shared = [squares, slabs[0].filters, _floats(2 * sweep.outputs), _floats(sweep.batch)]
    shared += (
        repair.marks_for(rows, marked),
        Operand.packed((pack.FLAGS.value,), "nchw", torch.int32),
    )

    def routine(inputs: Inputs, outputs: Outputs) -> None:
        source, weight, _, bias, residual = inputs[:5]
        squares, filters, by_channel, by_sample, marks, flags = (t.empty(device) for t in shared)
        epilogue = by_channel, by_sample, bias, residual, marks

        def compute(slab: _Slab) -> Tensor | None:
            """Returns the energy, if the repair needs it."""
            image, energy = slab.image.empty(device), slab.energy.empty(device)
            slab.pack(source, by_sample, image, energy, weight, squares, filters, by_channel, flags)
            if not (slab.products and slab.finish):
                slab.multiply(flags, image, filters, outputs.result, *epilogue)
                return energy
            slab.multiply(flags, image, filters, products := slab.products.empty(device))
            slab.finish(products, energy, *epilogue, outputs.result)
            return None

        survey(weight, squares, source, by_sample)
        *_, energy = map(compute, slabs)
        mend(source, weight, bias, residual, marks, energy, outputs.result)

    largest = slabs[0]
    return routine, [*shared, *filter(None, (largest.image, largest.energy, largest.products))]


def _slab(
    problem: Problem,
    rows: Rows,
    transform: winograd.Transform,
    tiling: Tiling,
    parts: int,
    marked: int,
) -> _Slab:
    copy, image, filters = pack.with_weight(problem, rows, transform, tiling.split, parts)
    products = back = None
    if transform.products > 1:
        # A float32 result that is much larger than its terms is more exact than any float16.
        dtype = torch.float32 if problem.dtype == torch.float32 else torch.float16
        shape = transform.products, rows.segments[0], multiply.rows_of_products(rows, tiling)
        products = Operand.packed((*shape, rows.sweep.outputs), "nchw", dtype)
        back = finish.prepare(problem, rows, transform, products, marked)
    run = multiply.prepare(problem, rows, tiling, products)
    return _Slab(copy, run, back, filters, image, _floats(rows.total), products)


def _floats(count: int) -> Operand:
    return Operand.packed((count,), "nchw", torch.float32)
