"""Audio with transcripts, and LibriSpeech's layout."""

import unicodedata
from pathlib import Path

from tfadv.data import sources
from tfadv.data.dataset import Dataset, Entry, shuffled
from tfadv.io import audio

TRANSCRIPTS = ".trans.txt"


class SpeechData(Dataset):
    """An entry's label is its transcript."""

    kind = "speech"


def read_librispeech(root: Path, files: list[Path], transcripts: list[Path], sample_rate: int) -> Dataset:
    """Each line of a `*.trans.txt` has the name of a clip beside it, without the extension, and then its words."""
    sounds = [path for path in files if sources.suffix(path) in audio.SUFFIXES]
    # FLAC files come last, so that each replaces a converted copy of itself.
    sounds.sort(key=lambda path: sources.suffix(path) == ".flac")
    clips = {(path.parent, path.stem): path for path in sounds}
    entries: dict[Path, Entry] = {}
    for source in transcripts:
        folder = source.parent if source.is_relative_to(root) else root
        for number, line in enumerate(sources.read_text(source).splitlines(), 1):
            if not line.strip():
                continue
            where, (clip, *words) = f"{source}, line {number}", line.split()
            if (path := clips.get((folder, clip))) is None:
                raise ValueError(f"{where}: there is no audio file named {clip[:80]!r} in {folder}.")
            if line.endswith(clip) and not words:
                raise ValueError(f"{where}: {clip} has no transcript. For a clip without speech, put a space after it.")
            entry = Entry(path, sources.relative_name(path, root), unicodedata.normalize("NFC", " ".join(words)))
            if entries.setdefault(path, entry) != entry:
                raise ValueError(f"{where}: {clip} already has another transcript.")
    if not any(entry.label for entry in entries.values()):
        raise ValueError(f"{transcripts[0]} holds no transcripts.")
    notes = sources.passed_over("as they have no transcript", set(sounds) - set(entries), root)
    return SpeechData(shuffled(entries.values(), transcripts[0]), notes, sample_rate=sample_rate)
