"""Set two results side by side, such as a model's before and after hardening."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("before", "after"):
        parser.add_argument(name, type=Path, metavar=name.upper(), help="a report's folder, or its results.json")


def run(args: argparse.Namespace) -> int:
    from tfadv.report.results import compare

    print(compare(args.before, args.after))
    return 0
