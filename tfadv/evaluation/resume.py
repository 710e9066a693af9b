"""What is kept of a finished window, and the folder from which a killed run takes it up again."""

import contextlib
import dataclasses
import io
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

import tfadv
from tfadv.attacks import description
from tfadv.evaluation.effort import PROBED
from tfadv.evaluation.findings import Findings
from tfadv.evaluation.plan import Plan
from tfadv.evaluation.search import try_briefly
from tfadv.evaluation.windows import Window
from tfadv.io.files import atomic_write
from tfadv.io.result_folder import ResultFolder, same_answers
from tfadv.report import gallery, results
from tfadv.report.examples import SavedExamples, file_names, write_example

_PROBED_VALUES = 512  # This many values of an attack's result are compared.

# A key is the model's place in the plan, followed by a key of `Findings.arrays`.
type Key = tuple[int, str, str, str]


@dataclasses.dataclass
class Record:
    """A few numbers for each example of some windows, and their worst examples drawn.

    Attributes:
        windows: each window's arrays, by its `start`.
        saved: an entry of `examples/index.json` for each example that was saved.
    """

    windows: dict[int, dict[Key, np.ndarray]] = dataclasses.field(default_factory=dict)
    gallery: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    saved: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    data_digest: str = ""

    def add(self, other: "Record") -> None:
        self.windows.update(other.windows)
        self.gallery = sorted([*self.gallery, *other.gallery], key=lambda item: item["rank"])[: gallery.SIZE]
        self.saved += other.saved

    def joined(self, key: Key, otherwise: Key | None = None) -> np.ndarray:
        """That array of all windows, in the data's order. A window that lacks it gives `otherwise`, or nothing."""
        ordered = (self.windows[start] for start in sorted(self.windows))
        parts = [part for arrays in ordered if (part := arrays.get(key, arrays.get(otherwise or key))) is not None]
        return np.concatenate(parts) if parts else np.zeros(0)

    def to_bytes(self) -> bytes:
        arrays = [([start, *key], array) for start, window in self.windows.items() for key, array in window.items()]
        header = json.dumps([[key for key, _ in arrays], self.gallery, self.saved, self.data_digest])
        np.savez(file := io.BytesIO(), np.frombuffer(header.encode(), np.uint8), *(array for _, array in arrays))
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data)) as file:
            header, *arrays = (file[f"arr_{index}"] for index in range(len(file)))
        keys, *rest = json.loads(header.tobytes())
        record = cls({}, *rest)
        for (start, *key), array in zip(keys, arrays, strict=True):
            record.windows.setdefault(start, {})[tuple(key)] = array  # type: ignore[index]
        return record


def about_example(findings: Findings, row: int) -> dict[str, Any]:
    """What the page and the index of saved examples say about a row."""
    example = findings.window.examples[row]
    clean, attacked = (float(findings.metric(scores.damage[row])) for scores in (findings.clean, findings.worst))
    how, threat = findings.worst.how[row], findings.plan.threat.transformation
    return {
        "example": example.number,
        "name": example.name,
        "attack": findings.found_by[row] + (f": {threat.caption(how.settings)}" if how and threat else ""),
        "clean": clean,
        "attacked": attacked,
    }


def moved_label(findings: Findings, row: int) -> np.ndarray | None:
    """The label that the row's worst version was scored against, if the threat has moved it."""
    how = findings.worst.how[row]
    return how.label if how and findings.plan.threat.moves_labels and findings.task.spatial_labels else None


