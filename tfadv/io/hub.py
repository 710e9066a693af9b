"""Public weights from the Hugging Face hub, at pinned revisions."""

import dataclasses
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
import numpy as np
import safetensors.numpy

type Weights = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One file on the hub. `digest` is the start of its SHA-256."""

    repository: str
    revision: str
    digest: str
    file: str = "model.safetensors"

    def load(self) -> Weights:
        """Returns every tensor. A safetensors file holds only arrays, so reading it runs no code."""
        return self.read(lambda path: safetensors.numpy.load_file(self.verified(path)))

    def read[T](self, parse: Callable[[Path], T]) -> T:
        """Returns `parse(path)` for the cached file. If that raises `ValueError`, the file is downloaded once more."""
        for again in (False, True):
            try:
                path = huggingface_hub.hf_hub_download(
                    self.repository, self.file, revision=self.revision, force_download=again
                )
            except Exception as error:  # The errors of the client's HTTP libraries have no common base class.
                what = "replace the damaged copy of" if again else "fetch"
                raise ConnectionError(f"Could not {what} {self.repository}'s {self.file}: {error}") from error
            try:
                return parse(Path(path))
            except ValueError as error:
                damage = error
        raise ConnectionError(f"The download of {self.repository}'s {self.file} is damaged: {damage}")

    def verified(self, path: Path) -> Path:
        """Returns `path` if the whole file has the right checksum."""
        with path.open("rb") as file:
            if not hashlib.file_digest(file, "sha256").hexdigest().startswith(self.digest):
                raise ValueError(f"{path} has the wrong checksum.")
        return path


VGG16 = Checkpoint("timm/vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f", "57b026918159a6bf")
INCEPTION_V3 = Checkpoint("timm/inception_v3.tv_in1k", "393d84cc85c467d8fbc0dc81a65c04e87a32572c", "9c452c63a67fd03a")
INCEPTION_RESNET_V2 = Checkpoint(
    "timm/inception_resnet_v2.tf_in1k", "836b07d7d599da247de92f148c7a07fda18afced", "dbea26b13a5fc835"
)
RESNET18 = Checkpoint("timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf", "80c49dee3da4822c")
RESNET50 = Checkpoint("timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef", "773525d5821de224")
WAV2VEC2 = Checkpoint("facebook/wav2vec2-base-960h", "22aad52d435eb6dbaf354bdad9b0da84ce7d6156", "8aa76ab2243c8174")
DINOV2 = Checkpoint("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", "ae1e99fcefd534ed")
_VIT = Checkpoint(
    "google/vit-base-patch16-224", "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3", "abdf73cc4ce79495", "config.json"
)

# The VGG16, ResNet and DINOv2 checkpoints standardise RGB values in 0..1 with these statistics.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def imagenet_classes() -> list[str]:
    """The 1,000 class names, in the order of the logits. timm's checkpoints do not list them; ViT's does."""
    names = _VIT.read(lambda path: json.loads(_VIT.verified(path).read_bytes()))["id2label"]
    return [names[str(index)].split(",")[0] for index in range(len(names))]
