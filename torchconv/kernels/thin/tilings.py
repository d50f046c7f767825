"""Which tilings of each kernel are worth timing for a layer, by name, the likeliest first."""

import triton

from torchconv.errors import Refusal
from torchconv.kernels.thin import contract, correlate, expand, walk, window
from torchconv.kernels.thin.layer import Layer


def _channels(layer: Layer, most: int) -> int:
    return min(max(triton.next_power_of_2(layer.filter.wide), 16), most)


def _name(kernel, tiling):
    return (
        kernel
        + "_"
        + "_".join(
            "x".join(map(str, vars(v).values())) if isinstance(v, walk.Tile) else str(int(v))
            for v in tiling
        )
    )


def _window_bytes(layer: Layer, padded: bool) -> int:
    return window.describe(layer, padded).columns * layer.dtype.itemsize


def for_expand(layer: Layer) -> dict[str, expand.Tiling]:
    if _window_bytes(layer, True) > 1280:
        raise Refusal("a window does not fit in registers")
    T, c = (lambda p, n, c, b, k=1: expand.Tiling(p, walk.Tile(n, c, k), b)), _channels(layer, 64)
    found = [
        T(True, 64, c, 4),
        T(True, 128, c, 4 if _window_bytes(layer, True) < 256 else 2),
        T(True, 64, c, 3),
        T(True, 64, c, 12),
    ]
    if _window_bytes(layer, False) <= 200:
        found += [T(False, 64, c, 4), T(False, 64, c, 12)]
    if _window_bytes(layer, False) <= 64:
        found += [
            T(False, 128, c, 4),
            T(False, 128, c, 24),
            T(False, 256, 32, 12)
            if c <= 32 or not layer.filter.channels_last
            else T(False, 64, _channels(layer, 128), 12),
        ]
    k = walk.classes(layer)
    if k > 1 and layer.filter.wide % (8 * k) == 0 and _window_bytes(layer, False) <= 200:
        c = min(max(triton.next_power_of_2(layer.filter.wide // k), 16), 64)
        found += [T(False, 128, c, 3, k), T(False, 128, c, 12, k), T(False, 64, c, 4, k)]
    return {_name("expand", t): t for t in found}


def for_correlate(layer: Layer) -> dict[str, correlate.Tiling]:
    if _window_bytes(layer, True) > 640:
        raise Refusal("a window does not fit in registers")
    T, c = (lambda p, n, c, b, s, k=1: correlate.Tiling(p, walk.Tile(n, c, k), b, s)), 64
    found = [T(True, 64, c, 2, 3), T(True, 64, c, 3, 3), T(True, 64, c, 4, 3)]
    if _window_bytes(layer, True) <= 256:
        found += [T(True, 128, c, 2, 3), T(True, 128, c, 4, 3)]
    if _window_bytes(layer, False) <= 200:
        found += [T(False, 64, c, 4, 4)]
    if _window_bytes(layer, False) <= 64:
        found += [
            T(False, 128, c, 3, 3),
            T(False, 128, c, 4, 3),
            T(False, 64, _channels(layer, 128), 4, 3),
            T(False, 128, _channels(layer, 128), 3, 3),
        ]
    k = walk.classes(layer)
    if k > 1 and layer.filter.wide % (8 * k) == 0 and _window_bytes(layer, False) <= 200:
        found += [T(False, 128, c, 3, 3, k), T(False, 128, c, 4, 3, k)]
    return {_name("correlate", t): t for t in found}


def for_contract(layer: Layer) -> dict[str, contract.Tiling]:
    strip = contract.describe(layer)
    if (
        strip.slots * strip.products > 256
        or strip.lines * strip.phases * strip.terms > 128
        or strip.planes * strip.chunks > 16
    ):
        raise Refusal("its sums do not fit in registers")
    T = contract.Tiling
    found = [
        T(64, 4, 4, 3),
        T(128, 8, 2, 3),
        T(64, 4, 2, 3),
        T(64, 4, 12, 3),
        T(128, 8, 6, 3),
        T(64, 4, 4, 2),
        T(128, 8, 1, 3),
        T(64, 4, 3, 3),
        T(64, 4, 6, 3),
    ]
    if strip.slots * strip.products <= 96:
        found += [T(128, 4, 2, 3), T(128, 4, 4, 3)]
    return {_name("contract", t): t for t in found}
