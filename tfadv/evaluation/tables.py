"""Results in words and tables, the same for the terminal, notebooks and the page."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tfadv.io.terminal import printable

type Results = dict[str, Any]

_METRICS = {"top1": "top-1", "top5": "top-5", "miou": "mIoU", "pckh": "PCKh", "map": "mAP"}
_METRICS |= {name: name.upper() for name in ("wer", "cer", "ap50")}
_NORMS = {"inf": "L-inf", "2": "L2"}
_SIZES = {"linf": "largest change", "rms": "RMS", "ssim": "SSIM", "snr": "SNR, dB"}
_TRUST = {
    "measured": "No check found a sign of false robustness.",
    "masked": "The first attacks alone would have flattered this model, so the figure includes stronger ones.",
    "upper bound": "No attack used this model's gradients, so the figure is only an upper bound on its robustness.",
    "inconclusive": "No attack could get a signal from this model, so the figure says nothing about its robustness.",
}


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


def title(metric: str) -> str:
    """A metric's name as it is printed."""
    return _METRICS.get(metric, metric.replace("_", " "))


def percent(value: float) -> str:
    return f"{100 * value:.1f}%"


def budget(part: Results) -> str:
    """Of an attack, or the largest in each norm of a whole result."""
    runs = sorted(part.get("attacks", [part]), key=lambda run: run["epsilon"])
    return " or ".join(f"{_NORMS[norm]} {size:.4g}" for norm, size in {r["norm"]: r["epsilon"] for r in runs}.items())


def interval(estimate: Results) -> str:
    return f"{percent(estimate['value'])} ({100 * estimate['low']:.1f} to {100 * estimate['high']:.1f})"


def headline(results: Results) -> str:
    """The result in one sentence."""
    clean, worst = (results[part][results["metric"]]["value"] for part in ("clean", "worst_case"))
    change = "stays at" if clean == worst else f"{'falls' if worst < clean else 'rises'} from {percent(clean)} to"
    return f"Within {budget(results)}, {title(results['metric'])} {change} {percent(worst)}."


def verdict(results: Results) -> list[str]:
    """The sentences that follow the headline."""
    worst = results["worst_case"][results["metric"]]
    spread = f"{percent(worst['low'])} to {percent(worst['high'])}"
    sentences = [f"That is the worst case over {results['examples']:,} examples; its 95% interval runs from {spread}."]
    sentences += [f"{check['text']}." for check in results["checks"] if not check["passed"]]
    sentences.append(_TRUST[results["status"]])
    if results["status"] == "measured" and not results["default_attacks"]:
        sentences.append("It holds for the attacks that were named; the default set may find more.")
    if results["higher_is_better"] and results["clean"][results["metric"]]["value"] < 0.15:
        sentences.append("The clean figure is low: check the order of the classes and the preprocessing.")
    if results["settings"]["value_range"] == [0, 255] and 0 < results["epsilon"] < 0.5:
        sentences.append(
            f"Epsilon is less than a grey level. If you counted in 0..1, use {255 * results['epsilon']:.3g}."
        )
    return sentences


def attacks(results: Results) -> Table:
    metrics, runs = list(results["clean"]), results["attacks"]

    def cells(estimates: Results | None, otherwise: str = "") -> list[str]:
        return [interval(estimates[name]) if estimates else otherwise for name in metrics]

    rows = [["clean", "", *cells(results["clean"]), "", "", ""]]
    for index, run in enumerate(runs):
        name = ("then " if run["cumulative"] and index else "") + run["name"]
        name += f" (transfer from {run['source']})" if run["access"] == "transfer" else ""
        name += f" ({run['no_gradient']} without a gradient)" if run["no_gradient"] and run["metrics"] else ""
        figures = cells(run["metrics"], "no gradient" if run["no_gradient"] else "not run")
        rows.append(
            [name, budget(run), *figures, f"{run['examples']:,}", f"{run['model_calls']:,}", f"{run['seconds']:.1f}"]
        )
    totals = [f"{results['examples']:,}", f"{results['model_calls']:,}", f"{results['seconds']:.1f}"]
    rows.append(["worst case", budget(results), *cells(results["worst_case"]), *totals])
    note = "In brackets: 95% intervals."
    note += ' A row with "then" includes the attacks above it.' * any(run["cumulative"] for run in runs[1:])
    return Table(
        "Attacks", ["attack", "budget", *map(title, metrics), "examples", "model calls", "seconds"], rows, note
    )


def curve(results: Results) -> Table:
    rows = [[f"{point['epsilon']:.4g}", interval(point)] for point in results["curve"]]
    steps = results["curve_steps"]
    note = (
        f"Below the full budget the attack is a short one, of {steps} steps, so more damage may be possible."
        if steps
        else ""
    )
    note += " The last point includes attacks in another norm." * (len({run["norm"] for run in results["attacks"]}) > 1)
    return Table("Over epsilon", ["epsilon", title(results["metric"])], rows, note)


def defenses(results: Results) -> Table:
    def aware(defense: Results) -> str:
        if defense["aware"] is None:
            return "not attacked"
        return interval(defense["aware"][metric]) + (
            "" if defense["status"] == "measured" else f", {defense['status']}"
        )

    metric = results["metric"]
    rows = [
        [one["name"], interval(one["clean"][metric]), interval(one["unaware"][metric]), aware(one)]
        for one in results["defenses"]
    ]
    note = "Judge a defence by the last column: an attacker who does not know of it gives only an upper bound."
    return Table(f"Defences, {title(metric)}", ["defence", "clean", "attacker unaware", "attacker aware"], rows, note)


def transfer(results: Results) -> Table:
    metric, model, victims = results["metric"], results["settings"]["model"], results["victims"]

    def cell(estimates: Results | None) -> str:
        return percent(estimates[metric]["value"]) if estimates else "no gradient"

    rows = [["clean", "", *(cell(subject["clean"]) for subject in (results, *victims))]] if victims else []
    for run in results["attacks"]:
        if victims and run["name"] in victims[0]["attacks"]:
            own = cell(run["metrics"]) + "*" * (run["access"] != "transfer")
            rows.append([run["name"], run["source"] or model, own, *(cell(v["attacks"][run["name"]]) for v in victims)])
    header = ["attack", "source", model, *(victim["name"] for victim in victims)]
    return Table(f"Transfer, {title(metric)}", header, rows, "* The attack had this model. The rest are upper bounds.")


def checks(results: Results) -> Table:
    rows = [["passed" if check["passed"] else "FAILED", check["text"]] for check in results["checks"]]
    return Table("Checks for false robustness", ["result", "finding"], rows)


def perceptibility(results: Results) -> Table:
    runs = [run for run in results["attacks"] if run["metrics"]]
    names = [name for name in _SIZES if any(name in run["perceptibility"] for run in runs)]
    rows = [
        [
            run["name"],
            *(f"{size:.3g}" if (size := run["perceptibility"].get(name)) is not None else "" for name in names),
        ]
        for run in runs
    ]
    note = "The largest change is in the input's units; the rest are means over examples. RMS counts the range as 1."
    return Table("Perceptibility", ["attack", *map(_SIZES.get, names)], rows, note)  # type: ignore[list-item]


def overview(results: Results) -> list[Table]:
    """The tables that have something to show, for the terminal and notebooks."""
    tables = [attacks(results), *[curve(results)] * (len(results["curve"]) > 2), defenses(results), transfer(results)]
    return [table for table in (*tables, checks(results)) if table.rows]
