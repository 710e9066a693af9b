"""torchvision's ResNet. `keras.applications` has no ResNet-18, and its ResNet-50 strides in another layer."""

import keras
from keras import layers

from tfadv.io import hub


def resnet(inputs: keras.KerasTensor, weights: hub.Weights) -> list[keras.KerasTensor]:
    """Applies the network that `weights` describes. Returns its four stages' outputs, at strides 4, 8, 16 and 32."""

    def conv_norm(x: keras.KerasTensor, conv_name: str, norm_name: str, stride: int) -> keras.KerasTensor:
        kernel = weights[f"{conv_name}.weight"].transpose(2, 3, 1, 0)
        size, filters = kernel.shape[0], kernel.shape[-1]
        if stride > 1 and size > 1:  # With a stride, Keras's "same" pads one side more than torchvision does.
            x = layers.ZeroPadding2D(size // 2)(x)
        conv = layers.Conv2D(filters, size, stride, "valid" if stride > 1 else "same", use_bias=False, name=conv_name)
        norm = layers.BatchNormalization(epsilon=1e-5, momentum=0.9, name=norm_name)
        x = norm(conv(x))
        conv.set_weights([kernel])
        norm.set_weights([weights[f"{norm_name}.{name}"] for name in ("weight", "bias", "running_mean", "running_var")])
        return x

    def block(x: keras.KerasTensor, name: str, stride: int) -> keras.KerasTensor:
        strides = (1, stride, 1) if f"{name}.conv3.weight" in weights else (stride, 1)
        y = x
        for index, step in enumerate(strides, start=1):
            y = conv_norm(y if index == 1 else layers.ReLU()(y), f"{name}.conv{index}", f"{name}.bn{index}", step)
        if f"{name}.downsample.0.weight" in weights:
            x = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return layers.ReLU(name=name)(layers.Add()([x, y]))

    x = layers.ReLU()(conv_norm(inputs, "conv1", "bn1", 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D()(x))
    stages = []
    for stage in range(1, 5):
        index = 0
        while f"layer{stage}.{index}.conv1.weight" in weights:
            x = block(x, f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1)
            index += 1
        stages.append(x)
    return stages
