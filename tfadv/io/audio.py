"""WAV and FLAC files."""

import base64
import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, override

import numpy as np
import scipy  # SciPy loads `scipy.signal` on first use, which keeps the commands quick to start.
import soundfile

from tfadv.io.files import atomic_write, printable_errors

MAX_SECONDS = 3600
SUFFIXES = {".aif", ".aiff", ".flac", ".mp3", ".ogg", ".opus", ".wav"}
FULL_SCALE = 2**15  # A 16-bit sample is divided by this to lie in -1..1.

_BLOCK_SAMPLES = 2**21
_UNKNOWN_FRAMES = 2**63 - 1
_UNKNOWN_BYTES = 0x7F000000  # A program that writes a WAV to a pipe puts a size of at least this in its header.


class _Stream(soundfile.SoundFile):
    """A file that is only read forwards. soundfile seeks after each read, which fails in a FLAC of unknown length."""

    @override
    def seekable(self) -> bool:
        return False


@printable_errors()
def read_audio(path: str | os.PathLike[str], sample_rate: int = 16000) -> np.ndarray:
    """Returns a mono float32 waveform at `sample_rate`, in -1..1 and in 16-bit steps, so that it is saved exactly."""
    waveform, before = bytearray(), np.empty(0)
    try:
        with open(path, "rb") as stream, _Stream(stream) as file:
            rate = file.samplerate
            # Each block is resampled with a second of its neighbours, which gives the samples of the whole clip.
            for block, after in itertools.pairwise(_mono_blocks(file, path)):
                samples = scipy.signal.resample_poly(np.concatenate([before, block, after[:rate]]), sample_rate, rate)
                samples = samples[sample_rate if before.size else 0 :][: -(-len(block) * sample_rate // rate)]
                if not np.abs(samples).max() < 2:  # Resampling overshoots a little, and that is clipped.
                    raise ValueError(f"{path} holds float samples far outside -1..1.")
                waveform += (_pcm(samples) / np.float32(FULL_SCALE)).tobytes()
                before = block[-rate:]
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path} cannot be read as audio: {error.error_string}") from error
    return np.frombuffer(waveform, np.float32)


def _mono_blocks(file: _Stream, path: object) -> Iterator[np.ndarray]:
    """Yields whole seconds at a time, then the rest, and last an empty block."""
    size = file.samplerate * max(1, _BLOCK_SAMPLES // (file.samplerate * file.channels))
    declared, frames = 0 if file.frames == _UNKNOWN_FRAMES else file.frames, 0
    while len(block := file.read(size, always_2d=True).mean(1)):
        frames += len(block)
        if max(frames, declared) > MAX_SECONDS * file.samplerate:
            raise ValueError(f"{path} lasts more than {MAX_SECONDS} s, which is the limit. Split it.")
        yield block
    # libsndfile reads what is left of a cut WAV, AIFF or Ogg file, and mentions the cut only in its log.
    sizes = re.findall(r"(RIFF|Riff size|FORM|data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info)
    # Some programs count the RIFF chunk's own 8 bytes of header in its size.
    cut = any(int(real) + 8 * (chunk == "RIFF") < int(size) < _UNKNOWN_BYTES for chunk, size, real in sizes)
    expected = 0.9 * declared if file.format == "MP3" else declared  # The length of an MP3 may be an estimate.
    if cut or frames < max(expected, 1) or re.search(r"lacks an end-of-stream.*\n.*Junk", file.extra_info):
        raise ValueError(f"{path} is truncated or empty: it ends after {frames:,} samples. Copy or export it again.")
    yield block


def write_audio(path: str | os.PathLike[str], waveform: np.ndarray, sample_rate: int = 16000) -> None:
    """Writes one waveform in -1..1 as 16-bit WAV or FLAC. A lossy format would change the attack, and is refused."""
    container = Path(path).suffix[1:].upper()
    if container not in ("WAV", "FLAC"):
        raise ValueError(f"{path} must end in .wav or .flac.")
    with atomic_write(path) as file:
        encode(file, waveform, sample_rate, container)


def encode(file: BinaryIO, waveform: np.ndarray, sample_rate: int, container: str = "WAV") -> None:
    """As `write_audio`, to an open file."""
    waveform = np.asarray(waveform)
    if waveform.ndim != 1 or not np.abs(waveform).max() <= 1:
        raise ValueError(
            f"Expected one waveform in -1..1, but got shape {waveform.shape} up to {np.abs(waveform).max()}."
        )
    soundfile.write(file, _pcm(waveform), sample_rate, "PCM_16", format=container)


def address(waveform: np.ndarray, sample_rate: int) -> str:
    """A data URL, for a page to play."""
    encode(file := io.BytesIO(), waveform, sample_rate)
    return "data:audio/wav;base64," + base64.b64encode(file.getvalue()).decode()


def is_16_bit(waveform: np.ndarray) -> bool:
    """Whether a file would hold the waveform exactly."""
    return bool(np.array_equal(_pcm(waveform) / FULL_SCALE, waveform))


def pad(waveforms: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns one zero-padded batch of waveforms or spectrograms, and the `lengths` to pass with it."""
    lengths = np.array([len(waveform) for waveform in waveforms])
    batch = np.zeros_like(waveforms[0], shape=(len(lengths), lengths.max(), *np.shape(waveforms[0])[1:]))
    for row, waveform in zip(batch, waveforms, strict=True):
        row[: len(waveform)] = waveform
    return batch, lengths


def _pcm(waveform: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(waveform * FULL_SCALE), -FULL_SCALE, FULL_SCALE - 1).astype(np.int16)
