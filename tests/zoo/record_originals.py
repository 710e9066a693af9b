"""Records the original models' outputs, so that the tests need no PyTorch: `python -m tests.zoo.record_originals`."""

from pathlib import Path

import numpy as np
import skimage.data
import soundfile

from tests.benchmarks import common
from tfadv.io import hub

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


def dinov2_photo():
    return photo(126)[:, :84]


def clips(data):
    """The three shortest recordings of test-clean, by name."""
    paths = sorted((data / "librispeech/test-clean").rglob("*.flac"), key=lambda path: soundfile.info(path).frames)
    return {path.stem: soundfile.read(path, dtype="float32")[0] for path in paths[:3]}


def main():
    import timm
    import torch
    import transformers

    torch.set_grad_enabled(False)
    record = {}
    for name, (original, size) in CLASSIFIERS.items():
        model = timm.create_model(original, pretrained=True).eval()
        x = (photo(size) / 255 - model.pretrained_cfg["mean"]) / model.pretrained_cfg["std"]
        record[name] = model(torch.tensor(x).float().permute(0, 3, 1, 2)).numpy()
    x = (dinov2_photo() / 255 - hub.IMAGENET_MEAN) / hub.IMAGENET_STD
    model = transformers.AutoModel.from_pretrained(hub.DINOV2.repository).eval()
    record["dinov2"] = model(torch.tensor(x).float().permute(0, 3, 1, 2)).last_hidden_state[:, ::6].numpy()
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h").eval()
    processor = transformers.Wav2Vec2Processor.from_pretrained("facebook/wav2vec2-base-960h")
    for name, clip in clips(common.data_folder()).items():
        logits = model(**processor(clip, sampling_rate=16000, return_tensors="pt")).logits
        record[name], record[f"{name}-text"] = logits[0, ::10].numpy(), processor.decode(logits[0].argmax(-1))
    np.savez_compressed(RECORD, **record)


if __name__ == "__main__":
    main()
