import os
import re
import shutil
import subprocess

import pytest
import scipy.stats

import tfadv

# A listener who compares the clips perfectly, and then gives the first three answers wrong.
LISTENER = """<script>
for (let trial = 0; !document.getElementById("test").hidden; trial++) {
  const play = (name) => { document.querySelector(`[data-play=${name}]`).click(); return player.src; };
  const [a, b, x] = ["A", "B", "X"].map(play);
  if (a === b) break;
  document.querySelector(`[data-answer=${(x === a) === (trial >= 3) ? "A" : "B"}]`).click();
}
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page_scores_a_listener(tmp_path, rng):
    clean, page = rng.uniform(-0.5, 0.5, (3, 800)), tmp_path / "abx.html"
    tfadv.write_abx(page, clean, clean / 2, lengths=[800, 400, 600], repeats=4)
    page.write_text(page.read_text() + LISTENER)
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += ["--disable-sync", "--disable-quic", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    dom = subprocess.run(
        ["chromium", *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert "9 of 12 right (75%)" in dom
    chance = float(re.search(r"with probability ([\d.]+)\. ", dom)[1])
    assert chance == pytest.approx(scipy.stats.binomtest(9, 12, alternative="greater").pvalue, abs=1e-3)
