"""EXIF orientation in a graph. TensorFlow's decoders ignore it."""

import tensorflow as tf

_HEAD = 2**18  # This many bytes are searched, since a JPEG may have other segments before the EXIF one.
# These mark EXIF in a JPEG and a PNG, in both byte orders.
_MARKS = (b"Exif\0\0II*\0", b"Exif\0\0MM\0*", b"eXIfII*\0", b"eXIfMM\0*")
_TAG, _ENTRY = 0x0112, 12


def upright(image: tf.Tensor, file: tf.Tensor) -> tf.Tensor:
    """Turns a decoded image `(height, width, channels)` as its file says."""
    orientation = _orientation(file)

    def among(*values: int) -> tf.Tensor:
        return tf.reduce_any(orientation == values)

    image = tf.transpose(image, tf.where(among(5, 6, 7, 8), [1, 0, 2], [0, 1, 2]))
    return tf.reverse(image, tf.where([among(3, 4, 7, 8), among(2, 3, 6, 7)])[:, 0])


def _orientation(file: tf.Tensor) -> tf.Tensor:
    """From 1 to 8, or 0 if the file has none."""
    data = tf.cast(tf.io.decode_raw(file, tf.uint8, fixed_length=_HEAD), tf.int32)

    def tiff_headers(mark: bytes) -> tf.Tensor:
        found = tf.reduce_all([data[index : index - len(mark)] == byte for index, byte in enumerate(mark)], 0)
        return tf.cast(tf.where(found)[:, 0], tf.int32) + len(mark) - 4

    start = tf.reduce_min(tf.concat([[_HEAD], *map(tiff_headers, _MARKS)], 0))

    def number(offset: tf.Tensor | int, size: int) -> tf.Tensor:
        places = tf.expand_dims(start + offset, -1) + tf.range(size)
        digits = tf.where(places < _HEAD, tf.gather(data, tf.clip_by_value(places, 0, _HEAD - 1)), 0)
        powers = 256 ** tf.range(size)
        is_little = data[tf.minimum(start, _HEAD - 1)] == ord("I")
        return tf.reduce_sum(digits * tf.where(is_little, powers, powers[::-1]), -1)

    directory = number(4, 4)
    entries = directory + 2 + _ENTRY * tf.range(number(directory, 2))
    return tf.reduce_max(tf.pad(tf.where(number(entries, 2) == _TAG, number(entries + 8, 2), 0), [[0, 1]]))
