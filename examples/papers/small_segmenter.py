"""Trains a segmenter of five convolutions from scratch, on CamVid at a quarter of its size.

python examples/papers/small_segmenter.py DATA/camvid runs/small.keras
"""

import camvid
import heatmap_net
import keras
import tensorflow as tf
from keras import layers


def main() -> None:
    args = heatmap_net.start(__doc__)
    images, masks = (part[:, ::2, ::2] for part in camvid.load(args.data / "train"))
    inputs = keras.Input(images.shape[1:])
    x = layers.Rescaling(1 / 128, -1)(inputs)
    for width, stride, dilation in ((16, 2, 1), (32, 2, 1), (32, 1, 2), (32, 1, 4)):
        x = layers.Conv2D(width, 3, stride, "same", dilation_rate=dilation, use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    model = keras.Model(inputs, layers.Conv2D(camvid.CLASSES, 1)(x))

    def loss(truth: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        wanted = tf.one_hot(tf.cast(truth, tf.int32), camvid.CLASSES)
        return -tf.reduce_sum(wanted * tf.nn.log_softmax(tf.image.resize(logits, images.shape[1:3])), -1)

    batches = tf.data.Dataset.from_tensor_slices((images.astype("f"), masks)).shuffle(len(images)).repeat().batch(8)
    heatmap_net.train(model, batches, loss, args.steps, 1e-2).save(args.out)


if __name__ == "__main__":
    main()
