"""CamVid at half size, and the script that trains a segmentation victim on it.

python examples/papers/camvid.py DATA/camvid runs/camvid.keras
"""

from pathlib import Path

import heatmap_net
import numpy as np
import tensorflow as tf
from PIL import Image

SHAPE = (180, 240)
CLASSES = 11
VOID = 11


def load(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Reads `folder/images` and `folder/masks`."""
    files = sorted((folder / "images").iterdir())
    images = [Image.open(file).resize(SHAPE[::-1], Image.Resampling.BILINEAR) for file in files]
    masks = [Image.open(folder / "masks" / f"{file.stem}.png") for file in files]
    return np.stack(images), np.stack([mask.resize(SHAPE[::-1], Image.Resampling.NEAREST) for mask in masks])


def augment(image: tf.Tensor, mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    size = tf.cast(tf.constant(SHAPE, tf.float32) * tf.random.uniform((), 0.65, 1), tf.int32)
    both = tf.image.random_crop(tf.concat([image, mask[..., None]], -1), [size[0], size[1], 4])
    both = tf.image.random_flip_left_right(both)
    image = tf.image.resize(both[..., :3], SHAPE) * tf.random.uniform((), 0.7, 1.3)
    return tf.minimum(image, 255), tf.cast(tf.image.resize(both[..., 3:], SHAPE, "nearest")[..., 0], tf.int32)


def main() -> None:
    args = heatmap_net.start(__doc__)
    images, masks = load(args.data / "train")
    weights = np.bincount(masks.ravel())[:CLASSES] ** -0.25
    weights = tf.constant(weights / weights.mean(), tf.float32)

    def loss(truth: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        wanted = tf.one_hot(tf.cast(truth, tf.int32), CLASSES) * weights  # All zero on void pixels.
        return -tf.reduce_sum(wanted * tf.nn.log_softmax(tf.image.resize(logits, SHAPE)), -1)

    batches = tf.data.Dataset.from_tensor_slices((images, masks)).shuffle(len(images)).repeat().map(augment).batch(4)
    model = heatmap_net.train(heatmap_net.build(SHAPE, CLASSES, (48, 64)), batches, loss, args.steps, 2e-3)
    model.save(args.out)


if __name__ == "__main__":
    main()
