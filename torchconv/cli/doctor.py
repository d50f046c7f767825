"""`torchconv doctor`."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import click
import torch

import torchconv
from torchconv import kernels
from torchconv.errors import Refusal
from torchconv.jit import extension, versions
from torchconv.runtime import native
from torchconv.text import wording
from torchconv.tuning import cache


@dataclass(frozen=True)
class Finding:
    found: str
    problem: str | None = None


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
def doctor(as_json: bool) -> None:
    """Check torch, CUDA, cuDNN, the GPU and the extension. Exits with 1 if something is wrong."""
    checks: dict[str, Callable[[], Finding]] = {
        "torchconv": _torchconv,
        "torch": _torch,
        "CUDA": _cuda,
        "GPU": _gpus,
        "extension": _extension,
        "warm calls": _warm_calls,
        "Triton": _triton,
        "cache": _cache,
        "self-test": _self_test,
        # Last, as cuDNN loads most of itself on first use.
        "cuDNN": _cudnn,
    }
    findings = {name: _attempt(check) for name, check in checks.items()}
    problems = {name: finding.problem for name, finding in findings.items() if finding.problem}
    if as_json:
        click.echo(json.dumps({name: asdict(found) for name, found in findings.items()}, indent=2))
    else:
        for name, finding in findings.items():
            click.echo(f"{name:<11}{finding.found}")
        click.echo()
        for name, problem in problems.items():
            click.secho(f"Problem with {name}: {problem}", fg="red")
        if not problems:
            click.echo("No problems found.")
    raise SystemExit(1 if problems else 0)


def _attempt(check: Callable[[], Finding]) -> Finding:
    """A broken installation can raise anything, and the other checks still have to run."""
    try:
        return check()
    except Exception as error:
        return Finding("failed", str(error) or type(error).__name__)


def _has_gpu() -> bool:
    return torch.cuda.is_available() and torch.version.hip is None


def _torchconv() -> Finding:
    system = f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"
    return Finding(f"{torchconv.__version__} in {Path(torchconv.__file__).parent} ({system})")


def _torch() -> Finding:
    return Finding(f"{torch.__version__} in {Path(torch.__file__).parent}")


def _cuda() -> Finding:
    driver = Path("/proc/driver/nvidia/version")
    match = re.search(r" (\d+\.\d[\d.]*) ", driver.read_text()) if driver.exists() else None
    built = f"torch is built for {torch.version.cuda or 'none'}"
    found = built + (f"; driver {match[1]}" if match else "")
    if match and torch.version.cuda is None:
        return Finding(found, "this machine has an NVIDIA driver. Install a CUDA build of torch.")
    if match and not _has_gpu() and "CUDA_VISIBLE_DEVICES" not in os.environ:
        cause = f"Driver {match[1]} may be too old for CUDA {torch.version.cuda}."
        return Finding(found, f"this machine has an NVIDIA driver, and torch finds no GPU. {cause}")
    return Finding(found)


def _gpus() -> Finding:
    if not _has_gpu():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hidden = "" if visible is None else f" (CUDA_VISIBLE_DEVICES={visible!r})"
        return Finding(f"no NVIDIA GPU{hidden}, so only the aten and matmul backends run")
    gpus = [torch.cuda.get_device_properties(i) for i in range(torch.cuda.device_count())]
    found = "; ".join(
        f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, {wording.size(gpu.total_memory)}"
        for gpu in gpus
    )
    built = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()]
    if any(10 * gpu.major + gpu.minor < min(built, default=0) for gpu in gpus):
        return Finding(found, f"this torch needs compute capability {min(built) / 10} or later")
    return Finding(found)


def _extension() -> Finding:
    try:
        return Finding(extension.load().__file__)
    except RuntimeError as error:
        if _has_gpu():
            return Finding("not loaded", str(error))
        return Finding(f"not loaded, which matters only with a GPU: {error}")


def _warm_calls() -> Finding:
    if native.load():
        return Finding(f"native path, {native.module.__file__}")
    return Finding(f"Python path, as {native.binary.why_not()}")


def _triton() -> Finding:
    try:
        found = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        found = "no package of that name"
    try:
        kernels.require(torch.device("cuda" if _has_gpu() else "cpu"))
    except Refusal as refusal:
        return Finding(f"{found}; no kernel of torchconv's own runs: {refusal}")
    return Finding(found)


def _cache() -> Finding:
    folder = cache.directory()
    if not cache.enabled():
        return Finding(f"{folder}, switched off by TORCHCONV_CACHE")
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return Finding(f"{folder}, not writable: each process tunes anew. See TORCHCONV_CACHE_DIR.")
    return Finding(f"{folder}, {wording.count(len(cache.entries()), 'entry', 'entries')}")


def _self_test() -> Finding:
    """Small integers, so that any precision gives the exact result."""
    device, algorithm = ("cuda", "implicit_precomp_gemm") if _has_gpu() else ("cpu", "aten")
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randint(-3, 4, (8, 8, n, n), generator=generator).float() for n in (9, 3))
    result = torchconv.conv2d(x.to(device), w.to(device), algorithm=algorithm, search="heuristic")
    right = torch.equal(result.cpu().double(), torch.conv2d(x.double(), w.double()))
    return Finding(f"{algorithm} ran on {device}", None if right else "its result was wrong")


def _cudnn() -> Finding:
    if not torch.backends.cudnn.is_available() or torch.version.hip:
        return Finding("none in this build of torch")
    version = versions.cudnn()
    folders = extension.cudnn_folders()
    found = wording.version(version) + (f" from {' and '.join(folders)}" if folders else "")
    if len(folders) > 1:
        remedy = "Take all but torch's own out of LD_LIBRARY_PATH and LD_PRELOAD."
        return Finding(found, f"parts of more than one cuDNN are loaded. {remedy}")
    if version // 10000 != 9:
        return Finding(found, "torchconv needs cuDNN 9")
    return Finding(found)
