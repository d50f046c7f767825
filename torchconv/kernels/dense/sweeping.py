"""A forward pass or an input gradient, from its launches."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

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
    image: Operand
    energy: Operand
    products: Operand | None

    @property
    def scratch(self) -> list[Operand]:
        return [operand for operand in self[3:] if isinstance(operand, Operand)]


def prepare(
    problem: Problem, step: int, tiling: Tiling, form: Form
) -> tuple[Routine, list[Operand]]:
    """For packed tensors and a channels-last weight. Also gives the scratch at its peak."""
    sweep, device = Sweep.of(problem.geometry, problem.direction, 1), problem.device
    rows, transform = Rows.of(sweep, step), winograd.transform(step)
    mirrored, marked = problem.direction == "grad_input", sweep.outputs
    if step == 1:
        slabs, marked = [_slab(problem, rows, transform, tiling)], tiling.width
    else:
        row_bytes = 2 * sweep.inputs + problem.dtype.itemsize * sweep.outputs
        count = cdiv(transform.products * rows.total * row_bytes, SLAB_BYTES)
        slabs = [_slab(problem, some, transform, tiling) for some in rows.slabs(step, count)]

    add_squares, squares = scales.sums_of_squares(
        problem.weight, int(mirrored), 128 if mirrored else 32, device
    )
    pack_weight, filters = pack.weight(
        device, problem.weight, rows, squares.shape[0], transform.filter, tiling.split, mirrored
    )
    sample = scales.of_samples(problem.source, device)
    mend = repair.prepare(problem, rows, marked, form, with_energy=step == 1)
    shared = [squares, filters, _floats(2 * sweep.outputs), _floats(sweep.batch)]
    shared.append(repair.marks_for(rows, marked))

    def routine(inputs: Inputs, outputs: Outputs) -> None:
        source, weight, _, bias, residual = inputs[:5]
        squares, filters, by_channel, by_sample, marks = (t.empty(device) for t in shared)
        add_squares(weight, squares)
        pack_weight(weight, squares, filters, by_channel)
        sample(source, by_sample)
        epilogue = by_channel, by_sample, bias, residual, marks
        for slab in slabs:
            image, energy = slab.image.empty(device), slab.energy.empty(device)
            slab.pack(source, by_sample, image, energy)
            if slab.products and slab.finish:
                slab.multiply(image, filters, products := slab.products.empty(device))
                slab.finish(products, energy, *epilogue, outputs.result)
                image = energy = products = None  # type: ignore[assignment]
            else:
                slab.multiply(image, filters, outputs.result, *epilogue)
        mend(source, weight, bias, residual, marks, energy, outputs.result)

    return routine, [*shared, *slabs[0].scratch]


def _slab(problem: Problem, rows: Rows, transform: winograd.Transform, tiling: Tiling) -> _Slab:
    sweep, step = rows.sweep, transform.step
    gains = zip(
        transform.gains(transform.result), winograd.mean_squares(transform.filter), strict=True
    )
    pack_image, image = pack.image(
        problem.device,
        problem.source,
        rows,
        sweep.source,
        sweep.padding,
        transform.image,
        step,
        tiling.split,
        tuple(back * filter for back, filter in gains),
    )
    products = back = None
    if step > 1:
        # A float32 result that is much larger than its terms is more exact than any float16.
        dtype = torch.float32 if problem.dtype == torch.float32 else torch.float16
        shape = transform.products, rows.segments[0], multiply.rows_of_products(rows, tiling)
        products = Operand.packed((*shape, sweep.outputs), "nchw", dtype)
        back = finish.prepare(problem, rows, transform, products)
    run = multiply.prepare(problem, rows, tiling, products, transform.products)
    return _Slab(pack_image, run, back, image, _floats(rows.total), products)


def _floats(count: int) -> Operand:
    return Operand.packed((count,), "nchw", torch.float32)
