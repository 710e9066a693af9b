import html
import json
import re
from pathlib import Path

import pytest

import tfadv

HOSTILE = [
    "<script>document.title='owned'</script>",
    '"><img src=x onerror=alert(1)>',
    "{{ 7*7 }}",
    "$\\frac$",
    "\x1b[2J猫",
]
# Runs after the page, and writes down what the browser has made of it.
INSPECTOR = """<script>addEventListener("load", () => document.body.append(JSON.stringify({
  scripts: document.scripts.length, first: document.body.firstElementChild.id,
  broken: [...document.images].filter((image) => !image.naturalWidth).length, images: document.images.length,
})))</script>"""


@pytest.fixture(scope="module")
def report(linear):
    options = {"attacks": {HOSTILE[0]: "fgsm"}, "victims": {HOSTILE[4]: linear.model}, "class_names": HOSTILE}
    return tfadv.evaluate(linear.model, linear.data, epsilon=0.03, value_range=(0, 1), **options)


def test_the_page_is_whole_in_a_browser_and_names_stay_text(report, tmp_path, browser):
    report.gallery[0]["name"] = HOSTILE[1]
    report.save(tmp_path)
    page = tmp_path / "index.html"
    assert not re.search(r'(src|href)="(?!data:)', page.read_text())
    # Without its content policy, the page must be just as safe.
    page.write_text(re.sub(r"<meta http-equiv.*>", "", page.read_text()) + INSPECTOR)
    dom = browser(page)
    assert '{"scripts":1,"first":"verdict","broken":0,"images":19}' in dom
    assert all(html.escape(name, quote=False) in dom for name in HOSTILE)
    assert f"to {100 * report.worst_case:.1f}%.</h1>" in dom


def test_names_steer_neither_a_terminal_nor_a_notebook(report):
    assert "\x1b" not in str(report) and "<script>" not in report._repr_html_() and "<table>" in report._repr_html_()


def test_results_are_stored_whole_and_compared(report, linear, tmp_path):
    report.save(tmp_path)
    assert tfadv.Report.load(tmp_path).results == report.results
    assert {"tfadv", "tensorflow", "keras"} <= set(report.results["versions"]) and report.results["settings"][
        "seed"
    ] == 0
    weaker = tfadv.evaluate(linear.model, linear.data, attacks="noise", epsilon=0.03, value_range=(0, 1))
    comparison = tfadv.compare(tmp_path, weaker)
    assert comparison.worst_case == weaker.worst_case - report.worst_case > 0
    assert "different attacks" in str(comparison) and "upper bound" in str(comparison)
    with pytest.raises(ValueError, match="differ in epsilon"):
        tfadv.compare(report, tfadv.Report({**report.results, "epsilon": 1}))


def test_a_result_of_format_1_opens(tmp_path):
    stored = tfadv.Report.load(Path(__file__).parents[1] / "stored/results-with-defences-v1.json")
    stored.save(tmp_path)
    assert stored.worst_case < stored.clean and all(part in str(stored) for part in ("Defences", "Transfer", "Checks"))


def test_other_files_are_neither_replaced_nor_misread(report, tmp_path):
    (tmp_path / "results.json").write_text('{"mine": 1}')
    for action, message in ((report.save, "would be lost"), (tfadv.Report.load, "not a tfadv result")):
        with pytest.raises(ValueError, match=message):
            action(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]
    (tmp_path / "results.json").write_text(json.dumps({**report.results, "format_version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        tfadv.Report.load(tmp_path)
