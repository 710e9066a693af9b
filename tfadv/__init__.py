"""tfadv: how much of a Keras model's real metric survives an imperceptible change to its input."""

import sys
from pathlib import Path

__version__ = "0.1.0"


def _is_command() -> bool:
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module, whose name stands just before its arguments.
        return sys.orig_argv[-len(sys.argv)] in ("tfadv", "-mtfadv")
    return Path(program).stem == "tfadv"


# A program needs the layers registered at once, to load a `.keras` file. The command must not load TensorFlow yet: it
# answers `--help` without it, and sets its environment first.
if not _is_command():
    from tfadv import zoo
    from tfadv.attacks.nrdm import NRDM

__all__ = ["NRDM", "zoo"]
