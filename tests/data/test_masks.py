import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tfadv.data import read

MASK = (np.arange(24).reshape(4, 6) % 5).astype(np.uint8)


def palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(list(range(255, 0, -1)))
    return image


def only(dataset):
    (example,) = dataset
    return example


@pytest.mark.parametrize(
    ("name", "saved", "expected"),
    [
        ("a.png", MASK, MASK),
        ("a_mask.png", palette(MASK), MASK),
        ("A.bmp", np.dstack([MASK] * 3), MASK),
        ("a.png", np.dstack([MASK] * 3 + [MASK * 0 + 255]), MASK),
        ("a.png", MASK.astype(np.uint16) * 300, MASK.astype(int) * 300),
        ("a.tif", MASK.astype(np.int32), MASK),
        ("a.png", MASK > 2, MASK > 2),
    ],
)
def test_masks_keep_their_indices(put, tmp_path, name, saved, expected):
    put("images/a.jpg"), put(f"masks/{name}", saved)
    for dataset in (read(tmp_path), read(tmp_path / "images", labels=tmp_path / "masks")):
        assert (dataset.kind, only(dataset).label.dtype) == ("segmentation", np.int32)
        np.testing.assert_array_equal(only(dataset).label, expected)


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [
        ("a.png", np.dstack([MASK, MASK, MASK * 0]), "a.png .* colours"),
        ("a.jpg", MASK, "a.jpg .* lossy"),
        ("a.png", np.dstack([MASK * 0, MASK]), "transparency"),
        ("a.png", MASK[:2], "6 wide and 4 high"),
        ("a.png", MASK.T.copy(), "6 wide and 4 high"),
        ("a.png", MASK * 50, "50, 100, 150, 200"),
        ("b.png", MASK, "a.png has no mask"),
    ],
)
def test_bad_masks(put, tmp_path, name, saved, message):
    put("images/a.png"), put(f"masks/{name}", saved)
    with pytest.raises(ValueError, match=message):
        list(read(tmp_path).for_model(None, 5))


def test_deep_colour_masks_do_not_turn_blank(put, tmp_path):
    put("images/a.png"), put("masks/a.png", tf.io.encode_png(np.dstack([MASK] * 3).astype(np.uint16)).numpy())
    with pytest.raises(ValueError, match="16-bit channels"):
        list(read(tmp_path))


def test_white_is_foreground_unless_another_mask_shows_it_is_void(put, tmp_path):
    white = np.uint8(255) * (MASK > 2)
    put("images/a.png"), put("masks/a.png", white)
    for count in (1, 2):
        np.testing.assert_array_equal(only(read(tmp_path).for_model(None, count)).label, MASK > 2)
    assert "255 is read as class 1" in read(tmp_path).for_model(None, 2).notes[-1]
    assert only(read(tmp_path).for_model(None, 3)).label.max() == 255
    put("images/b.png"), put("masks/b.png", MASK % 2)
    assert sorted(example.label.max() for example in read(tmp_path).for_model(None, 2)) == [1, 255]


@pytest.mark.parametrize("size", [(3, 5), (8, 12), (1, 7)])
def test_resizing_matches_tensorflow(put, size):
    put("a.png"), put("m/a.png", MASK)
    example = only(read(put("pairs.csv", "image,mask\na.png,m/a.png\n")).for_model((*size, 3), 5))
    assert example.x.shape == (*size, 3)
    np.testing.assert_array_equal(example.label, tf.image.resize(MASK[..., None], size, "nearest")[..., 0])


@pytest.mark.parametrize("mask", ["upright", "as stored", "tagged"])
def test_masks_follow_a_rotated_photo(put, tmp_path, mask):
    stored = np.rot90(MASK).copy()
    put("images/a.png", stored, orientation=6)
    put("masks/a.png", MASK if mask == "upright" else stored, orientation=6 if mask == "tagged" else None)
    example = only(read(tmp_path))
    np.testing.assert_array_equal(example.label, MASK)
    np.testing.assert_array_equal(example.x[..., 0], MASK)


@pytest.mark.parametrize(("pixels", "orientation"), [(MASK, 2), (MASK, 3), (MASK[:, :4], 6)])
def test_a_turn_that_keeps_the_size_is_not_guessed(put, tmp_path, pixels, orientation):
    put("images/a.png", pixels, orientation), put("masks/a.png", pixels)
    with pytest.raises(ValueError, match="EXIF"):
        list(read(tmp_path))
    put("masks/a.png", pixels, orientation)
    np.testing.assert_array_equal(only(read(tmp_path)).label, only(read(tmp_path)).x[..., 0])


