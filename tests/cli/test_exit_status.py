"""Status 1 is a verdict, so no crash may end with it."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest
import tensorflow as tf

from tfadv.cli import main

ESCAPE = "\x1b]0;title\x07"


@pytest.fixture(autouse=True)
def same_environment(monkeypatch):
    monkeypatch.setattr("tfadv.cli.export.load_tensorflow", lambda **_: None)


@pytest.mark.parametrize(
    ("error", "cause", "traceback"),
    [
        (MemoryError(), "Out of memory", False),
        (OSError(28, "No space left on device"), "No space left", False),
        (tf.errors.ResourceExhaustedError(None, None, "OOM when allocating"), "OOM when allocating", False),
        (ValueError(f"{ESCAPE}a.png\nsecond line"), "?]0;title?a.png\nsecond line", False),
        (KeyError("name"), "KeyError: 'name'", True),
        (RuntimeError(ESCAPE), "RuntimeError: ?]0;title?", True),
        (SystemExit(0), "SystemExit: 0", True),
        (SystemExit(1), "SystemExit: 1", True),
    ],
)
def test_any_failure_gives_2_and_its_cause(error, cause, traceback, monkeypatch, capsys):
    def fail(args):
        raise error

    monkeypatch.setattr("tfadv.cli.compare.run", fail)
    assert main(["compare", "a", "b"]) == 2
    printed = capsys.readouterr().err
    assert cause in printed.partition("tfadv: error: ")[2] and "\x1b" not in printed
    assert ("Traceback" in printed) == traceback


def test_an_error_in_a_graph_is_one_line(monkeypatch, capsys):
    huge = tf.function(lambda size: tf.reduce_sum(tf.random.uniform([size, size, size])))
    monkeypatch.setattr("tfadv.cli.compare.run", lambda args: huge(tf.constant(2**19)))
    assert main(["compare", "a", "b"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "OOM when allocating" in line and "File" not in line


@pytest.mark.parametrize(
    ("code", "cause"), [("1 / 0", "ZeroDivisionError"), ("raise SystemExit(0)", "SystemExit"), ("import nil", "'nil'")]
)
def test_a_failure_in_the_users_file_names_its_line(code, cause, capsys):
    Path("model.py").write_text(f"\n{code}\n")
    assert main(["export", "pgd", "out", "--model", "model.py:net", "--trust"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "model.py failed in line 2" in line and cause in line


def test_an_export_that_cannot_be_written_leaves_nothing():
    pytest.importorskip("resource")
    keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten(), keras.layers.Dense(99)]).save("net.keras")
    code = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)); runpy.run_module('tfadv')"
    )
    command = [sys.executable, "-B", "-c", code, "export", "fgsm", "served/1", "--model", "net.keras"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 2 and "File too large" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr and not list(Path("served").iterdir())


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT])
def test_a_closed_pipe_gives_2(stderr):
    code = "import sys; from tfadv.cli import compare, main; compare.run = lambda _: print('text') or 0\n"
    code += "sys.exit(main(['compare', 'a', 'b']))"
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([sys.executable, "-c", code], stdout=writer, stderr=stderr, timeout=300)
    os.close(writer)
    assert result.returncode == 2 and (result.stderr is None or result.stderr.endswith(b"Broken pipe\n"))


def test_escape_codes_in_arguments_are_not_printed(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "a", "b", ESCAPE])
    assert main(["export", "noise", f"{ESCAPE}out", "--shape", "4", "4", "3"]) == 0
    assert all("?]0;title?" in text and "\x1b" not in text for text in capsys.readouterr())
