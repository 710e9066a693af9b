"""Runs each page's code blocks in order, against the stand-ins."""

import doctest
import itertools
import re
import shlex
import shutil
import socket
from unittest import mock

import keras
import pytest

from tests.docs import stand_ins
from tests.docs.pages import PAGES, ROOT, tokens
from tfadv import cli

# Python blocks that are only compiled, by page and heading. So are `pycon` blocks, the fragments in docstrings.
BLOCKS_NOT_RUN = {
    ("docs/serving.md", "REST"): "needs a live server; tests/serving/test_server.py runs it if there is one",
    ("docs/serving.md", "gRPC"): "the same",
    ("docs/shipped.md", "With a surrogate"): "is what examples/int8.ipynb runs",
    ("docs/shipped.md", "Endpoints"): "needs a server; tests/evaluation/test_shipped.py starts one",
}
# Programs whose commands are only parsed.
PROGRAMS_NOT_RUN = {
    "pip": "needs the network; .ci/run installs the package",
    "python3": "starts the README's two commands, which .ci/run runs",
    ".uv/bin/pip": "the same",
    ".uv/bin/uv": "the same",
    "pytest": "is this test run",
    "docker": "needs a daemon and the network",
    "python": "starts measurements that take minutes and real data, or rewrites a page",
    "cd": "prepares such a command",
    "export": "the same",
}
# Added to a command whose default would take minutes.
SHORTER = {"train-generator": ["--steps", "1"], "train-sticker": ["--steps", "1"]}


def blocks(page):
    """Yields each fenced block with the heading above it."""
    heading = None
    for before, token in itertools.pairwise([None, *tokens(page)]):
        if before and before.type == "heading_open":
            heading = token.content
        if token.type == "fence":
            yield heading, token


def commands(script):
    """Yields each command's words, without the variables that are set before it."""
    for line in script.replace("\\\n", " ").splitlines():
        for is_operator, words in itertools.groupby(shlex.split(line, comments=True), lambda word: word == "&&"):
            if not is_operator and (words := list(itertools.dropwhile(re.compile(r"\w+=").match, words))):
                yield words


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    stand_ins.write_files(folder := tmp_path_factory.mktemp("files"))
    return folder


@pytest.fixture
def sandbox(files, tmp_path, monkeypatch, unoptimised):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "page"))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A block used the network."))
    stand_ins.replace_networks(monkeypatch)
    for command in ("attack", "demo", "evaluate", "export", "train_generator", "train_sticker"):
        # Loading TensorFlow as a command does would change the environment.
        monkeypatch.setattr(f"tfadv.cli.{command}.load_tensorflow", lambda **_: None)
    with mock.patch.dict(keras.saving.get_custom_objects()):
        yield


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page))])
def test_the_blocks_run(page, sandbox):
    names = stand_ins.names(page)
    for heading, block in blocks(page):
        if block.info == "python":
            code = compile("\n" * (block.map[0] + 1) + block.content, ROOT / page, "exec")  # Keeps the line numbers.
            if (page, heading) not in BLOCKS_NOT_RUN:
                exec(code, names)
        elif block.info == "pycon":
            for example in doctest.DocTestParser().get_examples(block.content):
                compile(example.source, page, "exec")
        elif block.info == "sh":
            for program, *words in commands(block.content):
                if program not in PROGRAMS_NOT_RUN:
                    assert program == "tfadv", f"Add {program} to PROGRAMS_NOT_RUN, with the reason."
                    gated = any(word.startswith("--fail-") for word in words)  # A random model may fail a gate.
                    assert cli.main(words + SHORTER.get(words[0], [])) in (0, int(gated)), shlex.join(words)
        else:
            assert block.info in ("text", "csv", "json"), f"Name the language of the block on line {block.map[0] + 1}."


def test_every_exempt_block_exists():
    assert set(BLOCKS_NOT_RUN) <= {(page, heading) for page in PAGES for heading, _ in blocks(page)}
