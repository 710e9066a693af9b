"""The result of an evaluation, and the comparison of two. Nothing here needs TensorFlow."""

import dataclasses
import importlib.metadata
import json
import logging
import math
import os
import platform
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

import tfadv
from tfadv.io.files import atomic_write
from tfadv.io.terminal import printable
from tfadv.report import example_table, page, tables, verdict
from tfadv.report.tables import Table
from tfadv.report.verdict import Results

FORMAT_VERSION = 1
RESULTS, PAGE, TABLE = "results.json", "index.html", "examples.csv"
_KIND = "tfadv-results"


class _Shown:
    """Prints as text, and shows as HTML in a notebook."""

    def _parts(self) -> tuple[str, Sequence[str], Sequence[Table]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        headline, sentences, shown = self._parts()
        return "\n\n".join(["\n".join(map(printable, [headline, *sentences])), *map(str, shown)])

    def _repr_html_(self) -> str:
        return page.fragment(*self._parts())


@dataclasses.dataclass(frozen=True, repr=False)
class Report(_Shown):
    """What `evaluate` found.

    Attributes:
        results: the content of `results.json`.
        examples: arrays in the data's order, as `pandas.DataFrame` takes them: each example's `"name"`, its metric when
            `"clean"` and in the `"worst_case"`, and the `"distance"`, which is the smallest breaking change found.
    """

    results: Results
    gallery: Sequence[dict[str, Any]] = ()
    examples: dict[str, np.ndarray] = dataclasses.field(default_factory=dict, compare=False)

    @property
    def metric(self) -> str:
        """The name of the attacked metric."""
        return self.results["metric"]

    @property
    def clean(self) -> float:
        """The metric without an attack: a fraction, or an error in its own units."""
        return self.results["clean"][self.metric]["value"]

    @property
    def worst_case(self) -> float:
        """The metric when each example is replaced by its worst version from all attacks."""
        return self.results["worst_case"][self.metric]["value"]

    @property
    def status(self) -> str:
        """`"measured"`, `"masked"`, `"upper bound"` or `"inconclusive"`."""
        return self.results["status"]

    @property
    def attacks(self) -> dict[str, float | None]:
        """The metric under each attack; `None` for one that was not needed or got no gradient."""
        return {run["name"]: run["metrics"] and run["metrics"][self.metric]["value"] for run in self.results["attacks"]}

    @property
    def verdict(self) -> str:
        """The result and how far to trust it, in a few sentences."""
        return " ".join([verdict.headline(self.results), *verdict.sentences(self.results)])

    def meets(self, level: float) -> bool:
        """Whether the result shows that the worst case is at least this good. If not, the reason is logged.

        It does only if the model beats a constant answer, the default attacks ran, no check is unresolved, the sample
        is fair, and the worst case's whole 95% interval meets `level`.
        """
        if reason := self.why_not(level):
            logging.getLogger("tfadv").warning("tfadv: the gate at %g failed. %s", level, printable(reason))
        return reason is None

    def why_not(self, level: float) -> str | None:
        """One sentence on why `meets(level)` is false and what to do, or `None` if it is true."""
        if not 0 <= level <= (1 if self.results["higher_is_better"] else math.inf):
            raise ValueError(f"level is a value of the metric, as a fraction such as 0.4, not {level!r}.")
        return verdict.why_gate_fails(self.results, level)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `index.html`, `results.json` and `examples.csv`. It replaces an earlier report, and no other file."""
        folder = Path(folder)
        check_replaceable(folder)
        texts = {PAGE: page.whole(self.results, self.gallery), RESULTS: json.dumps(self.results, indent=1) + "\n"}
        if self.examples:
            texts = {TABLE: example_table.to_csv(self.examples), **texts}
        else:  # An earlier report's table would not match.
            (folder / TABLE).unlink(missing_ok=True)
        for name, text in texts.items():
            with atomic_write(folder / name) as file:
                file.write(text.encode(errors="replace"))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads `results.json`, or the folder that holds it. The worst examples are only in the page."""
        path = Path(path, RESULTS) if Path(path).is_dir() else Path(path)
        try:
            results = json.loads(path.read_bytes())
            version = results["format_version"] if results["kind"] == _KIND else None
        except (ValueError, KeyError, TypeError):
            version = None
        if not isinstance(version, int):
            raise ValueError(f"{path} is not a tfadv result, or is damaged.")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format {version}, and this tfadv reads up to {FORMAT_VERSION}. Upgrade tfadv."
            )
        table = path.with_name(TABLE)
        has_table = path.name == RESULTS and "effort" in results and table.exists()
        return cls(results, examples=example_table.read(table) if has_table else {})

    def _parts(self) -> tuple[str, Sequence[str], Sequence[Table]]:
        return verdict.headline(self.results), verdict.sentences(self.results), tables.overview(self.results)