def test_every_mask_has_a_say_in_what_white_means(put, tmp_path):
    for i in range(205):
        put(f"images/{i}.png"), put(f"masks/{i}.png", np.uint8(255) * (MASK > 2))
    put(read(tmp_path).entries[-1].label, MASK % 2)
    assert next(iter(read(tmp_path).for_model(None, 2))).label.max() == 255


WHITE = np.uint8(255) * (MASK > 2)


@pytest.mark.parametrize(
    "pixels", [WHITE, np.dstack([WHITE] * 3), WHITE | 255, WHITE // 255, MASK, np.dstack([WHITE, MASK * 0, MASK * 0])]
)
def test_an_adaptive_palette_is_not_read_inverted(put, tmp_path, pixels):
    put("images/a.png"), put("masks/a.png", Image.fromarray(pixels).convert("P", palette=Image.Palette.ADAPTIVE))
    with pytest.raises(ValueError, match="palette"):
        list(read(tmp_path).for_model(None, 5))


@pytest.mark.parametrize("greys", [[0, 255], [0, 128, 255], [0, 1, 2, 3, 4], [0] * 5])
def test_a_grey_palette_in_the_order_of_the_classes_gives_its_indices(put, tmp_path, greys):
    mask = Image.fromarray(MASK % len(greys))
    mask.putpalette(np.repeat(greys, 3).tolist())
    put("images/a.png"), put("masks/a.png", mask)
    np.testing.assert_array_equal(only(read(tmp_path)).label, MASK % len(greys))


def test_masks_must_share_their_palette(put, tmp_path):
    for name, colour in (("a", [200, 0, 0]), ("b", [0, 200, 0])):
        mask = Image.fromarray(MASK % 2)
        mask.putpalette([0, 0, 0, *colour])
        put(f"images/{name}.png"), put(f"masks/{name}.png", mask)
    with pytest.raises(ValueError, match="one palette"):
        list(read(tmp_path))


def test_a_table_that_gives_image_and_mask_one_name(put):
    put("images/a.png", MASK * 0), put("masks/a.png", MASK)
    np.testing.assert_array_equal(only(read(put("pairs.csv", "image,mask\na.png,a.png\n"))).label, MASK)


def test_pascal_voc(put, tmp_path):
    voc = tmp_path / "VOC2012"
    for name in "abc":
        put(voc / f"JPEGImages/{name}.jpg"), put(voc / f"Annotations/{name}.xml", "<annotation/>")
    for name in "ab":
        put(voc / f"SegmentationClass/{name}.png", palette(MASK)), put(voc / f"SegmentationObject/{name}.png", MASK * 0)
    val = put(voc / "ImageSets/Segmentation/val.txt", "b\r\n\r\n")
    for dataset in (read(voc), read(val), read(voc, labels=val), read(voc / "JPEGImages", labels=val)):
        assert only(dataset).name == "b.jpg"
        np.testing.assert_array_equal(only(dataset).label, MASK)
    put(voc / "ImageSets/Segmentation/train.txt", "a\n")
    with pytest.raises(ValueError, match=r"ImageSets/Segmentation/val\.txt.*labels="):
        read(voc)
    with pytest.raises(ValueError, match="ImageSets"):
        read(voc / "JPEGImages", labels=voc / "SegmentationClass")
    with pytest.raises(ValueError, match="Pascal VOC"):
        read(tmp_path)


def test_cityscapes(put, tmp_path):
    put("leftImg8bit/val/ulm/ulm_0_1_leftImg8bit.png")
    for ending in ("color", "instanceIds", "labelIds"):
        put(f"gtFine/val/ulm/ulm_0_1_gtFine_{ending}.png", MASK + 7)
    for root in (tmp_path, tmp_path / "leftImg8bit/val"):
        with pytest.raises(ValueError, match=r"Cityscapes.*labels=gtFine/val"):
            read(root)
    with pytest.raises(ValueError, match="labelTrainIds"):
        read(tmp_path / "leftImg8bit/val", labels=tmp_path / "gtFine/val")
    put("gtFine/val/ulm/ulm_0_1_gtFine_labelTrainIds.png", MASK)
    np.testing.assert_array_equal(only(read(tmp_path / "leftImg8bit/val", labels=tmp_path / "gtFine/val")).label, MASK)


def test_camvid(data):
    dataset = read(data / "camvid/test").for_model((360, 480, 3), 11)
    example = next(iter(dataset))
    assert len(dataset) == 39
    np.testing.assert_array_equal(example.label, Image.open(data / "camvid/test/masks" / example.name.split("/")[1]))
