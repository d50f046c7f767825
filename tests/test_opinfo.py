"""PyTorch's own samples and error inputs for the six functions, from the installed torch."""

import pytest
import torch

import torchconv

pytestmark = [
    pytest.mark.usefixtures("no_tf32"),
    pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:ComplexHalf"),
]

NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
COMMON = ["float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
DTYPES = {"cpu": [*COMMON, "int64"], "cuda": [*COMMON, "complex32"]}
# Each function's samples are dealt into this many tests, which can run side by side.
SHARES = 5
# A timed search compiles kernels for seconds, and the samples pose about a thousand problems. The
# limit keeps PyTorch's own convolution out.
UNTIMED = {"search": "heuristic", "workspace_limit": "1GiB"}
# The reference is PyTorch in 64 bits, whose own error the 64-bit dtypes cannot measure.
REFERENCE_EPS = 1e-14


@pytest.fixture(scope="module")
def opinfos():
    # Importing PyTorch's test suite would freeze the flags of `torch.backends` for good.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db
    by_name = {op.name: op for op in op_db}
    return {name: by_name[f"nn.functional.{name}"] for name in NAMES}


def samples(op, device, dtype, share):
    # They come in pairs, with and without a batch, which often pose the same problem.
    found = [s for i, s in enumerate(op.sample_inputs(device, dtype)) if i // 2 % SHARES == share]
    assert found
    return found


def evaluate(function, sample, grad, prepare=lambda t: t, **options):
    """The result, then the gradient of each tensor if there is a `grad`."""
    given = [t for t in (sample.input, *sample.args) if t is not None]
    tensors = [prepare(t).detach().requires_grad_(grad is not None) for t in given]
    result = function(*tensors, **sample.kwargs, **options)
    grads = () if grad is None else torch.autograd.grad(result, tensors, prepare(grad))
    return result.detach(), *grads


def widen(tensor):
    return tensor.to("cpu", torch.complex128 if tensor.is_complex() else torch.float64)


def check(op, sample, backward, **options):
    (result,) = evaluate(op.op, sample, None)
    grad = torch.randn_like(widen(result)).to(result) if backward else None
    with torchconv.record() as calls:
        ours = evaluate(getattr(torchconv, op.name.split(".")[-1]), sample, grad, **options)
    assert len({call.direction for call in calls}) == (3 if backward else 1)
    assert (ours[0].shape, ours[0].dtype) == (result.shape, result.dtype)
    assert ours[0].squeeze().stride() == result.squeeze().stride()

    theirs = evaluate(op.op, sample, grad)
    exact = evaluate(op.op, sample, grad, widen)
    magnitudes = evaluate(op.op, sample, grad, lambda t: widen(t).abs())
    eps = 0 if result.dtype == torch.int64 else max(torch.finfo(result.dtype).eps, REFERENCE_EPS)
    for mine, stock, right, magnitude in zip(ours, theirs, exact, magnitudes, strict=True):
        assert (mine.shape, mine.dtype) == (stock.shape, stock.dtype)
        # Twice PyTorch's error, which may be 0 by luck, and a rounding of the terms' magnitudes.
        allowed = 2 * (widen(stock) - right).abs().max() + eps * magnitude
        assert ((widen(mine) - right).abs() <= allowed).all(), sample.summary()


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param(device, dtype, marks=[pytest.mark.gpu] if device == "cuda" else [])
        for device, dtypes in DTYPES.items()
        for dtype in dtypes
    ],
)
@pytest.mark.parametrize("name", NAMES)
def test_samples_forward_and_backward(opinfos, name, device, dtype, share):
    op = opinfos[name]
    assert op.supported_dtypes(device) <= {getattr(torch, known) for known in DTYPES[device]}
    for sample in samples(op, device, getattr(torch, dtype), share):
        check(op, sample, dtype != "int64", **(UNTIMED if device == "cuda" else {}))


@pytest.mark.gpu
@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("name", NAMES)
def test_float16_samples_forward_with_the_default_search(opinfos, name, share):
    for sample in samples(opinfos[name], "cuda", torch.float16, share):
        check(opinfos[name], sample, backward=False)


def test_error_inputs(opinfos, device):
    errors = [
        (name, error)
        for name, op in opinfos.items()
        if op.error_inputs_func
        for error in op.error_inputs(device)
    ]
    assert errors
    for name, error in errors:
        sample = error.sample_input
        with pytest.raises(error.error_type, match=error.error_regex):
            getattr(torchconv, name)(sample.input, *sample.args, **sample.kwargs)