def probe(everyone: Sequence[Findings]) -> list[np.ndarray]:
    """What the models and attacks answer on a window. A stored record holds only for those that answer the same.

    Two models may agree on all clean inputs, so they are also asked about noisy ones, and about blends of two.
    """
    first = everyone[0]
    window, plan, rows = first.window, first.plan, first.window.rows[:PROBED]
    noisy = plan.noise.run(window, rows, plan.epsilon, None, False, None).inputs
    blends: dict[int, np.ndarray] = {}
    # A blend of two rows of a table is no valid row, and a query on one belongs to no single example.
    for stack in window.stacks(rows[:0] if plan.table or plan.max_queries < np.inf else rows):
        blends.update(zip(stack.rows, (stack.x / 2 + np.roll(stack.x, 1, 0) / 2).astype(stack.x.dtype), strict=True))
    answers = []
    for findings in everyone:
        for scores in (findings.clean, *(findings.score(rows, inputs) for inputs in (noisy, blends) if inputs)):
            answers += [scores.margin, scores.statistics]

    # Two steps on one example show an attack's own code, its source model and the task's terms.
    row = first.survivors[:1] if len(first.survivors) else rows[:1]
    for index, attack in enumerate(first.model.attacks):
        if not (attack.search or (index and attack.follows_others)):
            (x,) = try_briefly(first, attack, row, attack.threat.epsilon, min(attack.layer.steps, 2)).x
            answers.append(x.ravel()[:: 1 + x.size // _PROBED_VALUES])
    return answers


class RunFolder:
    """The folder `out` while an evaluation runs. Each worker keeps its finished windows in a hidden folder there.

    Args:
        more_settings: whatever decides a record and is neither in the plan nor shown by `probe`.
        rank: tells workers on one file system apart.
    """

    def __init__(self, path: Path, plan: Plan, more_settings: Any, rank: int, save_examples: bool) -> None:
        self.path, self.saves_examples = path, save_examples
        attacks = [
            [(one.name, one.layer, one.stop_early) for one in (*model.attacks, plan.noise)] for model in plan.models
        ]
        settings = [
            plan.task,
            plan.asked_metrics,
            plan.budgets,
            plan.has_own_curve,
            plan.effort,
            str(plan.max_queries),
            plan.noise.scorer.batch_size,
            attacks,
        ]
        described = description.settings([tfadv.__version__, *settings, more_settings, save_examples], names=False)
        self._progress = ResultFolder(path / f".tfadv-progress-{rank}", described)
        self._examples = SavedExamples(path)
        self._waiting: list[Path] = []

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keeps other runs out, and refuses a folder in which something would be lost or left stale."""
        results.check_replaceable(self.path)
        self._examples.check_replaceable(self.saves_examples)
        with self._progress.claim():
            yield
        shutil.rmtree(self._progress.path)

    def recall(self, window: Window, answers: list[np.ndarray]) -> Record | None:
        """The window's record, if an earlier run stored one with these settings and these `answers` of `probe`."""
        place = self._place(window)
        if not (place / "record.npz").exists():
            return None
        with np.load(place / "answers.npz") as stored:
            if len(stored) != len(answers) or not all(map(same_answers, stored.values(), answers)):
                return None
        record = Record.from_bytes((place / "record.npz").read_bytes())
        self._waiting += [place / name for name in file_names(record.saved)]
        return record

    def keep(self, findings: Findings, answers: list[np.ndarray], record: Record, sample_rate: int) -> None:
        """Stores a finished window, with its adversarial examples if they are wanted."""
        place = self._place(findings.window)
        (place / "record.npz").unlink(missing_ok=True)  # A kill must not leave new answers beside an old record.
        for row in findings.harmed if self.saves_examples else ():
            about, x = about_example(findings, row), findings.worst.x[row]
            stem = f"{about['example']:06d}-" + re.sub(r"[^A-Za-z0-9]+", "-", Path(about["name"]).stem)[:60]
            stem, table = stem.partition("-example-")[0], findings.plan.table
            if table and table.named:
                with atomic_write(place / (name := f"{stem}.csv")) as file:
                    file.write(table.as_csv(findings.window.examples[row], x).encode())
            else:
                name = write_example(place, stem, x, sample_rate if findings.plan.is_waveform(x) else None)
            files = {"file": name}
            if (label := moved_label(findings, row)) is not None:
                files["label_file"] = f"{stem}.label.npy"
                with atomic_write(place / files["label_file"]) as file:
                    np.save(file, label)
            record.saved.append({**files, **about})
        with atomic_write(place / "answers.npz") as file:
            np.savez(file, *answers)
        with atomic_write(place / "record.npz") as file:
            file.write(record.to_bytes())
        self._waiting += [place / name for name in file_names(record.saved)]

    def publish_examples(self, saved: list[dict[str, Any]]) -> None:
        """Moves this worker's examples into place. `saved` lists those of all workers."""
        if self.saves_examples:
            self._examples.replace(saved, self._waiting)

    def _place(self, window: Window) -> Path:
        names = [example.name for example in window.examples]
        return self._progress.path / self._progress.origin(json.dumps([window.start, names]).encode() + window.digest)
