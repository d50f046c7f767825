"""Saves what users store, with whichever torchconv Python finds.

    PYTHONPATH=path/to/the/release python tests/data/save_release.py tests/data/release_0_1_0.pt

That file came from commit 20cd8ae. With CAPTURING_SAMPLES as a second argument, 1708b33 gave
captures_1.pt. Both were made with torch 2.11 and Python 3.12, and are never made again.
"""

import importlib
import io
import sys
import zlib
from pathlib import Path

import torch
from torch import nn

import torchconv


def packed(value):
    """Each sample opens on its own, so that one broken name fails one test."""
    torch.save(value, buffer := io.BytesIO())
    return torch.frombuffer(bytearray(zlib.compress(buffer.getvalue(), 9)), dtype=torch.uint8)


def trained(name, model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.uniform_(0.5, 1.5), norm.running_var.uniform_(0.5, 1.5)
            norm.bias.normal_(std=0.3), norm.running_mean.normal_(std=0.3)
    if name == "fused_with_a_small_scale":
        model[1].weight[0] = 0.001
    if name == "fused_without_a_fold":
        model[0].weight.mul_(1000), model[0].bias.zero_(), model[1].weight.fill_(2000)
    return model.eval()


@torch.no_grad()
def main(path, table="SAMPLES"):
    # After torchconv has been imported, or this checkout's would be found in place of the release.
    sys.path.insert(0, str(Path(__file__).parents[2]))
    models, samples = importlib.import_module("tests.data.stored_models"), {}
    for name, (build, make) in getattr(models, table).items():
        torch.manual_seed(0)
        model = trained(name, build())
        x = torch.randn(2, 4, 6, 6).to(next(model.parameters()).dtype)
        x = x / 1000 if name == "fused_without_a_fold" else x
        model = make(model, [x]) if name.endswith("8") else make(model)
        samples[name] = {"input": x, "output": model(x)}
        samples[name] |= {"model": packed(model), "state_dict": packed(model.state_dict())}
    if table == "SAMPLES":
        samples["lazy"] = {"model": packed(torchconv.convert(models.EveryKind(lazy=True)))}
    torch.save(samples, path)
    print(f"saved with torchconv {torchconv.__version__} from {torchconv.__path__[0]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
