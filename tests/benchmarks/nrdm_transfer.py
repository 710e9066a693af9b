"""Top-1 that NRDM leaves in classifiers that it was not tuned against. It needs PyTorch, timm and transformers.

A cell gives three percentages: right among the set's own classes, right among all 1,000, and the commonest answer.
"""

import argparse
import functools
from pathlib import Path

import numpy as np
from PIL import Image
from skimage.metrics import structural_similarity
from sklearn.linear_model import LogisticRegression

import tfadv
from tests.benchmarks import common, panel

CURTAIN = 854  # The "dense" preset draws curtains, and an owner's model has no such class.
VARIANTS = {"unweighted": {"channel_weights": None}, "bfloat16": {"mixed_precision": True}}
HEAD_TRAINING, HEAD_TEST = 300, 40


def resized(images, side):
    return np.stack([Image.fromarray(image).resize((side, side), Image.Resampling.BICUBIC) for image in images])


def cell(name, images, labels, own):
    logits = panel.outputs(panel.classifier(name), images)
    answers = logits.argmax(1)
    shares = own[logits[:, own].argmax(1)] == labels, answers == labels, answers == np.bincount(answers).argmax()
    return " / ".join(f"{100 * share.mean():.1f}" for share in shares)


def head_on_other_classes():
    """Fits a new head on ConvNeXt-T for enlarged CIFAR-10 images. Returns test images and their scorer."""
    cifar = np.load(common.data_folder() / "cifar10.npz")
    features = functools.partial(panel.outputs, panel.classifier("ConvNeXt-T", head=False))
    training = features(resized(cifar["x_train"][:HEAD_TRAINING], 224)), cifar["y_train"][:HEAD_TRAINING].ravel()
    head, labels = LogisticRegression(max_iter=1000).fit(*training), cifar["y_test"][:HEAD_TEST].ravel()
    return resized(cifar["x_test"][:HEAD_TEST], 224), lambda images: head.score(features(images), labels)


def attack_named(name, epsilon):
    """Maps images to their attacked versions."""
    if name == "clean":
        return lambda images: images
    if name == "noise":
        layer = tfadv.Noise(epsilon=epsilon, value_range=(0, 255))
    elif Path(name).suffix == ".keras":
        layer = tfadv.load_model(name)
    else:
        layer = tfadv.NRDM(epsilon=epsilon, value_range=(0, 255), **VARIANTS.get(name, {"preset": name}))
    return lambda images: np.concatenate(
        [layer(images[at : at + 8], epsilon=epsilon) for at in range(0, len(images), 8)]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "attacks",
        nargs="*",
        default=["clean", "default"],
        help=f"presets, a generator's file, clean, noise or {list(VARIANTS)}",
    )
    parser.add_argument("--victims", nargs="+", default=[*panel.UNSEEN, "Inception-ResNet-v2", "ResNet-50"])
    parser.add_argument("--tuning", action="store_true", help="use the tuning images in place of the held-out ones")
    parser.add_argument("--size", type=int, help="the most images to use")
    parser.add_argument("--side", type=int, help="enlarge the images to this many pixels a side")
    parser.add_argument("--epsilon", type=int, default=16)
    parser.add_argument("--head", action="store_true", help="score only a new head that is fitted on other classes")
    parser.add_argument("--saved", type=Path, help="also score the results of `nrdm_gpu run` in this folder")
    args = parser.parse_args()
    if args.head:
        images, score = head_on_other_classes()
        for name in args.attacks:
            common.row(name, f"{100 * score(attack_named(name, args.epsilon)(images[: args.size])):.1f}")
        return

    images, labels = common.imagenet(common.TUNING if args.tuning else common.TEST)
    own = np.setdiff1d(labels, CURTAIN)
    chosen = np.flatnonzero(labels != CURTAIN)[: args.size]
    images, labels = resized(images[chosen], args.side) if args.side else images[chosen], labels[chosen]

    def report(name, attacked, *rest):
        assert np.abs(attacked.astype(int) - images).max() <= args.epsilon
        ssim = np.mean([structural_similarity(*pair, channel_axis=2) for pair in zip(images, attacked, strict=True)])
        common.row(name, *(cell(victim, attacked, labels, own) for victim in args.victims), f"{ssim:.2f}", *rest)

    common.row(f"{len(images)} images, {len(own)} own classes", *args.victims, "SSIM", "s for each")
    for name in args.attacks:
        attack, attacked = attack_named(name, args.epsilon), []
        attack(images[:1])
        seconds = common.seconds(lambda attack=attack, attacked=attacked: attacked.extend(attack(images)))
        report(name, np.array(attacked), f"{seconds / len(images):.3f}")
    for path in sorted(args.saved.glob("*.npz")) if args.saved else ():
        report(path.stem, (images + np.load(path)["change"][chosen]).astype(np.uint8))


if __name__ == "__main__":
    main()