def new_report(
    findings: Results, settings: Results, gallery: Sequence[dict[str, Any]], examples: dict[str, np.ndarray]
) -> Report:
    """A report of these findings, with the versions that made them."""
    versions = {name: sys.modules[name].__version__ for name in ("tensorflow", "keras", "numpy")}
    versions |= {name: importlib.metadata.version(name) for name in ("pillow", "scikit-image", "scipy")}
    versions = {"tfadv": tfadv.__version__, "python": platform.python_version(), **versions}
    results = {"kind": _KIND, "format_version": FORMAT_VERSION, **findings, "settings": settings, "versions": versions}
    return Report(json.loads(json.dumps(results, allow_nan=False)), gallery, examples)


def check_replaceable(folder: Path) -> None:
    """Refuses a folder in which a report would overwrite another kind of file."""
    for name, mark in ((RESULTS, f'"kind": "{_KIND}"'), (PAGE, page.MARK), (TABLE, example_table.HEADER)):
        if (folder / name).exists():
            with (folder / name).open("rb") as file:
                if mark.encode() not in file.read(1000):
                    raise ValueError(
                        f"{folder / name} is not a tfadv report, and would be lost. Choose another folder."
                    )


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(_Shown):
    """What `compare` returns. It prints as a table."""

    before: Report
    after: Report

    @property
    def clean(self) -> float:
        """The change in the clean metric."""
        return self.after.clean - self.before.clean

    @property
    def worst_case(self) -> float:
        """The change in the worst case."""
        return self.after.worst_case - self.before.worst_case

    @property
    def caveats(self) -> list[str]:
        """What makes the two less than comparable."""
        old, new = self.before.results, self.after.results
        caveats = ["They used different data."] * (old["settings"]["data_sha256"] != new["settings"]["data_sha256"])
        attacks = [[(one["kind"], one["steps"]) for one in part["settings"]["attacks"].values()] for part in (old, new)]
        caveats += ["They used different attacks."] * (attacks[0] != attacks[1])
        caveats += ["They used different efforts."] * (
            attacks[0] == attacks[1] and old.get("effort") != new.get("effort")
        )
        sides = (("first", self.before), ("second", self.after))
        caveats += ["They used different regions."] * (
            old["settings"].get("region", False) != new["settings"].get("region", False)
        )
        return caveats + [
            f"The {side} result's status is: {one.status}." for side, one in sides if one.status != "measured"
        ]

    def _parts(self) -> tuple[str, Sequence[str], Sequence[Table]]:
        old, new, metric = self.before.results, self.after.results, self.before.metric

        def row(name: str, first: Results, second: Results) -> list[str]:
            change = verdict.number(old, second["value"] - first["value"])
            return [name, tables.interval(old, first), tables.interval(old, second), "+" * (change[0] != "-") + change]

        rows = [row("clean", old["clean"][metric], new["clean"][metric])]
        points = {point["epsilon"]: point for point in new["curve"][1:-1]}
        rows += [
            row(f"epsilon {p['epsilon']:.4g}", p, points[p["epsilon"]]) for p in old["curve"] if p["epsilon"] in points
        ]
        rows.append(row("worst case", old["worst_case"][metric], new["worst_case"][metric]))
        change = (
            f"goes from {verdict.amount(old, self.before.worst_case)} to {verdict.amount(old, self.after.worst_case)}"
        )
        names = [part["settings"]["model"] for part in (old, new)]
        sides = [
            side + f": {name}" * (names[0] != names[1]) for side, name in zip(("before", "after"), names, strict=True)
        ]
        table = Table(verdict.title(metric), ["", *sides, "change"], rows, "In brackets: 95% intervals.")
        return f"Within {verdict.budget(old)}, the worst case {change}.", self.caveats, [table]


def compare(before: Report | str | os.PathLike[str], after: Report | str | os.PathLike[str]) -> Comparison:
    """Sets two reports side by side, as before and after hardening. They must share metric and budget."""
    first, second = (one if isinstance(one, Report) else Report.load(one) for one in (before, after))
    for name in ("metric", "norm", "epsilon", "value_range"):
        old, new = ({**one.results["settings"], **one.results}[name] for one in (first, second))
        if old != new:
            raise ValueError(f"The results differ in {'threat' if name == 'norm' else name}: {old} and {new}.")
    return Comparison(first, second)
