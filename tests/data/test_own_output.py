"""What tfadv wrote is data only where it is asked for by name."""

import shutil

import keras
import numpy as np
import pytest

import tfadv
from tfadv.data import read
from tfadv.io import images, results
from tfadv.io.result_folder import AttackedImages


def attack(source, out):
    folder = AttackedImages(out, {})
    jobs, _ = results.plan([source], out)
    with folder.claim():
        for job in jobs:
            folder.write(job.target, folder.origin(job.source.read_bytes()), images.read_image(job.source))


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Copies a real report with saved examples to a folder."""
    model = keras.Sequential([keras.Input((4, 6, 3)), keras.layers.Flatten(), keras.layers.Dense(2)])
    x, out = np.full((2, 4, 6, 3), 128, np.uint8), tmp_path_factory.mktemp("report")
    y = np.argmax(model(x), 1)
    tfadv.evaluate(model, (x, y), epsilon=127, value_range=(0, 255), attacks=["fgsm"], out=out, save_examples=True)
    assert list(out.glob("examples/*.png"))
    return lambda folder: shutil.copytree(out, folder, dirs_exist_ok=True)


@pytest.fixture
def photos(put, tmp_path):
    put("photos/cat/1.jpg"), put("photos/dog/2.jpg")
    return tmp_path / "photos"


def seen(root, **options):
    dataset = read(root, **options)
    return dataset.entries, dataset.class_names, dataset.notes


def sources(root):
    return [job.source for job in results.plan([root], root.parent / "elsewhere")[0]]


@pytest.mark.parametrize("out", ["adv", "cat/adv", "runs/1", "masks", "images"])
def test_attacked_images_are_read_only_by_name(photos, out):
    before = seen(photos), sources(photos)
    attack(photos, photos / out)
    assert (seen(photos), sources(photos)) == before
    attack(photos / out, photos / out / "cat/again")
    assert {name: label for name, _, label in read(photos / out)} == {"cat/1.png": 0, "dog/2.png": 1}


@pytest.mark.parametrize("out", ["report", "cat/report", "runs/1", "cat", "."])
def test_a_report_changes_nothing(photos, report, out):
    before = seen(photos), sources(photos)
    report(photos / out)
    assert (seen(photos), sources(photos)) == before
    assert sources(photos / out / "examples") == sorted((photos / out).glob("examples/*.png"))


@pytest.mark.parametrize("left", [".tfadv-progress-0/1/a.png", ".tfadv-lock", "1/saved_model.pb", "generator.keras"])
def test_what_a_killed_run_or_another_command_leaves_is_no_class(photos, put, left):
    before = seen(photos)
    put(photos / "out" / left, "")
    assert seen(photos)[:2] == before[:2]


def test_originals_beside_output_stay_data(photos, put, report):
    attack(photos / "cat/1.jpg", photos / "cat")
    attack(put("more/dog/3.png").parents[1], photos)
    report(photos / "dog")
    put("photos/dog/examples/4.png"), put("photos/dog/mine/5.png"), put("photos/dog/mine/index.json", "{}")
    expected = {"cat/1.jpg", "dog/2.jpg", "dog/examples/4.png", "dog/mine/5.png"}
    assert {entry.name for entry in read(photos).entries} == expected
    assert sources(photos / "cat") == [photos / "cat/1.jpg"]


@pytest.mark.parametrize("out", ["images/adv", "masks/adv", "labels", "img"])
def test_masks(put, tmp_path, report, out):
    put("images/a.png"), put("masks/a.png")
    before = seen(tmp_path)
    attack(tmp_path / "images", tmp_path / out)
    report(tmp_path / out / "report")
    assert seen(tmp_path) == before
    assert read(tmp_path / out, labels=tmp_path / "masks").entries[0].path == tmp_path / out / "a.png"


@pytest.mark.parametrize("out", ["adv", "images", "."])
def test_a_table_finds_the_originals(put, tmp_path, out):
    put("set/photos/a.png")
    table = put("set/labels.csv", "file,breed\na.png,1\n")
    before = seen(table.parent)
    attack(table.parent / "photos", table.parent / out)
    assert seen(table.parent) == before
    listed = put("set/adv.csv", f"file,label\n{out}/a.png,1\n")
    assert out == "." or read(listed).entries[0].path == table.parent / out / "a.png"


def test_librispeech(put, tmp_path, report):
    put("1/1-0.flac"), put("1/1.trans.txt", "1-0 A\n")
    before = seen(tmp_path)
    report(tmp_path / "report")
    clip = put("report/examples/a.wav")
    (clip.parent / "index.json").write_text('{"format_version": 1, "examples": [{"file": "a.wav"}]}')
    assert seen(tmp_path) == before
