"""`tfadv.evaluate`: read the arguments, plan, evaluate each window, and summarise."""

import contextlib
import dataclasses
import hashlib
import itertools
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfadv.attacks import description
from tfadv.core.arguments import whole_number
from tfadv.engine import hardware
from tfadv.engine.distribute import Team
from tfadv.evaluation import arguments, resume, schedule, shipped, summary, windows
from tfadv.evaluation.effort import read_effort
from tfadv.evaluation.findings import Findings
from tfadv.evaluation.plan import Plan
from tfadv.evaluation.resume import Record, RunFolder
from tfadv.evaluation.tabular.categories import check_values
from tfadv.evaluation.tabular.reading import fit_table
from tfadv.evaluation.tabular.rows import Table
from tfadv.evaluation.windows import Window
from tfadv.io.progress import progress
from tfadv.io.terminal import printable
from tfadv.report import gallery
from tfadv.report.results import Report, new_report
from tfadv.tasks import Task
from tfadv.threats import Threat
from tfadv.victims.keras_models import bin_edges
from tfadv.victims.victim import Victim


def evaluate(
    model: Any,
    data: Any,
    task: Task | None = None,
    *,
    attacks: Any = None,
    epsilon: float | None = None,
    value_range: Any = None,
    norm: str | int | None = None,
    threat: Threat | None = None,
    effort: str = "standard",
    surrogate: Any = None,
    max_queries: int | None = None,
    region: Any = None,
    defenses: Sequence[Any] = (),
    victims: Mapping[str, Any] | Sequence[Any] = (),
    metrics: Sequence[str] | None = None,
    curve: Sequence[float] | None = None,
    limit: int | None = None,
    out: str | os.PathLike[str] | None = None,
    save_examples: bool = False,
    stop_early: bool = True,
    batch_size: int | None = None,
    seed: int = 0,
    class_names: Sequence[str] | None = None,
    lengths: Any = None,
    sample_rate: int | None = None,
    preprocess: Any = None,
    output: str | int | None = None,
    input: str | None = None,
    strategy: tf.distribute.Strategy | None = None,
    verbose: bool | None = None,
) -> Report:
    """Measures how much of a model's metric survives attack, and checks whether that figure can be believed.

    >>> report = tfadv.evaluate(model, (x, y), epsilon=0.3, value_range=(0, 1))
    >>> report.clean, report.worst_case

    Args:
        model: anything that `load_model` takes or returns, or any function, even one that returns only class indices.
        data: `(x, y)`, a `tf.data.Dataset` or other iterable of such batches, a `tfadv.data` set, or its path. With
            `threats.Columns`, `x` may be a DataFrame or a dict of columns, and the path that of a CSV.
        task: by default that of the attacks, that of the files' layout, or classification.
        attacks: attack layers or their names, as a list or as a dict by title. `None` runs the default set, and
            `"default"` names it beside others.
        epsilon, value_range, norm: the budget of the default set, and of attacks given by name. Image files are
            scaled to `value_range`, and keep their 0..255 without it.
        threat: from `tfadv.threats` or your own, in place of `epsilon` and `norm`.
        effort: how hard the default set tries: `"quick"`, `"standard"` or `"thorough"`, for up to 30, 150 or 1,000
            model calls for each example. A quick result passes no gate.
        surrogate: a float model whose gradients to borrow, for a model that gives none. All scores are `model`'s.
        max_queries: the most times that the model is asked about any one example.
        region: nonzero where inputs may change. It has one example's shape, with or without the channel axis. With
            `(x, y)`, it may also have a row for each example.
        defenses: from `tfadv.defenses`, or their names, or functions of a batch. Each is scored on its own.
        victims: more models, to be scored on the inputs that were made for this one.
        metrics: the task's metrics to report, beside the attacked one.
        curve: smaller budgets at which to run all attacks again.
        limit: use a random sample of this many examples. A stream of unknown length gives its first ones.
        out: a folder for the report. A run that is killed resumes from it.
        save_examples: save each harmed example's worst version in `out`.
        stop_early: stop work on an example once it is broken.
        batch_size: the most examples that the model sees at once. By default it follows from their size.
        seed: of the attacks that `evaluate` makes, and of the sample.
        class_names: for the report.
        lengths: of padded clips in `x`.
        sample_rate: of audio; 16,000 unless the data set knows better.
        preprocess, output, input: as for the attacks. By default, those of the first attack that holds the model.
        strategy: shares the work among its devices and workers. By default, the one in scope.
        verbose: show progress, and how the data was read. By default, on a terminal.
    """
    started = time.perf_counter()
    if save_examples and out is None:
        raise ValueError("save_examples needs a folder: give out=.")
    limit = None if limit is None else whole_number("limit", limit, 1)
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size, 1)
    metrics = (metrics,) if isinstance(metrics, str) else tuple(metrics or ())
    chosen_effort = read_effort(effort)
    verbose = sys.stderr.isatty() if verbose is None else verbose

    # 1. Read the arguments.
    attacks = arguments.read_attacks(attacks)
    victim = arguments.read_victim(model, attacks, {"preprocess": preprocess, "output": output, "input": input})
    most_queries = shipped.read_max_queries(max_queries, attacks.values(), defenses)
    data, threat, value_range, table = fit_table(data, threat, value_range, victim, class_names)
    task, data = arguments.read_task_and_data(task, data, model, victim, attacks)
    task = task.reporting(metrics)
    value_range = arguments.read_value_range(value_range, data, attacks, threat)
    threat = arguments.read_threat(threat, epsilon, norm, attacks)
    if table and defenses:
        raise ValueError("A table of named columns takes no defenses=. Put the defence into the model.")
    if table and most_queries == math.inf and not victim.is_remote:
        check_values(table, victim, value_range)
    victim = arguments.with_surrogate(victim, surrogate, table)
    names = getattr(data, "class_names", None) if class_names is None else [str(name) for name in class_names]
    sample_rate = sample_rate or getattr(data, "sample_rate", None) or 16000
    notes = list(getattr(data, "notes", ()))
    for note in notes if verbose else ():
        print(printable(note), file=sys.stderr)

    # 2. Cut the data into windows, and plan from the first one.
    stream = windows.Stream(data, victim, task, value_range, lengths, region, limit, whole_number("seed", seed, 0))
    most = windows.REMOTE_EXAMPLES if victim.is_remote else windows.TABLE_ROWS if threat.columns else None
    all_windows = windows.cut(stream, task, batch_size or 1, most)
    if (first := next(all_windows, None)) is None:
        raise ValueError("There are no examples to evaluate.")
    threat.check_shape(tf.TensorShape([None, *first.inputs[0].shape]))
    if threat.transformation and (task.audio or region is not None or lengths is not None):
        raise ValueError(f"{type(threat).__name__} applies to whole images, so not to audio, and takes no region.")
    if table is None and threat.columns and first.inputs[0].ndim == 1:
        table = Table(threat.columns, threat.columns, bin_edges=bin_edges(victim.model))
    with _counting(victim, max_queries):
        task, first_queries = shipped.prepare(victim, task, first, value_range, table is not None)
    options = metrics, batch_size, stop_early, seed, chosen_effort, most_queries, table, first_queries
    with _counting(victim, max_queries):
        plan = arguments.Planner(victim, task, threat, value_range, first, *options).plan(
            attacks, defenses, victims, curve
        )

    # 3. Evaluate each window, or take it from a run that was killed.
    team = Team(strategy)
    folder = None if out is None else RunFolder(Path(out), plan, [names, sample_rate], team.rank, save_examples)
    with folder.claim() if folder else contextlib.nullcontext():
        job = _Job(plan, folder, names, sample_rate)
        record = job.run(team, itertools.chain([first], all_windows), stream.count, verbose)

        # 4. Summarise.
        results = summary.summarise(record, plan, first, names)
        results |= {"fair_sample": stream.is_fair, "distinct_examples": len(job.distinct)}
        results |= {"seconds": time.perf_counter() - started, "notes": notes}
        settings = {
            "model": victim.name,
            "reveals": victim.judged.reveals,
            "surrogate": victim.without_shipped().name if victim.shipped else None,
            "max_queries": max_queries and int(max_queries),
            "task": description.settings(task),
            "threat": description.settings(threat),
            "value_range": description.settings(value_range),
            "region": region is not None,
            "attacks": {attack.name: description.settings(attack.layer) for attack in plan.models[0].attacks},
            "stop_early": stop_early,
            "batch_size": plan.models[0].scorer.batch_size,
            "limit": limit,
            "seed": seed,
            "data_sha256": record.data_digest,
        }
        report = new_report(results, settings, record.gallery, summary.examples(record))
        if folder:
            folder.publish_examples(record.saved)
            if team.rank == 0:
                report.save(folder.path)
    return report


