"""Options that several commands share: the model, its task, and the attack."""

import argparse
import json
from pathlib import Path
from typing import Any

_TASKS = ("classification", "segmentation", "pose", "detection", "speech", "regression", "embedding")
_MODEL_HELP = "a .keras, .h5 or .tflite file, a SavedModel, a URL, a keras.applications name, zoo:NAME, or FILE.py:NAME"
_ATTACK_HELP = "nrdm, houdini, pgd, apgd, square, fgsm, ... or a .keras file that holds an attack or a generator"


def add_model_arguments(parser: argparse.ArgumentParser, name: str = "--model") -> None:
    parser.add_argument(name, metavar="MODEL", help=_MODEL_HELP)
    parser.add_argument("--task", type=str.lower, choices=_TASKS, help="(default: from the data, or classification)")
    parser.add_argument(
        "--task-option",
        action="append",
        default=[],
        type=_option,
        metavar="NAME=VALUE",
        help="an argument of the task, such as ignore_class=11, head=[12,13] or vocabulary=FILE.json",
    )
    parser.add_argument("--output", metavar="NAME", help="the output to use, if the model has several")
    parser.add_argument("--trust", action="store_true", help="allow the code in model files to run")
    parser.add_argument(
        "--value-range",
        nargs=2,
        type=float,
        metavar=("LO", "HI"),
        help="the range in which the model takes its input. Image files are scaled to it",
    )


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", type=Path, metavar="DATA", help="class folders, a CSV, masks, COCO JSON, LibriSpeech, .npz"
    )
    parser.add_argument("--labels", type=Path, metavar="PATH", help="the CSV, masks or JSON, if DATA has only images")
    parser.add_argument("--classes", metavar="FILE", help="the model's class names, one on each line; or ids, or order")


def add_attack_arguments(parser: argparse.ArgumentParser, name: str = "--attack") -> None:
    parser.add_argument(name, metavar="ATTACK", help=_ATTACK_HELP + " (default: houdini with --model, else nrdm)")
    parser.add_argument("--epsilon", type=pixel_budget, help="the largest change, in 0..255 (default: 16)")
    parser.add_argument("--preset", help="NRDM's: default, strong, dense, paper, paper-dim or ssp")
    parser.add_argument("--steps", type=int, help="the number of gradients (default: the attack's)")
    parser.add_argument("--seed", type=int, help="(default: 0)")
    parser.add_argument("--weights", type=Path, metavar="FILE", help="VGG16 as safetensors, in place of the download")
    add_model_arguments(parser)


def pixel_budget(text: str) -> float:
    """Reads an epsilon in 0..255."""
    try:
        if 1 <= (value := float(text)) <= 255:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not from 1 to 255. Image files are 0..255, so 8/255 is given as 8.")


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text} is not NAME=VALUE.")
    try:
        return name, json.loads(Path(value).read_bytes() if value.endswith(".json") else value)
    except OSError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except ValueError:
        return name, {"True": True, "False": False, "None": None}.get(value, value)


def read_data(args: argparse.Namespace, *, needs_range: bool = True) -> Any:
    """The data set, which is checked before TensorFlow is loaded."""
    from tfadv import data as datasets

    rate = getattr(args, "sample_rate", 16000)
    data = datasets.read(args.data, args.task, labels=args.labels, classes=args.classes, sample_rate=rate)
    knows_no_range = "://" in args.model or Path(args.model.partition(":")[0]).exists()
    if needs_range and args.value_range is None and data.sample_rate is None and knows_no_range:
        raise ValueError("Give --value-range: the range in which the model takes its input, such as 0 1 or 0 255.")
    return data


def build_task(args: argparse.Namespace, kind: str | None = None) -> Any:
    """`kind` is that of the data, if there is any."""
    from tfadv import tasks, zoo

    options = {name: tuple(value) if isinstance(value, list) else value for name, value in args.task_option}
    own = zoo.task(args.model.removeprefix("zoo:")) if (args.model or "").startswith("zoo:") else None
    kind = args.task or kind or (own and own.kind) or "classification"
    try:
        return tasks.KINDS[kind](**{**(own.get_config() if own and own.kind == kind else {}), **options})
    except TypeError as error:
        raise ValueError(f"The {kind} task needs other --task-option arguments: {error}") from None


def build_victim(args: argparse.Namespace, *, pixels: bool = False) -> Any:
    """With `pixels`, the victim takes 0..255, and scales that to the model's own range."""
    import keras

    from tfadv.threats import ranges
    from tfadv.victims.endpoint import Endpoint
    from tfadv.victims.victim import Victim
    from tfadv.zoo.loading import load_model

    low, high = ranges.read(args.value_range or (0, 255), needed_by="This command" if pixels else None)
    scaling = keras.layers.Rescaling((high - low) / 255, low) if pixels and (low, high) != (0, 255) else None
    output = int(args.output) if (args.output or "").isdecimal() else args.output
    if not (headers := getattr(args, "header", None)):
        return Victim(load_model(args.model, trust=args.trust), scaling, output)
    if "://" not in args.model or not all(":" in header for header in headers):
        raise ValueError("Give --header as NAME:VALUE, and only with a URL as the model.")
    pairs = (map(str.strip, header.split(":", 1)) for header in headers)
    return Victim(Endpoint(args.model, headers={name: value for name, value in pairs}), scaling, output)


def shown_name(source: str) -> str:
    """A model's source without the credentials that a URL may hold."""
    from tfadv.victims.endpoint import Endpoint

    return Endpoint(source).name if "://" in source else source


def is_file(attack: str) -> bool:
    """Whether the argument names a saved attack, and not a kind of attack."""
    return attack.lower().endswith(".keras")


def load_attack(path: str, trust: bool) -> Any:
    """The attack in a file: a generator, or a model around one attack layer."""
    from tfadv.attacks.base import Attack
    from tfadv.zoo.loading import load_model

    model = load_model(path, trust=trust)
    found = [part for part in (model, *getattr(model, "layers", ())) if isinstance(part, Attack)]
    if not found or (found[0] is not model and sum(type(layer).__name__ != "InputLayer" for layer in model.layers) > 1):
        raise ValueError(f"{path} must hold a generator, or a model whose only layer is a tfadv attack.")
    return found[0]


def build_attack(args: argparse.Namespace, kind: str | None = None, *, resize: bool = False) -> Any:
    """The attack on 0..255 that the arguments describe. With `resize`, its model takes images of any size."""
    from tfadv.attacks import catalogue
    from tfadv.threats import ranges
    from tfadv.victims.sizing import for_any_image

    name = args.attack or ("houdini" if args.model else "nrdm")
    settings = {key: value for key in ("epsilon", "steps", "seed") if (value := getattr(args, key)) is not None}
    nrdm = {key: value for key in ("preset", "weights") if (value := getattr(args, key)) is not None}
    if nrdm and name.lower() != "nrdm":
        raise ValueError(f"--{next(iter(nrdm))} is for nrdm only.")
    if args.model and (is_file(name) or name.lower() in ("nrdm", "noise")):
        raise ValueError(f"{name} does not use a model. Leave out --model, or choose another attack.")
    if is_file(name):
        attack = load_attack(name, args.trust)
        for key, value in settings.items():
            setattr(attack, key, value * ranges.width(attack.value_range) / 255 if key == "epsilon" else value)
        return attack
    victim = args.model and build_victim(args, pixels=True)
    task = victim and build_task(args, kind)
    if victim and resize:
        victim = for_any_image(victim, resize=not task.pixel_outputs)
    return catalogue.build(name, victim, task, **{"epsilon": 16, "value_range": (0, 255), **settings, **nrdm})
