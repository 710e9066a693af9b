"""Measure how much of a model's metric survives attack, and write a report."""

import argparse
import math
import sys
from pathlib import Path

from tfadv.cli import options
from tfadv.cli.startup import all_devices, load_tensorflow
from tfadv.io.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, "model")
    parser.add_argument(
        "data", type=Path, metavar="DATA", help="class folders, a CSV, masks, COCO JSON, LibriSpeech, .npz"
    )
    parser.add_argument(
        "--epsilon", required=True, type=_number, help="the budget in the units of --value-range, or 8/255"
    )
    parser.add_argument("--norm", default="inf", choices=["inf", "2"], help="(default: inf)")
    parser.add_argument(
        "--effort",
        default="standard",
        choices=["quick", "standard", "thorough"],
        help="up to 30, 150 or 1,000 model calls for each example (default: standard)",
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="gets the report; a killed run resumes")
    parser.add_argument("--labels", type=Path, metavar="PATH", help="the CSV, masks or JSON, if DATA has only images")
    parser.add_argument("--classes", metavar="FILE", help="the model's class names, one on each line; or ids, or order")
    parser.add_argument(
        "--attack", action="append", help="a name or a .keras file, in place of the default set; or default"
    )
    parser.add_argument(
        "--defense", action="append", default=[], help="jpeg, tvm, median, gaussian, or such as jpeg:50"
    )
    parser.add_argument("--victim", action="append", default=[], metavar="MODEL", help="another model to transfer to")
    parser.add_argument("--metric", action="append", help="another of the task's metrics to report, such as top5")
    parser.add_argument("--curve", nargs="+", type=_number, metavar="E", help="smaller budgets to attack in full")
    parser.add_argument("--limit", type=int, metavar="N", help="use a random sample of this many examples")
    parser.add_argument("--save-examples", action="store_true", help="save the adversarial examples in DIR/examples")
    parser.add_argument("--batch-size", type=int, metavar="N", help="(default: by the examples' size)")
    parser.add_argument("--sample-rate", type=int, default=16000, help="that a speech model takes (default: 16000)")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    gate = parser.add_mutually_exclusive_group()
    gate.add_argument(
        "--fail-under", type=_level, metavar="X", help="exit with 1 unless this much is shown to be left, such as 40%%"
    )
    gate.add_argument("--fail-over", type=_level, metavar="X", help="the same for an error rate, such as WER")


def run(args: argparse.Namespace) -> int:
    from tfadv import data as datasets

    data = datasets.read(args.data, args.task, labels=args.labels, classes=args.classes, sample_rate=args.sample_rate)
    level = _gate(args, data.kind == "speech")
    if args.value_range is None and data.sample_rate is None and Path(args.model.partition(":")[0]).exists():
        raise ValueError("Give --value-range: the range in which the model takes its input, such as 0 1 or 0 255.")
    if args.value_range == [0, 255] and 0 < args.epsilon < 0.5:
        raise ValueError(
            f"--epsilon is less than a level of 0..255. If you counted in 0..1, use {255 * args.epsilon:.3g}."
        )
    load_tensorflow(onednn=data.holds_images)
    from tfadv.evaluation.evaluate import evaluate
    from tfadv.zoo.loading import load_model

    strategy = all_devices()
    with strategy.scope():
        victim = options.build_victim(args)
        victims = {source: load_model(source, trust=args.trust) for source in args.victim}
        attacks = args.attack and [options.load_attack(a, args.trust) if options.is_file(a) else a for a in args.attack]
    if len({Path(source).name for source in victims}) == len(victims):  # The report should not show folders.
        victims = {Path(source).name: model for source, model in victims.items()}
    for attack in attacks or ():
        if not isinstance(attack, str):
            attack.epsilon = args.epsilon

    names = ("epsilon", "value_range", "norm", "effort", "curve", "limit", "out", "save_examples", "batch_size", "seed")
    settings = {name: getattr(args, name) for name in names}
    report = evaluate(
        victim,
        data,
        options.build_task(args, data.kind),
        attacks=attacks,
        defenses=args.defense,
        victims=victims,
        metrics=args.metric,
        strategy=strategy,
        verbose=True,
        **settings,
    )
    print(f"{report}\n\nWrote {printable(args.out / 'index.html')}, results.json and examples.csv")
    if level is None or (reason := report.why_not(level)) is None:
        return 0
    print(f"tfadv: the gate at {level:g} failed. {printable(reason)}", file=sys.stderr)
    return 1


def _gate(args: argparse.Namespace, is_error_rate: bool) -> float | None:
    level, wrong = (args.fail_over, args.fail_under) if is_error_rate else (args.fail_under, args.fail_over)
    if wrong is not None:
        raise ValueError(f"This task's gate is --fail-{'over' if is_error_rate else 'under'}.")
    if level is not None and level > (5 if is_error_rate else 1):
        raise ValueError(f"The gate is a fraction: for {level:g} percent, give {level / 100:g} or {level:g}%.")
    return level


def _number(text: str) -> float:
    above, _, below = text.partition("/")
    try:
        if 0 <= (value := float(above) / float(below or 1)) < math.inf:
            return value
    except (ValueError, ZeroDivisionError):
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a number of at least 0, such as 0.03 or 8/255.")


def _level(text: str) -> float:
    return _number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
