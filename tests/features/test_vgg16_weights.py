import hashlib
import http.server
import threading

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy

from tfadv.features import vgg16_weights


@pytest.fixture
def hub(vgg_tensors, tmp_path, monkeypatch):
    """A stand-in for the hub on this machine, and an empty cache."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start, end = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = server.file[start : end + 1]
            self.send_response(206)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            server.sent += len(body)
            self.wfile.write(body if server.sent < server.cut_after else body[:1])

        def log_message(self, *args):
            pass

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.file, server.sent, server.cut_after = safetensors.numpy.save(vgg_tensors), 0, np.inf
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    modules = {}
    for name, (module, _) in list(vgg16_weights._MODULES.items())[:7]:
        content = vgg_tensors[f"{module}.weight"].tobytes() + vgg_tensors[f"{module}.bias"].tobytes()
        modules[name] = module, hashlib.sha256(content).hexdigest()
    monkeypatch.setattr(vgg16_weights, "_MODULES", modules)
    monkeypatch.setattr(huggingface_hub, "hf_hub_url", lambda *a, **k: f"http://127.0.0.1:{server.server_port}/")
    monkeypatch.setattr(huggingface_hub, "cached_assets_path", lambda *a: tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_needed_layers_are_fetched_and_only_once(hub, vgg_file):
    fetched = vgg16_weights.from_checkpoint("conv1_2")
    assert (sent := hub.sent) < 200_000 < len(hub.file)
    for copy in (vgg16_weights.from_checkpoint("conv1_2"), vgg16_weights.from_checkpoint("conv1_2", vgg_file)):
        np.testing.assert_equal(copy, fetched)
    assert hub.sent == sent


def test_a_broken_download_leaves_nothing_behind(hub, tmp_path):
    hub.cut_after = 50_000
    with pytest.raises(ConnectionError, match="weights="):
        vgg16_weights.from_checkpoint("conv1_2")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("damage", [lambda content: content[:999], lambda content: content[:-8] + bytes(8)])
def test_a_damaged_cache_is_fetched_again(hub, tmp_path, damage):
    fetched = vgg16_weights.from_checkpoint("conv1_2")
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    np.testing.assert_equal(vgg16_weights.from_checkpoint("conv1_2"), fetched)


def test_a_wrong_local_file_is_named(tmp_path):
    (path := tmp_path / "vgg.h5").write_bytes(b"not safetensors")
    with pytest.raises(ValueError, match=r"vgg\.h5 is not a safetensors file"):
        vgg16_weights.from_checkpoint("conv3_3", path)
