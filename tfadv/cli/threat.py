"""The options that say what the attacker may do."""

import argparse
import json
import math
import tomllib
from pathlib import Path
from typing import Any

_ONE_HOT = "one-hot"
_KINDS = ("patch", "spatial", "corruptions")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("what the attacker may do")
    group.add_argument("--epsilon", type=number, help="the budget in the units of --value-range, or 8/255")
    group.add_argument("--norm", choices=["inf", "2", "1", "0"], help="0 counts pixels (default: inf)")
    group.add_argument(
        "--threat",
        nargs="+",
        metavar=("KIND", "NAME=VALUE"),
        help="in place of --epsilon: patch size=6, spatial rotation=30 shift=3, or corruptions severity=3",
    )
    group.add_argument(
        "--column",
        action="append",
        default=[],
        type=_rule,
        metavar="NAME=RULE",
        help="for a table, in place of --epsilon: amount=50.0 may move so far, country=DE,FR may take these values, "
        "and red,green,blue=one-hot keeps a single 1",
    )
    group.add_argument("--columns", type=Path, metavar="FILE", help="the same rules as JSON or TOML")
    group.add_argument(
        "--column-range", nargs=3, action="append", default=[], metavar=("NAME", "LO", "HI"), help="a column's limits"
    )


def check(args: argparse.Namespace) -> None:
    """Refuses options that do not go together."""
    if args.threat:
        if args.epsilon is not None or args.norm or is_on_columns(args):
            raise ValueError("--threat holds the whole budget, so leave out --epsilon, --norm and the columns.")
        if args.threat[0].lower() not in _KINDS or not all(map(_is_setting, args.threat[1:])):
            raise ValueError(f"Give --threat one of {', '.join(_KINDS)}, and then its settings, as in: patch size=6.")
    elif is_on_columns(args):
        if args.epsilon is not None or args.norm:
            raise ValueError("The columns' rules are the whole budget, so leave out --epsilon and --norm.")
        if args.column_range and args.value_range:
            raise ValueError("Give --value-range for all columns, or --column-range for some, but not both.")
    elif args.epsilon is None or args.column_range:
        raise ValueError("Give --epsilon or --threat; or, for a table, --column or --columns.")
    elif args.value_range == [0, 255] and 0 < args.epsilon < 0.5:
        raise ValueError(
            f"--epsilon is less than a level of 0..255. If you counted in 0..1, use {255 * args.epsilon:.3g}."
        )


def is_on_columns(args: argparse.Namespace) -> bool:
    return bool(args.column or args.columns)


def build(args: argparse.Namespace, *, by_position: bool = False) -> dict[str, Any]:
    """The arguments `threat` and `value_range` of `evaluate`. With `by_position`, the columns have no names."""
    from tfadv import threats

    if args.threat:
        kind, *settings = args.threat
        try:
            built = getattr(threats, kind.title())(**dict(map(_setting, settings)))
        except TypeError as error:
            raise ValueError(f"The {kind} threat needs other settings: {error}") from None
        return {"threat": built, "value_range": args.value_range}
    if not is_on_columns(args):
        return {"threat": threats.resolve(None, args.epsilon, args.norm), "value_range": args.value_range}
    rules = {}
    for name, rule in [*(_read_rules(args.columns) if args.columns else {}).items(), *args.column]:
        parts = [part.strip() for part in (name.split(",") if rule == _ONE_HOT else [name])]
        keys = [int(part) if by_position and part.isdecimal() else part for part in parts]
        rules[tuple(keys) if len(keys) > 1 else keys[0]] = rule
    ranges = {name: (low, high) for name, low, high in args.column_range}
    return {"threat": threats.Columns(rules), "value_range": ranges or args.value_range}


def number(text: str) -> float:
    above, _, below = text.partition("/")
    try:
        if 0 <= (value := float(above) / float(below or 1)) < math.inf:
            return value
    except (ValueError, ZeroDivisionError):
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a number of at least 0, such as 0.03 or 8/255.")


def _is_setting(text: str) -> bool:
    return all(part.strip() for part in text.partition("="))


def _setting(text: str) -> tuple[str, Any]:
    """A threat's argument. Several values stand between commas, and a size may also be written as 6x8."""
    return _rule(text.replace("x", ",") if text.startswith("size=") else text)


def _rule(text: str) -> tuple[str, Any]:
    name, _, rule = (part.strip() for part in text.partition("="))
    if not (name and rule):
        raise argparse.ArgumentTypeError(f"{text} is not NAME=RULE, such as amount=50.0 or country=DE,FR.")
    if rule.lower() == _ONE_HOT:
        return name, _ONE_HOT
    try:  # JSON tells 2 from 2.0, and leaves a code such as 01234 as text.
        values = json.loads(f"[{rule.removesuffix(',')}]")
    except ValueError:
        return name, [value.strip() for value in rule.removesuffix(",").split(",")]
    return name, values if "," in rule else values[0]


def _read_rules(path: Path) -> dict[str, Any]:
    text = path.read_text("utf-8-sig")
    try:
        rules = tomllib.loads(text) if path.suffix.lower() == ".toml" else json.loads(text)
    except ValueError as error:
        raise ValueError(f"{path} must be JSON, or TOML with the suffix .toml: {error}") from None
    if not isinstance(rules, dict):
        raise ValueError(f'{path} must give each column its rule, as in {{"amount": 50.0, "country": ["DE", "FR"]}}.')
    return rules
