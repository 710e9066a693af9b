"""facebook/wav2vec2-base-960h, made of stock Keras layers."""

import keras
import numpy as np
from keras import layers

from tfadv.io import hub
from tfadv.tasks.speech import Speech

_STRIDES = (5, 2, 2, 2, 2, 2, 2)
_BLOCKS, _HEADS, _WIDTH, _POSITION_GROUPS = 12, 12, 768, 16


def task() -> Speech:
    return Speech(vocabulary=("<pad>", "<s>", "</s>", "<unk>", *"|ETAONIHSRDLUMWCFGYPBVK'XJQZ"), blank=0)


def model() -> keras.Model:
    weights = {name.removeprefix("wav2vec2."): array for name, array in hub.WAV2VEC2.load().items()}

    def apply(layer: keras.Layer, arrays: list[np.ndarray], *inputs: keras.KerasTensor) -> keras.KerasTensor:
        outputs = layer(*inputs)
        layer.set_weights([array.reshape(slot.shape) for array, slot in zip(arrays, layer.weights, strict=True)])
        return outputs

    def pair(module: str) -> list[np.ndarray]:
        return [weights[f"{module}.weight"].T, weights[f"{module}.bias"]]

    def dense(x: keras.KerasTensor, module: str, activation: str | None = None) -> keras.KerasTensor:
        return apply(layers.Dense(len(weights[f"{module}.bias"]), activation), pair(module), x)

    def norm(x: keras.KerasTensor, module: str) -> keras.KerasTensor:
        return apply(layers.LayerNormalization(epsilon=1e-5), pair(module), x)

    def positions(x: keras.KerasTensor, module: str) -> keras.KerasTensor:
        direction = weights[f"{module}.weight_v"]
        kernel = (weights[f"{module}.weight_g"] * direction / np.sqrt(np.sum(direction**2, (0, 1), float))).T
        padded = layers.ZeroPadding1D((len(kernel) // 2, len(kernel) // 2 - 1))(x)
        # Keras would run a grouped convolution through XLA, and so compile it again for every length of clip.
        groups = zip(
            keras.ops.split(padded, _POSITION_GROUPS, -1),
            np.split(kernel, _POSITION_GROUPS, -1),
            np.split(weights[f"{module}.bias"], _POSITION_GROUPS),
            strict=True,
        )
        parts = [apply(layers.Conv1D(len(b), len(k)), [k, b], part) for part, k, b in groups]
        return layers.Activation("gelu")(layers.Concatenate()(parts))

    waveform = keras.Input((None,), name="waveform")
    x = layers.GroupNormalization(1, epsilon=1e-7, center=False, scale=False)(keras.ops.expand_dims(waveform, -1))
    for index, stride in enumerate(_STRIDES):
        module = f"feature_extractor.conv_layers.{index}"
        kernel = weights[f"{module}.conv.weight"].T
        x = apply(layers.Conv1D(kernel.shape[-1], len(kernel), stride, use_bias=False), [kernel], x)
        if index == 0:
            x = apply(layers.GroupNormalization(-1, epsilon=1e-5), pair(f"{module}.layer_norm"), x)
        x = layers.Activation("gelu")(x)
    x = dense(norm(x, "feature_projection.layer_norm"), "feature_projection.projection")
    x = norm(x + positions(x, "encoder.pos_conv_embed.conv"), "encoder.layer_norm")
    for index in range(_BLOCKS):
        block = f"encoder.layers.{index}"
        projections = [array for name in ("q", "k", "v", "out") for array in pair(f"{block}.attention.{name}_proj")]
        attended = apply(layers.MultiHeadAttention(_HEADS, _WIDTH // _HEADS), projections, x, x)
        x = norm(x + attended, f"{block}.layer_norm")
        hidden = dense(x, f"{block}.feed_forward.intermediate_dense", "gelu")
        x = norm(x + dense(hidden, f"{block}.feed_forward.output_dense"), f"{block}.final_layer_norm")
    return keras.Model(waveform, dense(x, "lm_head"), name="wav2vec2")
