"""`evaluate` beside AutoAttack and PGD-100, on published robust models whose true or best known figures are public.

AutoAttack is `torchattacks`'s, on the same weights in PyTorch: `pip install torch torchvision`, then
`pip install --no-deps torchattacks`. Every time includes the first call.
"""

import argparse
import time

import keras
import numpy as np

import tfadv
from tests import known
from tests.benchmarks import common

METHODS = ("quick", "standard", "thorough", "PGD-100", "AutoAttack")


def in_pytorch(model):
    import torch

    parts, shape = [], None
    for layer in model.layers:
        weights = [torch.tensor(array) for array in layer.get_weights()]
        match layer:
            case keras.layers.Rescaling():
                scale, offset = (torch.tensor(values).float() for values in (layer.scale, layer.offset))
                parts.append(part := torch.nn.Conv2d(3, 3, 1))
                part.weight.data, part.bias.data = scale.diag()[..., None, None], offset
            case keras.layers.ZeroPadding2D():
                parts.append(torch.nn.ZeroPad2d(layer.padding[0][0]))
            case keras.layers.MaxPool2D():
                parts.append(torch.nn.MaxPool2d(2))
            case keras.layers.Flatten():
                shape = layer.input.shape[1:]
                parts.append(torch.nn.Flatten())
            case keras.layers.Conv2D():
                parts.append(part := torch.nn.Conv2d(*weights[0].shape[2:], layer.kernel_size, layer.strides))
                part.weight.data, part.bias.data = weights[0].permute(3, 2, 0, 1).contiguous(), weights[1]
            case keras.layers.Dense():
                # PyTorch flattens with the channels first.
                kernel = weights[0].view(*shape, -1).permute(2, 0, 1, 3).flatten(0, 2) if shape else weights[0]
                parts.append(part := torch.nn.Linear(*kernel.shape))
                part.weight.data, part.bias.data, shape = kernel.T.contiguous(), weights[1], None
        if getattr(layer, "activation", None) is keras.activations.relu:
            parts.append(torch.nn.ReLU(inplace=True))
    return torch.nn.Sequential(*parts).eval().requires_grad_(False).to(memory_format=torch.channels_last)


def autoattack(model, x, y, epsilon):
    """Returns top-1 and the mean number of model calls."""
    import torch
    import torchattacks

    twin, calls = in_pytorch(model), []
    inputs, labels = torch.tensor(x).permute(0, 3, 1, 2).contiguous(), torch.tensor(y).long()
    np.testing.assert_allclose(twin(inputs[:8]), model(x[:8]), atol=1e-3)
    twin.register_forward_pre_hook(lambda _, batch: calls.append(len(batch[0])))
    attack = torchattacks.AutoAttack(twin, eps=epsilon, seed=0)
    attacked = torch.cat([attack(*batch) for batch in zip(inputs.split(128), labels.split(128), strict=True)])
    return (twin(attacked).argmax(1) == labels).float().mean().item(), sum(calls) / len(x)


def run(method, model, x, y, epsilon):
    if method == "AutoAttack":
        return autoattack(model, x, y, epsilon)
    budget = {"epsilon": epsilon, "value_range": (0, 1)}
    if method == "PGD-100":
        attack = tfadv.PGD(model, steps=100, keep_best=True, **budget)
        return tfadv.evaluate(model, (x, y), attacks=attack).attacks["PGD"], 100
    report = tfadv.evaluate(model, (x, y), effort=method, **budget)
    assert report.status == "measured", report.verdict
    return report.worst_case, report.results["model_calls"] / len(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=known.EPSILONS, default=known.EPSILONS)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--size", type=int, help="use only the first examples")
    args = parser.parse_args()
    common.row("model", "examples", "method", "top-1 left, %", "calls for each", "seconds")
    for name in args.models:
        model, x, y = known.load(common.data_folder(), name)
        for method in args.methods:
            start = time.perf_counter()
            left, calls = run(method, model, x[: args.size], y[: args.size], known.EPSILONS[name])
            seconds = f"{time.perf_counter() - start:.0f}"
            common.row(name, len(x[: args.size]), method, f"{100 * left:.2f}", f"{calls:.0f}", seconds)


if __name__ == "__main__":
    main()
