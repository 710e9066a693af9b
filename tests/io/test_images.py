import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tfadv.io import images


def rgba(picture):
    alpha = np.full_like(picture.pixels[..., :1], 255) if picture.alpha is None else picture.alpha
    return np.concatenate([np.broadcast_to(picture.pixels, (*alpha.shape[:2], 3)), alpha], -1).astype(int)


def test_every_kind_of_png_reads_as_libpng_reads_it(data, tmp_path):
    paths = sorted((data / "formats/pngsuite").glob("*.png"))
    assert paths
    for path in paths:
        images.write_png(tmp_path / "copy.png", images.read_image(path))
        expected = tf.io.decode_png(path.read_bytes(), 4).numpy()
        if np.ptp(expected[..., 3]) == 0:
            expected[..., 3] = 255  # TensorFlow fills in an opaque alpha at the file's own bit depth.
        assert np.abs(rgba(images.read_image(tmp_path / "copy.png")) - expected).max() <= 1, path.name
        assert Image.open(tmp_path / "copy.png").info.get("gamma") == Image.open(path).info.get("gamma")


def test_every_exif_orientation_comes_out_upright(data):
    upright, *others = (images.read_image(path).pixels for path in sorted(data.glob("formats/exif/Landscape_*.jpg")))
    assert len(others) == 7
    for other in others:
        assert np.abs(other.astype(int) - upright).mean() < 6


def test_cmyk_is_close_to_libjpegs_conversion(data):
    for path in (data / "formats/jpeg").glob("*.jpg"):
        assert (
            np.abs(images.read_image(path).pixels - tf.io.decode_jpeg(path.read_bytes(), 3).numpy().astype(int)).mean()
            < 30
        )


def test_rotation_is_applied_and_the_location_is_dropped(tmp_path, rng):
    pixels, exif = rng.integers(0, 256, (4, 6, 3), np.uint8), Image.Exif()
    exif[0x0112] = 6
    exif.get_ifd(0x8825)[1] = "N"
    Image.fromarray(pixels).save(tmp_path / "in.png", exif=exif)
    images.write_png(tmp_path / "out.png", images.read_image(tmp_path / "in.png"))
    written = Image.open(tmp_path / "out.png")
    np.testing.assert_array_equal(written, np.rot90(pixels, -1))
    assert not written.getexif()


@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_a_raw_tiff_is_turned_once_and_its_thumbnail_ignored(tmp_path, rng, mode):
    image = Image.fromarray(rng.integers(0, 256, (4, 6), np.uint8)).convert(mode)
    thumbnail = image.resize((3, 2))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    image.save(tmp_path / "in.tif", tiffinfo={0x0112: 6}, save_all=True, append_images=[thumbnail])
    np.testing.assert_array_equal(
        images.read_image(tmp_path / "in.tif").pixels[..., 0], np.rot90(image.convert("L"), -1)
    )


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_are_scaled_and_not_clipped(tmp_path, suffix):
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(tmp_path / f"deep.{suffix}")
    assert images.read_image(tmp_path / f"deep.{suffix}").pixels.ravel().tolist() == [0, 100, 255]


def test_what_cannot_be_read_says_why(tmp_path, rng):
    Image.fromarray(rng.integers(0, 256, (64, 64), np.uint8)).save(tmp_path / "whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:2000])
    (tmp_path / "text.jpg").write_text("hello")
    Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    Image.new("F", (2, 2)).save(tmp_path / "float.tif")
    Image.new("L", (2, 2)).save(tmp_path / "film.gif", save_all=True, append_images=[Image.new("L", (2, 2), 200)])
    reasons = {"cut.png": "truncated", "text.jpg": "not an image", "huge.png": "limit", "float.tif": "32-bit"}
    for name, reason in {**reasons, "film.gif": "frames"}.items():
        with pytest.raises(ValueError, match=reason):
            images.read_image(tmp_path / name)
