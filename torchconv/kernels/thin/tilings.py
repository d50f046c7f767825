"""Which tilings of each kernel are worth timing for a layer, by name, the likeliest first.

Blocks stay resident, so a grid does best when it just fills the multiprocessors. A poor estimate of
registers or shared memory here costs only time.
"""

import itertools

import triton

from torchconv.errors import Refusal
from torchconv.kernels.thin import contract, correlate, expand, slab, slide, walk, window
from torchconv.kernels.thin.layer import Layer
from torchconv.kernels.thin.walk import Tile

_REGISTERS, _SHARED_BYTES = 65536, 227 * 1024  # of one multiprocessor
# Up to this many single loads for each window cost less than a pass that pads the thin tensor.
_FEW_LOADS = 32


def for_expand(layer: Layer) -> dict[str, expand.Tiling]:
    def tiling(padded: bool, tile: Tile) -> expand.Tiling:
        registers = 40 + tile.positions * tile.channels // 128 + _held(layer, padded, tile)
        # A fifth block gains little, and costs a second wave if an epilogue takes its registers.
        return expand.Tiling(padded, tile, min(_resident(registers, 0), 4), consecutive=False)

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
        tile = Tile(128, _power_of_2(layer.filter.wide // classes, 16, 64), classes)
        # The tiles at a sample's ends are slow, and many blocks even that out.
        found = {
            "aligned": expand.Tiling(False, tile, 12, consecutive=False),
            "direct": expand.Tiling(False, Tile(128, channels), 24, consecutive=False),
        }
    return found


def for_slide(layer: Layer) -> slide.Tiling:
    shape, wide, itemsize = slab.describe(layer), layer.filter.wide, layer.dtype.itemsize
    words = shape.columns * itemsize // 8

    def held(channels: int, keeps_sums: bool) -> int:
        """Registers, for a strip of 64 positions. A load of any size takes a whole one."""
        kept = (shape.count - 1) * (channels // 2 if keeps_sums else words)
        return words + kept + channels // 2 + words * shape.vector // shape.loaded

    whole = triton.cdiv(wide, 16) * 16 if wide <= 96 else 64
    orders: tuple[bool, ...] = (False, True) if words <= whole // 2 else (True,)
    if shape.lead:
        # Kept sums let a NaN in those rows through, which only a stem's large filter is worth.
        orders = (False, True) if layer.filter.thin <= 4 else (False,)
    for channels, keeps_sums in itertools.product((whole, min(whole, 32)), orders):
        weights, registers = shape.count * shape.columns * channels, held(channels, keeps_sums)
        if registers <= 200 and weights * itemsize <= 96 * 1024:
            break
    else:
        raise Refusal("its rows or its weights do not fit on the chip")
    strips = 2 if registers <= 64 else 1
    offsets = 0 if shape.in_whole_turns else shape.columns // (2 * shape.loaded)
    registers = min(40 + strips * registers + offsets, 256)
    blocks = min(_resident(registers, weights * itemsize + 8192), 4)
    tile = slide.Tile(shape, 64 * strips, channels, keeps_sums, arranged=weights > 4096)
    # Prefetching repays its registers only where a step reads several new rows.
    return slide.Tiling(tile, blocks, ahead=3 if shape.stride[0] > 1 else 0)


def for_correlate(layer: Layer) -> dict[str, correlate.Tiling]:
    def tiling(padded: bool, positions: int, most: int, classes: int = 1) -> correlate.Tiling:
        whole = window.describe(layer, padded)
        # Hopper's tensor cores take no fewer than 64 rows.
        tile, columns = Tile(positions, 64, classes), _power_of_2(whole.columns, 16, most)
        held = _held(layer, padded, tile) * columns // whole.columns
        stages = 4 if positions == 64 and columns <= 32 else 3
        shared = positions * (stages * tile.channels + columns) * layer.dtype.itemsize
        resident = min(_resident(40 + columns // 2 + held, shared), 4)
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
    sums, lookups = strip.slots * strip.products, strip.lines * strip.phases * strip.terms
    depth = strip.planes * strip.chunks * strip.chunk
    if sums > 256 or lookups > 128 or strip.planes * strip.chunks > 16 or depth > 512:
        raise Refusal("its sums or its weights do not fit on the chip")

    # Asynchronous copies move no less than an aligned word.
    run = layer.filter.wide if layer.filter.channels_last else layer.wide_size[2]
    in_words = run * itemsize % 4 == 0

    def tiling(columns: int, warps: int) -> contract.Tiling:
        fixed = depth * sums * itemsize + columns * strip.products * 4
        stage = depth * columns * itemsize
        stages = min(max((160 * 1024 - fixed) // stage, 1), 3) if in_words else 1
        registers = 48 + columns * (sums + lookups) // (32 * warps) * 4 // 5
        resident = _resident(registers * warps // 4, fixed + stages * stage)
        return contract.Tiling(columns, warps, resident, stages)

    found = {"strips": tiling(64, 4)}
    if depth * itemsize <= 512:
        found["broad_strips"] = tiling(128, 4 if sums <= 32 else 8)
    return found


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


def _resident(registers: int, shared_bytes: int) -> int:
    """How many blocks of 128 threads fit on a multiprocessor."""
    return max(min(_REGISTERS // (128 * registers), _SHARED_BYTES // (shared_bytes + 1024)), 1)


def _power_of_2(size: int, least: int, most: int) -> int:
    return min(max(triton.next_power_of_2(size), least), most)
