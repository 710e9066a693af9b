import tracemalloc

import numpy as np
import pytest
import scipy.io.wavfile
import scipy.signal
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


def noise(path, frames=50_000, rate=16000, **options):
    samples = np.random.default_rng(0).integers(-9000, 9000, frames, np.int16)
    soundfile.write(path, samples, rate, **options)
    return samples / 2**15


@pytest.mark.parametrize(("rate", "wanted"), [(44100, 16000), (8000, 16000), (16000, 16000), (11025, 22050)])
@pytest.mark.parametrize("extra", [0, 1, 777])
def test_blocks_join_as_if_the_clip_was_resampled_whole(tmp_path, monkeypatch, rate, wanted, extra):
    monkeypatch.setattr(audio, "_BLOCK_SAMPLES", 1)
    expected = scipy.signal.resample_poly(noise(tmp_path / "a.wav", 3 * rate + extra, rate), wanted, rate)
    np.testing.assert_array_equal(audio.read_audio(tmp_path / "a.wav", wanted), np.rint(expected * 2**15) / 2**15)


def test_memory_follows_the_result_and_not_the_file(tmp_path):
    soundfile.write(tmp_path / "a.flac", np.zeros((300 * 48000, 2), np.int16), 48000)
    tracemalloc.start()
    waveform = audio.read_audio(tmp_path / "a.flac")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(waveform) == 300 * 16000 and peak < waveform.nbytes + 80e6


@pytest.mark.parametrize(("name", "start", "size"), [("a.flac", 22, bytes(4)), ("a.wav", 40, b"\xff" * 4)])
def test_a_file_from_a_pipe_has_no_length_in_its_header(tmp_path, monkeypatch, name, start, size):
    expected = noise(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:start] + size + path.read_bytes()[start + 4 :])
    np.testing.assert_array_equal(audio.read_audio(path), expected)
    monkeypatch.setattr(audio, "MAX_SECONDS", 3)
    with pytest.raises(ValueError, match="limit"):
        audio.read_audio(path)


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64", "AIFF", "FLAC", "OGG", "OGG OPUS", "MP3"])
@pytest.mark.parametrize("frames", [5000, 100_000])
def test_a_truncated_file_is_refused(tmp_path, container, frames):
    container, _, subtype = container.partition(" ")
    noise(path := tmp_path / "a.wav", frames, format=container, subtype=subtype or None)
    assert len(audio.read_audio(path)) == frames
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(ValueError, match=r"a\.wav (is truncated|cannot be read)"):
        audio.read_audio(path)
