"""Houdini against CTC on LibriSpeech and wav2vec2: figures 5, 7 and 8 of the paper.

It needs `pip install torch transformers jiwer`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import experiment
import jiwer
import numpy as np
import torch
import transformers

import tfadv
from tfadv import perceptibility

RANGE = (-1, 1)
STEPS = 10
TARGET = "OPEN THE FRONT DOOR"
TARGET_STEPS = 200
TARGET_SAMPLES = 32000  # The targeted attack gets each clip's first two seconds.


def shortest(count: int, *folders: Path) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Returns padded audio, lengths and transcripts."""
    clips = []
    for listing in sorted(path for folder in folders for path in folder.rglob("*.trans.txt")):
        for name, text in (line.split(" ", 1) for line in listing.read_text().splitlines()):
            if (path := listing.with_name(f"{name}.flac")).exists():
                clips.append((tfadv.audio.read_audio(path), text))
    waveforms, texts = zip(*sorted(clips, key=lambda clip: len(clip[0]))[:count], strict=True)
    return *tfadv.audio.pad(waveforms), list(texts)


def below_signal(audio: np.ndarray, lengths: np.ndarray | int, decibels: float) -> np.ndarray:
    return np.sqrt(np.sum(audio**2, 1) / lengths) * 10 ** (-decibels / 20)


def whisper() -> Callable[[np.ndarray, np.ndarray, list[str]], float]:
    processor = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny").eval()

    @torch.no_grad()
    def word_error_rate(audio: np.ndarray, lengths: np.ndarray, texts: list[str]) -> float:
        clips = [clip[:length] for clip, length in zip(audio, lengths, strict=True)]
        tokens = model.generate(**processor(clips, sampling_rate=16000, return_tensors="pt"), language="en")
        heard = processor.batch_decode(tokens, skip_special_tokens=True)
        return jiwer.wer(*([processor.tokenizer.normalize(text) for text in part] for part in (texts, heard)))

    return word_error_rate


def main() -> None:
    args = experiment.parse(__doc__, ("speed", "untargeted", "targeted"), "data")
    model, task = tfadv.zoo.load("wav2vec2"), tfadv.zoo.task("wav2vec2")
    scorer, black_box = tfadv.Scorer(model, task), whisper()
    audio, lengths, texts = shortest(10, args.data / "test-clean", args.data / "dev-clean")
    print(f"clips of {np.round(lengths / 16000, 1)} s, with {len(' '.join(texts).split())} words")

    def report(name: str, attacked: np.ndarray) -> None:
        rates = [*scorer(attacked, texts, lengths=lengths).values(), black_box(attacked, lengths, texts)]
        snr = perceptibility.snr(audio, attacked, lengths=lengths)
        experiment.row(name, *(f"{100 * rate:.1f}" for rate in rates), f"{snr.min():.1f}")

    def untargeted(kind: type, clips: tuple[Any, Any, Any], **settings: Any) -> np.ndarray:
        attack = kind(model, task, epsilon=1, value_range=RANGE, steps=STEPS, **settings)
        return attack(clips[0], clips[2], lengths=clips[1], epsilon=below_signal(*clips[:2], 40)).numpy()

    experiment.row("attack", "WER", "CER", "Whisper's WER", "lowest SNR")
    report("clean", audio)
    if "speed" in args.parts:
        experiment.compare_step_times(
            model, task, audio[:1, : lengths[0]], texts[:1], epsilon=5e-4, value_range=RANGE, steps=STEPS
        )

    if "untargeted" in args.parts:
        tuning = shortest(2, args.data / "test-other")

        def tuning_cost(settings: dict[str, Any]) -> float:
            return -sum(scorer(untargeted(tfadv.PGD, tuning, **settings), tuning[2], lengths=tuning[1]).values())

        curves = {}
        for name, kind, settings in (
            ("CTC", tfadv.PGD, experiment.tune("CTC", tuning_cost)),
            ("Houdini", tfadv.Houdini, {}),
        ):
            log: list[np.ndarray] = []
            report(name, attacked := untargeted(experiment.recording(kind, log), (audio, lengths, texts), **settings))
            curves[name] = experiment.curve(task, log, STEPS)
        experiment.plot(args.out / "speech.png", curves, "WER", "LibriSpeech, epsilon 40 dB under the signal")
        tfadv.write_abx(args.out / "abx.html", audio, attacked, lengths=lengths)

    if "targeted" in args.parts:
        attack = tfadv.Houdini(model, task, epsilon=1, value_range=RANGE, steps=TARGET_STEPS)
        for clean in audio[:, None, :TARGET_SAMPLES]:
            epsilon = below_signal(clean, TARGET_SAMPLES, 25)
            tfadv.audio.write_audio(args.out / "targeted.wav", attack(clean, target=TARGET, epsilon=epsilon)[0])
            saved = tfadv.audio.read_audio(args.out / "targeted.wav")[None]
            experiment.row(*scorer.predict(saved), f"{perceptibility.snr(clean, saved)[0]:.1f} dB")


if __name__ == "__main__":
    main()
