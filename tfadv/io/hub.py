"""Public weights from the Hugging Face hub, at pinned revisions."""

import dataclasses
import json
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import requests
import safetensors.numpy

Weights = dict[str, np.ndarray]

_FILE = "model.safetensors"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """One safetensors file on the hub. The format holds arrays only, so reading it runs no code."""

    repository: str
    revision: str

    def load(self) -> Weights:
        """Returns every tensor. The hub's client caches the file, and needs no network once it has."""
        return safetensors.numpy.load_file(self._download(_FILE))

    def read_json(self, name: str) -> Any:
        """Returns a JSON file that lies beside the weights."""
        return json.loads(self._download(name).read_bytes())

    def _download(self, name: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(self.repository, name, revision=self.revision))

    def fetch(self, names: Sequence[str]) -> Weights:
        """Downloads only the named float32 tensors, with HTTP range requests."""
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        url = huggingface_hub.hf_hub_url(self.repository, _FILE, revision=self.revision)
        with requests.Session() as session:

            def read(start: int, stop: int) -> bytes:
                headers = {"Range": f"bytes={start}-{stop - 1}"}
                with session.get(url, headers=headers, timeout=60, stream=True) as response:
                    if response.status_code != requests.codes.partial_content:
                        raise ConnectionError(f"{url} answered a range request with HTTP {response.status_code}")
                    return response.content

            body = 8 + struct.unpack("<Q", read(0, 8))[0]
            header = json.loads(read(8, body))
            tensors = {}
            for name in names:
                start, stop = header[name]["data_offsets"]
                tensors[name] = np.frombuffer(read(body + start, body + stop), "<f4").reshape(header[name]["shape"])
            return tensors


VGG16 = Checkpoint("timm/vgg16.tv_in1k", "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f")
INCEPTION_V3 = Checkpoint("timm/inception_v3.tv_in1k", "393d84cc85c467d8fbc0dc81a65c04e87a32572c")
INCEPTION_RESNET_V2 = Checkpoint("timm/inception_resnet_v2.tf_in1k", "836b07d7d599da247de92f148c7a07fda18afced")
RESNET18 = Checkpoint("timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf")
RESNET50 = Checkpoint("timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef")
WAV2VEC2 = Checkpoint("facebook/wav2vec2-base-960h", "22aad52d435eb6dbaf354bdad9b0da84ce7d6156")
_VIT = Checkpoint("google/vit-base-patch16-224", "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3")

# The input statistics of the VGG16 and ResNet checkpoints, for RGB in 0..1.
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def imagenet_classes() -> list[str]:
    """The 1,000 class names, in the order of the logits. timm's checkpoints do not list them; ViT's does."""
    names = _VIT.read_json("config.json")["id2label"]
    return [names[str(index)].split(",")[0] for index in range(len(names))]
