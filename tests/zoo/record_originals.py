"""Records the original models' outputs, so that the tests need no PyTorch: `python -m tests.zoo.record_originals`."""

from pathlib import Path

import numpy as np
import skimage.data

RECORD = Path(__file__).with_name("originals.npz")
CLASSIFIERS = {
    "vgg16": ("vgg16.tv_in1k", 224),
    "inception_v3": ("inception_v3.tv_in1k", 299),
    "inception_resnet_v2": ("inception_resnet_v2.tf_in1k", 299),
    "resnet18": ("resnet18.a1_in1k", 224),
    "resnet50": ("resnet50.a1_in1k", 224),
}


def photo(size):
    return skimage.data.chelsea()[None, :size, 80 : 80 + size]


def main():
    import timm
    import torch

    torch.set_grad_enabled(False)
    record = {}
    for name, (original, size) in CLASSIFIERS.items():
        model = timm.create_model(original, pretrained=True).eval()
        x = (photo(size) / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
        record[name] = model(torch.tensor(x).float().permute(0, 3, 1, 2)).numpy()
    np.savez_compressed(RECORD, **record)


if __name__ == "__main__":
    main()
