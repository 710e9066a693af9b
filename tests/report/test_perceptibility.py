import numpy as np
import tensorflow as tf

from tfadv import perceptibility


def test_rms_and_snr_have_their_closed_forms_and_skip_padding():
    clean = np.full((2, 10), 200, np.uint8)
    changed = np.array([[198] * 10, [180] * 4 + [0] * 6], np.uint8)
    np.testing.assert_allclose(perceptibility.rms(clean, changed, value_range=(0, 250), lengths=[10, 4]), [0.008, 0.08])
    np.testing.assert_allclose(perceptibility.snr(clean, changed, lengths=[10, 4]), [40, 20])


def test_ssim_is_close_to_tensorflows(rng):
    clean = rng.uniform(100, 140, (2, 32, 32, 3))
    changed = clean + rng.normal(0, 10, clean.shape)
    expected = tf.image.ssim(clean, changed, 255, filter_size=7, filter_sigma=1e3)
    np.testing.assert_allclose(perceptibility.ssim(clean, changed, value_range=(0, 255)), expected, atol=5e-3)
