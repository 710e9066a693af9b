import numpy as np
import pytest
import scipy.io.wavfile
import soundfile

from tfadv.io import audio


@pytest.mark.filterwarnings("ignore::scipy.io.wavfile.WavFileWarning")
def test_every_depth_reads_as_scipy_reads_it(data):
    paths = sorted((data / "formats/wav").rglob("*.wav"))
    assert paths
    for path in paths:
        rate, samples = scipy.io.wavfile.read(path)
        scale = 1 if samples.dtype.kind == "f" else 2 ** (8 * samples.itemsize - 1)
        expected = (samples.reshape(len(samples), -1).mean(1) - (128 if samples.dtype == np.uint8 else 0)) / scale
        np.testing.assert_allclose(audio.read_audio(path, rate), expected, atol=2**-15, err_msg=path.name)


def test_a_tone_keeps_its_pitch_when_resampled(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2

    soundfile.write(tmp_path / "tone.flac", np.stack([tone(44100)] * 2, 1), 44100)
    np.testing.assert_allclose(audio.read_audio(tmp_path / "tone.flac")[50:-50], tone(16000)[50:-50], atol=2e-3)


def test_bad_requests_write_nothing(tmp_path):
    for name, waveform, message in (
        ("a.mp3", [0.0], "flac"),
        ("a.wav", [2.0], "-1..1"),
        ("a.wav", [[0.0]], "one waveform"),
    ):
        with pytest.raises(ValueError, match=message):
            audio.write_audio(tmp_path / name, waveform)
    assert not list(tmp_path.iterdir())
    (tmp_path / "a.wav").write_text("text")
    with pytest.raises(ValueError, match=r"a\.wav cannot be read"):
        audio.read_audio(tmp_path / "a.wav")
