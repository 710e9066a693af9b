"""What users stored in any format opens whole, and gives the same answers. `write.py` says how the files were made."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import tfadv
from tfadv.cli import main

STORED = Path(__file__).with_name("v1")
ANSWERS = dict(np.load(STORED / "answers.npz"))
X, Y = ANSWERS["x"], ANSWERS["y"]


def share_equal(found, name):
    """Another processor may flip the sign of a gradient that is almost 0, so a few values may differ."""
    return np.isclose(found, ANSWERS[name], atol=0.02).mean()


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v1"))
    monkeypatch.setattr("tfadv.cli.attack.load_tensorflow", lambda **_: None)  # It would change the environment.


@pytest.mark.parametrize("name", sorted(path.stem for path in (STORED / "attacks").iterdir()))
def test_an_attack(name):
    assert share_equal(keras.saving.load_model(STORED / f"attacks/{name}.keras")(X), name) > 0.98


@pytest.mark.parametrize("name", ["generator", "hardened"])
def test_training_goes_on_where_it_stopped(name):
    learner = keras.saving.load_model(STORED / f"{name}.keras")
    assert learner.optimizer.iterations.numpy() == 3
    np.testing.assert_allclose(learner(X), ANSWERS[name], atol=1e-3)
    learner.fit(X, Y, shuffle=False, verbose=0)
    step = np.abs(ANSWERS[f"{name} after one more step"] - ANSWERS[name]).max()
    np.testing.assert_allclose(learner(X), ANSWERS[f"{name} after one more step"], atol=step / 20)


@pytest.mark.parametrize("imports", ["tfadv, keras", "keras, tfadv"])
def test_importing_tfadv_is_enough_for_keras_to_load_the_files(imports):
    code = f"import {imports}\nfor name in 'hardened', 'generator', 'attacks/houdini':\n"
    code += "    print(type(keras.saving.load_model(f'{name}.keras')).__name__)"
    done = subprocess.run([sys.executable, "-c", code], cwd=STORED, capture_output=True, text=True)
    assert done.stdout.split() == ["AdversarialTraining", "Generator", "Sequential"], done.stderr


def test_a_report_opens_compares_and_is_replaced_with_its_examples(copy):
    stored, model = tfadv.Report.load("report"), tfadv.load_model("model.keras")
    index = json.loads(Path("report/examples/index.json").read_text())["examples"]
    assert stored.results == json.loads(Path("report/results.json").read_text()) and "top-1 falls" in str(stored)
    assert stored.worst_case == 1 - len(index) / 6
    for item in index:
        assert np.argmax(model(np.asarray(Image.open(f"report/examples/{item['file']}"))[None])) != Y[item["example"]]

    data = X.astype("uint8"), Y
    again = tfadv.evaluate(model, data, epsilon=8, value_range=(0, 255), out="report", save_examples=True)
    comparison = tfadv.compare(stored, again)
    assert (comparison.clean, comparison.worst_case) == (0, 0) and "different data" not in str(comparison)
    assert {path.name for path in Path("report/examples").iterdir()} == {"index.json", *(i["file"] for i in index)}


@pytest.mark.parametrize(
    "arguments",
    [
        ["--attack", "attacks/nrdm-paper.keras", "--out", "attacked-by-nrdm"],
        ["--model", "model.keras", "--steps", "2", "--out", "attacked-by-houdini"],
    ],
)
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_an_attacked_folder_is_carried_on(copy, capsys, arguments, version):
    stored = STORED.with_name(version) / arguments[-1]
    shutil.copytree(stored, arguments[-1], dirs_exist_ok=True)
    Image.fromarray(X[2].astype("uint8")).save("photos/2.png")
    assert main(["attack", "photos", *arguments]) == main(["attack", "photos", *arguments]) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert "1 written, 2 already done" in first and "0 written, 3 already done" in second
    assert Path(arguments[-1], "0.png").read_bytes() == (stored / "0.png").read_bytes()


def test_an_attacked_folder_is_not_taken_for_another_models(copy, capsys):
    model = tfadv.load_model("model.keras")
    model.set_weights([-weight for weight in model.get_weights()])
    model.save("model.keras")
    assert main(["attack", "photos", "--model", "model.keras", "--steps", "2", "--out", "attacked-by-houdini"]) != 0
    assert "2 already done" not in capsys.readouterr().out


def test_a_folder_is_carried_on_with_the_default_that_began_it(copy, capsys, vgg_file):
    shutil.copytree(STORED.with_name("v2") / "attacked-by-default", "out")
    expected = np.asarray(Image.open("out/1.png"))
    Path("out/1.png").unlink()
    arguments = ["attack", "photos", "--steps", "2", "--weights", str(vgg_file), "--out", "out"]
    assert main(arguments) == 0 and "1 written, 1 already done" in capsys.readouterr().out
    assert np.mean(np.asarray(Image.open("out/1.png")) == expected) > 0.98
    assert main([*arguments, "--preset", "dense"]) == 0
    assert main([*arguments, "--epsilon", "4"]) != 0 and main([*arguments, "--preset", "ssp"]) != 0


def test_a_generators_default_objective_stays_the_same():
    recipe = tfadv.Generator(epsilon=16, value_range=(0, 255), size=8, width=4).teacher().recipe
    assert (recipe.sizes, recipe.detail_sizes, recipe.amplification) == ((128, 160, 192), None, 1)
    assert len(recipe.channel_weights) == 256 and not recipe.smooth_pooling
