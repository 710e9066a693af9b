"""What the three Houdini experiments share: equal tuning, tables, convergence plots and step times."""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

import tfadv

# Baselines return their best iterate, as Houdini does, and choose their steps from these.
GRID = [{"relative_step": (first, 0.1), "momentum": momentum} for first in (0.5, 1, 2) for momentum in (0, 0.5)]
FINE_GRID = [
    {"relative_step": (first, first / 10), "momentum": momentum} for first in (0.1, 0.25, 0.5) for momentum in (0, 0.5)
]
BASELINE = {"keep_best": True, "random_start": False}


def parse(description: str | None, parts: Sequence[str], *paths: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    for name in paths:
        parser.add_argument(name, type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs"), help="where plots go")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def tune(name: str, cost: Callable[[dict[str, Any]], float], grid: Sequence[dict[str, Any]] = GRID) -> dict[str, Any]:
    """Returns the baseline settings that cost least. `cost` must use no test data."""
    costs = [cost({**BASELINE, **settings}) for settings in grid]
    best = grid[int(np.argmin(costs))]
    print(f"{name}: chose {best} from costs {np.round(costs, 5).tolist()}", flush=True)
    return {**BASELINE, **best}


def recording(kind: type, log: list[np.ndarray]) -> type:
    """A variant of an attack that appends each step's statistics, summed over the batch, to `log`."""

    class Recording(kind):
        def score(self, outputs: Any, labels: Any, targeted: bool, progress: tf.Tensor) -> tf.Tensor:
            tf.numpy_function(log.append, [tf.reduce_sum(self.task.statistics(outputs, labels), 0)], [])
            return super().score(outputs, labels, targeted, progress)

    return Recording


def curve(task: tfadv.tasks.Task, log: list[np.ndarray], steps: int) -> np.ndarray:
    """The attacked metric, in percent, before each step of the runs in `log`."""
    totals = np.reshape(log, (-1, steps, *log[0].shape)).sum(0)
    return 100 * next(iter(task.metrics(tf.constant(totals)).values())).numpy()


def plot(path: Path, curves: dict[str, np.ndarray], metric: str, title: str) -> None:
    figure = Figure(figsize=(5.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, values in curves.items():
        axes.plot(values, label=name, **({"color": "black", "linewidth": 2} if name == "Houdini" else {}))
    axes.set(xlabel="gradients used", ylabel=f"{metric} of the current iterate, %", title=title, ylim=(0, None))
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def compare_step_times(model: Any, task: tfadv.tasks.Task, inputs: Any, labels: Any, **settings: Any) -> None:
    """Times whole calls of Houdini and of PGD in turn, with their defaults and equally many steps."""
    attacks = [kind(model, task, **settings) for kind in (tfadv.Houdini, tfadv.PGD)]
    times: list[list[float]] = [[], []]
    for _ in range(4):
        for attack, seconds in zip(attacks, times, strict=True):
            start = time.perf_counter()
            attack(inputs, labels)
            seconds.append(time.perf_counter() - start)
    houdini, pgd = (1e3 * statistics.median(seconds[1:]) / settings["steps"] / len(inputs) for seconds in times)
    print(f"ms per step and example: Houdini {houdini:.1f}, PGD {pgd:.1f}, ratio {houdini / pgd:.2f}", end="; ")
    print(f"first call {times[0][0]:.1f} s against {times[0][1]:.1f} s later", flush=True)
