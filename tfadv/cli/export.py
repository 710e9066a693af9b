"""Write an attack as a SavedModel, which TF Serving runs without tfadv."""

import argparse

from tfadv.cli import options
from tfadv.cli.startup import load_tensorflow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_attack_arguments(parser, "attack")
    parser.add_argument("out", metavar="OUT", help="a new folder, named by a version number, such as serving/nrdm/1")
    parser.add_argument(
        "--shape", nargs="+", type=_size, metavar="SIZE", help="one input's shape, such as 28 28 1 or any any 3"
    )
    parser.add_argument(
        "--keywords",
        nargs="*",
        metavar="NAME",
        help="what a request brings beside its input, such as target (default: labels, if the attack has a model)",
    )
    parser.add_argument("--xla", action="store_true", help="for a server that has XLA turned on")


def run(args: argparse.Namespace) -> int:
    load_tensorflow(onednn=False)
    import tensorflow as tf

    attack = options.build_attack(args)
    if attack.task and attack.task.audio and not options.is_file(args.attack):
        raise ValueError("These options describe attacks on images. Export an attack on speech from Python or a file.")
    signature = args.shape and [tf.TensorSpec([None, *args.shape])]
    attack.export(args.out, input_signature=signature, keywords=args.keywords, xla=args.xla)
    return 0


def _size(text: str) -> int | None:
    if text == "any":
        return None
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0, nor any.")
    return int(text)
