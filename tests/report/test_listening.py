import re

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


def test_the_page_scores_a_listener(tmp_path, rng, browser):
    clean, page = rng.uniform(-0.5, 0.5, (3, 800)), tmp_path / "abx.html"
    tfadv.write_abx(page, clean, clean / 2, lengths=[800, 400, 600], repeats=4)
    page.write_text(page.read_text() + LISTENER)
    dom = browser(page)
    assert "9 of 12 right (75%)" in dom
    chance = float(re.search(r"with probability ([\d.]+)\. ", dom)[1])
    assert chance == pytest.approx(scipy.stats.binomtest(9, 12, alternative="greater").pvalue, abs=1e-3)
