"""Turns option values, as people write them, into one canonical spelling."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from torchconv.problem import DIRECTIONS

# In the order of cuDNN's enums.
CLASSIC_ALGORITHMS = {
    "forward": (
        *("implicit_gemm", "implicit_precomp_gemm", "gemm", "direct"),
        *("fft", "fft_tiling", "winograd", "winograd_nonfused"),
    ),
    "grad_input": ("algo_0", "algo_1", "fft", "fft_tiling", "winograd", "winograd_nonfused"),
    "grad_weight": (
        *("algo_0", "algo_1", "fft", "algo_3"),
        *("winograd", "winograd_nonfused", "fft_tiling"),
    ),
}
CLASSIC_NAMES = tuple(dict.fromkeys(n for names in CLASSIC_ALGORITHMS.values() for n in names))

_SYNONYMS = {
    "float32": ("fp32", "f32", "float", "single", "ieee"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "tf32": ("tfloat32", "tensorfloat32"),
    "nchw": ("ncl", "ncw", "ncdhw", "channels_first", "contiguous", "contiguous_format"),
    "nhwc": ("nlc", "nwc", "ndhwc", "channels_last", "channels_last_3d"),
}
_CANONICAL = {synonym: word for word, synonyms in _SYNONYMS.items() for synonym in synonyms}

Parser = Callable[[str, Any], Any]


def _word(value: object) -> str:
    return str(value).strip().lower().removeprefix("torch.")


def _invalid(name: str, value: object, valid: str) -> ValueError:
    return ValueError(f"{name}={value!r} is not valid. Use {valid}.")


def _one_of(*words: str) -> Parser:
    def parse(name: str, value: object) -> str:
        word = _word(value).replace("-", "_")
        word = _CANONICAL.get(word, word)
        if word not in words:
            raise _invalid(name, value, "one of " + ", ".join(map(repr, words)))
        return word

    return parse


def _switch(name: str, value: object) -> str | bool:
    meanings: dict[str, str | bool] = {"true": True, "1": True, "false": False, "0": False}
    meanings["auto"] = "auto"
    if _word(value) not in meanings:
        raise _invalid(name, value, "'auto', True or False")
    return meanings[_word(value)]


def _algorithm(name: str, value: object) -> str:
    word = _word(value)
    if re.fullmatch(r"\w+:\S+", word):
        return word
    word = word.replace("-", "_")
    word = re.sub(r"^cudnn_convolution_(fwd|bwd_data|bwd_filter)_(algo_(?!\d))?", "", word)
    if word not in ("auto", "aten", *CLASSIC_NAMES):
        names = ", ".join(map(repr, ("auto", "aten", *CLASSIC_NAMES)))
        raise _invalid(name, value, f"one of {names}, or a 'backend:name' as record() shows it")
    return word


def _byte_count(name: str, value: object) -> str | int:
    word = _word(value)
    if word in ("auto", "unlimited"):
        return word
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) >= 0:
        return "unlimited" if math.isinf(value) else int(float(value))
    if size := re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b|bytes?)?", word):
        number, prefix, binary = size.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        return int(Decimal(number) * (1024 if binary else 1000) ** power)
    raise _invalid(name, value, "'auto', 'unlimited', a number of bytes or a size such as '256MiB'")


def _per_direction(parse_one: Parser) -> Parser:
    def parse(name: str, value: object) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            word = parse_one(name, value)
            return dict.fromkeys(DIRECTIONS if word == "auto" else ["forward"], word)
        if any(_word(key) not in DIRECTIONS for key in value):
            raise _invalid(name, value, "the keys " + ", ".join(map(repr, DIRECTIONS)))
        return {_word(k): parse_one(f"{name}[{k!r}]", v) for k, v in value.items() if v is not None}

    return parse


_PARSERS: dict[str, Parser] = {
    "algorithm": _per_direction(_algorithm),
    "search": _one_of("auto", "quick", "heuristic", "exhaustive"),
    "layout": _one_of("auto", "nchw", "nhwc"),
    "precision": _one_of("auto", "float32", "tf32", "float16", "bfloat16"),
    "accumulate": _per_direction(_one_of("auto", "float32", "float16")),
    "tensor_cores": _switch,
    "workspace_limit": _byte_count,
    "deterministic": _switch,
    "transforms": _switch,
}


def canonical(options: Mapping[str, object]) -> dict[str, Any]:
    """The options as JSON values. Those that are None are left out, so that they inherit."""
    for name, value in options.items():
        if name not in _PARSERS:
            raise TypeError(
                f"{name}={value!r} is not an option. The options are {', '.join(_PARSERS)}."
            )
    return {
        name: _PARSERS[name](name, value) for name, value in options.items() if value is not None
    }
