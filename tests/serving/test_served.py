"""Every kind of export, run by a session in one fresh process, against the live layer."""

import io
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from PIL import Image
from tensorflow.python.saved_model import loader_impl

import tfadv
from tfadv import tasks
from tfadv.io.images import read_image

PIXELS = {"epsilon": 8, "value_range": (0, 255)}
STEPS = {**PIXELS, "steps": 2}
FOR_FILES = ["nrdm", "nrdm-paper", "generator", "fff", "pgd", "rfgsm"]
FOR_FILES += ["classification", "segmentation", "pose", "detection"]
QUICK = ["nrdm", "generator", "fff", "pgd", "classification", "speech"]
KINDS = [
    pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow)
    for kind in (*FOR_FILES, "speech", "dim", "tap", "apgd", "square", "eot", "probit")
]


class Case(NamedTuple):
    attack: Any
    request: dict
    options: dict | None = None


def encode(pixels, format="PNG", mode=None, **options):
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def decode(file):
    return np.atleast_3d(Image.open(io.BytesIO(file)))


def convolutional(*head, shape=(8, 8, 3), scale=1 / 255):
    stack = [layers.Rescaling(scale), layers.Conv2D(4, 3, padding="same", activation="relu"), *head]
    return keras.Sequential([keras.Input(shape), *stack])


