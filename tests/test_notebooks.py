"""The notebooks in examples/. Running them needs TFADV_NOTEBOOKS=1, the Hugging Face hub and flite."""

import importlib.machinery
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"

# For each notebook: how many pictures and sounds it shows at least, and what must hold for its variables at the end.
EXPECTED = {
    "audit": (2, ["report.status == 'measured'", "report.clean > 0.7", "report.worst_case < report.clean - 0.15"]),
    "nrdm": (
        2,
        [
            "chances['NRDM'][0].argmax() != chances['clean'][0].argmax()",
            "miou['NRDM'][0] < min(miou['clean'][0], miou['random noise'][0]) - 0.1",
        ],
    ),
    "houdini_vision": (2, ["miou['Houdini'] < 0.8 * miou['clean']", "pckh['Houdini'] < pckh['clean'] - 0.3"]),
    "houdini_speech": (3, ["wer['clean'] == 0", "wer['Houdini'] > 0.2", "snr >= DECIBELS"]),
    "generator": (
        2,
        [
            "scores[-1] > 3 * scores[0]",
            "abs(change).max() == 16",
            "after[[0, 1], before.argmax(1)].mean() < before.max(1).mean() - 0.2",
        ],
    ),
    "table": (0, ["report.metric == 'recall'", "report.worst_case < report.clean - 0.05", "report.results['columns']"]),
    "int8": (0, ["shipped.status == 'measured'", "shipped.worst_case < shipped.clean - 0.15"]),
    "harden": (2, ["before.worst_case < before.clean - 0.5", "after.worst_case > before.worst_case + 0.2"]),
}


def read(name):
    return nbformat.read(EXAMPLES / f"{name}.ipynb", nbformat.NO_CONVERT)


def code(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_every_notebook_is_tested_and_listed():
    assert {path.stem for path in EXAMPLES.glob("*.ipynb")} == set(EXPECTED)
    assert all(f"({name}.ipynb)" in (EXAMPLES / "README.md").read_text() for name in EXPECTED)


@pytest.mark.parametrize("name", EXPECTED)
def test_a_notebook_is_valid_has_no_outputs_and_installs_like_the_others(name):
    notebook = read(name)
    nbformat.validate(notebook)
    assert not any(cell.outputs or cell.execution_count for cell in code(notebook))
    assert code(notebook)[0].source == code(read("audit"))[0].source


@pytest.fixture
def install(monkeypatch):
    """Runs the install cell with a value in its form, and returns the commands that it would start."""

    def run(source, spec=None):
        commands = []
        cell = code(read("audit"))[0].source.replace('"/content/tfadv"', repr(source))
        with monkeypatch.context() as patch:
            patch.setattr(importlib.util, "find_spec", lambda name: spec)
            patch.setattr(
                subprocess, "run", lambda args, **_: commands.append(args) or subprocess.CompletedProcess(args, 0)
            )
            exec(cell, {})
        return commands

    return run


def test_the_install_cell_takes_a_folder_or_a_git_url(install, tmp_path):
    pip = [sys.executable, "-m", "pip", "install"]
    (folder := tmp_path / "Ann's $clone").mkdir()
    bare_folder = importlib.machinery.ModuleSpec("tfadv", None, is_package=True)
    assert install(str(folder)) == install(str(folder), bare_folder) == [[*pip, str(folder)]]
    assert install(folder.as_uri()) == install(f"git+{folder.as_uri()}") == [[*pip, f"git+{folder.as_uri()}"]]
    with pytest.raises(ValueError, match="Set SOURCE"):
        install(str(tmp_path / "missing"))


def test_the_install_cell_leaves_an_installed_package_alone(install):
    assert install("", importlib.util.find_spec("tfadv")) == []


@pytest.mark.skipif(os.environ.get("TFADV_NOTEBOOKS") != "1", reason="TFADV_NOTEBOOKS is not 1")
@pytest.mark.parametrize("name", EXPECTED)
def test_a_notebook_runs_and_shows_damage(name, tmp_path, monkeypatch):
    assert name != "houdini_speech" or shutil.which("flite"), "Install flite first, or the notebook would."
    monkeypatch.setenv("TFADV_SMALL", "1")
    notebook, (least, claims) = read(name), EXPECTED[name]
    if not importlib.util.find_spec("torch"):
        notebook.cells = [cell for cell in notebook.cells if "torch" not in cell.metadata.get("tags", ())]
    notebook.cells += [nbformat.v4.new_code_cell(f"assert {claim}") for claim in claims]

    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()

    shown = [output.get("data", {}) for cell in code(notebook) for output in cell.outputs]
    pages = "".join(data.get("text/html", "") for data in shown)
    assert sum("image/png" in data for data in shown) + pages.count("data:image/") + pages.count("data:audio/") >= least
