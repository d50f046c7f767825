"""Which tilings of each kernel are worth timing for a layer, by name, the likeliest first.

Blocks stay resident, so a grid does best when it just fills the multiprocessors. A poor estimate of
how many fit costs only time, but a tiling that is over the target's shared memory is lost.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from torchconv.errors import Refusal
from torchconv.kernels.common.pipeline import RESERVE
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.kernels.thin import contract, correlate, expand, slab, slide, walk, window
from torchconv.kernels.thin.layer import Layer
from torchconv.kernels.thin.walk import Tile

_STAGING = 16 * 1024  # bytes, at most, through which a tile changes its layout
# Up to this many single loads for each window cost less than a pass that pads the thin tensor.
_FEW_LOADS = 32
_MOST_WEIGHTS = 96 * 1024  # bytes of a block whose windows slide


def for_expand(layer: Layer) -> dict[str, expand.Tiling]:
    form = layer.form

    def tiling(padded: bool, tile: Tile) -> expand.Tiling:
        # Each channel's weights stay in shared memory.
        weights = window.describe(layer, padded).columns * layer.dtype.itemsize * form.parts
        while tile.channels > 16 and not _fits(layer, weights * tile.channels + _STAGING):
            tile = replace(tile, channels=tile.channels // 2)
        registers = 40 + tile.positions * (tile.channels * form.parts + 2 * form.split) // 128
        registers += _held(layer, padded, tile)
        blocks = _resident(
            layer,
            registers,
            weights * tile.channels if form.split or not layer.gpu.has_async_products else 0,
        )
        # A fifth block gains little, and costs a second wave if an epilogue takes its registers.
        return expand.Tiling(padded, tile, min(blocks, 4), consecutive=False)

    if _held(layer, True, Tile(64, 64)) > 200:
        raise Refusal("a window does not fit in registers")
    channels = _power_of_2(layer.filter.wide, 16, 64)
    elements = layer.filter.thin * layer.filter.taps
    # A short tile of few channels doesn't repay the work of finding it.
    tile = Tile(128 if channels <= 32 and elements <= _FEW_LOADS else 64, channels)
    padded, direct = tiling(True, tile), tiling(False, Tile(64, channels))
    if elements > _FEW_LOADS:
        found = {"padded": padded, "padded_runs": padded._replace(consecutive=True)}
        return found | ({"direct": direct} if elements <= 3 * _FEW_LOADS else {})
    found = {"direct": direct, "padded": padded}
    if classes := _classes(layer, 16):
        positions = 128 // form.parts
        tile = Tile(positions, _power_of_2(layer.filter.wide // classes, 16, 64), classes)
        # The tiles at a sample's ends are slow, and many blocks even that out.
        found = {
            "aligned": expand.Tiling(False, tile, 12, consecutive=False),
            "direct": expand.Tiling(False, Tile(positions, channels), 24, consecutive=False),
        }
    return found


def for_slide(layer: Layer) -> slide.Tiling:
    shape, wide, itemsize = slab.describe(layer), layer.filter.wide, layer.dtype.itemsize
    form, words = layer.form, shape.columns * itemsize // 8

    def held(channels: int, keeps_sums: bool) -> int:
        """Registers, for a strip of 64 positions. A load of any size takes a whole one."""
        kept = (shape.count - 1) * (channels // 2 if keeps_sums else words)
        second_sums = channels // 2 * (shape.count if keeps_sums else 1) * (form.parts - 1)
        loads = words * shape.vector // shape.loaded
        return words + kept + channels // 2 + loads + second_sums + form.split

    whole = cdiv(wide, 16) * 16 if wide <= 96 else 64
    orders: tuple[bool, ...] = (False, True) if words <= whole // 2 else (True,)
    if shape.lead:
        # Kept sums let a NaN in those rows through, which only a stem's large filter is worth.
        orders = (False, True) if layer.filter.thin <= 4 else (False,)
    choices = [(whole, 200), (min(whole, 32), 200)]  # channels, and the most registers
    if form.split or not _fits(layer, _MOST_WEIGHTS + _STAGING):
        # Split operands or little shared memory are no reason to lose a layer.
        choices.append((16, 256 if form.split else 200))
    for (channels, most), keeps_sums in itertools.product(choices, orders):
        weights, registers = shape.count * shape.columns * channels, held(channels, keeps_sums)
        shared = weights * itemsize * form.parts
        if registers <= most and shared <= _MOST_WEIGHTS and _fits(layer, shared + _STAGING):
            break
    else:
        raise Refusal("its rows or its weights do not fit on the chip")
    strips = 2 if registers <= 64 else 1
    offsets = 0 if shape.in_whole_turns else shape.columns // (2 * shape.loaded)
    registers = min(40 + strips * registers + offsets, 256)
    blocks = min(_resident(layer, registers, shared + 8192), 4)
    tile = slide.Tile(shape, 64 * strips, channels, keeps_sums, arranged=weights > 4096)
    # Prefetching repays its registers only where a step reads several new rows.
    return slide.Tiling(tile, blocks, ahead=3 if shape.stride[0] > 1 else 0)


def for_correlate(layer: Layer) -> dict[str, correlate.Tiling]:
    def tiling(padded: bool, positions: int, most: int, classes: int = 1) -> correlate.Tiling:
        whole, form, itemsize = window.describe(layer, padded), layer.form, layer.dtype.itemsize
        positions = 64 if form.split else positions
        # Hopper's tensor cores take no fewer than 64 rows.
        tile, columns = Tile(positions, 64, classes), _power_of_2(whole.columns, 16, most)
        held = _held(layer, padded, tile) * columns // whole.columns
        stages = 4 if positions == 64 and columns <= 32 else 3
        stage, windows = (positions * n * itemsize for n in (tile.channels, columns * form.parts))
        # A tile whose ends are masked in registers takes one more buffer.
        idle = not layer.gpu.has_async_products and classes == 1 and not form.split
        while stages > 2 and not _fits(layer, (stages - idle) * stage + windows):
            stages -= 1
        registers = 40 + (columns // 2 + held) * form.parts + 2 * form.split
        resident = min(_resident(layer, registers, stages * stage + windows), 4)
        return correlate.Tiling(padded, tile, columns, resident, stages)

    elements, most = layer.filter.thin * layer.filter.taps, 256 // layer.dtype.itemsize
    if elements > 1024:
        raise Refusal("its windows are too large")
    if elements > _FEW_LOADS:
        found = {"padded": tiling(True, 64, most)}
        if window.describe(layer, True).columns > most:
            found["padded_broad"] = tiling(True, 64, 2 * most)
        else:
            found["padded_long"] = tiling(True, 128, most)
        return found
    found = {"direct": tiling(False, 64, most), "padded": tiling(True, 128, most)}
    if classes := _classes(layer, 32):
        found = {"aligned": tiling(False, 128, most, classes), "direct": found["direct"]}
    return found


def for_contract(layer: Layer) -> dict[str, contract.Tiling]:
    strip, itemsize = contract.describe(layer), layer.dtype.itemsize
    form, gpu = layer.form, layer.gpu
    sums, lookups = strip.slots * strip.products, strip.lines * strip.phases * strip.terms
    depth = strip.planes * strip.chunks * strip.chunk
    if sums > 256 or lookups > 128 or strip.planes * strip.chunks > 16 or depth > 512:
        raise Refusal("its sums or its weights do not fit on the chip")

    # Asynchronous copies move no less than an aligned word.
    run = layer.filter.wide if layer.filter.channels_last else layer.wide_size[2]
    in_words = run * itemsize % 4 == 0

    def tilings(columns: int, warps: int) -> Iterator[contract.Tiling]:
        """Those that fit. With fewer lines to a block, more blocks read each row."""
        for lines in (strip.lines >> n for n in range(strip.lines.bit_length())):
            part = contract.describe(layer, lines, form.split or 128)
            sums, lookups = part.slots * part.products, part.lines * part.phases * part.terms
            if form.split and sums > 64 and lines > 1:
                continue  # Its second set of sums would not fit in registers.
            weights, stage = depth * sums * itemsize * form.parts, depth * columns * itemsize
            fixed = weights + columns * part.products * 4
            most = min(max((160 * 1024 - fixed) // stage, 1), 3) if in_words else 1
            registers = 48 + columns * (sums * form.parts + lookups) // (32 * warps) * 4 // 5
            for stages in range(most, 0, -1):
                pipelined = fixed + (stages - 1 + gpu.has_async_products) * stage
                alone = max(fixed, weights + part.chunk * columns * itemsize * form.parts)
                if _fits(layer, pipelined if stages > 1 else alone):
                    resident = _resident(
                        layer, (registers + 2 * form.split) * warps // 4, fixed + stages * stage
                    )
                    yield contract.Tiling(part, columns, warps, resident, stages)

    found = {"strips": next(tilings(64, 4), None)}
    if depth * itemsize <= 512:
        found["broad_strips"] = next(tilings(128, 4 if sums * form.parts <= 32 else 8), None)
    if not any(found.values()):
        raise Refusal("its weights do not fit in shared memory")
    return {name: tiling for name, tiling in found.items() if tiling}


def _classes(layer: Layer, least: int) -> int:
    """How many classes of alignment the channels fall in, if several with `least` channels each."""
    classes, wide = walk.classes(layer), layer.filter.wide
    return classes if classes > 1 and wide % classes == 0 and wide >= least * classes else 0


def _held(layer: Layer, padded: bool, tile: Tile) -> int:
    """The registers that a thread needs for its share of a tile's windows, and their offsets."""
    shape = window.describe(layer, padded)
    loads = shape.columns // (4 * shape.vector)
    # A masked load has a register to itself.
    values = loads * shape.vector * tile.positions // 32
    return loads + (values // shape.word if padded else values)


def _fits(layer: Layer, shared_bytes: int) -> bool:
    return shared_bytes + RESERVE <= layer.gpu.shared_bytes


def _resident(layer: Layer, registers: int, shared_bytes: int) -> int:
    """How many blocks of 128 threads fit on a multiprocessor."""
    gpu = layer.gpu
    return max(
        min(gpu.registers // (128 * registers), gpu.shared_bytes // (shared_bytes + 1024)), 1
    )


def _power_of_2(size: int, least: int, most: int) -> int:
    return min(max(next_power_of_2(size), least), most)
