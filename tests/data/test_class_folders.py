import collections
import traceback

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfadv.data import read, sources


@pytest.fixture
def folders(put, tmp_path):
    def make(*names):
        for name in names:
            put(f"set/{name}/1.png")
        return tmp_path / "set"

    return make


def mapping(dataset):
    return {example.name.split("/")[0]: example.label for example in dataset}


def test_classes_are_numbered_as_keras_numbers_them(folders, put):
    root = folders("dog", "Zebra", "cat", "10", "9", "émeu", ".ipynb_checkpoints")
    (root / "empty").mkdir()
    put("set/cat/deeper/2.JPG", format="JPEG")
    put("set/cat/notes.txt", "x")
    peer = keras.utils.image_dataset_from_directory(root, shuffle=False, batch_size=None, verbose=False)
    dataset = read(root).for_model(None, 7)
    assert dataset.class_names == peer.class_names
    expected = {path: int(label) for path, (_, label) in zip(peer.file_paths, peer, strict=True)}
    assert {str(root / example.name): example.label for example in dataset} == expected
    for told in ("Zebra = 2", "cat/notes.txt", "without examples: empty"):
        assert told in " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("names", "classes", "count", "expected"),
    [
        (["no", "yes"], None, 1, [0, 1]),
        (["0", "1", "2"], None, None, [0, 1, 2]),
        (["0", "1"], None, 10, [0, 1]),
        (["3", "7"], None, 10, [3, 7]),
        (["3", "7"], None, 2, [0, 1]),
        (["0", "1"], None, 12, [0, 1]),
        (["03", "11"], None, 12, [3, 11]),
        (["3", "11"], "ids", 12, [3, 11]),
        (["3", "11"], sorted(map(str, range(12))), 12, [5, 3]),
        ([f"{i:02}" for i in range(12)], None, 12, range(12)),
        (list(map(str, range(12))), "ids", 12, range(12)),
        (list(map(str, range(12))), "order", 12, [0, 1, 4, 5, 6, 7, 8, 9, 10, 11, 2, 3]),
        (["cat", "Sea_lion"], ["sea lion", "dog", "cat"], 3, [2, 0]),
        (["cat", "dog"], {"cat": 1, "dog": 0}, 2, [1, 0]),
        (["1", "2"], ["2", "1"], 2, [1, 0]),
        (["0", "2"], ["a", "b", "c"], 3, [0, 2]),
        (["n01443537"], ["n01440764 tench", "n01443537 goldfish"], 2, [1]),
    ],
)
def test_mapping(folders, names, classes, count, expected):
    dataset = read(folders(*names), classes=classes).for_model(None, count)
    assert mapping(dataset) == dict(zip(names, expected, strict=True))


@pytest.mark.parametrize(
    ("names", "classes", "count", "message"),
    [
        (range(12), None, 12, 'classes="ids"'),
        ([*range(5), *range(6, 12)], None, 12, "Keras sorts"),
        (range(10), None, 12, "Keras sorts"),
        (["3", "7"], None, 1000, "Keras sorts"),
        (["10", "11"], None, 12, "Keras sorts"),
        (range(12), list("abcdefghijkl"), 12, "Keras sorts"),
        (["images", "ground_truth"], None, 2, "no labelled data"),
        (["3", "7"], None, None, 'classes="ids"'),
        (["3", "17"], None, 10, "model has 10"),
        (["3", "17"], "ids", 10, "17 is outside 0..9"),
        (["cat", "dog"], None, 1000, "2 classes .* model has 1000"),
        (["a", "b", "c"], None, 1, "model has 2"),
        (["cat"], None, None, "two or more"),
        (["cat", "dog"], "ids", 2, "'cat' is not a class index"),
        (["cat", "dog"], ["cat", "bird"], 2, "'dog' is not in"),
        (["cat", "dog"], ["cat", "dog"], 3, "2 names"),
        (["crane"], ["crane", "crane"], 2, "2 times"),
        (["cat", "dog"], {"cat", "dog"}, 2, "a set has none"),
        (["train", "test"], None, 2, "splits"),
        (["images"], None, 2, "no labelled data"),
    ],
)
def test_a_doubtful_mapping_is_refused(folders, names, classes, count, message):
    with pytest.raises(ValueError, match=message):
        read(folders(*names), classes=classes).for_model(None, count)


