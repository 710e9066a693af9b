"""Results as HTML. Jinja escapes every value, and the page runs no script and fetches nothing."""

import base64
import functools
import io
import json
from collections.abc import Sequence
from typing import Any

import jinja2

from tfadv.report import tables, verdict
from tfadv.report.tables import Table
from tfadv.report.verdict import Results

MARK = '<meta name="generator" content="tfadv">'
_CLASSES = 30


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("tfadv.report")
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)


def fragment(headline: str, sentences: Sequence[str], shown: Sequence[Table]) -> str:
    """For a notebook."""
    return _templates().get_template("tables.html").render(headline=headline, sentences=sentences, tables=shown)


def whole(results: Results, gallery: Sequence[dict[str, Any]]) -> str:
    """The text of `index.html`."""
    harm = 1 if results["higher_is_better"] else -1
    classes = sorted(results["classes"], key=lambda one: harm * (one["worst_case"] - one["clean"]))
    later = (tables.columns, tables.corruptions, tables.defenses, tables.transfer, tables.checks, tables.perceptibility)
    return (
        _templates()
        .get_template("report.html")
        .render(
            results=results,
            amount=functools.partial(verdict.amount, results),
            metric=verdict.title(results["metric"]),
            headline=verdict.headline(results),
            sentences=verdict.sentences(results),
            plot=_plot(results),
            curve=tables.curve(results),
            attacks=tables.attacks(results),
            tables=[table for table in (make(results) for make in later) if table.rows],
            classes=classes[:_CLASSES],
            gallery=gallery,
            details=json.dumps({part: results[part] for part in ("settings", "versions")}, indent=1),
        )
    )


def _plot(results: Results) -> str:
    from matplotlib.figure import Figure  # It takes half a second to import.

    budgets = [point["epsilon"] for point in results["curve"]]
    unit = verdict.unit(results)
    scale = 100 if unit == "%" else 1
    value, low, high = ([scale * point[part] for point in results["curve"]] for part in ("value", "low", "high"))
    figure = Figure(figsize=(5.6, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(budgets, low, high, color="#1f5fa8", alpha=0.15, linewidth=0)
    # A line between only two points is dotted, since it would suggest values that were not measured.
    axes.plot(budgets, value, "o:" if len(budgets) < 3 else "o-", color="#1f5fa8", clip_on=False)
    axes.set(xlabel="epsilon", ylim=(0, max(100, *high) if unit == "%" else None), xlim=(0, None))
    axes.set_ylabel(f"{verdict.title(results['metric'])}, {unit.strip()}".strip(", "), parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()
