import itertools
import sys

import pytest
import torch

from torchconv.runtime import fingerprints


@pytest.fixture(params=["extension", "python"])
def of(request, monkeypatch):
    if request.param == "extension":
        pytest.importorskip("torchconv._C")
    else:
        monkeypatch.setitem(sys.modules, "torchconv._C", None)
    monkeypatch.setattr(fingerprints, "of", fingerprints._at_first)
    assert isinstance(fingerprints.of(torch.ones(1)), bytes) == (request.param == "extension")
    return fingerprints.of


def all_kinds(device):
    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, device=device).to(dtype)

    dtypes = [torch.float16, torch.bfloat16, torch.int16, torch.int32, torch.float64, torch.bool]
    dtypes += [torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64]
    return [
        None,
        ones(),
        ones(1),
        ones(0, 4),
        ones(4, 4),
        ones(4, 4).t(),
        ones(4, 4, 1),
        ones(2, 8),
        ones(1, 4),
        ones(1, 8)[:, :4],  # Only the stride of a dimension of size 1 differs.
        ones(1, 4).expand(4, 4),
        ones(17)[1:].view(4, 4),
        ones(18)[2:].view(4, 4),
        ones(4, 4)._neg_view(),
        torch._efficientzerotensor((4, 4), device=device),
        torch.ones(4, 4, device="meta"),
        *(ones(4, 4, dtype=dtype) for dtype in dtypes),
        *(torch.empty(4, 4, dtype=dtype, device=device) for dtype in (torch.int4, torch.uint4)),
        *([] if device.type == "cpu" else [torch.ones(4, 4)]),
    ]


def test_equal_for_tensors_of_one_kind_and_for_no_others(of, device):
    first, second = all_kinds(device), all_kinds(device)
    for (i, left), (j, right) in itertools.product(enumerate(first), enumerate(second)):
        assert (of(left) == of(right)) == (i == j), (i, j)


def test_each_place_counts(of, device):
    pairs = list(itertools.product(all_kinds(device), repeat=2))
    assert len({of(*pair) for pair in pairs}) == len(pairs)


def test_an_aligned_offset_and_a_subclass_make_no_difference(of):
    assert of(torch.ones(8)[4:]) == of(torch.nn.Parameter(torch.zeros(4)))


def test_follows_a_tensor_that_changes_in_place(of):
    tensor = torch.ones(4, 4)
    before = of(tensor)
    tensor.data = torch.ones(4, 4).t()
    assert of(tensor) != before


def test_what_has_no_memory_raises(of):
    with pytest.raises(RuntimeError, match="storage"):
        of(torch.ones(2), torch.eye(2).to_sparse())
    with pytest.raises(AttributeError):
        of(torch.ones(2), [1.0])
