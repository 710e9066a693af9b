"""NRDM in PyTorch, written for speed: channels last, frozen weights, in-place ReLU, clean features computed once."""

import torch
import torchvision
from torch.nn import functional

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def to_torch(images, device="cpu"):
    return torch.as_tensor(images, device=device).permute(0, 3, 1, 2).float()  # Channels last in memory.


def normalise(x):
    return (x / 255 - x.new_tensor(MEAN).view(3, 1, 1)) / x.new_tensor(STD).view(3, 1, 1)


def shrink(x, size):
    return x if size is None else functional.interpolate(x, (size, size), mode="bilinear", antialias=True)


class TorchNRDM:
    def __init__(self, tensors, device="cpu"):
        """`tensors` are timm's VGG16 weights by name."""
        with torch.device("meta"):
            self.net = torchvision.models.vgg16().features[:16]
        state = {name: torch.tensor(tensors[f"features.{name}"]) for name in self.net.state_dict()}
        self.net.load_state_dict(state, assign=True)
        self.net.requires_grad_(False).to(device, memory_format=torch.channels_last)
        self.mean, self.std = (255 * torch.tensor(v, device=device).view(3, 1, 1) for v in (MEAN, STD))

    def features(self, x, size=None):
        return self.net(((shrink(x, size) - self.mean) / self.std).contiguous(memory_format=torch.channels_last))

    def gradient(self, x, clean, size=None, weights=None, features=None):
        x = x.detach().requires_grad_()
        distorted = (features or self.features)(x, size)
        difference = distorted.detach() - clean
        return torch.autograd.grad(distorted, x, difference if weights is None else difference * weights)[0]

    def attack(self, images, step_sizes, sizes=(None,), momentum=0, desaturation=0, weights=None, epsilon=16):
        low, high = (images - epsilon).clamp(min=0), (images + epsilon).clamp(max=255)
        x = (images + epsilon * (2 * torch.rand_like(images) - 1)).clamp(low, high)
        clean, past = {size: self.features(images, size) for size in sizes}, 0
        for index, step in enumerate(step_sizes):
            size = sizes[index % len(sizes)]
            gradient = self.gradient(x, clean[size], size, weights)
            if desaturation:
                gradient = gradient.lerp(gradient.mean(1, keepdim=True), desaturation)
            if momentum:
                gradient = past = momentum * past + gradient / gradient.abs().sum((1, 2, 3), keepdim=True)
            x = x.add_(gradient.sign(), alpha=step).clamp_(low, high)
        return x.round()
