"""Set two results side by side, such as a model's before and after hardening."""

import argparse
from pathlib import Path

from tfadv.io.terminal import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("before", "after"):
        parser.add_argument(name, type=Path, metavar=name.upper(), help="a report's folder, or its results.json")


def run(args: argparse.Namespace) -> int:
    from tfadv.report.results import compare

    print(*map(printable, str(compare(args.before, args.after)).split("\n")), sep="\n")
    return 0
