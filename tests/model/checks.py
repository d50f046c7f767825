import io

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def with_statistics(model):
    """In eval mode, with batch norms that are far from the identity."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            for tensor in (module.weight, module.running_var):
                if tensor is not None:
                    nn.init.uniform_(tensor, 0.5, 1.5)
            for tensor in (module.bias, module.running_mean):
                if tensor is not None:
                    nn.init.normal_(tensor, std=0.3)
    return model.eval()


def assert_same(ours, theirs, tolerance=1e-5):
    """Values to a share of the largest, dtypes, and strides but for those of size-1 dimensions."""
    assert type(ours) is type(theirs)
    for found, wanted in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert found == wanted
            continue
        torch.testing.assert_close(
            found, wanted, rtol=0, atol=tolerance * wanted.abs().max().item()
        )
        sizes = zip(wanted.shape, found.stride(), wanted.stride(), strict=True)
        assert all(size == 1 or mine == other for size, mine, other in sizes), (
            f"{tuple(wanted.shape)} has strides {found.stride()}, not {wanted.stride()}"
        )


def pickled(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def fusions(model):
    lines = (line.strip() for line in repr(model).splitlines())
    return [line.partition("fused: ")[2].rstrip(")") for line in lines if "fused: " in line]


class Operators(TorchDispatchMode):
    """Lists the operators that compute tensors. It sees none of those inside a pass of ours."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if not func.is_view and isinstance(tree_leaves(result)[0], torch.Tensor):
            self.names.append(func._opname)
        return result