def test_an_undecided_mapping_gives_no_labels(folders):
    dataset = read(folders("3", "7"))
    assert dataset.class_names is None
    with pytest.raises(ValueError, match="numbered 3, 7"):
        list(dataset)


def test_class_list_file(folders, put):
    root = folders("cat", "dog")
    assert mapping(read(root, classes=put("a.txt", "\ufeffdog \r\ncat\r\n\r\n"))) == {"dog": 0, "cat": 1}
    with pytest.raises(ValueError, match="empty line"):
        read(root, classes=put("b.txt", "dog\n\ncat\n"))


def test_the_order_is_fixed_and_fair_and_nothing_is_decoded_early(put, tmp_path):
    for place in ("one", "two"):
        for i in range(200):
            put(f"{place}/{'ab'[i % 2]}/{i}.png", "not an image")
    first, second = ([entry.name for entry in read(tmp_path / place).entries] for place in ("one", "two"))
    assert first == second
    assert min(collections.Counter(name[0] for name in first[:50])[label] for label in "ab") >= 15
    with pytest.raises(ValueError, match=f"{first[0]} cannot be read"):
        next(iter(read(tmp_path / "one")))


def test_images_fit_the_model(put, tmp_path, rng):
    pixels = rng.integers(0, 256, (8, 12, 3), np.uint8)
    put("a/1.png", pixels)
    put("b/1.png", pixels[..., 0])

    def load(shape):
        return {example.name[0]: example.x for example in read(tmp_path).for_model(shape, 2)}

    np.testing.assert_array_equal(load(None)["a"], pixels)
    np.testing.assert_array_equal(load((None, None, 3))["b"], pixels[..., [0, 0, 0]])
    np.testing.assert_allclose(load((8, 12, 1))["a"], tf.image.rgb_to_grayscale(pixels / 1.0), atol=1)
    np.testing.assert_allclose(load((5, 16, 3))["a"], tf.image.resize(pixels, (5, 16), antialias=True), atol=1.5)
    assert (load((4, 4))["a"].shape, load((4, 4))["a"].dtype) == ((4, 4), np.uint8)
    for shape in ((96,), (3, 8, 12)):
        with pytest.raises(ValueError, match="the model takes"):
            load(shape)


def test_sounds_in_class_folders(put, tmp_path):
    put("no/1.wav"), put("yes/1.wav")
    dataset = read(tmp_path).for_model((2000, 1), 2)
    assert (dataset.kind, dataset.value_range, mapping(dataset)) == ("classification", (-1, 1), {"no": 0, "yes": 1})
    assert next(iter(dataset)).x.shape == (2000, 1)


def test_wrong_arguments_and_limits(folders, monkeypatch):
    root = folders("a", "b", "c")
    for arguments, message in (((root, "pose"), "not for pose"), ((root, "x"), "one of"), ((root / "z",), "exist")):
        with pytest.raises(ValueError, match=message):
            read(*arguments)
    monkeypatch.setattr(sources, "MAX_EXAMPLES", 2)
    with pytest.raises(ValueError, match="limit"):
        read(root)


def test_names_cannot_send_codes_to_a_terminal(put, tmp_path):
    put("a\x1b[2J/1.png", "not an image"), put("b/\x1b]0;x\x07.txt", "")
    dataset = read(tmp_path)
    assert "a?[2J = 0" in dataset.notes[0] and "".join(dataset.notes).isprintable()
    for fail in (lambda: list(dataset), lambda: dataset.for_model(None, 3), lambda: read(tmp_path, classes=["b"])):
        with pytest.raises(ValueError, match=r"a\?\[2J") as error:
            fail()
        assert "\x1b" not in "".join(traceback.format_exception(error.value))
