"""Fits the default preset's 256 channel weights. Needs PyTorch, timm and a GPU: about 100 s on an H100.

Some of conv3_3's channels ask for textures that confuse other networks, and some do not. An evolution strategy tries
random weights on each image, and moves towards those that lower ResNet-18's confidence in the true label. No model that
the transfer benchmark scores takes part, and no image that it scores.
"""

import argparse

import numpy as np
import safetensors.numpy
import timm
import torch

from tests.benchmarks import common
from tests.benchmarks.torch_nrdm import TorchNRDM, normalise, shrink, to_torch

RECIPE = {"step_sizes": np.linspace(16, 4, 10), "sizes": (128, 160, 192), "momentum": 0.5, "desaturation": 0.5}
TRIALS = 3  # For each image and generation.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vgg16", help="timm/vgg16.tv_in1k as safetensors")
    parser.add_argument("resnet18", help="timm/resnet18.a1_in1k as safetensors")
    parser.add_argument("out")
    args = parser.parse_args()
    torch.manual_seed(0)
    nrdm = TorchNRDM(safetensors.numpy.load_file(args.vgg16), "cuda")
    judge = timm.create_model("resnet18", checkpoint_path=args.resnet18).cuda().eval().requires_grad_(False)
    images, labels = common.imagenet(common.TUNING)
    images, labels = to_torch(np.tile(images, (TRIALS, 1, 1, 1)), "cuda"), torch.tensor(labels).cuda().repeat(TRIALS)

    log_weights = torch.zeros(256, device="cuda", requires_grad=True)
    optimiser = torch.optim.Adam([log_weights], 0.08, maximize=True)
    for generation in range(300):
        noise = torch.randn(len(images), 256, device="cuda")
        adversarial = nrdm.attack(images, weights=(log_weights.detach() + 0.8 * noise).exp()[..., None, None], **RECIPE)
        logits = [judge(normalise(shrink(adversarial, size))) for size in (224, 288)]
        loss = sum(torch.nn.functional.cross_entropy(one, labels, reduction="none") for one in logits).view(TRIALS, -1)
        gain = (loss - loss.mean(0)).flatten()
        log_weights.grad = (gain[:, None] / gain.std() * noise).mean(0)
        optimiser.step()
        if generation % 50 == 0:
            print(f"generation {generation}: cross-entropy {loss.mean() / 2:.2f}", flush=True)
    weights = log_weights.detach().exp().cpu().numpy()
    header = "One weight for each channel of conv3_3, from tests/benchmarks/fit_channel_weights.py."
    np.savetxt(args.out, (weights / weights.mean()).reshape(32, 8), "%.4f", header=header)


if __name__ == "__main__":
    main()
