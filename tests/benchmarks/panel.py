"""Classifiers of many families, in PyTorch, on which NRDM is tuned and measured. Each takes RGB images in 0..255."""

import functools

import numpy as np
import timm
import torch
import transformers
from torch.nn import functional

from tfadv.io import hub

# NRDM's weights and presets may be chosen by the results of these.
TUNING = {
    "DeiT-S": "deit_small_patch16_224.fb_in1k",
    "ViT-B": "google/vit-base-patch16-224",
    "ResNet-50": "resnet50.a1_in1k",
    "Inception-ResNet-v2": "inception_resnet_v2.tf_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
}
# Nothing may be chosen by the results of these.
UNSEEN = {
    "MobileNetV3": "mobilenetv3_large_100.ra_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "ConvNeXt-T": "convnext_tiny.fb_in1k",
    "Swin-T": "swin_tiny_patch4_window7_224.ms_in1k",
    "Inception-v3": "inception_v3.tv_in1k",
}


def prepared(images, size, mean=hub.IMAGENET_MEAN, std=hub.IMAGENET_STD):
    """The whole image, shrunk to a square and standardised. It is differentiable."""
    x = torch.as_tensor(images).permute(0, 3, 1, 2).float() / 255
    x = functional.interpolate(x, (size, size), mode="bilinear", antialias=True)
    return (x - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


@functools.cache
def classifier(name, head=True):
    """Maps images to ImageNet logits or, without the head, to the features before it."""
    source = (TUNING | UNSEEN)[name]
    if "/" in source:
        vit = transformers.ViTForImageClassification.from_pretrained(source).eval().requires_grad_(False)
        return lambda images: vit(prepared(images, 224, [0.5] * 3, [0.5] * 3)).logits
    model = timm.create_model(source, pretrained=True, **({} if head else {"num_classes": 0}))
    model, config = model.eval().requires_grad_(False).to(memory_format=torch.channels_last), model.pretrained_cfg
    return lambda images: model(prepared(images, config["input_size"][-1], config["mean"], config["std"]))


def outputs(model, images):
    return np.concatenate([model(np.array(images[at : at + 4])).numpy() for at in range(0, len(images), 4)])
