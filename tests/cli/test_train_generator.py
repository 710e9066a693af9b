import os
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from tfadv.cli import main, train_generator


def test_training_resumes_and_its_file_attacks(vgg_file, rng, monkeypatch, capsys):
    monkeypatch.setattr("tfadv.cli.train_generator._SIDE", 32)
    Path("photos").mkdir()
    for name, shape in (("a.png", (40, 50, 3)), ("b.JPG", (30, 20))):
        Image.fromarray(rng.integers(0, 256, shape, np.uint8)).save(f"photos/{name}")

    def train(out, steps, *more):
        return main(["train-generator", "photos", "--out", out, "--steps", steps, "--weights", str(vgg_file), *more])

    assert train("whole.keras", "4") == train("resumed.keras", "2") == train("resumed.keras", "4") == 0
    whole, resumed = (keras.saving.load_model(name).get_weights() for name in ("whole.keras", "resumed.keras"))
    for a, b in zip(whole, resumed, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)
    assert train("whole.keras", "9", "--epsilon", "4") == 2 and "another --out" in capsys.readouterr().err

    assert main(["attack", "photos", "--attack", "whole.keras", "--epsilon", "6", "--out", "out"]) == 0
    assert np.abs(np.asarray(Image.open("out/a.png"), int) - Image.open("photos/a.png")).max() == 6


@pytest.mark.parametrize("locked", ["out", "out/g.keras"])
def test_a_read_only_out_is_refused_before_any_work(locked, monkeypatch, capsys):
    Image.new("RGB", (8, 8)).save("a.png")
    Path("out").mkdir()
    Path("out/g.keras").write_text("old")
    Path(locked).chmod(0o555)
    if os.access(locked, os.W_OK):
        pytest.skip("this user may write anywhere")
    monkeypatch.setattr("tfadv.cli.train_generator.load_tensorflow", pytest.fail)
    assert main(["train-generator", "a.png", "--out", "out/g.keras"]) == 2
    assert "Cannot write out/g.keras: Permission denied" in capsys.readouterr().err


def test_an_out_that_is_a_folder_or_truncated_is_named(capsys):
    Image.new("RGB", (8, 8)).save("a.png")
    Path("folder.keras").mkdir()
    Path("cut.keras").write_bytes(b"PK\3\4")
    for out, cause in (("folder.keras", "Cannot write folder.keras"), ("cut.keras", "truncated")):
        assert main(["train-generator", "a.png", "--out", out]) == 2 and cause in capsys.readouterr().err


def test_an_unreadable_images_name_sends_no_escape_code(capsys):
    (path := Path("\x1b[2J.png")).write_text("text")
    with pytest.raises(ValueError, match="None of the images"):
        next(train_generator._crops([path], 0, 0, set()))
    assert capsys.readouterr().err.startswith("tfadv: ?[2J.png: ")
