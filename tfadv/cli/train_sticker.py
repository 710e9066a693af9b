"""Train one sticker that breaks a model on many images, and score it on others."""

import argparse
from pathlib import Path

from tfadv.cli import options
from tfadv.cli.startup import load_tensorflow
from tfadv.io.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, "model")
    options.add_data_arguments(parser)
    parser.add_argument(
        "--size", required=True, nargs="+", type=int, metavar="PIXELS", help="a side, or height and width"
    )
    parser.add_argument(
        "--out", required=True, type=Path, metavar="DIR", help="a new folder for the sticker and its report"
    )
    parser.add_argument(
        "--target", type=int, metavar="CLASS", help="the class to bring about (default: any wrong answer)"
    )
    parser.add_argument("--steps", type=int, default=300, help="(default: 300)")
    parser.add_argument("--seed", type=int, default=0, help="(default: 0)")


def run(args: argparse.Namespace) -> int:
    if args.out.exists() and any(args.out.iterdir()):
        raise ValueError(f"{args.out} is not empty. Choose another --out.")
    data = options.read_data(args)
    args.out.mkdir(parents=True, exist_ok=True)
    load_tensorflow()
    from tfadv.evaluation.sticker import train_sticker

    settings = {name: getattr(args, name) for name in ("size", "value_range", "target", "steps", "seed")}
    victim, task = options.build_victim(args), options.build_task(args, data.kind)
    sticker, report = train_sticker(victim, data, task, verbose=True, **settings)
    sticker.save_png(args.out / "sticker.png")
    sticker.save(args.out / "sticker.keras")
    report.save(args.out)
    print(f"{report}\n\nWrote {printable(args.out / 'sticker.png')}, sticker.keras and the report")
    return 0
