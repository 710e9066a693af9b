import dataclasses
import hashlib
import http.server
import threading

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from tfadv.features import vgg16_weights
from tfadv.io import hub


@pytest.fixture
def server(vgg_tensors, tmp_path, monkeypatch):
    """A stand-in for the hub that ignores ranges, with the real client and an empty cache."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.tokens.add(self.headers["Authorization"])
            self.send_response(server.statuses.pop() if server.statuses else 200)
            self.send_header("X-Repo-Commit", hub.VGG16.revision)
            self.send_header("ETag", "weights")
            self.send_header("Content-Length", str(len(server.file)))
            self.end_headers()

        def do_GET(self):
            server.downloads += 1
            self.do_HEAD()
            self.wfile.write(server.file[: server.cut])

        def log_message(self, *args):
            pass

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.file, server.cut, server.downloads = safetensors.numpy.save(vgg_tensors), None, 0
    server.tokens, server.statuses = set(), []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    modules = {}
    for name, (module, _) in list(vgg16_weights._MODULES.items())[:7]:
        content = vgg_tensors[f"{module}.weight"].tobytes() + vgg_tensors[f"{module}.bias"].tobytes()
        modules[name] = module, hashlib.sha256(content).hexdigest()
    monkeypatch.setattr(vgg16_weights, "_MODULES", modules)
    monkeypatch.setattr(hub, "VGG16", dataclasses.replace(hub.VGG16, digest=hashlib.sha256(server.file).hexdigest()))
    endpoint, download = f"http://127.0.0.1:{server.server_port}", huggingface_hub.hf_hub_download
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *a, **k: download(*a, endpoint=endpoint, cache_dir=tmp_path, **k)
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setenv("HF_TOKEN", "made-up")
    yield server
    server.shutdown()
    server.server_close()


def test_one_download_with_a_token_and_a_retry_serves_every_layer_offline(server, vgg_file, vgg_tensors, monkeypatch):
    server.statuses = [429, 429]
    fetched = vgg16_weights.from_checkpoint("conv1_2")
    np.testing.assert_equal(fetched[-1], vgg_tensors["features.2.bias"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub.Checkpoint, "verified", None)  # A warm start must not hash the whole file.
    np.testing.assert_equal(*(vgg16_weights.from_checkpoint("conv3_3", path) for path in (None, vgg_file)))
    assert server.downloads == 1 and server.tokens == {"Bearer made-up"}


def test_a_dropped_download_is_named_and_is_not_kept(server):
    server.cut = 0
    with pytest.raises(ConnectionError, match=r"(?s)Could not fetch timm/vgg16.*weights="):
        vgg16_weights.from_checkpoint("conv1_2")
    server.cut = None
    assert len(vgg16_weights.from_checkpoint("conv1_2")) == 5


def flipped(content):
    start = 8 + int.from_bytes(content[:8], "little")
    return content[:start] + b"\1\2\3\4" + content[start + 4 :]


@pytest.mark.parametrize("damage", [lambda content: b"", lambda content: content[:-1], flipped])
@pytest.mark.parametrize("load", [lambda: vgg16_weights.from_checkpoint("conv1_2"), lambda: hub.VGG16.load()])
def test_a_damaged_cache_is_fetched_again(server, tmp_path, damage, load):
    fetched = load()
    (path,) = tmp_path.rglob("model.safetensors")
    path.write_bytes(damage(server.file))
    for _ in range(2):
        np.testing.assert_equal(load(), fetched)
    assert server.downloads == 2


def test_wrong_weights_are_never_used(server):
    server.file = flipped(server.file)
    with pytest.raises(ConnectionError, match="wrong checksum"):
        vgg16_weights.from_checkpoint("conv1_2")


def test_a_wrong_local_file_is_named(tmp_path):
    (path := tmp_path / "vgg.h5").write_bytes(b"not safetensors")
    with pytest.raises(ValueError, match=r"vgg\.h5 is not a safetensors file"):
        vgg16_weights.from_checkpoint("conv3_3", path)
