"""Leeds Sports Pose, and the script that trains a heatmap victim on it with the mean squared error.

python examples/papers/lsp.py DATA/lsp runs/lsp.keras
"""

import json
from pathlib import Path

import heatmap_net
import keras
import numpy as np
import tensorflow as tf
from PIL import Image

SIZE = 128
JOINTS = 14
HEAD = (12, 13)
MIRRORED = [5, 4, 3, 2, 1, 0, 11, 10, 9, 8, 7, 6, 12, 13]
SPREAD = 5.0  # The standard deviation of a joint's peak, in pixels.
HELD_OUT = 100  # The last training images are kept for tuning attacks.


def load(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Reads images and `(x, y, visibility)` joints from COCO keypoint JSON."""
    coco = json.loads((folder / "keypoints.json").read_text())
    files = {image["id"]: folder / "images" / image["file_name"] for image in coco["images"]}
    images = [Image.open(files[person["image_id"]]).convert("RGB") for person in coco["annotations"]]
    joints = [person["keypoints"] for person in coco["annotations"]]
    return np.stack(images), np.array(joints, np.float32).reshape(-1, JOINTS, 3)


def augment(image: tf.Tensor, joints: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    angle, zoom = tf.random.uniform((), -0.3, 0.3), tf.random.uniform((), 0.9, 1.1)
    mirror = tf.sign(tf.random.uniform((), -1, 1))
    matrix = zoom * tf.stack([[tf.cos(angle) * mirror, -tf.sin(angle)], [tf.sin(angle) * mirror, tf.cos(angle)]])
    shift = (SIZE - 1) / 2 * (1 - tf.reduce_sum(matrix, 1)) + tf.random.uniform((2,), -5, 5)
    transform = tf.concat([tf.reshape(tf.concat([matrix, shift[:, None]], 1), [6]), [0, 0]], 0)
    image = keras.ops.image.affine_transform(tf.cast(image, tf.float32), transform)
    joints = tf.where(mirror < 0, tf.gather(joints, MIRRORED), joints)
    moved = tf.matmul(joints[:, :2] - shift, tf.linalg.inv(matrix), transpose_b=True)
    return image, tf.concat([moved, joints[:, 2:]], 1)


def loss(joints: tf.Tensor, heatmaps: tf.Tensor) -> tf.Tensor:
    centres = tf.range(2.0, SIZE, 4)
    x, y, visible = tf.unstack(joints[:, None, None], axis=-1)
    peaks = tf.exp(-((centres[:, None] - x) ** 2 + (centres[:, None, None] - y) ** 2) / (2 * SPREAD**2))
    return tf.reduce_sum(tf.sign(visible) * (heatmaps - peaks) ** 2, [1, 2])


def main() -> None:
    args = heatmap_net.start(__doc__)
    images, joints = (part[:-HELD_OUT] for part in load(args.data / "train"))
    batches = tf.data.Dataset.from_tensor_slices((images, joints)).shuffle(len(images)).repeat().map(augment).batch(16)
    model = heatmap_net.train(heatmap_net.build((SIZE, SIZE), JOINTS, (48, 96)), batches, loss, args.steps, 2e-3)
    model.save(args.out)


if __name__ == "__main__":
    main()