def cases(rng, vgg_file):
    keras.utils.set_random_seed(0)
    x, labels = rng.integers(0, 256, (3, 8, 8, 3)).astype("f"), np.array([0, 1, 4], "i")
    photos = {"images": rng.integers(0, 256, (2, 37, 50, 3)).astype("f")}
    labelled = {"images": x, "labels": labels}
    classifier = convolutional(layers.BatchNormalization(), layers.Dropout(0.5), layers.Flatten(), layers.Dense(5))
    two_channels = convolutional(layers.Flatten(), layers.Dense(5), shape=(8, 8, 2))
    no_files = {"images": x[..., :2], "labels": labels}
    dense = convolutional(layers.Conv2D(3, 1), shape=(None, None, 3))
    grey = convolutional(layers.Flatten(), layers.Dense(5, "softmax"), shape=(8, 8, 1), scale=1)

    def detector(images):
        cells = tf.reshape(dense(images)[:, ::4, ::4], [-1, 4, 3])
        corners = tf.constant([[0, 0, 4, 4], [4, 0, 8, 4], [0, 4, 4, 8], [4, 4, 8, 8]], "float32")
        return {"boxes": corners + 0.1 * cells[..., :1], "scores": tf.sigmoid(cells[..., 1:])}

    image, extra = keras.Input((8, 8, 3), name="photo"), keras.Input((5,), name="prior")
    two_inputs = keras.Model({"photo": image, "prior": extra}, classifier(image) + extra)
    listener = keras.Sequential([keras.Input((None,)), layers.Reshape((-1, 1)), layers.Conv1D(4, 8, 8)])
    speech = tasks.Speech(["<blank>", " ", "A", "B"])
    joints = np.concatenate([rng.uniform(1.5, 8, (3, 3, 2)), np.ones((3, 3, 1))], -1).astype("f")
    boxes = np.array(
        [[[0, 0, 4, 4, 1], [4, 4, 8, 8, 0]], [[4, 0, 8, 4, 0], [-1] * 5], [[0, 4, 4, 8, 1], [-1] * 5]], "f"
    )
    fff = tfadv.FFF(None, epsilon=0.9, value_range=(-1, 1), norm=2)
    fff.load_own_variables({"pattern": rng.normal(0, 0.1, (5, 5, 3)).astype("f")})
    small = {"input_signature": [tf.TensorSpec([None, 8, 8, 3])]}
    return {
        "nrdm": Case(tfadv.NRDM(**STEPS, weights=vgg_file, features="conv2_1", sizes=(18, 32)), photos),
        "nrdm-paper": Case(tfadv.NRDM(**STEPS, weights=vgg_file, features="conv1_1", preset="paper-dim"), photos),
        "generator": Case(tfadv.Generator(epsilon=8 / 255, value_range=(0, 1), size=8, width=4), {"images": x / 255}),
        "fff": Case(fff, {"images": x / 255}),
        "pgd": Case(
            tfadv.PGD(grey, epsilon=0.1, value_range=(0, 1), steps=2), {**labelled, "images": x[..., :1] / 255}
        ),
        "rfgsm": Case(
            tfadv.RFGSM(two_inputs, input="photo", **PIXELS),
            {"images": x, "target": labels, "prior": rng.random((3, 5), "f"), "region": x[..., 0] // 128},
            {"keywords": ["target", "region"]},
        ),
        "dim": Case(tfadv.DIM(two_channels, **STEPS), {"images": x[..., :2]}, {"keywords": []}),
        "tap": Case(tfadv.TAP(two_channels, **STEPS), no_files),
        "apgd": Case(tfadv.APGD(two_channels, loss="targeted-dlr", restarts=2, **STEPS), no_files),
        "square": Case(tfadv.Square(two_channels, **PIXELS, steps=5), no_files),
        "eot": Case(tfadv.EOT(two_channels, transform=layers.GaussianNoise(0.5, seed=1), samples=2, **STEPS), no_files),
        "probit": Case(tfadv.Probit(two_channels, samples=2, **STEPS), no_files),
        "classification": Case(tfadv.Houdini(classifier, **STEPS), labelled),
        "segmentation": Case(
            tfadv.Houdini(dense, tasks.Segmentation(), **STEPS),
            {**photos, "labels": rng.integers(0, 3, (2, 37, 50), "i")},
        ),
        "pose": Case(tfadv.Houdini(dense, tasks.Pose(head=(0, 1)), **STEPS), {"images": x, "labels": joints}),
        "detection": Case(tfadv.Houdini(detector, tasks.Detection(), **STEPS), {"images": x, "labels": boxes}, small),
        "speech": Case(
            tfadv.Houdini(listener, speech, epsilon=0.05, value_range=(-1, 1), steps=2),
            {"audio": rng.uniform(-0.5, 0.5, (2, 96)).astype("f"), "labels": ["AB A", "B"], "lengths": [96, 64]},
        ),
    }


def files(rng):
    pixels = rng.integers(0, 256, (21, 30, 4), np.uint8)
    turned = Image.Exif()
    turned[0x0112] = 6
    return {
        "rgb": encode(pixels[:9, :, :3]),
        "jpeg": encode(pixels[..., :3], "JPEG"),
        "turned": encode(pixels[..., :3], "JPEG", exif=turned),
        "cmyk": encode(pixels[..., :3], "JPEG", "CMYK"),
        "alpha": encode(pixels),
        "grey": encode(pixels[..., 0]),
        "grey-alpha": encode(pixels, mode="LA"),
        "palette": encode(pixels[..., :3], mode="P"),
        "palette-alpha": encode(pixels[..., :3], mode="P", transparency=0),
        "gif": encode(pixels[..., :3], "GIF"),
    }


def live(case, **changes):
    request = {**case.request, **changes}
    x = request.pop("images" if "images" in request else "audio")
    if "prior" in request:
        return case.attack({"photo": x, "prior": request.pop("prior")}, **request)["photo"].numpy()
    return case.attack(x, **request).numpy()


class Served(NamedTuple):
    folder: Path
    cases: dict
    requests: dict
    answers: dict


@pytest.fixture(scope="module")
def served(tmp_path_factory, vgg_file, pytestconfig):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("serving")
    all_cases = {
        name: case for name, case in cases(rng, vgg_file).items() if name in QUICK or pytestconfig.getoption("--slow")
    }
    requests = {name: {"default": ("serving_default", case.request)} for name, case in all_cases.items()}
    for name, case in all_cases.items():
        case.attack.export(folder / name / "1", verbose=False, **case.options or {})

    x, labels = all_cases["classification"].request.values()
    pngs = [encode(image.astype("uint8")) for image in x]
    own = {"epsilon": [0, 3], "seed": [1, 2**40]}
    requests["nrdm"]["own"] = "per_example", all_cases["nrdm"].request | own
    requests["nrdm"]["files"] = "encoded", {"image_bytes": list(files(np.random.default_rng(1)).values())}
    for name in ("generator", "fff", "pgd", "classification"):
        given = {"labels": labels} if "labels" in all_cases[name].request else {}
        requests[name]["files"] = "encoded", {"image_bytes": pngs, **given}
    good = {"images": x, "labels": labels}
    for message, signature, request in (
        ("outside value_range", "serving_default", good | {"images": x + 200}),
        ("fractions from", "serving_default", good | {"images": x / 255}),
        ("NaN", "serving_default", good | {"images": x * np.nan}),
        ("images must have the shape", "serving_default", good | {"images": x[:, :5]}),
        (
            "must have the shape (None, 8, 8, 3), but has [8 8 3]",
            "serving_default",
            {"images": x[0], "labels": [0] * 8},
        ),
        ("labels has 2 rows", "serving_default", good | {"labels": labels[:2]}),
        ("is empty", "serving_default", {"images": x[:0], "labels": labels[:0]}),
        ("not one of", "serving_default", good | {"labels": labels + 5}),
        ("exceeds the whole", "per_example", good | {"epsilon": [1, 2, 300], "seed": [0] * 3}),
        ("Resize it first", "encoded", {"image_bytes": [encode(x[0, :5].astype("uint8"))], "labels": [0]}),
        ("Unknown image file format", "encoded", {"image_bytes": [b"not an image at all"], "labels": [0]}),
    ):
        requests["classification"]["refused", message] = signature, request

    (folder / "jobs").write_bytes(pickle.dumps({name: (str(folder / name / "1"), requests[name]) for name in requests}))
    command = [sys.executable, "-P", Path(__file__).with_name("session.py"), folder / "jobs", folder / "answers"]
    subprocess.run(command, check=True, timeout=900)
    return Served(folder, all_cases, requests, pickle.loads((folder / "answers").read_bytes()))


def assert_alike(found, expected, clean):
    """A sign step magnifies rounding, so a few values may differ."""
    reach = np.abs(expected.astype("f") - clean).max()
    assert found.shape == expected.shape and reach > 0
    assert np.mean(np.abs(found.astype("f") - expected) > 0.01 * reach) < 0.02


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_answers_as_the_live_layer(served, kind):
    case = served.cases[kind]
    assert_alike(served.answers[kind]["default"]["adversarial"], live(case), next(iter(case.request.values())))


@pytest.mark.parametrize("kind", KINDS)
def test_every_signature_has_a_warm_up_request_that_runs(served, kind):
    replayed = {name[1]: answer for name, answer in served.answers[kind].items() if name[0] == "warm-up"}
    assert set(replayed) == {"serving_default", "per_example"} | ({"encoded"} if kind in FOR_FILES else set())
    for signature, answer in replayed.items():
        assert list(answer) == ["adversarial_bytes" if signature == "encoded" else "adversarial"], answer


@pytest.mark.parametrize("kind", KINDS)
def test_a_stock_server_has_all_that_it_needs(served, kind):
    written = (served.folder / kind / "1" / "saved_model.pb").read_bytes()
    assert b"_XlaMustCompile" not in written and b"PyFunc" not in written
    (meta,) = loader_impl.parse_saved_model(str(served.folder / kind / "1")).meta_graphs
    for name in {"serving_default", "encoded", "per_example"} & set(meta.signature_def):
        signature = meta.signature_def[name]
        for tensor in (*signature.inputs.values(), *signature.outputs.values()):
            assert tensor.tensor_shape.dim[0].size == -1  # Batching refuses scalars.


def test_epsilon_and_seed_for_each_example(served):
    case, found = served.cases["nrdm"], served.answers["nrdm"]["own"]["adversarial"]
    assert_alike(found, live(case, epsilon=[0, 3], seed=np.array([1, 2**40])), case.request["images"])
    np.testing.assert_allclose(np.abs(found - case.request["images"]).max((1, 2, 3)), [0, 3])


def test_files_of_mixed_sizes_and_kinds_keep_size_alpha_and_budget(served, tmp_path):
    sent = files(np.random.default_rng(1))
    for (name, file), answer in zip(sent.items(), served.answers["nrdm"]["files"]["adversarial_bytes"], strict=True):
        (tmp_path / name).write_bytes(file)
        picture, found = read_image(tmp_path / name), decode(answer)
        assert answer.startswith(b"\x89PNG")
        assert np.abs(found[..., :3].astype(int) - picture.pixels).max() == 8, name
        np.testing.assert_array_equal(found[..., 3:], found[..., :0] if picture.alpha is None else picture.alpha)
        if name == "jpeg":
            assert_alike(found, live(served.cases["nrdm"], images=picture.pixels[None])[0], picture.pixels)


def returned_files(served, kind):
    return np.stack([decode(file) for file in served.answers[kind]["files"]["adversarial_bytes"]])


def test_files_go_with_their_own_labels(served):
    case = served.cases["classification"]
    x = case.request["images"].astype("uint8")
    assert_alike(returned_files(served, "classification"), live(case, images=x), x)


def test_files_stay_within_a_budget_that_is_in_other_units(served):
    x = served.cases["classification"].request["images"]
    found = returned_files(served, "generator")
    assert 4 < np.abs(found - x).max() <= 8 and np.abs(found - 255 * live(served.cases["generator"])).max() < 0.51

    grey = np.stack([decode(encode(image.astype("uint8"), mode="L")) for image in x]).astype(int)
    assert np.abs(returned_files(served, "pgd") - grey).max() == 25  # 0.1 is 25.5 levels.

    sizes = np.linalg.norm((returned_files(served, "fff") - x).reshape(3, -1), axis=1) * 2 / 255
    assert (sizes <= 0.9).all() and (sizes > 0.8).all()


def test_bad_requests_are_refused_with_the_cause(served):
    refusals = {name[1]: answer for name, answer in served.answers["classification"].items() if name[0] == "refused"}
    assert len(refusals) == 11
    for message, answer in refusals.items():
        assert message in answer
