"""Measure how much of a model's metric survives attack, and write a report."""

import argparse
import sys
from pathlib import Path
from typing import Any

from tfadv.cli import options, threat
from tfadv.cli.startup import all_devices, load_tensorflow
from tfadv.io.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, "model")
    options.add_data_arguments(parser)
    threat.add_arguments(parser)
    parser.add_argument(
        "--effort",
        default="standard",
        choices=["quick", "standard", "thorough"],
        help="up to 30, 150 or 1,000 model calls for each example (default: standard)",
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="gets the report; a killed run resumes")
    parser.add_argument("--label-column", metavar="NAME", help="the column of a table that holds the labels")
    parser.add_argument("--surrogate", metavar="MODEL", help="the float model, whose gradients a shipped one borrows")
    parser.add_argument("--max-queries", type=int, metavar="N", help="the most queries on any one example")
    parser.add_argument(
        "--header", action="append", default=[], metavar="NAME:VALUE", help="for a URL, such as a token"
    )
    parser.add_argument(
        "--attack", action="append", help="a name or a .keras file, in place of the default set; or default"
    )
    parser.add_argument(
        "--defense", action="append", default=[], help="jpeg, tvm, median, gaussian, or such as jpeg:50"
    )
    parser.add_argument("--victim", action="append", default=[], metavar="MODEL", help="another model to transfer to")
    parser.add_argument("--metric", action="append", help="another of the task's metrics to report, such as top5")
    parser.add_argument("--curve", nargs="+", type=threat.number, metavar="E", help="smaller budgets to attack in full")
    parser.add_argument("--limit", type=int, metavar="N", help="use a random sample of this many examples")
    parser.add_argument("--save-examples", action="store_true", help="save the adversarial examples in DIR/examples")
    parser.add_argument("--batch-size", type=int, metavar="N", help="(default: by the examples' size)")
    parser.add_argument("--sample-rate", type=int, default=16000, help="that a speech model takes (default: 16000)")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")
    gate = parser.add_mutually_exclusive_group()
    gate.add_argument(
        "--fail-under", type=_level, metavar="X", help="exit with 1 unless this much is shown to be left, such as 40%%"
    )
    gate.add_argument("--fail-over", type=_level, metavar="X", help="the same for an error, such as WER or MAE")


def run(args: argparse.Namespace) -> int:
    threat.check(args)
    is_table = threat.is_on_columns(args) and args.data.suffix.lower() != ".npz"
    files = None if is_table else options.read_data(args, needs_range=not threat.is_on_columns(args))
    load_tensorflow(onednn=bool(files and files.holds_images))
    from tfadv.data.columns import read_columns
    from tfadv.evaluation.evaluate import evaluate
    from tfadv.victims.conventions import convention
    from tfadv.zoo.loading import load_model

    task, allowed = options.build_task(args, files and files.kind), threat.build(args, by_position=not is_table)
    level, strategy = _gate(args, task), all_devices()
    with strategy.scope():
        victim = options.build_victim(args)
        surrogate = args.surrogate and load_model(args.surrogate, trust=args.trust)
        victims = {options.shown_name(source): load_model(source, trust=args.trust) for source in args.victim}
        attacks = args.attack and [options.load_attack(a, args.trust) if options.is_file(a) else a for a in args.attack]
    if len({Path(source).name for source in victims}) == len(victims):  # The report should not show folders.
        victims = {Path(source).name: model for source, model in victims.items()}
    for attack in attacks or ():
        if not isinstance(attack, str):
            attack.epsilon = allowed["threat"].epsilon

    inputs = convention(victim.model).inputs if is_table else {}
    names = ("effort", "curve", "limit", "out", "save_examples", "batch_size", "seed", "max_queries")
    report = evaluate(
        victim,
        read_columns(args.data, args.label_column, classes=args.classes, inputs=inputs) if is_table else files,
        task,
        attacks=attacks,
        surrogate=surrogate,
        defenses=args.defense,
        victims=victims,
        metrics=args.metric,
        strategy=strategy,
        verbose=True,
        **allowed,
        **{name: getattr(args, name) for name in names},
    )
    print(f"{report}\n\nWrote {printable(args.out / 'index.html')}, results.json and examples.csv")
    if level is None or (reason := report.why_not(level)) is None:
        return 0
    print(f"tfadv: the gate at {level:g} failed. {printable(reason)}", file=sys.stderr)
    return 1


def _gate(args: argparse.Namespace, task: Any) -> float | None:
    is_error_rate = not task.higher_is_better
    level, wrong = (args.fail_over, args.fail_under) if is_error_rate else (args.fail_under, args.fail_over)
    if wrong is not None:
        raise ValueError(f"This task's gate is --fail-{'over' if is_error_rate else 'under'}.")
    if level is not None and task.unit == "%" and level > (5 if is_error_rate else 1):
        raise ValueError(f"The gate is a fraction: for {level:g} percent, give {level / 100:g} or {level:g}%.")
    return level


def _level(text: str) -> float:
    return threat.number(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
