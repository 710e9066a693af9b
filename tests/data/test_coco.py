import json

import numpy as np
import pytest
from PIL import Image

from tfadv.data import read

BOX = {"id": 1, "image_id": 1, "category_id": 4, "bbox": [10, 4, 20, 8]}


@pytest.fixture
def coco(put):
    def write(*annotations, name="labels.json", pixels=None, orientation=None, ids=(4, 1, 2)):
        put("images/a.png", np.zeros((40, 60), np.uint8) if pixels is None else pixels, orientation)
        put("images/b.png")
        images = [{"id": 1, "file_name": "a.png", "width": 60, "height": 40}, {"id": 2, "file_name": "b.png"}]
        categories = [{"id": i, "name": f"c{i}", "keypoints": ["nose", "tail"]} for i in ids]
        if not any("keypoints" in annotation for annotation in annotations):
            categories = [{"id": i, "name": f"c{i}"} for i in ids]
        return put(name, json.dumps({"images": images, "annotations": annotations, "categories": categories}))

    return write


def by_name(dataset):
    return {example.name.removeprefix("images/"): example for example in dataset}


def test_boxes_are_scaled_and_empty_images_stay(coco, tmp_path):
    coco(BOX, {**BOX, "id": 2, "image_id": "1", "category_id": 1.0, "iscrowd": True})
    examples = by_name(read(tmp_path).for_model((10, 30, 3), 3))
    assert examples["a.png"].label.tolist() == [[5, 1, 15, 3, 2, 0], [5, 1, 15, 3, 0, 1]]
    assert (examples["b.png"].label.shape, examples["b.png"].label.dtype) == ((0, 6), np.float32)


@pytest.mark.parametrize(
    ("classes", "count", "index"),
    [(None, 3, 2), (None, 5, 4), ("ids", 9, 4), ("order", None, 2), (["x", "c4"], 2, 1), (["c4"], 1, 0)],
)
def test_categories(coco, classes, count, index):
    dataset = read(coco(BOX), classes=classes).for_model(None, count)
    assert by_name(dataset)["a.png"].label[0, 4] == index
    assert dataset.class_names[index] == "c4"


@pytest.mark.parametrize("count", [None, 4, 80])
def test_categories_are_not_guessed(coco, count):
    with pytest.raises(ValueError, match=r'classes="ids".*classes="order"'):
        read(coco(BOX)).for_model(None, count)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_follow_a_rotated_photo(coco, orientation):
    pixels = np.zeros((40, 60), np.uint8)
    pixels[4:12, 10:30] = 255
    example = by_name(read(coco(BOX, pixels=pixels, orientation=orientation), classes="ids"))["a.png"]
    assert example.x.shape == (60, 40, 3)
    assert tuple(example.label[0, :4]) == Image.fromarray(example.x).getbbox()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [1, 2, 3]}, r"annotations\[0\]: bbox"),
        ({"bbox": [1, 2, -3, 4]}, r"annotations\[0\]: bbox"),
        ({"bbox": [0.1, 0.1, 0.5, 0.5]}, "in pixels"),
        ({"image_id": 7}, "image_id 7"),
        ({"category_id": 7}, "category_id 7"),
        ({"keypoints": [1, 2]}, "visibility"),
        ({"keypoints": [1, 2, 2]}, "names 2 joints"),
    ],
)
def test_bad_annotations(coco, change, message):
    with pytest.raises(ValueError, match=message):
        read(coco(BOX | change))


@pytest.mark.parametrize("name", ["huge.json", "huge.csv"])
def test_a_file_past_the_limit_is_refused(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(2**28 + 1)
    with pytest.raises(ValueError, match="limit is 268,435,456"):
        read(tmp_path / name)


def test_bad_files(coco, put):
    for text, message in (("{", "not valid JSON"), ("[]", "not COCO JSON")):
        with pytest.raises(ValueError, match=message):
            read(put("bad.json", text))
    with pytest.raises(ValueError, match="30 wide and 20 high"):
        list(read(coco(BOX, pixels=np.zeros((20, 30), np.uint8)), classes="ids"))


@pytest.mark.parametrize("shape", [None, (64, 48, 3)])
def test_each_person_is_cropped_with_their_joints(coco, shape):
    pixels = np.zeros((40, 60), np.uint8)
    pixels[9:11, 7:9] = pixels[29:31, 49:51] = 255
    people = [
        BOX | {"bbox": [0, 2, 16, 12], "keypoints": [8, 10, 2, 0, 0, 0]},
        BOX | {"bbox": [40, 20, 12, 16], "keypoints": [50, 30, 1, 0, 0, 0]},
        BOX | {"keypoints": [0] * 6},
    ]
    dataset = read(coco(*people, pixels=pixels)).for_model(shape, 2)
    assert (dataset.kind, dataset.class_names) == ("pose", ["nose", "tail"])
    assert sorted(by_name(dataset)) == ["a.png#1", "a.png#2"]
    for _, x, joints in dataset:
        centres = np.mgrid[: x.shape[0], : x.shape[1]][::-1] + 0.5
        np.testing.assert_allclose(joints[0, :2], (centres * x[..., 0]).sum((1, 2)) / x[..., 0].sum(), atol=0.1)
        assert joints[1].tolist() == [0, 0, 0]
        assert x.shape == shape or max(x.shape) <= 21
    with pytest.raises(ValueError, match="2 joints, but the model has 17"):
        dataset.for_model(None, 17)


def test_the_kind_chooses_between_files(coco, tmp_path):
    coco(BOX, name="annotations/instances.json")
    people = coco(BOX | {"bbox": [0, 0, 60, 40], "keypoints": [8, 9, 2, 3, 4, 1]}, name="annotations/people.json")
    with pytest.raises(ValueError, match="several sets of labels"):
        read(tmp_path)
    assert "instances.json" in " ".join(read(tmp_path, "detection").notes)
    assert read(people, "detection").kind == "detection"
    (example,) = read(tmp_path, "pose", classes=["tail", "nose"])
    assert example.label.tolist() == [[3, 4, 1], [8, 9, 2]]


def test_lsp_is_unchanged(data):
    source = json.loads((data / "lsp/test/keypoints.json").read_text())
    files = {image["id"]: image["file_name"] for image in source["images"]}
    examples = by_name(read(data / "lsp/test").for_model((128, 128, 3), 14))
    assert len(examples) == len(source["annotations"])
    for person in source["annotations"]:
        name, x, joints = examples[files[person["image_id"]]]
        np.testing.assert_array_equal(x, Image.open(data / "lsp/test" / name))
        np.testing.assert_array_equal(joints.ravel(), np.float32(person["keypoints"]))


def test_coco(data):
    dataset = read(data / "coco")
    assert sum(len(example.label) for example in dataset.for_model(None, 80)) == 652
    assert dataset.for_model(None, 80).class_names[79] == dataset.for_model(None, 91).class_names[90] == "toothbrush"
