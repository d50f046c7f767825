"""The candidates that our own families have to offer for each problem of the conformance tests.

expected.json lists those that the interpreter and an H100 or H200 have in common. A name may hold
`*`. A new case fails until it has an entry, and the failure gives one to look over and add.
"""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

from torchconv.backends import rules

CANDIDATES = json.loads(Path(__file__).with_suffix(".json").read_text())
_FAMILIES = ("thin", "grouped", "depthwise", "eight_bit", "rewrite", "split", "fft", "dense")
_OURS = re.compile(
    r"dense:|(split:\w+:)?((thin|grouped|depthwise|eight_bit|fft):|rewrite:\w+_grouped)"
)


def is_ours(name):
    return bool(_OURS.match(name))


def key(family, problem, policy):
    """Family, pass, precision, layouts given and asked for, geometry, and what counts as large."""
    geometry, tensors = problem.geometry, problem.factors
    layout = "nchw" if all("nchw" in tensor.layouts for tensor in tensors) else "nhwc"
    shapes = geometry.input, geometry.weight, geometry.stride, geometry.padding, geometry.dilation
    words = [family, problem.direction, policy.precision, layout, policy.layout or "auto"]
    words += ["x".join(map(str, shape)) for shape in shapes]
    return " ".join(words + [str(rules.LARGE_BYTES["cuda"])] * (family == "split"))


def missing(entry, names):
    wanted = CANDIDATES[entry].split()
    return [pattern for pattern in wanted if not any(fnmatchcase(n, pattern) for n in names)]


def check(family, problem, policy, names):
    if family not in _FAMILIES:
        return
    entry, ours = key(family, problem, policy), " ".join(dict.fromkeys(filter(is_ours, names)))
    assert entry in CANDIDATES, f'expected.json lacks "{entry}": "{ours}"'
    assert not missing(entry, names), f"{missing(entry, names)} are not offered for {entry}"
