"""The `tfadv` command. Its modules import TensorFlow only once the arguments have proved good.

Each command is a module with `add_arguments(parser)` and `run(args)`, which returns the exit status.
"""

import argparse
import os
import re
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn, TextIO, override

import tfadv
from tfadv.io.terminal import printable


class _Parser(argparse.ArgumentParser):
    @override
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a gate or some files failed, 130 on Ctrl-C, and 2 on any other failure."""
    args = None
    try:
        args = _parser().parse_args(argv)
        status = args.run(args)
        print(end="", flush=True)  # A closed pipe or a full disk may show only when the output is flushed.
        return status
    except KeyboardInterrupt:
        status, message = 130, "tfadv: stopped. Run the same command to carry on."
    except BaseException as error:  # This includes `sys.exit` in a user's model, whose status is no verdict.
        if isinstance(error, SystemExit) and args is None:
            raise
        status, message = 2, _explain(error)
    _write(sys.stdout, "")
    _write(sys.stderr, "".join(f"{printable(line)}\n" for line in message.expandtabs().split("\n")))
    return status


def _parser() -> argparse.ArgumentParser:
    # The commands are imported here, so that `main` reports a failed import.
    from tfadv.cli import attack, compare, demo, evaluate, export, train_generator, train_sticker

    parser = _Parser(prog="tfadv", description="Test how robust your models are to small input changes.")
    parser.add_argument("--version", action="version", version=f"tfadv {tfadv.__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in (demo, evaluate, compare, attack, train_generator, train_sticker, export):
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _explain(error: BaseException) -> str:
    """Names the cause of a failure. Only an error of an unforeseen kind comes with its traceback."""
    if isinstance(error, ValueError | OSError) and str(error):
        return f"tfadv: error: {error}"
    if isinstance(error, MemoryError):
        return f"tfadv: error: Out of memory. {error}".strip()
    if isinstance(error, getattr(getattr(sys.modules.get("tensorflow"), "errors", None), "OpError", ())):
        # TensorFlow puts the stack of the failed operation before the cause, and the graph's nodes after it.
        stack = r"Graph execution error:|Detected at node .*|^ +File .*|<stack traces unavailable>|\[\[.*\]\].*"
        cause = " ".join(re.sub(stack, "", str(error), flags=re.MULTILINE).split())
        return f"tfadv: error: TensorFlow's {type(error).__name__}: {cause}"
    return f"{''.join(traceback.format_exception(error))}tfadv: error: {type(error).__name__}: {error}"


def _write(stream: TextIO | None, text: str) -> None:
    """Python would exit with 120 if it could not flush a stream, so a broken one is sent to the null device."""
    if stream is None:
        return
    try:
        stream.write(text)
        stream.flush()
    except OSError:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
