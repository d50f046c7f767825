"""Imports go one way, from what users call down to plain values."""

import ast
from pathlib import Path

import torchconv

ROOT = Path(torchconv.__file__).parent
# Each may import those after it.
FLOW = (
    *("__main__", "cli", "reports", "model", "quantized", "nn", "functional", "frontend"),
    *("runtime", "tuning", "backends", "kernels", "jit", "text"),
    *("activations", "rounding", "policy", "config", "spelling", "memory_problem", "chain"),
    *("problem", "symbols", "errors", "_torch"),
)
# These gather the public names, from wherever they are.
FACADES = {ROOT / "__init__.py", ROOT / "quantized" / "__init__.py"}


def imported(path):
    """The package's top-level modules and folders that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("torchconv."))


def test_no_import_runs_against_the_flow():
    against = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in sorted({*ROOT.rglob("*.py")} - FACADES)
        for name in imported(path)
        if FLOW.index(name) < FLOW.index(path.relative_to(ROOT).parts[0].removesuffix(".py"))
    ]
    assert not against
