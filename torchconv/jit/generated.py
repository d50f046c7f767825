"""Makes Triton kernels of source that was written at run time."""

from __future__ import annotations

import functools
import hashlib
import importlib
import linecache
import re
from typing import Any

import triton


@functools.cache
def kernel(module: str, source: str) -> Any:
    """`source` is one function, which sees the names of `module`, and is renamed after its text.

    Its `origin` holds these arguments, from which another process makes the same kernel.
    """
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    head = re.match(r"def (\w+)", source)
    assert head
    name, file = f"{head[1]}_{digest}", f"<torchconv {digest}>"
    text = f"def {name}{source[head.end() :]}"
    # Triton reads a function's source through `inspect`.
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    names = dict(vars(importlib.import_module(module)))
    exec(compile(text, file, "exec"), names)
    made = triton.jit(names[name])
    made.origin = module, source
    return made
