"""The commands that take a model, on one that tells dark images from light ones."""

import json
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from tfadv.cli import main

SHADES = {"dark": (60, 100, 122, 125), "light": (130, 133, 160, 200)}
EVALUATE = ["evaluate", "model.keras", "photos", "--value-range", "0", "1", "--out", "report"]


@pytest.fixture(autouse=True)
def files(in_a_scratch_folder):
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(1, "sigmoid")])
    model.set_weights([np.ones((192, 1)), np.float32([-96])])
    model.save("model.keras")
    for name, shades in SHADES.items():
        Path("photos", name).mkdir(parents=True)
        for shade in shades:
            Image.new("RGB" if shade % 2 else "L", (shade // 10, 12), (shade,) * (3 if shade % 2 else 1)).save(
                f"photos/{name}/{shade}.png"
            )


def results():
    return json.loads(Path("report/results.json").read_text())


def test_the_real_command_reports_and_gates():
    command = [sys.executable, "-m", "tfadv", *EVALUATE, "--epsilon", "8/255", "--fail-under", "60%"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "falls from 100.0% to 50.0%" in done.stdout and "gate at 0.6 failed" in done.stderr
    assert done.stderr.index("dark") < done.stderr.index("light")
    assert [one["name"] for one in results()["classes"]] == ["dark", "light"]


def test_a_gate_passes_on_enough_examples():
    for name, shade in (("dark", 10), ("light", 240)):
        for more in range(4):
            Image.new("L", (8, 8), shade + more).save(f"photos/{name}/more-{more}.png")
    assert [main([*EVALUATE, "--epsilon", "0.012", "--fail-under", level]) for level in ("0.6", "0.7")] == [0, 1]


def test_a_rerun_refuses_another_model_with_the_same_settings(capsys):
    command = ["attack", "photos", "--model", "model.keras", "--value-range", "0", "1", "--steps", "1", "--out", "out"]
    assert main(command) == main(command) == 0
    model = keras.saving.load_model("model.keras")
    model.set_weights([np.ones((192, 1)), np.float32([-95])])
    model.save("model.keras")
    assert main(command) == 2 and "this model did not give" in capsys.readouterr().err


def test_named_attacks_a_limit_and_a_comparison(capsys):
    assert main([*EVALUATE, "--epsilon", "0.012", "--attack", "I-FGSM", "--fail-under", "0.75"]) == 1
    assert "may be weaker than the default set" in capsys.readouterr().err
    assert results()["worst_case"]["top1"]["value"] == 0.75
    Path("report").rename("before")
    assert main([*EVALUATE, "--epsilon", "0.012", "--attack", "fgsm", "--limit", "3"]) == 0
    assert results()["examples"] == 3
    assert main(["compare", "before", "report"]) == 0 and "different data" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--epsilon", "8"], "use 0.031"),
        (["--epsilon", "0.1", "--fail-under", "40"], "is a fraction"),
        (["--epsilon", "0.1", "--fail-over", "0.4"], "--fail-under"),
        (["--epsilon", "0.1", "--task-option", "colour=red"], "--task-option"),
    ],
)
def test_misuse_is_explained(more, message, capsys):
    assert main([*EVALUATE, *more]) == 2 and message in capsys.readouterr().err


def test_more_folders_than_classes_is_an_error(capsys):
    Path("photos/other").mkdir()
    Image.new("L", (8, 8)).save("photos/other/a.png")
    assert main([*EVALUATE, "--epsilon", "0.1"]) == 2 and "class" in capsys.readouterr().err


def test_attack_takes_the_same_model_and_labels_and_keeps_each_size():
    Path("labels.csv").write_text(
        "file;label\n" + "".join(f"{path.as_posix()};0\n" for path in Path("photos").rglob("*.png"))
    )
    command = [
        "attack",
        "photos",
        "--model",
        "model.keras",
        "--value-range",
        "0",
        "1",
        "--epsilon",
        "5",
        "--steps",
        "2",
    ]
    assert main([*command, "--out", "own"]) == main([*command, "--out", "told", "--labels", "labels.csv"]) == 0
    for name, shades in SHADES.items():
        for shade in shades:
            own, told = (np.asarray(Image.open(f"{out}/{name}/{shade}.png")) for out in ("own", "told"))
            assert own.shape[:2] == (12, shade // 10)
            assert (own == shade + (5 if name == "dark" else -5)).all() and (told == shade + 5).all()
