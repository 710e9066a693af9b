import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import tfadv
from tfadv.cli import main
from tfadv.io.result_folder import ResultFolder


@pytest.fixture(autouse=True)
def photos(in_a_scratch_folder, rng):
    Path("photos/trip").mkdir(parents=True)
    for name, shape in (("a.png", (20, 30, 3)), ("trip/B.JPG", (25, 12, 3)), ("trip/c.v2.png", (9, 9, 4))):
        Image.fromarray(rng.integers(0, 256, shape, np.uint8)).save(f"photos/{name}")


@pytest.fixture
def attack(vgg_file):
    return lambda *args: main(["attack", *args, "--steps", "2", "--weights", str(vgg_file)])


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*.png")}


def test_sizes_paths_alpha_and_the_budget_are_kept(attack):
    assert attack("photos", "--out", "out", "--epsilon", "5") == 0
    assert sorted(contents("out")) == ["a.png", "trip/B.png", "trip/c.v2.png"]
    for path in Path("photos").rglob("*.*"):
        result = Path("out", path.relative_to("photos")).with_suffix(".png")
        change = np.asarray(Image.open(result), int) - Image.open(path)
        assert np.abs(change).max() == 5 and not change[..., 3:].any()


def test_an_unreadable_file_is_named_and_the_rest_are_done(attack, capsys):
    Path("photos/0.jpg").write_text("broken")
    assert attack("photos", "--out", "out") == 1
    assert "0.jpg: it is not an image" in capsys.readouterr().err
    assert len(contents("out")) == 3


def test_inputs_that_share_a_stem_both_survive_or_are_refused(attack, capsys):
    shutil.copy("photos/trip/B.JPG", "photos/A.jpg")
    assert attack("photos", "--out", "out") == 0
    assert {"a.png.png", "A.jpg.png"} < set(contents("out"))
    shutil.copytree("photos", "more")
    assert attack("photos", "more", "--out", "both") == 2
    assert "would both be written" in capsys.readouterr().err and not Path("both").exists()


@pytest.mark.parametrize(
    ("source", "out"), [("photos", "photos"), ("photos/a.png", "photos"), ("photos", "photos/trip")]
)
def test_inputs_are_never_overwritten(attack, source, out):
    before = contents("photos")
    assert attack(source, "--out", out) == 2
    assert contents("photos") == before


def test_results_inside_the_input_folder_are_not_attacked_again(attack, capsys):
    assert [attack("photos", "--out", "photos/out") for _ in range(2)] == [0, 0]
    assert "0 written, 3 already done" in capsys.readouterr().out


def test_originals_beside_earlier_results_are_still_attacked(attack):
    assert attack("photos/trip/B.JPG", "--out", "photos/trip") == 0
    assert attack("photos", "--out", "out") == 0
    assert sorted(contents("out")) == ["a.png", "trip/B.png", "trip/c.v2.png"]


def test_other_settings_other_files_and_other_runs_are_kept_apart(attack, capsys):
    assert attack("photos", "--out", "out") == 0
    before = contents("out")
    assert attack("photos", "--out", "out", "--seed", "1") == 2
    assert "another seed" in capsys.readouterr().err
    shutil.copy("photos/trip/c.v2.png", "photos/a.png")
    assert attack("photos", "--out", "out") == 1
    assert "was not made from this file" in capsys.readouterr().err and contents("out") == before
    with ResultFolder(Path("busy"), {}).claim():
        assert attack("photos", "--out", "busy") == 2
    assert "Another run" in capsys.readouterr().err


def test_a_killed_run_resumes_to_the_same_files_and_is_quiet(vgg_file, rng):
    for index in range(5):
        Image.fromarray(rng.integers(0, 256, (10 + index, 20, 3), np.uint8)).save(f"photos/{index}.png")
    nrdm = tfadv.NRDM(epsilon=16, value_range=(0, 255), steps=3, features="conv1_2", weights=vgg_file)
    keras.Sequential([keras.Input((None, None, 3)), nrdm]).save("nrdm.keras")
    arguments = ["attack", "photos", "--attack", "nrdm.keras", "--out"]
    os.mkfifo(last := "photos/z.png")  # Reading it blocks, so the run cannot end before it is killed.
    with subprocess.Popen([sys.executable, "-m", "tfadv", *arguments, "resumed"]) as process:
        while process.poll() is None and len(contents("resumed")) < 2:
            time.sleep(0.02)
        process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL and 2 <= len(contents("resumed")) < 9
    os.replace(shutil.copy("photos/a.png", "copy.png"), last)

    # Both runs share a process.
    code = "import sys; from tfadv.cli import main; "
    code += f"sys.exit(main({[*arguments, 'resumed']}) or main({[*arguments, 'whole']}))"
    stderr = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stderr
    assert all("%|" in line for line in stderr.splitlines() if line)
    assert contents("resumed") == contents("whole") and len(contents("whole")) == 9


def test_help_does_not_load_tensorflow():
    script = shutil.which("tfadv", path=str(Path(sys.executable).parent))
    for program in (["-m", "tfadv"], *([[script]] if script else [])):
        result = subprocess.run(
            [sys.executable, "-X", "importtime", *program, "--help"], capture_output=True, text=True
        )
        assert "attack" in result.stdout and "tensorflow" not in result.stderr
