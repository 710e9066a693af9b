"""Results as tables, the same for the terminal, notebooks and the page."""

from collections.abc import Sequence
from typing import NamedTuple

from tfadv.io.terminal import printable
from tfadv.report.verdict import Results, amount, budget, is_near_max_queries, number, title

_SIZES = {"linf": "largest change", "rms": "RMS", "ssim": "SSIM", "snr": "SNR, dB"}


class Table(NamedTuple):
    """Prints as aligned text."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def __str__(self) -> str:
        rows = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(
            [self.title, lines[0], "  ".join("-" * width for width in widths), *lines[1:], self.note]
        ).rstrip()


def interval(results: Results, estimate: Results) -> str:
    low, high = (number(results, estimate[end]) for end in ("low", "high"))
    return f"{amount(results, estimate['value'])} ({low} to {high})"


def attacks(results: Results) -> Table:
    metrics, entries = list(results["clean"]), results["attacks"]

    def cells(estimates: Results | None, otherwise: str = "") -> list[str]:
        return [interval(results, estimates[name]) if estimates else otherwise for name in metrics]

    def cell_for_budget(part: Results) -> str:
        return "columns" if results.get("columns") else budget(part)

    rows = [["clean", "", *cells(results["clean"]), "", "", ""]]
    for index, entry in enumerate(entries):
        name = ("then " if entry["cumulative"] and index else "") + entry["name"]
        name += f" (transfer from {entry['source']})" if entry["access"] == "transfer" else ""
        name += f" ({entry['no_gradient']} without a gradient)" if entry["no_gradient"] and entry["metrics"] else ""
        figures = cells(entry["metrics"], "no gradient" if entry["no_gradient"] else "not run")
        rows.append(
            [
                name,
                cell_for_budget(entry),
                *figures,
                f"{entry['examples']:,}",
                f"{entry['model_calls']:,}",
                f"{entry['seconds']:.1f}",
            ]
        )
    totals = [f"{results['examples']:,}", f"{results['model_calls']:,}", f"{results['seconds']:.1f}"]
    rows.append(["worst case", cell_for_budget(results), *cells(results["worst_case"]), *totals])
    note = "In brackets: 95% intervals."
    note += ' A row with "then" includes the attacks above it.' * any(entry["cumulative"] for entry in entries[1:])
    return Table(
        "Attacks", ["attack", "budget", *map(title, metrics), "examples", "model calls", "seconds"], rows, note
    )


def columns(results: Results) -> Table:
    rows = [
        [one["name"], one["allowed"], f"{one['used']:,} of {one['harmed']:,}"]
        for one in sorted(results.get("columns", ()), key=lambda one: -one["used"])
    ]
    note = "In a broken row, a column counts only if the row is right again without that change."
    return Table("Columns that the attack used", ["column", "allowed", "harmed rows"], rows, note)


def corruptions(results: Results) -> Table:
    rows: dict[str, list[str]] = {}
    for one in results.get("corruptions", ()):
        rows.setdefault(one["kind"], [one["kind"]]).append(amount(results, one["metrics"][results["metric"]]["value"]))
    header = ["kind", *(f"severity {number}" for number in range(1, max(map(len, rows.values()), default=0)))]
    return Table(f"Corruptions, {title(results['metric'])}", header, list(rows.values()))


def curve(results: Results) -> Table:
    rows = [[f"{point['epsilon']:.4g}", interval(results, point)] for point in results["curve"]]
    steps = results["curve_steps"]
    note = (
        f"Below the full budget the attack is a short one, of {steps} steps, so more damage may be possible."
        if steps
        else ""
    )
    if is_near_max_queries(results):
        note += " The full budget comes first, so max_queries may have left the smaller ones untried."
    note += " The last point includes attacks in another norm." * (
        len({entry["norm"] for entry in results["attacks"]}) > 1
    )
    return Table("Over epsilon", ["epsilon", title(results["metric"])], rows, note)


def defenses(results: Results) -> Table:
    def aware(defense: Results) -> str:
        if defense["aware"] is None:
            return "not attacked"
        return interval(results, defense["aware"][metric]) + (
            "" if defense["status"] == "measured" else f", {defense['status']}"
        )

    metric = results["metric"]
    rows = [
        [one["name"], interval(results, one["clean"][metric]), interval(results, one["unaware"][metric]), aware(one)]
        for one in results["defenses"]
    ]
    note = "Judge a defence by the last column: an attacker who does not know of it gives only an upper bound."
    return Table(f"Defences, {title(metric)}", ["defence", "clean", "attacker unaware", "attacker aware"], rows, note)


def transfer(results: Results) -> Table:
    metric, model, victims = results["metric"], results["settings"]["model"], results["victims"]

    def cell(estimates: Results | None) -> str:
        return amount(results, estimates[metric]["value"]) if estimates else "no gradient"

    rows = [["clean", "", *(cell(subject["clean"]) for subject in (results, *victims))]] if victims else []
    for entry in results["attacks"]:
        if victims and entry["name"] in victims[0]["attacks"]:
            own = cell(entry["metrics"]) + "*" * (entry["access"] != "transfer")
            rows.append(
                [entry["name"], entry["source"] or model, own, *(cell(v["attacks"][entry["name"]]) for v in victims)]
            )
    header = ["attack", "source", model, *(victim["name"] for victim in victims)]
    return Table(f"Transfer, {title(metric)}", header, rows, "* The attack had this model. The rest are upper bounds.")


def checks(results: Results) -> Table:
    def outcome(check: Results) -> str:
        return "passed" if check["passed"] else "failed, resolved" if check.get("resolved") else "FAILED"

    rows = [[outcome(check), check["text"]] for check in results["checks"]]
    return Table("Checks for false robustness", ["result", "finding"], rows)


def perceptibility(results: Results) -> Table:
    entries = [entry for entry in results["attacks"] if entry["metrics"] and not results.get("columns")]
    names = [name for name in _SIZES if any(name in entry["perceptibility"] for entry in entries)]
    rows = [
        [
            entry["name"],
            *(f"{size:.3g}" if (size := entry["perceptibility"].get(name)) is not None else "" for name in names),
        ]
        for entry in entries
    ]
    note = "The largest change is in the input's units; the rest are means over examples. RMS counts the range as 1."
    return Table("Perceptibility", ["attack", *map(_SIZES.get, names)], rows, note)  # type: ignore[list-item]


def overview(results: Results) -> list[Table]:
    """The tables that have something to show, for the terminal and notebooks."""
    makers = attacks, columns, corruptions, *[curve] * (len(results["curve"]) > 2), defenses, transfer, checks
    return [table for table in (make(results) for make in makers) if table.rows]
