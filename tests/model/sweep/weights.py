"""Random weights under which every branch of a model counts."""

import torch
from torch import nn

CONVOLUTIONS = nn.modules.conv._ConvNd


@torch.no_grad()
def randomise(model):
    """Libraries start many scales at zero, and every norm as the identity."""
    for name, tensor in model.named_parameters():
        if not tensor.requires_grad:
            continue
        if name.endswith(("bias", "beta")):
            tensor.normal_(std=0.1)
        elif name.endswith("weight_g"):
            tensor.uniform_(0.2, 0.6)  # With more, a chain of Snakes is chaotic.
        elif tensor.squeeze().dim() <= 1:
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(std=tensor[0].numel() ** -0.5)
    for name, tensor in model.named_buffers():
        if name.endswith(("running_var", "scale")):
            tensor.uniform_(0.5, 1.5)
        elif name.endswith(("mean", "embed", "embed_sum")):
            tensor.normal_(std=0.2)


@torch.no_grad()
def balance(model, run):
    """Scales each layer to what `run` gives it, so that values neither die nor blow up."""
    hooks = {}

    def scale(layer, _, output):
        hooks.pop(layer).remove()
        size = output.square().mean().sqrt()
        for parameter in layer.parameters(recurse=False):
            parameter /= size
        return output / size

    for layer in model.modules():
        if isinstance(layer, (CONVOLUTIONS, nn.Linear)) and _is_trained(layer.weight):
            hooks[layer] = layer.register_forward_hook(scale)
    run()
    for hook in hooks.values():
        hook.remove()


def _is_trained(weight):
    return isinstance(weight, nn.Parameter) and weight.requires_grad