@contextlib.contextmanager
def _counting(victim: Victim, max_queries: float | None) -> Iterator[None]:
    """In this block, a model whose calls count gets no copies that fill up a batch, and raises its own errors."""
    is_metered = max_queries not in (None, math.inf) or victim.judged.reveals != "gradients" or victim.is_remote
    with (
        hardware.tracing_for(hardware.Device.METERED if is_metered else hardware.current()),
        victim.raising_own_errors(),
    ):
        yield


@dataclasses.dataclass
class _Job:
    """Turns windows into a record. `so_far` is the record of those that this worker has finished."""

    plan: Plan
    folder: RunFolder | None
    class_names: Sequence[str] | None
    sample_rate: int
    so_far: Record = dataclasses.field(default_factory=Record)
    distinct: set[int] = dataclasses.field(default_factory=set)  # This holds eight bytes of each example's digest.

    def run(self, team: Team, all_windows: Iterable[Window], count: int | None, verbose: bool) -> Record:
        """Does this worker's share, and returns the record of all workers."""
        digest = hashlib.sha256()

        def digested() -> Iterator[Window]:
            for window in all_windows:
                digest.update(window.digest)
                self.distinct.update(np.frombuffer(window.digest, np.int64)[::4].tolist())
                yield window

        with progress(count, "example", disable=not verbose) as bar:
            for size, record in team.map(self._counted_record, digested()):
                self.so_far.add(record)
                bar.update(size)
        self.so_far.data_digest = digest.hexdigest()
        if (messages := team.gather(self.so_far.to_bytes)) is None:
            return self.so_far
        whole = Record(data_digest=digest.hexdigest())
        for part in map(Record.from_bytes, messages):
            if part.data_digest != whole.data_digest:
                raise ValueError("The workers saw different data. Give each the whole set, unshuffled and unsharded.")
            whole.add(part)
        return whole

    def _counted_record(self, window: Window) -> tuple[int, Record]:
        with _counting(self.plan.models[0].scorer.victim, self.plan.max_queries):
            return len(window), self._record(window)

    def _record(self, window: Window) -> Record:
        evaluated, *others = everyone = [Findings(window, model, self.plan) for model in self.plan.models]
        with contextlib.ExitStack() as stack:  # A run must find the same with a folder and without one.
            for findings in everyone:
                stack.enter_context(findings.on_top())
            answers = resume.probe(everyone) if self.folder else []
        if self.folder and (record := self.folder.recall(window, answers)):
            return record
        schedule.attack_window(evaluated, others)
        arrays = {(index, *key): array for index, one in enumerate(everyone) for key, array in one.finish().items()}
        record = Record({window.start: arrays}, self._gallery(evaluated))
        if self.folder:
            self.folder.keep(evaluated, answers, record, self.sample_rate)
        return record

    def _gallery(self, findings: Findings) -> list[dict[str, Any]]:
        """Draws the rows that rank among the most harmed so far. Of equally harmed ones, the surest come first."""
        clean, worst, examples = findings.clean, findings.worst, findings.window.examples
        ranks = {
            row: [float(clean.damage[row] - worst.damage[row]), float(clean.margin[row]), examples[row].number]
            for row in findings.harmed
        }
        shown = sorted([*ranks.values(), *(item["rank"] for item in self.so_far.gallery)])[: gallery.SIZE]
        items = []
        for row in (row for row, rank in ranks.items() if rank in shown):
            inputs, answers = (
                (clean.x[row], worst.x[row]),
                (examples[row].label, clean.answers[row], worst.answers[row]),
            )
            rate = self.sample_rate if self.plan.is_waveform(clean.x[row]) else None
            panels = gallery.panels(
                self.plan.task,
                inputs,
                answers,
                self.plan.value_range,
                self.class_names,
                rate,
                resume.moved_label(findings, row),
            )
            changes = self.plan.table.changes(examples[row], worst.x[row]) if self.plan.table else []
            items.append(
                {**resume.about_example(findings, row), "rank": ranks[row], "panels": panels, "changes": changes}
            )
        return items
