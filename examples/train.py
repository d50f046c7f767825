"""Trains a small ResNet to tell the direction of noisy stripes, then fuses it for inference."""

import torch
import torch.nn.functional as F
import torchvision

import torchconv

CLASSES = 4


def stripes(count: int, size: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(CLASSES, (count,), device=device)
    angle = labels.view(-1, 1, 1, 1) * torch.pi / CLASSES
    axis = torch.arange(size, device=device)
    phase = 2 * torch.pi * torch.rand(count, 1, 1, 1, device=device)
    waves = torch.sin(axis * angle.cos() + axis[:, None] * angle.sin() + phase)
    return waves + torch.randn(count, 3, size, size, device=device), labels


def main() -> None:
    gpu = torch.cuda.is_available()
    device, batch, size = ("cuda", 128, 64) if gpu else ("cpu", 16, 32)
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=CLASSES).to(device)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9)

    torchconv.convert(model, layout="nhwc")

    for step in range(40):
        images, labels = stripes(batch, size, device)
        with torch.autocast(device, torch.bfloat16, enabled=gpu):
            loss = F.cross_entropy(model(images), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if step % 10 == 0:
            print(f"Step {step}: loss {loss.item():.3f}")

    fused = torchconv.fuse(model)

    images, labels = stripes(256, size, device)
    accuracy = (fused(images).argmax(1) == labels).float().mean().item()
    print(f"The fused model is right on {accuracy:.0%} of new images.")
    if accuracy < 0.9:
        raise SystemExit("It should have learnt more than that.")


if __name__ == "__main__":
    main()
